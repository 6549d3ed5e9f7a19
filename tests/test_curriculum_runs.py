"""Whole runs whose sources' weights change, or whose rows the example's sampler chooses."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest

from asyncrl import load_config
from asyncrl.queue.resume import read_state
from asyncrl.records.folder import RunFolder
from tests.conftest import ROWS, finish
from tests.support.audit import read_jsonl

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
FILTER = """
def keep(rewards, scores, row):
    assert [sorted(each) for each in scores] == [["half"]] * len(rewards)
    return row["prompt"] != "w0"

def reward(solution_str):
    return {"score": len(solution_str) % 2, "half": 0.5}
"""


@pytest.fixture
def two_sources(task_folder):
    entries = [{"path": str(task_folder / "data.jsonl"), "name": name} for name in "ab"]
    return f"data.train={json.dumps(entries)}"


def drawn_in(folder):
    return sorted(read_jsonl(folder / "ledger.jsonl"), key=lambda entry: entry["group"])


def test_weights_change_in_a_live_run_and_on_a_resume(start, cli, task, two_sources):
    settings = [two_sources, "data.shuffle=false", "run.steps=100000"]
    run = start(*settings)
    run.wait_for_step(1)
    assert cli("set", run.folder, "data.train.0.weight=0")[:2] == (
        0,
        "data.train.a.weight is now 0.0.\n",
    )
    assert cli("set", run.folder, "data.train.b.weight=0")[0] == 2
    (change,) = read_jsonl(run.folder / "changes.jsonl")
    run.wait_for_step(change["step"] + 10)
    assert cli("stop", run.folder)[0] == 0
    finish(run)
    assert load_config(run.folder / "config.yaml").data.train[0].weight == 0
    assert [entry["source"] for entry in drawn_in(run.folder)[-6:]] == ["b"] * 6

    again = ["check", *task, *settings, f"run.dir={run.folder}"]
    assert "data.train.a.weight stays 0.0" in cli(*again)[1]
    assert "data.shuffle was False and is now True" in cli(*again, "data.shuffle=true")[2]

    steps = len(read_jsonl(run.folder / "metrics.jsonl")) + 7
    finish(start(*settings, "data.train.0.weight=3", f"run.steps={steps}"))
    ledger = drawn_in(run.folder)
    assert Counter(entry["source"] for entry in ledger[-8:]) == {"a": 6, "b": 2}
    for name in "ab":
        rows = [(entry["epoch"], entry["row"]) for entry in ledger if entry["source"] == name]
        assert rows == [divmod(count, ROWS) for count in range(len(rows))]


def test_the_examples_sampler_trains_beside_a_users_filter(
    start, cli, task, two_sources, tmp_path, monkeypatch
):
    monkeypatch.chdir(ROOT)
    sampler = re.search(r"asyncrl train (.*)", Path("examples/middling_sampler.py").read_text())[1]
    (tmp_path / "own.py").write_text(FILTER)
    settings = [two_sources, "data.max_prompt_tokens=8", "run.steps=12"]
    settings += [f"filter.keep={tmp_path}/own.py:keep", f"reward.fn={tmp_path}/own.py:reward"]
    run = finish(start(sampler, *settings))
    ledger, times = drawn_in(run.folder), Counter()
    for entry in ledger:
        assert entry["epoch"] == times[entry["source"], entry["row"]]
        assert entry["reason"] == ("filtered" if entry["row"] == 0 else None)
        times[entry["source"], entry["row"]] += 1
    assert {row for _, row in times} <= {0, 1, 2, 3, 4, 7, 8, 9}  # The others are too long.

    again = ["check", *task, *settings, f"run.dir={run.folder}"]
    assert "resumes after step 12" in cli(*again, sampler)[1]
    assert "data.sampler was Middling and is now None" in cli(*again)[2]
    state = read_state(RunFolder(run.folder), 12).cursor.sampler_state
    assert {(name, row) for name, row, _ in json.loads(state)["success"]} == set(times)
