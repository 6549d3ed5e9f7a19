"""Each example, by the command in its own heading. All but the first train the tiny model."""

import re
import runpy
import shlex
import socket
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from asyncrl import load_config
from asyncrl.rollout.engines.sglang import options
from tests.conftest import command
from tests.support.audit import read_jsonl, read_samples
from tests.support.cluster import wait_until
from tests.support.images import make_vision_model
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(task, task_folder, tmp_path, monkeypatch):
    def run_example(name, *overrides):
        monkeypatch.chdir(ROOT)
        text = (ROOT / "examples" / name).read_text().replace("\\\n", "")
        words = shlex.split(re.search(r"asyncrl (train .*)", text)[1])
        small = [f"model.path={task_folder / 'model'}", "run.steps=1", "batch.prompts=2"]
        result = command(
            *words, *small, "eval.every_steps=0", f"run.dir={tmp_path}/run", *overrides
        )
        assert result.returncode == 0, result.stderr
        return read_jsonl(tmp_path / "run" / "metrics.jsonl")[0]

    return run_example


def test_the_python_api_trains_the_real_model(smollm2, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # it finds the model by name, as a Slurm job does
    script = [sys.executable, ROOT / "examples" / "python_api.py", "run.steps=1", "batch.prompts=1"]
    assert b"Rewards: [-" in subprocess.check_output(script, cwd=tmp_path)
    (metrics,) = tmp_path.glob("runs/*/metrics.jsonl")
    (row,) = read_jsonl(metrics)
    assert row["grad_norm"] > 0
    assert row["mismatch/abs_logprob_gap"] < 1e-3


def test_own_reward(run_example):
    row = run_example("own_reward.py")
    assert row["reward/mean"] == pytest.approx(row["scores/right"] - 0.02 * row["scores/words"])


def test_calculator(run_example, tmp_path):
    arguments = '{"left":%d,"operation":"*","right":2}'
    call = '<tool_call>{"name":"calculate","arguments":' + arguments + "}</tool_call>"
    known = [call % 21, call % 22, "42.0", "44.0"]
    make_model(tmp_path / "caller", known=known)
    assert run_example("calculator.py", f"model.path={tmp_path / 'caller'}")["turns/mean"] > 1
    samples = read_samples(tmp_path / "run")
    observed = {
        t for s in samples for t, own in zip(s["tokens"], s["loss_mask"], strict=True) if not own
    }
    assert observed & {7, 8}
    assert runpy.run_path(ROOT / "examples/calculator.py")["calculate"](1, "/", 4) == 0.25


@pytest.mark.extended
def test_preferences(run_example):
    row = run_example("preferences.py")
    assert (row["reward/mean"], row["preference/pairs"] > 0) == (pytest.approx(0.5), True)


@pytest.mark.extended
def test_guessing_game(run_example):
    row = run_example("guessing_game.py")
    assert row["turns/mean"] > 1
    assert row["grad_norm"] > 0


@pytest.mark.extended
def test_judge_with_a_real_sglang_server(run_example, sglang_python, tmp_path):
    """The judge is random, and knows little but yes and no."""
    model = make_model(
        tmp_path / "judge",
        known=["yes", "no", "Yes.", "No."]
        + [f"yes-{n}" for n in range(25)]
        + [f"no-{n}" for n in range(30)],
        eos_token_id=None,
    )
    listener = socket.create_server(("127.0.0.1", 0))
    port, descriptor = listener.getsockname()[1], listener.fileno()
    settings = {"model_path": model, "port": port, "device": "cpu", "dtype": "float32"}
    settings |= {"attention_backend": "torch_native", "sampling_backend": "pytorch"}
    settings |= {"grammar_backend": "none", "max_total_tokens": 8192, "sleep_on_idle": True}
    environment = options.server_environment(load_config(None, ["run.device=cpu"]))
    environment["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{tmp_path}/rendezvous"
    words = [sglang_python, options.SCRIPT, *options.as_arguments(settings), "--skip-server-warmup"]
    server = psutil.Popen(words, env=environment, stdin=subprocess.PIPE, pass_fds=[descriptor])
    listener.close()

    def is_ready():
        assert server.poll() is None
        with suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/ready", timeout=5)

    try:
        server.stdin.write(b"judge-key admin-key %d\n" % descriptor)
        server.stdin.close()
        wait_until(is_ready)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("JUDGE_KEY", "judge-key")
            args = [f"url=http://127.0.0.1:{port}/v1", "api_key_env=JUDGE_KEY"]
            args += ["request.temperature=5", "request.min_tokens=8"]
            row = run_example("judge.yaml", *[f"reward.args.{each}" for each in args])
    finally:
        for process in [*server.children(recursive=True), server]:
            process.kill()
    assert 0 < row["reward/mean"] < 1
    assert row["reward/errors"] == 0


def test_the_circles_are_drawn_scored_and_trained_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    example = runpy.run_path("examples/count_circles.py")
    example["ROWS"].update(train=6, test=3)
    example["write_data"](Path("data/count_circles"))
    replies = ["3", " There are 3.", "2", "2 or 3", "33"]
    assert [example["compute_score"](reply, "3") for reply in replies] == [1, 1, 0, 0, 0]
    rows = read_jsonl(tmp_path / "data/count_circles/train.jsonl")
    assert len({row["problem"] for row in rows}) == 1
    assert len({row["answer"] for row in rows}) == 5

    model = make_vision_model(tmp_path / "model", "smolvlm")
    small = [f"model.path={model}", "data.image_args.max_image_size.longest_edge=16", "run.steps=1"]
    small.append("algo.entropy_coef=0.01")  # A random model counts nothing, and would get no pass.
    result = command(
        "train", "examples/count_circles.yaml", *small, "batch.prompts=6", "run.dir=run"
    )
    assert result.returncode == 0, result.stderr
    assert len({str(sample["images"]) for sample in read_samples(tmp_path / "run")}) == 6
    assert read_jsonl(tmp_path / "run" / "metrics.jsonl")[0]["grad_norm"] > 0
