"""`asyncrl samples` decodes what a run has recorded."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from tokenizers import Tokenizer

from asyncrl.commands.samples import SampleDecoder, Selection, matches
from asyncrl.config import dump_config, load_config
from asyncrl.records.folder import RunFolder
from asyncrl.records.samples import write_samples
from asyncrl.trajectory import Group, Ints, Prompt, Trajectory
from tests.support.audit import read_samples
from tests.support.tiny import SPECIAL, WORDS
from tests.test_stored_runs import STORED


@pytest.fixture
def run(tmp_path):
    """The stored run of format 1 has three steps of eight responses."""
    return RunFolder(shutil.copytree(STORED / "run", tmp_path / "run"))


@pytest.fixture
def listed(cli, run):
    def listed(*options):
        code, output, errors = cli("samples", run.root, "--json", *options)
        assert code == 0, errors
        return [json.loads(line) for line in output.splitlines()]

    return listed


def ids(text):
    return Ints([*SPECIAL, *WORDS].index(word) for word in text.split())


def response(*turns, reward=1.0, **fields):
    """The model's turns alternate with observations."""
    made = Trajectory(finish="stop", reward=reward, turns=(len(turns) + 1) // 2, **fields)
    for number, tokens in enumerate(map(ids, turns)):
        is_observed = number % 2 == 1
        made.extend(tokens, [0.0 if is_observed else -1.0] * len(tokens), 3, is_observed)
    return made


def add_step(run, step, **by_source):
    groups = [
        Group(number, 0, 1, Prompt(source, number, ids("<user> w0 <bot>"), "{}"), responses)
        for number, (source, responses) in enumerate(by_source.items())
    ]
    write_samples(run.samples_of(step), step, groups)


def test_json_has_every_response_of_a_format_1_run(run, listed):
    decode = Tokenizer.from_file(str(run.model_files / "tokenizer.json")).decode
    expected = [
        (x["step"], decode(x["prompt_tokens"], False), decode(x["tokens"]), x["reward"])
        for x in read_samples(run.root)
    ]
    assert len(expected) == 24
    assert [(x["step"], x["prompt"], x["response"], x["reward"]) for x in listed()] == expected


def test_responses_are_chosen_by_step_source_and_reward(run, listed):
    add_step(run, 4, math=[response("w1", reward=x) for x in (0, 0.5, 1)], code=[response("w2")])
    assert [x["step"] for x in listed("--step=2")] == [2] * 8
    assert [x["response"] for x in listed("--source=code")] == ["w2"]
    assert [x["step"] for x in listed("--source=data.jsonl", "--limit=9")] == [1] * 8 + [2]
    assert [x["reward"] for x in listed("--source=math", "--min-reward=0.5")] == [0.5, 1]
    assert [x["reward"] for x in listed("--source=math", "--max-reward=0")] == [0]


def test_people_get_a_few_from_the_newest_step_that_matches(run, cli):
    add_step(run, 4, math=[response("w1")])
    assert "1 of 1 matching responses in step 4." in cli("samples", run.root)[1]
    output = cli("samples", run.root, "--source=data.jsonl")[1]
    headings = [line.split(" of ")[0] for line in output.splitlines() if line.startswith("===")]
    assert len(headings) == 5 and len(set(headings)) == 2  # Both of the step's prompts are shown.
    assert "5 of 8 matching responses in step 3. To see them all, add --limit 8." in output


def test_people_are_not_shown_an_advantage_that_only_the_learner_knows(run, cli):
    add_step(run, 4, math=[response("w1", advantage=1.0)])
    assert "| reward 1 | advantage 1 | finish" in cli("samples", run.root)[1]
    run.config.write_text(dump_config(load_config(run.config, ["algo.advantage=gae"])))
    assert "| reward 1 | finish" in cli("samples", run.root)[1]


def test_what_is_not_there_is_answered_with_what_is(run, cli):
    add_step(run, 7, math=[response("w1")], code=[response("w2")])
    code, _, errors = cli("samples", run.root, "--step=5")
    assert code == 2 and "It has steps 1 to 3, 7." in errors
    code, _, errors = cli("samples", run.root, "--step=7", "--source=ath")
    assert code == 2 and "It has: code, math." in errors
    assert cli("samples", run.root, "--min-reward=2") == (0, "", "No response matches.\n")
    run.samples_of(7).write_bytes(b"cut short")
    code, _, errors = cli("samples", run.root)
    assert code == 2 and "step-000007.parquet" in errors
    for path in (run.samples, run.model_files):
        shutil.rmtree(path)
    assert cli("samples", run.root, "--json") == (0, "", "The run has no samples yet.\n")


def test_an_episode_is_shown_whole_with_who_wrote_what(run, cli, listed, monkeypatch):
    monkeypatch.setattr("asyncrl.records.samples.ROW_GROUP_BYTES", 1)  # Each row is a row group.
    summary = response("w8", prompt=ids("<user> w7 <bot>"))
    episode = response("w1 <eos>", "<user> w2 <bot>", "w3", further=[summary])
    straggler = response("w4 w5 w6", reward=0.0, straggler=True, too_old=2)
    add_step(run, 4, agent=[episode, straggler])
    first, second = listed("--step=4")
    assert first["response"] == "w1 w2 w3"
    assert [(x["prompt"], [tuple(y.values()) for y in x["parts"]]) for x in first["sequences"]] == [
        (
            "<user> w0 <bot>",
            [("model", "w1 <eos>"), ("environment", "<user> w2 <bot>"), ("model", "w3")],
        ),
        ("<user> w7 <bot>", [("model", "w8")]),
    ]
    assert second["sequences"][0]["parts"] == [{"by": "model", "text": "w4 w5 w6"}]
    assert listed("--step=4", "--max-reward=0") == [second]
    output = cli("samples", run.root)[1]
    assert "environment:\n    <user> w2 <bot>\nmodel:\n    w3\nprompt of sequence 1:\n" in output


def test_a_models_text_can_neither_steer_the_terminal_nor_pass_for_a_label(run, cli, listed):
    file, text = run.model_files / "tokenizer.json", "\x1b[2J\r\nenvironment:\x9b"
    file.write_text(file.read_text().replace('"w1"', json.dumps(text)))
    add_step(run, 4, math=[response("w1", scores={"odd": float("nan")})])
    assert "model:\n    \\x1b[2J\\r\n    environment:\\x9b\n" in cli("samples", run.root)[1]
    assert [(x["response"], x["scores"]) for x in listed("--step=4")] == [(text, {"odd": None})]


def test_a_live_run_may_take_steps_back_meanwhile(run):
    steps = matches(run, Selection(), newest_first=False)
    first = next(steps)
    for step in (1, 2):
        run.samples_of(step).unlink()
    assert len(list(SampleDecoder(run).responses(first))) == 8
    assert [found.step for found in steps] == [3]


@pytest.mark.slow
def test_it_needs_no_torch_and_a_closed_pipe_is_no_error(run):
    reader, writer = os.pipe()
    os.close(reader)
    words = [sys.executable, "-X", "importtime", "-m", "asyncrl", "samples", run.root]
    with open(writer, "wb") as pipe:
        result = subprocess.run(words, stdout=pipe, stderr=subprocess.PIPE, text=True, timeout=120)
    assert result.returncode == 0
    assert all(line.startswith("import time:") for line in result.stderr.splitlines())
    assert "tokenizers" in result.stderr.split() and "torch" not in result.stderr.split()
