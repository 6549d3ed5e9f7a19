"""Each start uses one version of a user's files, whatever happens to them meanwhile."""

import functools
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from asyncrl.tasks import user_code
from asyncrl.tasks.workers.pool import Pool, PoolLimits

FILES = {
    "own.py": """import os, pinned_neighbour
def versions(job=None):
    if job == 'crash': os._exit(1)
    if job == 'fail': raise ValueError  # version {0}
    from pinned_package import late
    return {0}, pinned_neighbour.VERSION, late.VERSION, __file__
""",
    "pinned_neighbour.py": "VERSION = {0}",
    "pinned_package/late.py": "from .later import VERSION",
    "pinned_package/later.py": "VERSION = {0}",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    write(tmp_path / "code", 1)
    yield tmp_path / "code"
    for name in [name for name in sys.modules if name.startswith("pinned_")]:
        del sys.modules[name]


def write(folder, version, only=FILES):
    for name in only:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(FILES[name].format(version))


def loader_in(folder):
    return functools.partial(user_code.import_name, "reward.fn", f"{folder / 'own.py'}:versions")


@pytest.mark.slow
@pytest.mark.parametrize("was_checked", [True, False])
def test_every_worker_runs_the_same_version(folder, was_checked):
    if was_checked:
        loader_in(folder)()
    with closing(Pool(loader_in(folder), PoolLimits(1, 1, 60, "timeout_s", 120))) as pool:
        assert pool.submit("fail").result(120).error
        write(folder, 22)
        assert "died" in pool.submit("crash").result(120).error
        assert pool.submit(None).result(120).value == (1, 1, 1, str(folder / "own.py"))
        assert "# version 1" in pool.submit("fail").result(120).error


ROLE = """
import pathlib, sys
from asyncrl.tasks.user_code import import_name, pin_sources
pin_sources(pathlib.Path(sys.argv[1]))
print(import_name('reward.fn', sys.argv[2])()[:3])
"""


def test_a_role_runs_the_saved_version_of_deleted_files(folder, tmp_path):
    loader_in(folder)()
    user_code.save_sources(tmp_path / "sources")
    shutil.rmtree(folder)
    words = [sys.executable, "-c", ROLE, tmp_path / "sources", f"{folder / 'own.py'}:versions"]
    assert subprocess.check_output(words, text=True, timeout=120) == "(1, 1, 1)\n"


def test_the_next_start_in_one_process_sees_edits(folder):
    first = loader_in(folder)()
    assert first()[:3] == (1, 1, 1) and loader_in(folder)() is first
    write(folder, 2, only=["pinned_package/later.py"])
    assert loader_in(folder)()()[:3] == (1, 1, 2)
    write(folder, 3)
    assert loader_in(folder)()()[:3] == (3, 3, 3)
