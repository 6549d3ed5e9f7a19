"""These tests exercise the pool that runs rewards and tools."""

from contextlib import closing

import pytest

from asyncrl import load_config
from asyncrl.tasks.rewards.load import reward_pool
from asyncrl.tasks.rewards.response import Response
from tests.test_rewards import REFERENCE, reward_in

SOURCE = """
import multiprocessing, os, time
calls = []
def score(solution_str):
    calls.append(solution_str)
    if solution_str == 'hang': time.sleep(600)
    if solution_str == 'crash': os._exit(1)
    if solution_str == 'once' and calls.count('once') == 1: raise OSError
    if solution_str == 'child':
        with multiprocessing.Pool(1) as pool: return pool.apply(score, ['fine'])
    return 1
"""


@pytest.fixture
def open_pool(tmp_path):
    def open_pool(*overrides):
        config = load_config(None, [f"reward.fn={reward_in(tmp_path, SOURCE)}", *overrides])
        return closing(reward_pool(config.reward, start_s=120))

    return open_pool


def submit(pool, text, group=None):
    return pool.submit(Response(text, REFERENCE), group)


def test_an_error_is_tried_again_and_a_crash_is_survived(open_pool):
    with open_pool("reward.max_workers=1") as pool:
        once, crash, fine = (submit(pool, text).result(120) for text in ("once", "crash", "fine"))
    assert (once.value.reward, once.retries) == (1, 1)
    assert (crash.value, "died" in crash.error) == (None, True)
    assert (fine.value.reward, fine.retries) == (1, 0)


def test_a_reward_can_start_processes(open_pool):
    with open_pool() as pool:
        assert submit(pool, "child").result(120).value.reward == 1


def test_more_calls_that_never_end_than_workers(open_pool):
    with open_pool("reward.max_workers=2", "reward.timeout_s=0.5", "reward.retries=0") as pool:
        hung = [submit(pool, "hang") for _ in range(5)]
        assert submit(pool, "fine").result(120).value.reward == 1
        assert all("reward.timeout_s=0.5" in future.result(120).error for future in hung)


def test_a_slow_group_holds_up_no_other(open_pool):
    with open_pool("reward.max_workers=4", "reward.timeout_s=600") as pool:
        slow = [submit(pool, "hang", group=0) for _ in range(8)]
        for group in range(1, 20):
            assert submit(pool, "fine", group).result(120).value.reward == 1
        assert not any(future.done() for future in slow)


def test_a_group_that_has_failed_is_not_scored_further(open_pool):
    with open_pool("reward.max_workers=1", "reward.retries=0") as pool:
        futures = [submit(pool, text, group=0) for text in ("crash", "hang", "hang")]
        assert all("died" in future.result(120).error for future in futures)
