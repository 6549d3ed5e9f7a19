"""Whole runs, through the command line."""

import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch
import yaml

import asyncrl
from tests.conftest import assert_sound, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.live_run import LiveRun
from tests.support.tiny import SPECIAL, make_model

STEPS = 24
LONG_AND_UNEVEN = ["rollout.max_new_tokens=150", "staleness.max_lag=2", "rollout.chunk_tokens=8"]


@pytest.fixture(scope="module")
def run(task, task_folder, tmp_path_factory):
    """One asynchronous run, for several tests to look at."""
    overrides = [
        f"run.steps={STEPS}",
        f"data.eval={task_folder / 'data.jsonl'}",
        "eval.every_steps=10",
        "model.overrides.rope_theta=500",
        "learner.megatron_args.adam_eps=1e-5",
    ]
    run = LiveRun(tmp_path_factory.mktemp("async") / "run", [*task, *LONG_AND_UNEVEN, *overrides])
    try:
        yield finish(run)
    finally:
        run.kill()


def test_keeps_its_promises_and_leaves_nothing_behind(run):
    assert_sound(run.folder)
    assert run.leftovers() == []
    assert not (run.folder / ".live").exists()


def test_responses_span_versions_and_both_sides_overlap(run):
    assert any(len(set(sample["versions"])) > 1 for sample in read_samples(run.folder))
    rows = read_jsonl(run.folder / "metrics.jsonl")
    assert max(row["busy/both"] for row in rows) > 0
    assert max(row["lag/max"] for row in rows) == 2


def test_it_learns(run, task_folder):
    """The reward is the share of even words, so compare their chance in the same contexts."""
    contexts = [x["prompt_tokens"] + x["tokens"] for x in read_samples(run.folder)[:16]]

    def chance_of_even(folder):
        with torch.no_grad():
            model = reference.load(folder)
            logits = torch.cat([model(torch.tensor([ids])).logits[0] for ids in contexts])
        return logits[:, len(SPECIAL) :].softmax(-1)[:, ::2].sum(-1).mean()

    # Runs gain about 0.09, and one that learns nothing gains exactly 0.
    assert chance_of_even(run.folder / "model") > chance_of_even(task_folder / "model") + 0.02


def test_the_final_model_equals_a_replay_in_transformers(run, task_folder, tmp_path):
    start = reference.load(task_folder / "model")
    start.config.rope_parameters["rope_theta"] = 500
    start.save_pretrained(tmp_path)
    samples = read_samples(run.folder)
    replayed, norms = reference.replay(tmp_path, samples, eps=1e-5)
    final = reference.load(run.folder / "model")
    assert final.config.rope_parameters["rope_theta"] == 500
    assert (
        reference.largest_difference(final.named_parameters(), replayed.named_parameters()) < 2e-5
    )
    rows = read_jsonl(run.folder / "metrics.jsonl")
    assert [row["grad_norm"] for row in rows] == pytest.approx(norms, rel=1e-3)
    assert rows[0]["mismatch/abs_logprob_gap"] < 1e-4  # so the engine has the override too


@pytest.mark.slow
def test_evaluates_first_last_and_in_between_on_exactly_that_version(run, task_folder):
    from transformers import AutoTokenizer

    evals = read_jsonl(run.folder / "evals.jsonl")
    assert [row["version"] for row in evals] == [0, 10, 20, STEPS]
    assert "Held-out reward" in run.output
    model = reference.load(run.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    reward = {}
    exec((task_folder / "reward.py").read_text(), reward)
    scores = []
    for row in read_jsonl(task_folder / "data.jsonl"):
        ids = tokenizer.apply_chat_template([{"role": "user", "content": row["prompt"]}])[
            "input_ids"
        ]
        ids, mask = torch.tensor([ids]), torch.ones(1, len(ids))
        output = model.generate(ids, attention_mask=mask, max_new_tokens=150, do_sample=False)
        text = tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)
        scores.append(reward["compute_score"](None, text, None, None))
    assert evals[-1]["reward/mean"] == pytest.approx(sum(scores) / len(scores))


def test_the_folder_has_what_the_docs_say(run):
    rows = read_jsonl(run.folder / "metrics.jsonl")
    docs = (asyncrl.__path__[0] + "/../docs/run-folder.md",)
    with open(*docs) as page:
        text = page.read()
    records = [rows[0], read_samples(run.folder)[0]]
    records += [read_jsonl(run.folder / name)[0] for name in ("ledger.jsonl", "evals.jsonl")]
    keys = [key.replace("@1", "@k") for record in records for key in record]
    keys = [key.replace("lag_0", "lag_N") for key in keys]
    keys = [re.sub("by_source/.*", "by_source/NAME", key) for key in keys]
    assert [key for key in keys if f"`{key}`" not in text] == []
    assert sum(row["weights/bytes_sent"] for row in rows) > 0
    resolved = yaml.safe_load((run.folder / "config.yaml").read_text())
    assert resolved["learner"]["dtype"] == resolved["weights"]["dtype"] == "float32"
    assert json.loads((run.folder / "run.json").read_text())["format"] == 1
    logs = {path.name for path in (run.folder / "logs").iterdir()}
    assert logs == {"queue.log", "learner-0.log", "rollout-0.log"}
    assert f"step {STEPS}/{STEPS} | reward" in run.output
    assert "\x1b" not in run.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", ["learner.tensor_parallel=2", "learner.pipeline_parallel=2"]),
        (
            "qwen3_moe",
            [
                "learner.data_parallel=2",
                "learner.expert_parallel=2",
                "learner.replay_routing=true",
                "rollout.temperature=0.6",
                "model.overrides.rope_theta=500",
            ],
        ),
    ],
    ids=["tp2-pp2", "cold-experts-with-overrides"],
)
def test_sglang_follows_the_learner(start, sglang_python, tmp_path, family, settings):
    common = ["rollout.engine=sglang", "staleness.max_lag=0", "run.steps=4", "learner.lr=1e-2"]
    run = finish(start(*common, f"model.path={make_model(tmp_path / 'model', family)}", *settings))
    assert_sound(run.folder)
    for sample in read_samples(run.folder) if family == "qwen3_moe" else []:
        inputs = len(sample["prompt_tokens"]) + len(sample["tokens"]) - 1
        assert len(sample["routes"]) == inputs * 2 * 2  # layers, and experts for each token
    for row in read_jsonl(run.folder / "metrics.jsonl"):
        assert row["grad_norm"] > 0.01
        assert row["mismatch/abs_logprob_gap"] < 1e-4
    # A server that had kept its first weights would be far off by now.
    first, last = (reference.load(run.folder / "model"), read_samples(run.folder)[0])
    temperature = yaml.safe_load((run.folder / "config.yaml").read_text())["rollout"]["temperature"]
    moved = reference.logprobs_of(first, last["prompt_tokens"], last["tokens"], temperature)
    assert (moved - torch.tensor(last["logprobs"])).abs().mean() > 0.05


@pytest.mark.slow
@pytest.mark.extended
def test_a_terminal_gets_the_live_display(task, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "asyncrl", "train", *task, "run.steps=3"]
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160"}
    process = subprocess.Popen(command, stdout=theirs, cwd=tmp_path, env=environment)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # how a terminal says that its other end has closed
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert b"\x1b[2K" in shown
    assert b"step 3/3 | reward" in shown
    assert len(list(tmp_path.glob("runs/*/model"))) == 1
