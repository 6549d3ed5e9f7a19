"""Whole runs whose sources have their own rewards and environments."""

import json
import runpy
from collections import defaultdict
from pathlib import Path

import pytest
from msgspec.structs import replace

from asyncrl.queue.resume import read_state
from asyncrl.queue.state import pack_state
from asyncrl.records import checkpoints
from asyncrl.records.folder import RunFolder
from tests.conftest import command, finish
from tests.made_up.rollouts import stored_bytes
from tests.support.audit import read_jsonl, read_samples
from tests.support.tiny import make_model

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
CODE = """
def first(response): return 100 + len(response)
def second(completions, episode):
    assert [chat[-1]["content"] for chat in episode] == completions
    return [1000 * len(completions) + place for place in range(len(completions))]
"""


def test_the_example_trains_on_two_tasks_of_reasoning_gym(cli, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    example = runpy.run_path("examples/two_tasks.py")
    example["SEEDS"].update(train=range(2), test=range(1))
    example["write_data"](Path("data/two_tasks"))
    answers = [example[name][seed]["answer"] for name in ("SUMS", "WORDS") for seed in (0, 1)]
    make_model(tmp_path / "model", known=list(dict.fromkeys(answers)))  # It often guesses right.
    small = ["model.path=model", "run.steps=1", "batch.prompts=4", "run.dir=run"]
    result = command("train", "examples/two_tasks.yaml", *small)
    assert result.returncode == 0, result.stderr

    (row,), samples = read_jsonl(Path("run/metrics.jsonl")), read_samples(Path("run"))
    for name, most_turns in (("sums", 1), ("spelling", 2)):
        own = [sample for sample in samples if sample["source"] == name]
        mean = sum(sample["reward"] for sample in own) / len(own)
        assert 0 < mean == pytest.approx(row[f"reward/by_source/{name}"])
        assert (row[f"share/by_source/{name}"], max(x["turns"] for x in own)) == (0.5, most_turns)
    assert row["grad_norm"] > 0 and 0 < row["env/solved"] < 1
    evals = read_jsonl(Path("run/evals.jsonl"))
    assert {(x["set"], "env/solved" in x) for x in evals} == {("sums", False), ("spelling", True)}

    assert cli("report", "run")[0] == 0
    page = Path("run/report.html").read_text()
    assert all(f"<h2>{x}</h2>" in page for x in ("Reward by source", "Sources", "Environments"))


@pytest.mark.extended
def test_an_older_checkpoints_groups_get_their_own_sources_rewards(start, task_folder, tmp_path):
    """The sources have equal rows and no names, and their files swap places before the resume."""
    (tmp_path / "code.py").write_text(CODE)
    a, b, code = (str(tmp_path / name) for name in ("a.jsonl", "b.jsonl", "code.py"))
    for path in (a, b):
        Path(path).write_bytes((task_folder / "data.jsonl").read_bytes())
    grouped = {"fn": [{"fn": f"{code}:second", "batch": "group"}]}

    def sources(one, other):
        train = [{"path": one}, {"path": other, "reward": grouped}]
        return [f"data.train={json.dumps(train)}", f"reward.fn={code}:first"]

    settings = ["staleness.max_lag=3", "staleness.lead=3"]
    run = start(*sources(a, b), *settings, "run.steps=1000")
    run.wait_for_step(1)
    run.driver.terminate()
    folder = RunFolder(finish(run).folder)
    state = read_state(folder, step := checkpoints.latest_step(folder))
    waiting = [group for group in state.groups if group.id in state.scheduler.admissions]
    assert {group.prompt.source_number for group in waiting} == {0, 1}
    for group in waiting:  # Each is to be scored again, and has lost its number.
        group.prompt = replace(group.prompt, source_number=0)
        state.scheduler.admissions[group.id].unfinished = dict.fromkeys(range(4), step)
        for response in group.trajectories:
            response.reward = None
    older = stored_bytes(pack_state(replace(state, cursor=None)))
    (checkpoints.path_of(folder, step) / checkpoints.QUEUE).write_bytes(older)

    held_out = json.dumps([{"path": a}, {"path": b, "reward": grouped, "samples": 2}])
    finish(start(*sources(b, a), *settings, f"run.steps={step + 5}", f"data.eval={held_out}"))
    kinds = defaultdict(set)
    for sample in read_samples(folder.root):
        kinds[sample["group"] % 2].add(sample["reward"] // 1000)
    assert kinds == {0: {0}, 1: {4}}
    last = {row["set"]: row["reward/mean"] for row in read_jsonl(folder.evals)}
    assert last[a] < 1000 and last[b] == 2000.5
