"""These whole runs have a teacher that they serve."""

import os
import signal

import numpy as np
import pytest

from tests import emulated_gpu
from tests.conftest import assert_sound, command, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("teacher"), seed=5, hidden_size=64, vocab_size=128)


def assert_holds_the_teachers_values(folder, teacher, tolerance=1e-4):
    plain, samples = reference.load(teacher), read_samples(folder)
    assert samples
    for sample in samples:
        wanted = reference.logprobs_of(plain, sample["prompt_tokens"], sample["tokens"])
        found = np.frombuffer(sample["teacher_logprobs"], np.float32)
        assert found.tolist() == pytest.approx(wanted.tolist(), abs=tolerance)
    assert {entry["fate"] for entry in read_jsonl(folder / "ledger.jsonl")} == {"trained"}


@pytest.mark.parametrize("engine", ["embedded", pytest.param("sglang", marks=pytest.mark.extended)])
def test_a_run_survives_a_killed_teacher_a_stop_and_a_resume(start, teacher, task_folder, engine):
    settings = [f"algo.teacher={teacher}", "algo.advantage=none", "reward.fn=none"]
    settings += [f"data.eval={task_folder / 'data.jsonl'}", "eval.temperature=1"]
    settings += [f"rollout.engine={engine}", "rollout.temperature=0.8", "eval.every_steps=10000"]
    run = start(*settings, "run.steps=10000")
    run.wait_for_step(1)
    os.kill(run.pid("teacher-0"), signal.SIGKILL)
    run.wait_until(lambda: run.status()["restarts"] == 1)
    run.wait_for_step(run.status()["step"] + 3)
    run.driver.terminate()
    finish(run)
    assert "teacher-0 was killed by SIGKILL" in run.output

    steps = run.status()["step"] + 2
    resumed = finish(start(*settings, f"run.steps={steps}"))
    assert_sound(run.folder)
    assert_holds_the_teachers_values(run.folder, teacher)
    evals = read_jsonl(run.folder / "evals.jsonl")
    assert [(row["version"], row["kl/teacher"] > 0.1) for row in evals] == [(0, 1), (steps, 1)]
    assert f"KL to the teacher {evals[-1]['kl/teacher']:.3f}" in resumed.output


@pytest.mark.emulated_gpu
def test_a_teacher_shares_the_emulated_gpu(start, teacher):
    settings = [f"algo.teacher={teacher}", "run.device=cuda", "run.steps=2", "learner.lr=1e-4"]
    run = finish(start(*settings, environment=emulated_gpu.environment()))
    assert_holds_the_teachers_values(run.folder, teacher, tolerance=0.2)  # It is in bfloat16.


@pytest.mark.extended
@pytest.mark.parametrize(
    "layout", [["teacher.replicas=2"], ["rollout.engine=sglang", "teacher.tensor_parallel=2"]]
)
def test_the_eval_command_finds_no_kl_between_equal_models(task, task_folder, tmp_path, layout):
    settings = [f"algo.teacher={task_folder / 'model'}", f"data.eval={task_folder / 'data.jsonl'}"]
    settings += ["eval.temperature=1", *layout, f"run.dir={tmp_path / 'run'}"]
    result = command("eval", *task, *settings)
    assert "KL to the teacher" in result.stdout, result.stderr
    (row,) = read_jsonl(tmp_path / "run" / "evals.jsonl")
    assert row["kl/teacher"] == pytest.approx(0, abs=1e-4)
