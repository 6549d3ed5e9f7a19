"""Whole runs train on a judge's preferences, and evaluate against references."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import pytest

from asyncrl.records.folder import RunFolder
from tests.conftest import assert_sound, command, finish
from tests.support import reference
from tests.support.audit import read_jsonl, read_samples
from tests.support.tiny import SPECIAL, WORDS
from tests.test_compare import judge  # noqa: F401
from tests.test_evaluation import saved_responses

pytestmark = pytest.mark.slow
GAME = Path(__file__).parents[1] / "examples" / "guessing_game.py"
ANSWER = "w3 w30"


def first_unless_outdone(first, second):
    """This judge wants a later start in the alphabet, and otherwise prefers the first position."""
    return "Verdict: B" if second[:2] > first[:2] else "Verdict: A"


def share_of_wins(text, others):
    return fmean(0.5 if text[:2] == other[:2] else text[:2] > other[:2] for other in others)


def text_of(sample):
    return " ".join(WORDS[x - len(SPECIAL)] for x in sample["tokens"] if x >= len(SPECIAL))


@pytest.fixture
def held_out(tmp_path):
    rows = [json.dumps({"prompt": f"w{number}", "answer": ANSWER}) for number in range(6)]
    (tmp_path / "held_out.jsonl").write_text("\n".join(rows))
    return tmp_path / "held_out.jsonl"


def test_dpo_with_a_judge_resumes_and_replays(start, judge, held_out, task_folder, tmp_path):  # noqa: F811
    judge.reply = first_unless_outdone
    settings = [*judge.settings, "algo.loss=dpo", f"data.eval={held_out}"]
    run = start(*settings, "run.steps=1000")
    run.wait_for_step(2)
    RunFolder(run.folder).stop_request.touch()
    steps = finish(run).status()["step"] + 2
    run = finish(start(*settings, f"run.steps={steps}"))
    assert_sound(run.folder)

    groups = defaultdict(list)
    for sample in read_samples(run.folder):
        groups[sample["group"]].append(sample)
    for group in groups.values():
        for sample in group:
            others = [text_of(other) for other in group if other is not sample]
            assert sample["reward"] == pytest.approx(share_of_wins(text_of(sample), others))
    metrics = read_jsonl(run.folder / "metrics.jsonl")
    assert all(any(row[x] for row in metrics) for x in ("preference/pairs", "scores/order_decided"))

    last = read_jsonl(run.folder / "evals.jsonl")[-1]
    wins = [share_of_wins(text_of(x), [ANSWER]) for x in saved_responses(run.folder, steps)]
    assert (last["version"], last["win_rate"]) == (steps, pytest.approx(fmean(wins)))
    assert f"win_rate {last['win_rate']:.3f}" in run.output

    result = command("replay", run.folder, f"--out={tmp_path / 'replay'}")
    assert result.returncode == 0, result.stderr
    first, final, replayed = (
        reference.weights_of(reference.load(folder / "model"))
        for folder in (task_folder, run.folder, tmp_path / "replay")
    )
    assert reference.largest_difference(final, first) > 1e-3
    assert reference.largest_difference(final, replayed) < 1e-4


@pytest.mark.extended
def test_grpo_compares_one_sources_episodes_in_a_sum(start, judge, task_folder, tmp_path):  # noqa: F811
    (tmp_path / "digits.jsonl").write_text('{"answer": 1}\n{"answer": 2}')
    judge.reply = first_unless_outdone
    terms = ["env", {"fn": "compare", "weight": 2, "args": {"url": judge.url}}]
    game = {"reward": {"fn": terms}, "env": {"fn": f"{GAME}:GuessTheDigit", "max_turns": 2}}
    game |= {"path": str(tmp_path / "digits.jsonl"), "name": "game"}
    plain = {"path": str(task_folder / "data.jsonl"), "name": "plain"}
    sources = json.dumps([plain, game])
    settings = [f"data.train={sources}", f"data.eval={sources}", "rollout.max_new_tokens=64"]
    run = finish(start(*settings, "run.steps=2"))
    for row in read_jsonl(run.folder / "metrics.jsonl"):
        assert row.get("scores/compare", 0.5) == pytest.approx(0.5)
    assert any("scores/compare" in row for row in read_jsonl(run.folder / "metrics.jsonl"))
    assert "I am thinking of a digit" in judge.last_request[0]["messages"][0]["content"]
    without, compared = read_jsonl(run.folder / "evals.jsonl")[-2:]
    assert ("win_rate" in without, compared["reward/errors"]) == (False, 0)
    assert compared["reward/mean"] == pytest.approx(
        compared["scores/env"] + 2 * compared["win_rate"]
    )
