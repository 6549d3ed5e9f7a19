"""The package outside its checkout."""

import os
import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.conftest import assert_sound

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_outside_the_checkout(task, tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run(
        [*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True
    )
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "-t", tmp_path / "site", wheel], check=True)
    (tmp_path / "queue.py").write_text("raise SystemExit('a role imported from its directory')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}

    where = [sys.executable, "-P", "-c", "import asyncrl; print(asyncrl.__file__)"]
    assert subprocess.check_output(where, text=True, **options).startswith(str(tmp_path))
    train = [tmp_path / "site/bin/asyncrl", "train", *task, "run.steps=2", "run.dir=out"]
    subprocess.run(train, check=True, **options)
    assert_sound(tmp_path / "out")


def pins_in(name):
    lines = (ROOT / "scripts" / name).read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {canonicalize_name(each.name): each for each in requirements}


def test_the_lock_has_every_package_that_the_tests_need():
    """torch's CUDA libraries are not locked, and pyproject.toml itself pins Megatron."""
    locked, seen, wanted = pins_in("lock.txt"), set(), [Requirement("asyncrl[dev]")]
    while wanted:
        package = wanted.pop()
        name = canonicalize_name(package.name)
        if (name, str(package.extras)) in seen or name.startswith(("nvidia-", "cuda-")):
            continue
        seen.add((name, str(package.extras)))
        if name not in ("asyncrl", "megatron-core"):
            assert name in locked, "Run scripts/lock.sh."
            assert locked[name].specifier.contains(metadata.version(name), prereleases=True), name
        for each in map(Requirement, metadata.requires(name) or []):
            extras = ["", *package.extras]
            if not each.marker or any(each.marker.evaluate({"extra": x}) for x in extras):
                wanted.append(each)
    assert len(seen) > 80


def test_the_locks_are_exact_and_keep_the_chosen_versions():
    for lock, chosen in [
        ("lock.txt", "constraints.txt"),
        ("sglang-cpu-lock.txt", "sglang-cpu.txt"),
    ]:
        locked = pins_in(lock)
        versions = {name: str(pin.specifier).removeprefix("==") for name, pin in locked.items()}
        assert all(re.fullmatch(r"\d[\w.]*", version) for version in versions.values())
        assert all(x.specifier.contains(versions[name]) for name, x in pins_in(chosen).items())
