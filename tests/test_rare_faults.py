"""Rare faults are ridden out at any size, and a run that they do end has saved. No process runs."""

import itertools
import random

import pytest

from asyncrl.records import checkpoints
from asyncrl.wire import messages as m
from asyncrl.wire.status import Phase
from tests.conftest import assert_sound
from tests.support.audit import read_jsonl
from tests.support.simulated.run import ROWS, SimulatedRun

pytestmark = pytest.mark.usefixtures("no_fsync")
FAILURE = (None, "no judge")


def run_of(root, prompts, *settings):
    batch = f"batch={{prompts: {prompts}, samples_per_prompt: 2}}"
    return SimulatedRun(root, [batch, f"rollout.max_running={4 * prompts}", *settings])


def fail_groups(run, is_bad, after_s):
    """The bad groups fail after that long, and all others take one second to score."""
    asked_at = {}

    def score(task):
        waited_s = run.now - asked_at.setdefault(task.group, run.now)
        if is_bad(task.group):
            return FAILURE if waited_s >= after_s else None
        return (run.chance.random(), None) if waited_s >= 1 else None

    run.score = score


def set_aside(run):
    return [row["group"] for row in read_jsonl(run.folder.ledger) if row["fate"] == "set_aside"]


@pytest.mark.parametrize("after_s", [0, 4], ids=["at once", "by timeout"])
def test_a_twentieth_of_512_prompts_may_fail(tmp_path, after_s):
    run = run_of(tmp_path, 512, "run.steps=3")
    bad = set(random.Random(0).sample(range(2000), 100))
    fail_groups(run, bad.__contains__, after_s)
    assert run.run_until() is Phase.FINISHED
    assert_sound(tmp_path, ROWS)
    assert sorted(set_aside(run)) == sorted(group for group in bad if group < run.drawn)


@pytest.mark.parametrize(("prompts", "after_s"), [(2, 0), (32, 4), (512, 0), (512, 4)])
def test_when_all_fail_the_run_saves_within_a_step_and_resumes_once_mended(
    tmp_path, prompts, after_s
):
    run = run_of(tmp_path, prompts, "run.steps=3")
    fail_groups(run, lambda group: group >= prompts, after_s)
    run.run_until(lambda: run.step == 1 or after_s == 0)
    assert run.run_until() is Phase.FAILED
    assert checkpoints.latest_step(run.folder) == run.step
    lost = set_aside(run)
    assert len(lost) <= max(prompts, run.config.faults.max_repeats + 2)
    assert "for reward_error on rollout-0:\nno judge" in run.core.failure

    fail_groups(run, lambda group: False, 0)
    run.start()
    assert_sound(run.finish().folder.root, ROWS)
    assert set_aside(run) == lost, "a failed response of the checkpoint was not scored again"


@pytest.mark.parametrize("prompts", [1, 2, 10, 11, 32, 512, 4096])
def test_the_rate_allows_rare_failures_and_ends_frequent_ones(prompts):
    from asyncrl.queue.failure_rate import FailureRate

    def first_stop(share, max_repeats=5):
        rate, chance = FailureRate(max_repeats, prompts), random.Random(prompts)
        failed = (group for group in range(50_000) if chance.random() < share)
        return next((group + 1 for group in failed if rate.add_failure(group)), None)

    assert first_stop(0.05) is None
    assert first_stop(0.7) is not None
    assert first_stop(1) <= max(5, prompts)
    assert first_stop(1, max_repeats=1) == 1
    assert first_stop(1, max_repeats=4) < first_stop(1) < first_stop(1, max_repeats=6)


def test_the_rate_does_not_depend_on_the_order_of_ending_or_on_skipped_prompts():
    from asyncrl.queue.failure_rate import FailureRate

    for order in itertools.permutations([0, 2, 3, 4]):
        rate = FailureRate(max_repeats=4, prompts=2)
        assert [rate.add_failure(group) for group in order] == [None] * 4
        rate = FailureRate(max_repeats=4, prompts=2)
        rate.leave_out(1)
        assert [rate.add_failure(group) for group in order] == [None, None, None, 4]


def skip_steps(run):
    run.is_skipped = lambda step: step > 2


def filter_all(run):
    run.score = lambda task: (run.chance.random() if task.group < 6 else 0.0, None)


def fail_evaluations(run):
    run.score = lambda task: FAILURE if task.group is None and task.deadline else (1.0, None)


def fail_the_advantage(run):
    run.score = lambda task: (0.5 if task.group < 6 else 13.0, None)


@pytest.mark.parametrize(
    ("mishap", "setting", "said"),
    [
        (skip_steps, "faults.max_repeats=3", "not finite in 3 steps"),
        (filter_all, "filter.keep=varied", "kept none"),
        (fail_evaluations, "eval.every_steps=2", "could be scored"),
        (fail_the_advantage, "algo.advantage={}:advantage", "unlucky"),
    ],
)
def test_every_fatal_count_saves_the_last_step(tmp_path, mishap, setting, said):
    (file := tmp_path / "own.py").write_text(
        "def advantage(rewards, lengths):\n    assert 13 not in rewards, 'unlucky'\n"
        "    return rewards\n"
    )
    run = SimulatedRun(tmp_path / "run", ["run.steps=50", setting.format(file)])
    mishap(run)
    assert run.run_until() is Phase.FAILED
    assert said in run.core.failure
    assert checkpoints.latest_step(run.folder) == run.step > 0


@pytest.mark.parametrize("huge", [-1.7e308, 1.7e308, 1e39])
def test_a_reward_too_large_to_compute_with_is_set_aside(tmp_path, huge):
    run = SimulatedRun(tmp_path, ["run.steps=3", "eval.every_steps=3"])

    def score(task):
        is_bad = task.group == 1 or (task.group is None and task.prompt.row > 0)
        return huge if is_bad else 0.5, None, {"part": huge}

    run.score = score
    try:
        phase = run.run_until()
    except (OverflowError, ValueError) as crash:
        phase = crash
    assert phase is Phase.FINISHED
    assert set_aside(run) == [1]
    assert [row["reward/mean"] for row in read_jsonl(run.folder.evals)] == [0.5, 0.5]


def test_a_replica_is_told_of_a_revoked_lease_before_it_gets_another(tmp_path):
    run = SimulatedRun(tmp_path, [])
    run.run_until(lambda: run.core.scheduler.leases)
    lease, (peer,) = next(iter(run.core.scheduler.leases)), run.replicas()
    after_a_gap = m.Chunk(lease, 5, 0, bytes(4), bytes(4), None)
    sent = run.core.advance([(peer, m.Chunks([after_a_gap]))], run.now).messages
    assert sent[0] == (peer, m.Cancel(lease))
    assert isinstance(sent[1][1], m.Sample)


def test_evaluation_moves_off_a_replica_that_is_given_up(tmp_path):
    run = SimulatedRun(tmp_path, ["run.steps=8", "eval.every_steps=2", "rollout.replicas=3"])
    run.run_until(lambda: run.step == 1)
    run.give_up_replica(2)
    run.run_until(lambda: len(checkpoints.scores_by_version(run.folder)) == 2)
    assert run.step < 6, "the evaluation waited for the replica"
    assert_sound(run.finish().folder.root, ROWS)
