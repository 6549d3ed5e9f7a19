import json
from contextlib import closing

import pytest

from asyncrl import ConfigError
from asyncrl.algo.advantages import grpo
from asyncrl.config.schema import RewardSettings
from asyncrl.rewards.load import load_reward
from asyncrl.rewards.math_answer import compute_score
from asyncrl.rewards.pool import RewardPool, Score

REFERENCE = {"data_source": "sums", "ground_truth": "3", "extra_info": {"weight": 2}}


@pytest.mark.parametrize(
    ("response", "reference", "score"),
    [
        ("23 + 45 = 68.", "68", 1),
        ("68 is wrong, it is 67", "68", 0),
        ("It is 168", "68", 0),
        ("no idea", "68", 0),
        ("", "0", 0),
        ("She pays $1,234.50 in all", "Add them.\n#### 1234.5", 1),
        ("#### 72\nThat took 3 steps", "48 + 24 = 72\n#### 72", 1),
        ("#### 71\nor 72", "72", 0),
        ("#### 1. Add up\nSo 72", "72", 1),
        ("So \\boxed{72}, in 3 steps", 72.0, 1),
        ("\\boxed{1} no, \\boxed{\\frac{1}{2}}", "0.5", 1),
        ("\\boxed{\\sqrt{8}}", "2\\sqrt{2}", 1),
        ("\\boxed{x + 1}", "x + 2", 0),
        ("The answer is $\\frac{1}{2}$", "0.5", 1),
        ("The answer is $\\frac{1}{2}$", "2", 0),
        ("It falls to -5", "-5", 1),
        ("10-5", "-5", 0),
        ("3/0", "3", 0),
        ("4", ["3", "4"], 1),
    ],
)
def test_math(response, reference, score):
    assert compute_score(response, reference) == score


def reward_in(tmp_path, source):
    (tmp_path / "reward.py").write_text(source)
    return f"{tmp_path / 'reward.py'}:score"


@pytest.mark.parametrize(
    "source",
    [
        "def score(data_source, solution_str, ground_truth, extra_info=None):\n"
        "    return (data_source == 'sums') * (solution_str == ground_truth) * extra_info['weight']",
        "def score(solution_str, ground_truth, method='strict'): return {'score': 2, 'acc': 1}",
        "async def score(**row): return row['extra_info']['weight']",
    ],
)
def test_a_function_written_for_verl(tmp_path, source):
    assert load_reward(reward_in(tmp_path, source))("3", REFERENCE) == 2


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def score(response, answer): ...", "must take"),
        ("def other(solution_str): ...", "has no function score"),
        ("import absent_package", "No module named 'absent_package'"),
    ],
)
def test_a_bad_function(tmp_path, source, message):
    with pytest.raises(ConfigError, match=message):
        load_reward(reward_in(tmp_path, source))


def test_the_pool_outlives_calls_that_hang_crash_or_raise(tmp_path):
    source = (
        "import os, time\n"
        "calls = []\n"
        "def score(solution_str):\n"
        "    calls.append(solution_str)\n"
        "    if solution_str == 'hang': time.sleep(600)\n"
        "    if solution_str == 'crash': os._exit(1)\n"
        "    if solution_str == 'once' and calls.count('once') == 1: raise OSError\n"
        "    return None if solution_str == 'none' else 1\n"
    )
    settings = RewardSettings(fn=reward_in(tmp_path, source), timeout_s=1)
    with closing(RewardPool(settings, start_s=120)) as pool:
        responses = ["hang", "crash", "none", "once", "fine"]
        futures = [pool.submit(response, json.dumps(REFERENCE)) for response in responses]
        hang, crash, none, once, fine = (future.result(120) for future in futures)
    assert "reward.timeout_s=1" in hang.error
    assert "died" in crash.error
    assert "returned None" in none.error
    assert once == fine == Score(reward=1.0)


def test_grpo_advantages():
    assert grpo([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-5)
    assert grpo([0.1] * 3) == [0, 0, 0]
    assert grpo([7]) == [0]
