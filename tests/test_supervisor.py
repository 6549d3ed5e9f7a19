"""The supervisor's decisions, among made-up roles and on a made-up clock."""

import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace as replace_field

from asyncrl import load_config
from asyncrl.config.schema import Mode
from asyncrl.launch import orders
from asyncrl.launch.fleet import Fleet, ProcessState
from asyncrl.launch.host import Host
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.supervisor import Supervisor
from asyncrl.wire import messages as m
from asyncrl.wire.status import Phase, QueueStatus
from tests.support.cluster import wait_until

TICK_S, EXIT_DELAY_S = 0.1, 0.15


class Roles:
    """Carries out the supervisor's orders. A role gets ready at once, and beats with every tick."""

    def __init__(self, *settings, mode=Mode.TRAIN, nodes=1, slow=(), hosts=None):
        config = load_config(None, settings).in_mode(mode)
        self.fleet = Fleet(config.faults, EXIT_DELAY_S)
        self.checkpoint = None
        self.supervisor = Supervisor(
            config, self.fleet, nodes, Path("logs"), lambda: self.checkpoint
        )
        self.status = QueueStatus("address", Phase.TRAINING, 0, {"running": 2}, {}, {})
        self.processes, self.attempts, self.hosts = {}, {}, hosts or {}
        self.slow, self.silent, self.asking_to_stop = set(slow), set(), set()
        self.now, self.progress, self.makes_progress = 0.0, 0, True
        self.orders, self.last_words, self.stuck = [], [], set()
        self._carry_out(self.supervisor.begin())
        self.wait(0.3)

    def wait(self, seconds, stop=False):
        """Return the orders of that time, which ends early if the run does."""
        self.orders = []
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            self.progress += self.makes_progress
            alive = [name for name, x in self.processes.items() if x.exit_code is None]
            beats = [self._beat(name) for name in alive if name not in self.silent]
            self.fleet.observe(self.now, self.processes, beats + self.last_words)
            self.last_words = []
            self._carry_out(self.supervisor.decide(stop))
            if self.supervisor.outcome or self.of(orders.FailRun) or self.of(orders.ExplainStall):
                break
        return self.orders

    def of(self, kind):
        return [order for order in self.orders if isinstance(order, kind)]

    def end(self, name, code=-signal.SIGKILL):
        self.processes[name] = replace(self.processes[name], exit_code=code)

    def fail(self, name, summary, fatal=False):
        self.last_words.append(m.Failed(name, self.attempts[name], summary, fatal))

    def freeze(self, name):
        self.silent.add(name)
        self.processes[name] = replace(self.processes[name], working=False)

    def error_after(self, seconds):
        self.wait(seconds)
        (failure,) = self.of(orders.FailRun)
        return failure.error

    def _beat(self, name):
        status = self.status if name == "queue" else None
        progress = 0 if name in self.stuck else self.progress
        state = (name not in self.slow, progress, "working", name in self.asking_to_stop)
        return m.Heartbeat(name, self.attempts[name], *state, status, has_work=name in self.stuck)

    def _carry_out(self, decided):
        self.orders += decided
        for order in decided:
            assert self.supervisor.queue or not isinstance(order, orders.TellQueue)
            for role in order.roles if isinstance(order, orders.StartRoles) else []:
                assert role.name not in self.processes
                assert role.attempt > self.attempts.get(role.name, -1)
                self.attempts[role.name] = role.attempt
                self.processes[role.name] = ProcessState(self.hosts.get(role.name, "here"), pid=1)
            for name in order.names if isinstance(order, orders.KillRoles) else []:
                del self.processes[name]
                self.silent.discard(name)
                self.stuck.discard(name)


def test_the_other_roles_start_once_the_queue_is_ready():
    roles = Roles("learner.pipeline_parallel=2", nodes=2, slow=["queue"])
    assert list(roles.processes) == ["queue"]
    roles.slow.clear()
    roles.wait(1)
    assert list(roles.processes)[1:] == ["learner-0", "learner-1", "rollout-0", "rollout-0-node-1"]


def test_an_evaluation_starts_no_learner():
    assert list(Roles(mode=Mode.EVALUATE).processes) == ["queue", "weights", "rollout-0"]


