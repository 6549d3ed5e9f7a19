"""The package outside its checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conftest import assert_sound

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_the_wheel_trains_outside_the_checkout(task, tmp_path):
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", "--no-deps", "-t", tmp_path / "site", wheel], check=True)
    (tmp_path / "queue.py").write_text("raise SystemExit('a role imported from its directory')")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}

    where = [sys.executable, "-P", "-c", "import asyncrl; print(asyncrl.__file__)"]
    assert subprocess.check_output(where, text=True, **options).startswith(str(tmp_path))
    train = [tmp_path / "site/bin/asyncrl", "train", *task, "run.steps=2", "run.dir=out"]
    subprocess.run(train, check=True, **options)
    assert_sound(tmp_path / "out")
