"""The supervisor forgives restarts, gives up bad replicas, and saves before it fails a run."""

import pytest
from msgspec.structs import replace

from asyncrl.launch import orders
from asyncrl.wire import messages as m
from asyncrl.wire.status import Phase
from tests.test_supervisor import Roles

HALT = orders.TellQueue(m.Halt())


def train(roles, steps, seconds):
    roles.status = replace(roles.status, step=roles.status.step + steps)
    return roles.wait(seconds)


def crash(roles, name):
    roles.end(name)
    return roles.wait(1)


def said(roles):
    return "\n".join(order.text for order in roles.of(orders.Say))


def save_and_end(roles):
    """Play the queue's part in a stop, and return the error that ends the run."""
    roles.checkpoint, roles.status = roles.status.step, replace(roles.status, phase=Phase.STOPPED)
    roles.end("queue", code=0)
    return roles.error_after(1)


@pytest.mark.parametrize("name", ["learner-0", "rollout-0"])
def test_restarts_are_forgiven_after_steady_progress(name):
    roles = Roles("faults.stall_s=5")
    for _ in range(20):
        train(roles, steps=10, seconds=6)
        crash(roles, name)
        assert roles.of(orders.FailRun) == []
        assert "Restart 1 of 5" in said(roles)
    assert roles.supervisor.restarts == 20


@pytest.mark.parametrize(("steps", "seconds"), [(0, 6), (100, 0.5)])
def test_neither_time_nor_steps_alone_forgive_a_restart(steps, seconds):
    roles = Roles("faults={stall_s: 5, max_restarts: 1}")
    crash(roles, "learner-0")
    train(roles, steps, seconds)
    crash(roles, "learner-0")
    assert "max_restarts=1 is used up" in roles.of(orders.FailRun)[0].error


def test_a_crash_that_always_comes_at_the_same_step_is_not_forgiven():
    roles = Roles("faults={stall_s: 5, max_restarts: 2}")
    for _ in range(3):
        assert roles.of(orders.FailRun) == []
        train(roles, steps=50, seconds=6)
        roles.end("learner-0")
        roles.status = replace(roles.status, step=0)
        roles.wait(1)
    assert roles.of(orders.FailRun)


def test_each_of_many_replicas_may_fail_once():
    roles = Roles("rollout.replicas=16")
    for number in range(16):
        crash(roles, f"rollout-{number}")
        assert "Restart 1 of 5" in said(roles)


def test_a_replica_that_keeps_failing_is_given_up_while_others_remain():
    roles = Roles("rollout.replicas=2", "faults.max_restarts=2")
    for _ in range(3):
        crash(roles, "rollout-1")
    assert roles.of(orders.FailRun) == []
    assert "rollout-1 is given up. The run goes on with 1 of 2 replicas." in said(roles)
    told = orders.TellQueue(m.Retune(roles.supervisor.wanted, given_up=[1]))
    assert told in roles.orders
    assert told in crash(roles, "queue"), "a new queue must be told too"
    assert list(roles.fleet.replicas()) == [0]

    train(roles, steps=1, seconds=1)
    for _ in range(3):
        crash(roles, "rollout-0")
    assert HALT in roles.orders
    assert save_and_end(roles).endswith("used up.\nThe run is saved at step 1, and can be resumed.")


def test_a_replica_that_cannot_come_back_is_given_up_until_the_user_resizes():
    roles = Roles("rollout.replicas=2", "faults.start_s=5")
    roles.slow.add("rollout-0")
    crash(roles, "rollout-0")
    roles.wait(6)
    assert roles.supervisor.given_up == [0]
    roles.supervisor.retune(replace(roles.supervisor.wanted, replicas=1))
    roles.wait(1)
    assert 0 in roles.fleet.replicas()


def test_without_restarts_no_replica_is_given_up():
    roles = Roles("rollout.replicas=2", "faults.max_restarts=0")
    roles.end("rollout-1")
    assert "max_restarts=0 is used up" in roles.error_after(1)


@pytest.mark.parametrize("others_progress", [True, False])
def test_a_replica_that_has_work_and_makes_no_progress_is_restarted(others_progress):
    roles = Roles("faults.stall_s=2")
    roles.makes_progress = others_progress
    roles.stuck.add("rollout-0")
    assert roles.wait(1.9) == []
    roles.wait(1)
    assert roles.of(orders.ExplainStall) == []
    assert roles.of(orders.KillRoles) == [(["rollout-0"],)]
    assert isinstance(roles.orders[0], orders.SaveStacks)
    assert "rollout-0 made no progress for faults.stall_s=2" in said(roles)


def test_a_fatal_error_of_a_replica_ends_the_run_after_a_save():
    roles = Roles("rollout.replicas=2")
    train(roles, steps=3, seconds=1)
    roles.fail("rollout-0", "/dev/shm is full", fatal=True)
    assert HALT in roles.wait(1)
    assert (roles.of(orders.FailRun), roles.supervisor.outcome) == ([], None)
    assert save_and_end(roles).startswith("rollout-0 failed: /dev/shm is full")


def stalled():
    roles = Roles("faults={stall_s: 60, frozen_s: 5}")
    train(roles, steps=3, seconds=1)
    roles.makes_progress = False
    roles.wait(61)
    assert roles.of(orders.ExplainStall)
    assert HALT in roles.supervisor.fail("It stalled.")
    return roles


def test_after_a_stall_a_slow_save_is_waited_for():
    roles = stalled()
    assert roles.wait(4) == []
    for _ in range(3):
        roles.progress += 1
        assert roles.wait(50) == []
    assert save_and_end(roles) == "It stalled.\nThe run is saved at step 3, and can be resumed."


def test_after_a_stall_a_learner_that_cannot_save_is_not_waited_for_long():
    assert stalled().error_after(6).startswith("It stalled.\nThe run could not save: queue is")
    roles = stalled()
    roles.end("learner-0")
    assert "could not save: learner-0 was killed" in roles.error_after(1)


@pytest.mark.parametrize("last_words", [r"5 groups failed.\x1b", "The disk is full."])
def test_a_fault_that_the_queue_only_counted_is_not_blamed_on_it(last_words):
    roles = Roles()
    roles.status = replace(roles.status, phase=Phase.STOPPING, failure="5 groups failed.\x1b")
    roles.wait(1)
    roles.fail("queue", last_words, fatal=True)
    error = roles.error_after(1)
    assert error.startswith("5 groups failed.")
    assert ("could not save: queue failed" in error) == (last_words == "The disk is full.")


@pytest.mark.parametrize("phase", [Phase.STOPPING, Phase.FAILED])
def test_a_failed_run_announces_a_checkpoint_only_if_one_is_still_to_come(phase):
    roles = Roles()
    roles.status = replace(roles.status, phase=phase, failure="5 groups failed.")
    roles.wait(1)
    assert ("saves a checkpoint" in said(roles)) == (phase is Phase.STOPPING)