def test_a_dead_replica_is_replaced_alone_on_all_of_its_nodes():
    roles = Roles("rollout.replicas=2", nodes=2)
    roles.end("rollout-1-node-1")
    roles.wait(1)
    assert roles.of(orders.TellQueue) == [(m.Evict("rollout-1", 0),)]
    assert roles.of(orders.KillRoles) == [(["rollout-1", "rollout-1-node-1"],)]
    assert [name for name, attempt in roles.attempts.items() if attempt] == [
        "rollout-1",
        "rollout-1-node-1",
    ]
    assert roles.supervisor.restarts == 1


def test_the_replicas_of_a_node_that_went_quiet_are_one_fault():
    roles = Roles("rollout.replicas=3", hosts={"rollout-1": "there", "rollout-2": "there"})
    roles.freeze("rollout-1")
    roles.wait(5)
    roles.freeze("rollout-2")
    roles.wait(60)
    assert sorted(roles.of(orders.KillRoles)) == [(["rollout-1"],), (["rollout-2"],)]
    assert roles.supervisor.restarts == 1


@pytest.mark.parametrize("name", ["queue", "learner-0"])
def test_a_dead_queue_or_rank_takes_the_run_back_to_its_checkpoint(name):
    roles = Roles()
    roles.checkpoint, roles.status = 4, replace_field(roles.status, step=7)
    roles.wait(0.1)
    roles.end(name)
    roles.wait(1)
    error = f"{name} was killed by SIGKILL."
    assert roles.of(orders.RecordRestart) == [(7, name, error)]
    assert roles.of(orders.Say) == [(f"{error}\nRestart 1 of 5: the run goes back to step 4.",)]
    assert roles.attempts == {"queue": 1, "learner-0": 1, "rollout-0": 1}
    assert roles.supervisor.resume_step == 4


def test_without_restarts_a_dead_rank_ends_the_run_and_is_named_not_its_echo():
    roles = Roles("learner.pipeline_parallel=2", "faults.max_restarts=0")
    roles.fail("learner-0", "Connection closed by peer")
    assert roles.wait(0.1) == []
    roles.end("learner-1")  # the launcher hears of this later
    assert roles.error_after(1) == (
        "learner-1 was killed by SIGKILL.\nIts log is logs/learner-1.log\n"
        "faults.max_restarts=0 is used up."
    )


def test_when_restarts_are_used_up_the_first_and_the_last_error_are_named():
    roles = Roles("faults.max_restarts=1")
    roles.fail("rollout-0", "out of memory")
    roles.wait(1)
    roles.end("rollout-0", code=3)
    error = roles.error_after(1)
    assert error.startswith("The first error: rollout-0 failed: out of memory")
    assert "The last: rollout-0 exited with code 3." in error


@pytest.mark.parametrize(("fatal", "slow"), [(True, []), (False, ["rollout-0"])])
def test_a_fatal_error_and_one_at_the_first_start_get_no_restart(fatal, slow):
    roles = Roles(slow=slow)
    roles.fail("rollout-0", "ZeroDivisionError", fatal)
    assert roles.error_after(1).startswith("rollout-0 failed: ZeroDivisionError")
    assert roles.supervisor.restarts == 0


def test_a_rank_that_never_joins_is_named():
    settings = ["learner.pipeline_parallel=2", "faults={frozen_s: 3, max_restarts: 0}"]
    roles = Roles(*settings, slow=["learner-0", "learner-1"])
    roles.silent.add("learner-1")  # as in a long import
    assert roles.wait(10) == []
    roles.freeze("learner-1")
    assert roles.error_after(3.5).startswith("learner-1 is frozen: no heartbeat for 3 s")


def test_a_stopped_process_does_not_count_as_working():
    host = Host(janitor=None)
    process = host._processes["spin"] = subprocess.Popen([sys.executable, "-S", "-c", "while 1: 0"])
    try:
        wait_until(lambda: host.state("spin").working)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: not host.state("spin").working)
        assert host.state("spin").exit_code is None
    finally:
        process.kill()
        process.wait()


