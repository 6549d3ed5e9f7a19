"""Evaluation sets, the target and `asyncrl eval`, in a whole run."""

import json
import os
import signal

import pyarrow.parquet as pq
import pytest

from asyncrl.records.metrics.scores import eval_metrics, score_of
from asyncrl.trajectory import Trajectory
from tests.conftest import command, finish
from tests.support.audit import read_jsonl, read_samples


def test_mean_and_pass_at_k_leave_errors_out():
    responses = [Trajectory(reward=reward) for reward in (1, 0, 0, 0.5, None, 1, None, None)]
    row = eval_metrics(responses, samples=2, pass_score=1)
    assert row["mean@2"] == pytest.approx((0.5 + 0.25 + 1) / 3)
    assert (row["pass@2"], row["reward/errors"], row["prompts"]) == (2 / 3, 3, 4)


def test_a_version_that_went_largely_unscored_has_no_score():
    row = {"reward/mean": 1.0, "prompts": 10, "samples": 2}
    assert (
        score_of([row | {"reward/errors": 2}, row | {"reward/errors": 0, "reward/mean": 0}]) == 0.5
    )
    assert score_of([row | {"reward/errors": 3}]) is None


def saved_responses(folder, version):
    return pq.read_table(folder / "eval_samples" / f"version-{version:06d}.parquet").to_pylist()


@pytest.mark.slow
def test_a_slow_evaluation_is_overtaken_cut_off_run_again_and_ends_the_run(
    start, task, task_folder, tmp_path
):
    gate, data = tmp_path / "gate", task_folder / "data.jsonl"
    (tmp_path / "gated.py").write_text(
        (task_folder / "reward.py").read_text() + "import os, time\n"
        "def gated(data_source, solution_str):\n"
        f"    while data_source == 'warm' and not os.path.exists({str(gate)!r}): time.sleep(0.1)\n"
        "    return {'score': compute_score(None, solution_str, None, None), 'words': 1}\n"
    )
    warm = {"name": "warm", "temperature": 0.7, "top_p": 0.9, "samples": 2, "max_new_tokens": 5}
    sets = [{"path": str(data), "name": "greedy"}, {"path": str(data)} | warm]
    settings = [f"data.eval={json.dumps(sets)}", f"reward.fn={tmp_path / 'gated.py'}:gated"]
    settings += ["eval.every_steps=6", "reward.timeout_s=600", "rollout.replicas=2"]
    settings += ["checkpoint.keep_last=1", "checkpoint.keep_best=false", "reward.max_workers=24"]
    run = start(*settings, "run.steps=1000", "eval.target=0.9", "learner.lr=1e-2")
    run.wait_until(lambda: (run.folder / "checkpoints" / "step-000012").exists())
    assert read_jsonl(run.folder / "evals.jsonl") == []
    os.kill(run.pid("learner-0"), signal.SIGKILL)
    run.wait_until(lambda: run.status()["restarts"] == 1)
    gate.touch()
    finish(run)

    evals = read_jsonl(run.folder / "evals.jsonl")
    last = evals[-1]["version"]
    expected = [(version, name) for version in range(0, last + 1, 6) for name in ("greedy", "warm")]
    assert [(row["version"], row["set"]) for row in evals] == expected
    assert evals[-1]["mean@2"] + evals[-2]["mean@1"] >= 1.8
    assert f"Step {last} reached eval.target" in run.output
    assert evals[0]["scores/words"] == 1
    for version in range(0, last + 1, 6):
        responses = saved_responses(run.folder, version)
        assert {v for response in responses for v in response["versions"]} == {version}
        assert [len(r["tokens"]) <= 5 for r in responses if r["set"] == "warm"] == [True] * 20
    assert {sample["source"] for sample in read_samples(run.folder)} == {str(data)}

    # Version 0 was loaded again after the restart, and model/ is the version that got there.
    for model, version in ((task_folder / "model", 0), (run.folder / "model", last)):
        alone = command(
            "eval", run.folder / "config.yaml", f"model.path={model}", "rollout.replicas=1"
        )
        assert alone.returncode == 0, alone.stderr
        folder = max((run.folder / "evaluations").iterdir())
        greedy, earlier = saved_responses(folder, 0)[:10], saved_responses(run.folder, version)[:10]
        assert [r["tokens"] for r in greedy] == [r["tokens"] for r in earlier]
    assert read_jsonl(run.folder / "evals.jsonl") == evals
