"""An agent on the real `openai` client trains in whole runs."""

import itertools
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.conftest import assert_sound, command, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.tiny import WORDS, make_model
from tests.test_episodes import call_of

pytestmark = pytest.mark.slow
AGENT = Path(__file__).parent / "made_up" / "agent.py"


@pytest.fixture
def with_agent(tmp_path):
    """Many of this model's words are whole tool calls, and several end a turn."""
    known = [call_of("twice", n) for n in range(10)] + WORDS[10:]
    make_model(tmp_path / "model", known=known, eos_token_id=[1, 20, 21, 22, 23, 24, 25])
    return [
        f"model.path={tmp_path / 'model'}",
        f"env.agent={AGENT}:run",
        "reward.fn=env",
        "rollout.max_new_tokens=150",
        "learner.megatron_args.adam_eps=1e-5",
    ]


@pytest.mark.parametrize("engine", ["embedded", "sglang"])
def test_an_agents_gradient_is_that_of_transformers(start, with_agent, tmp_path, engine, request):
    if engine == "sglang":
        request.getfixturevalue("sglang_python")
    settings = [f"rollout.engine={engine}", "staleness.max_lag=0", "rollout.temperature=1.3"]
    run = finish(start(*with_agent, *settings, "run.steps=3"))
    assert_sound(run.folder)
    assert run.output.count("set temperature, which is overruled") == 1
    samples, metrics = read_samples(run.folder), read_jsonl(run.folder / "metrics.jsonl")
    # The summary extends the first sequence. The sub-agents and the last call have their own.
    assert [sample["sequence"] for sample in samples] == [0, 1, 2, 3] * 24
    for episode in (samples[first : first + 4] for first in range(0, len(samples), 4)):
        assert len({(x["advantage"], x["reward"], x["turns"]) for x in episode}) == 1
        turns = [sum(own for own, _ in itertools.groupby(x["loss_mask"])) for x in episode]
        assert turns == [3, 2, 2, 1]
    for row in metrics:
        assert row["mismatch/abs_logprob_gap"] < 1e-4
        assert (row["sequences/mean"], row["turns/mean"]) == (4, 8)
        assert row["env/calls"] > 0 and row["env/refused"] > 0
    unshared = sum(len(x["prompt_tokens"] + x["tokens"]) - 1 for x in samples if x["advantage"])
    assert sum(row["tokens/packed"] for row in metrics) < 0.6 * unshared

    replayed, norms = reference.replay(tmp_path / "model", samples, temperature=1.3, eps=1e-5)
    assert [row["grad_norm"] for row in metrics] == pytest.approx(norms, rel=1e-4)
    final = reference.load(run.folder / "model").named_parameters()
    difference = reference.largest_difference(final, replayed.named_parameters())
    assert difference < 2e-5


def test_an_agent_outlasts_updates_a_kill_and_a_stop(start, with_agent, triggers, task_folder):
    settings = [*with_agent, "env.args={starts_a_program: true}", "staleness.max_lag=2"]
    settings += ["staleness.lead=2", "env.args.slow_prompt=w0"]
    settings += ["run.steps=12", f"data.eval={task_folder / 'data.jsonl'}", "eval.every_steps=99"]
    run = start(*settings, environment=triggers.environment)
    run.wait_for_step(2)
    triggers.arm("sampling", "confess_and_die", tokens=10)
    run.wait_until(lambda: run.status()["restarts"] == 1)
    run.wait_for_step(run.status()["step"] + 1)
    assert command("stop", run.folder).returncode == 0
    assert finish(run).status()["state"] == "stopped" and not run.leftovers()

    run = finish(start(*settings))
    assert_sound(run.folder)
    metrics, samples = read_jsonl(run.folder / "metrics.jsonl"), read_samples(run.folder)
    assert sum(row["episodes/restarted"] for row in metrics) > 0
    assert any(row["responses/multi_version"] for row in metrics)
    assert [sample["sequence"] for sample in samples] == [0, 1, 2, 3] * 96
    assert {entry["fate"] for entry in read_jsonl(run.folder / "ledger.jsonl")} == {"trained"}
    evaluated = pq.read_table(run.folder / "eval_samples" / "version-000012.parquet")
    assert evaluated["sequence"].to_pylist() == [0, 1, 2, 3] * 10
    assert read_jsonl(run.folder / "evals.jsonl")[-1]["prompts"] == 10