def test_a_slow_start_is_no_stall_but_has_a_deadline_of_its_own():
    roles = Roles("faults={stall_s: 2, start_s: 20}", slow=["learner-0"])
    roles.makes_progress = False
    assert roles.wait(15) == []
    assert roles.error_after(6).startswith("learner-0 was not ready within faults.start_s=20")


def test_no_progress_is_a_stall():
    roles = Roles("faults.stall_s=2")
    assert roles.wait(5) == []
    roles.makes_progress = False
    assert roles.wait(1.9) == []
    assert roles.wait(0.3) == [orders.ExplainStall({"running": 2})]


def test_the_silence_while_the_driver_was_frozen_is_no_fault():
    roles = Roles("faults.stall_s=2")
    roles.now += 3600
    roles.silent, roles.makes_progress = set(roles.processes), False
    assert roles.wait(1) == []


@pytest.mark.parametrize(
    ("phase", "outcome"), [(Phase.STOPPED, "stopped"), (Phase.FINISHED, "finished")]
)
def test_a_stop_waits_for_the_queue_and_needs_no_replica(phase, outcome):
    roles = Roles()
    roles.asking_to_stop.add("learner-0")
    roles.wait(1)
    assert roles.of(orders.TellQueue) == [(m.Halt(),)]
    roles.end("rollout-0")
    roles.status = replace_field(roles.status, phase=phase)
    assert roles.wait(1) == [orders.KillRoles(["rollout-0"])]
    assert roles.supervisor.outcome is None
    roles.end("queue", code=0)
    roles.wait(1)
    assert (roles.supervisor.outcome, roles.supervisor.restarts) == (outcome, 0)


def test_a_stop_before_the_queue_is_ready_ends_at_once():
    roles = Roles(slow=["queue"])
    roles.wait(0.1, stop=True)
    assert (roles.supervisor.outcome, roles.of(orders.TellQueue)) == ("stopped", [])


def test_a_rank_that_dies_during_a_stop_fails_the_run():
    roles = Roles()
    roles.wait(0.1, stop=True)
    roles.end("learner-0")
    assert roles.error_after(1).startswith("The run could not checkpoint as it stopped")


def test_a_stop_just_after_a_crash_is_a_stop():
    roles = Roles()
    roles.end("learner-0")
    roles.wait(0.1)
    roles.wait(0.1, stop=True)
    roles.slow.add("queue")
    roles.wait(1)
    assert (roles.supervisor.outcome, roles.of(orders.FailRun)) == ("stopped", [])


def test_a_change_is_not_sent_to_a_queue_that_is_being_replaced():
    roles = Roles("faults.frozen_s=1")
    roles.freeze("queue")
    for lr in range(20):
        roles.supervisor.retune(replace_field(roles.supervisor.wanted, lr=lr))
        roles.wait(0.1)
    assert roles.supervisor.restarts == 1


def test_local_replicas_that_are_added_divide_the_cores_among_all(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(16))
    threads = []
    monkeypatch.setattr(
        Host, "start", lambda _, __, given: threads.append(given["OMP_NUM_THREADS"])
    )
    launcher = LocalLauncher(load_config(None, ["run.device=cpu"]).freeze(), janitor=None)
    for replicas in (1, 7):
        launcher.reserve(replicas)
        launcher.start(SimpleNamespace(kind="rollout", index=replicas - 1))
    assert threads == ["8", "2"]


def test_replicas_are_added_at_once_and_removed_when_drained():
    roles = Roles()
    three = replace_field(roles.supervisor.wanted, replicas=3)
    roles.supervisor.retune(three)
    roles.wait(1)
    assert roles.of(orders.TellQueue) == [(m.Retune(three),)]
    assert list(roles.fleet.replicas()) == [0, 1, 2]

    roles.supervisor.retune(replace_field(three, replicas=1))
    roles.wait(1)
    assert roles.of(orders.KillRoles) == []
    roles.status = replace_field(roles.status, evicted={"rollout-2": roles.attempts["rollout-2"]})
    roles.wait(1)
    assert (list(roles.fleet.replicas()), roles.of(orders.ReserveReplicas)) == ([0, 1], [(2,)])
    assert roles.supervisor.restarts == 0
