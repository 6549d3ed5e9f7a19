"""These tests score with the built-in rewards, and with functions written for other trainers."""

import json
import math
import re

import pytest

from asyncrl import ConfigError, load_config
from asyncrl.algo.advantages import grpo
from asyncrl.tasks.rewards.load import check_reward, load_reward
from asyncrl.tasks.rewards.response import Response, Score

ROW = {"question": "1 + 2?", "answer": "3", "level": 2, "extra_info": {"weight": 2}}
REFERENCE = {
    "data_source": "sums",
    "prompt_key": "question",
    "prompt": "1 + 2?",
    "answer": "3",
    "row": ROW,
}
RESPONSE = Response("3", REFERENCE, "<user> 1 + 2?", [7, 1], max_new_tokens=4)


def settings_of(*overrides):
    return load_config(None, overrides).reward


def reward_in(tmp_path, source):
    (tmp_path / "reward.py").write_text(source)
    return f"{tmp_path / 'reward.py'}:score"


FORMS = {
    "verl": "def score(data_source, solution_str, ground_truth, extra_info=None):\n"
    "    assert (data_source, solution_str, extra_info['level']) == ('sums', ground_truth, 2)\n"
    "    return {'score': extra_info['weight'], 'acc': True, 'pred': 'text'}",
    "verl, async": "async def score(**kw): return {'score': kw['extra_info']['weight'], 'acc': 1}",
    "verl, with a column": "def score(solution_str, level): return {'score': level, 'acc': 1}",
    "verl, with a default": "def score(solution_str, level=5):\n"
    "    return {'score': level - 3, 'acc': 1}",
    "TRL, by ids": "def score(completion_ids, log_metric, **kwargs):\n"
    "    log_metric('acc', 1)\n"
    "    return [len(ids) for ids in completion_ids]",
    "EasyR1": "def score(reward_input, format_weight=0.1):\n"
    "    assert reward_input['response'] == reward_input['ground_truth']\n"
    "    return {'overall': reward_input['response_length'], 'acc': 1}",
    "EasyR1, batch": "def score(reward_inputs, **kwargs):\n"
    "    return [{'overall': each['response_length'], 'acc': 1} for each in reward_inputs]",
    "EasyR1, old": "def score(predict, ground_truth):\n"
    "    return {'overall': 2 * (predict == ground_truth), 'acc': 1}",
    "EasyR1, old batch": "def score(predicts, ground_truths):\n"
    "    return [{'overall': 2 * (predicts == ground_truths == ['3']), 'acc': 1}]",
    "TRL": "def score(prompts, completions, answer, log_metric, **kwargs):\n"
    "    assert (prompts, completions) == (['1 + 2?'], answer)\n"
    "    assert kwargs['completion_ids'] == [[7, 1]]\n"
    "    log_metric('acc', 1)\n"
    "    return kwargs['level']",
    "slime": "async def score(args, sample, **kwargs):\n"
    "    assert (sample.response, sample.prompt) == (sample.label, '<user> 1 + 2?')\n"
    "    return {'score': sample.metadata['level'], 'acc': 1}",
    "OAT, grader": "def score(model_response, gt_answer, fast=False):\n"
    "    return {'acc': model_response == gt_answer}, 2.0",
    "OAT, oracle": "import numpy\nclass score:\n"
    "    def get_reward(self, inputs, responses, references, batch_size=4):\n"
    "        return numpy.array([2.0]), [{'acc': responses == references}]",
    "verl, batch": "def score(data_sources, solution_strs, ground_truths, extra_infos=None):\n"
    "    assert (data_sources, solution_strs) == (['sums'], ground_truths)\n"
    "    return [{'score': info['weight'], 'acc': 1} for info in extra_infos]",
    "verl, batch with defaults": "def score(solution_strs=None, **kwargs):\n"
    "    assert solution_strs == kwargs['ground_truths']\n"
    "    return [{'score': kwargs['extra_infos'][0]['weight'], 'acc': 1}]",
    "several answers to one response": "def score(prediction, targets):\n"
    "    return {'score': 2 * (prediction == targets), 'acc': 1}",
    "verl, math-verify": "def score(model_output, ground_truth, timeout_score=0):\n"
    "    return {'score': 2 * (model_output == ground_truth), 'acc': 1}",
    "verl, code": "def score(completion, test_cases, continuous=False):\n"
    "    return 2 * (completion == test_cases), {'acc': 1}",
    "slime, a rule": "def score(response, label):\n"
    "    return {'score': 2 * (response == label), 'acc': 1}",
    "AReaL": "def score(prompt, completions, prompt_ids, completion_ids, answer, **row):\n"
    "    assert (prompt, completions, completion_ids) == ('<user> 1 + 2?', answer, [7, 1])\n"
    "    return {'score': row['level'], 'acc': 1}",
    "a factory": "def score(most=2):\n"
    "    return lambda completions, **_: [{'score': most, 'acc': 1}]",
    "a factory with **kwargs": "def score(**options):\n"
    "    return lambda solution_str: {'score': 2 + len(options), 'acc': 1}",
    "a column beside **kwargs": "def score(question, label=None, **kwargs):\n"
    "    assert (question, label, kwargs['solution_str']) == ('1 + 2?', None, '3')\n"
    "    return {'score': 2, 'acc': 1}",
    "OpenRLHF": "def score(queries, prompts, labels, **kwargs):\n"
    "    return {'rewards': [2], 'extra_logs': {'acc': [queries[0] == prompts[0] + labels[0]]}}",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_function_written_for_another_trainer(tmp_path, form):
    settings = settings_of(f"reward.fn={reward_in(tmp_path, FORMS[form])}")
    check_reward(settings, list(ROW))
    assert load_reward(settings)(RESPONSE) == Score(2.0, {"acc": 1.0})


def test_trl_gets_messages_for_a_chat_and_may_abstain(tmp_path):
    source = "def score(completions, **_): return [None if completions[0][0]['content'] else 5]"
    reward = load_reward(settings_of(f"reward.fn=[math, '{reward_in(tmp_path, source)}']"))
    chat = REFERENCE | {"prompt": [{"role": "user", "content": "1 + 2?"}]}
    assert reward(Response("3", chat)) == Score(1.0, {"math": 1.0})
    assert reward(Response("", chat)) == Score(5.0, {"math": 0.0, "score": 5.0})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(text, answer): ...", "must take one of solution_str"),
        ("def score(completions, solution, **_): ...", "needs solution, which is neither"),
        ("def other(solution_str): ...", "has no function score"),
        ("import absent_package", "No module named 'absent_package'"),
    ],
)
def test_a_bad_function(tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        check_reward(settings_of(f"reward.fn={reward_in(tmp_path, source)}"), list(ROW))


@pytest.mark.parametrize("result", ["None", "'1'", "{'acc': 1}", "[1, 0]", "1j"])
def test_a_result_that_is_no_number_is_an_error(tmp_path, result):
    name = reward_in(tmp_path, f"def score(solution_str): return {result}")
    with pytest.raises(TypeError, match=re.escape(f"returned {result}")):
        load_reward(settings_of(f"reward.fn={name}"))(RESPONSE)


@pytest.mark.parametrize(
    ("term", "text", "answer", "expected"),
    [
        ("exact", " 007\n", "007", 1),
        ("exact", "7", "007", 0),
        ("exact", "7", 7.0, 1),
        ("{fn: exact, args: {ignore_case: true}}", "paris", ["Paris", "Lutetia"], 1),
        ("{fn: regex, args: {pattern: '<a>(.*?)</a>'}}", "<a>2</a> <a>3</a>", "3", 1),
        ("{fn: regex, args: {pattern: '<a>(.*?)</a>'}}", "<a>3</a> <a>2</a>", "3", 0),
        ("{fn: regex, args: {pattern: 'so'}}", "and so on", None, 1),
        ("format", "<think>a\nb</think> \\boxed{3}", None, 1),
        ("format", "\\boxed{3}", None, 0),
        ("{fn: overlong, args: {buffer: 2}}", "", None, 0),
        ("{fn: overlong, args: {buffer: 4, factor: 3}}", "", None, -1.5),
        ("math, {fn: format, weight: 0.1}, {fn: exact, weight: -0.25}", "3", "3", 0.75),
    ],
)
def test_a_built_in(term, text, answer, expected):
    response = Response(text, REFERENCE | {"answer": answer}, tokens=[7, 1], max_new_tokens=4)
    assert load_reward(settings_of(f"reward.fn=[{term}]"))(response).reward == expected


def test_what_a_tool_said_is_not_the_answer():
    response = Response("Call. \\boxed{3} No idea.", REFERENCE, last_turn="No idea.")
    assert load_reward(settings_of("reward.fn=math"))(response).reward == 0


def test_the_score_command(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("Response;Answer\nIt is 4;4\nIt is 5;4\n;4\n")
    code, output, _ = cli("score", "rows.csv")
    assert (code, [json.loads(line)["reward"] for line in output.splitlines()]) == (0, [1, 0, 0])

    name = reward_in(tmp_path, "def score(solution_str): return 7 / len(solution_str)")
    code, output, error = cli("score", "rows.csv", f"reward.fn={name}")
    assert (code, [json.loads(line)["reward"] for line in output.splitlines()]) == (1, [1, 1, None])
    assert "ZeroDivisionError" in error


def test_any_number_and_any_name_can_be_recorded(tmp_path):
    source = "def score(solution_str): return {'score': -10**400, 'a\\ud800': 10**400, 7: 2**70}"
    score = load_reward(settings_of(f"reward.fn={reward_in(tmp_path, source)}"))(RESPONSE)
    assert score == Score(-math.inf, {"a\\ud800": math.inf, "7": 2.0**70})


@pytest.mark.slow
def test_the_score_command_survives_huge_rewards_and_broken_text(cli, tmp_path):
    (tmp_path / "rows.csv").write_text("response,answer\nhuge,4\nhuge,4\nraise,4\n")
    source = (
        "def score(solution_str):\n"
        "    if solution_str == 'raise': raise ValueError('a\\ud800')\n"
        "    return -1.7e308"
    )
    code, output, error = cli("score", "rows.csv", f"reward.fn={reward_in(tmp_path, source)}")
    assert "The mean of 2 rewards is -1.7000e+308." in error
    assert (code, "a\\ud800" in json.loads(output.splitlines()[2])["error"]) == (1, True)


def test_grpo_advantages():
    assert grpo([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)
    assert grpo([0.1] * 3) == [0, 0, 0]
    assert grpo([7]) == [0]
