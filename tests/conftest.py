import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from asyncrl import load_config
from asyncrl.cli import main
from tests.support.audit import audit
from tests.support.live_run import LiveRun
from tests.support.tiny import make_task
from tests.support.triggers import Triggers

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

gc.set_threshold(100_000)  # or collecting takes a fifth of the time to import

ROWS = 10


@pytest.fixture(scope="session")
def task_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("task")


@pytest.fixture(scope="session")
def task(task_folder):
    """Overrides that train a tiny model on ten prompts."""
    return make_task(task_folder, ROWS)


@pytest.fixture(scope="session")
def smollm2():
    """Download the quickstart's model into Hugging Face's local cache, and return its folder.

    The files are fetched one by one. A mirror of the hub may serve a model's main branch and yet
    be unable to list its newest commit, which a snapshot download asks for.
    """
    from huggingface_hub import hf_hub_download  # which reads the environment as it is imported

    files = ["config.json", "generation_config.json", "model.safetensors"]
    files += ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
    paths = [hf_hub_download(load_config().model.path, file) for file in files]
    return Path(paths[0]).parent


@pytest.fixture
def start(task, tmp_path):
    """Starts `asyncrl train` on the tiny task, and makes sure that it ends with the test."""
    runs = []

    def start(*overrides, name="run", **options):
        runs.append(LiveRun(tmp_path / name, [*task, *overrides], **options))
        return runs[-1]

    yield start
    for run in runs:
        run.kill()
    assert not runs or not runs[0].leftovers()


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Runs a command in this process. Gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the test runner keeps its handlers

    def cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["asyncrl", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return cli


@pytest.fixture
def no_fsync(monkeypatch):
    """For tests that write thousands of files, and never lose power."""
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def triggers(tmp_path):
    return Triggers(tmp_path / "triggers")


def command(*arguments):
    words = [sys.executable, "-m", "asyncrl", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, timeout=300)


def finish(run, code=0):
    assert run.driver.wait(timeout=400) == code, run.output
    return run


def assert_sound(folder, rows=ROWS):
    assert {name: count for name, count in audit(folder, rows).items() if count} == {}


@pytest.fixture(scope="session")
def sglang_python():
    return from_test_script("ASYNCRL_SGLANG_PYTHON")


def from_test_script(variable):
    if variable not in os.environ:
        cannot_run(f"{variable} is not set; ./test installs what this needs")
    return os.environ[variable]


def shared_data(name):
    """Return a list with the path of that public data set, or an empty list if it is absent.

    The sets are not ours to ship, so even CI may lack them. A test checks made-up rows of the same
    layout in any case, and takes this list as further cases.
    """
    path = Path(__file__).parents[2] / "shared" / "data" / name
    return [path] if path.exists() else []


def cannot_run(reason):
    if os.environ.get("CI"):
        pytest.fail(f"CI must not skip this: {reason}")
    pytest.skip(reason)
