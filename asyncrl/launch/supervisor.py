"""The driver's decisions: which roles to start, what to restart, and when the run is over.

The supervisor reads a `Fleet` and returns orders, which `driver.py` carries out. It touches no
process, socket or clock itself.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Literal

from asyncrl.config import Config
from asyncrl.config.distillation import teacher_servers
from asyncrl.config.live import LiveSettings
from asyncrl.config.schema import Mode
from asyncrl.launch import orders
from asyncrl.launch.fleet import Fault, Fleet, RoleId
from asyncrl.launch.orders import Order
from asyncrl.launch.restarts import RestartBudget
from asyncrl.records.terminal import as_text
from asyncrl.wire import messages as m
from asyncrl.wire.status import Phase, QueueStatus, role_name

SAVING_FIRST = "The run has failed, and saves a checkpoint before it ends."
RESTART_ALONE = ("rollout", "teacher")  # A checkpoint needs no role of these kinds.


class Supervisor:
    """The supervisor keeps a run's roles alive, as far as `faults.max_restarts` allows."""

    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        nodes_per_replica: int,
        logs: Path,  # this folder is only named in messages
        latest_checkpoint: Callable[[], int | None],
    ) -> None:
        self.config, self.fleet = config, fleet
        self.wanted = LiveSettings.of(config)
        self.reserved = self.wanted.replicas
        self.resume_step: int | None = None
        self.restarts = 0
        self.given_up: list[int] = []  # the replicas that will not be started again
        self.stopping = False
        self.failure: str | None = None  # the error that ends the run, once it has saved
        self.queue: QueueStatus | None = None  # None until the queue that runs now is ready
        self._nodes_per_replica = nodes_per_replica
        self._logs = logs
        self._latest_checkpoint = latest_checkpoint
        self._attempt = 0
        self._must_stop = False
        self._queue_was_told = m.Retune(self.wanted)
        self._queue_at_start: QueueStatus | None = None
        self._budget = RestartBudget(config.faults)
        self._orders: list[Order] = []

    @property
    def step(self) -> int:
        """The last step that the run has made."""
        return self.queue.step if self.queue else self.resume_step or 0

    @property
    def outcome(self) -> Literal["finished", "stopped"] | None:
        """How the run has ended, or None while it goes on. A failure ends in `FailRun`."""
        if self.failure is not None:
            return None
        queue = self.fleet.roles["queue"]
        if queue.process.exit_code == 0:
            status = queue.beat and queue.beat.status
            stop_came_too_late = status and status.phase is Phase.FINISHED
            return "stopped" if self.stopping and not stop_came_too_late else "finished"
        return "stopped" if self.stopping and self.queue is None else None  # nothing has run yet

    def begin(self) -> list[Order]:
        self._orders = [orders.ReserveReplicas(self.reserved)]
        self._start_queue()
        return self._orders

    def end(self) -> None:
        """Keep the queue's last status, and forget all roles. The caller ends their processes."""
        if (queue := self.fleet.roles.get("queue")) and queue.beat:
            self.queue = queue.beat.status
        self.fleet.remove(list(self.fleet.roles))

    def retune(self, wanted: LiveSettings) -> None:
        """Take note of a user's change. The caller has reserved devices for any new replicas."""
        if wanted.replicas != self.wanted.replicas:
            self._attempt += 1  # so that a new replica that fails is no mistake in the first set-up
            self.given_up = []
        self.wanted, self.reserved = wanted, max(self.reserved, wanted.replicas)

    def decide(self, is_asked_to_stop: bool = False) -> list[Order]:
        """Act on what the fleet has observed since the last call."""
        self._orders = []
        self._follow_queue()
        self._budget.note_progress(self.fleet.now, self.step)
        roles = self.fleet.roles.values()
        self._must_stop |= is_asked_to_stop or any(x.beat and x.beat.wants_stop for x in roles)
        # Without its queue or a rank, the run cannot save. It is restarted first, and then stops.
        can_save = not any(x.is_broken and x.id.kind not in RESTART_ALONE for x in roles)
        if self._must_stop and can_save and not self.stopping:
            self._stop()
        # A broken role is named as a fault only after a delay, in which nothing may replace it.
        if self.failure is not None and self._has_queue_ended_well():
            self._orders.append(orders.FailRun(self.failure + self._what_is_saved()))
        elif fault := self.fleet.first_fault():
            self._recover(fault)
        elif self.queue is not None and not self.fleet.has_broken_role:
            if not self.stopping:
                self._pass_on_changes()
                self._match_replicas(self.queue)
            if self.fleet.is_stalled():
                self._stall(self.queue)
        return self._orders

    def fail(self, error: str) -> list[Order]:
        """End the run for a stall or for an error in the driver, saving first if it can."""
        self._orders = []
        self._fail(error)
        return self._orders

    def _start_queue(self) -> None:
        """The queue takes the folder back to the checkpoint, and the others follow once it's up."""
        self.resume_step, self.queue = self._latest_checkpoint(), None
        self._queue_was_told = m.Retune(self.wanted)  # the queue starts with the present settings
        self._start("queue", 0)

    def _follow_queue(self) -> None:
        beat, was_up = self.fleet.roles["queue"].beat, self.queue is not None
        self.queue = beat.status if beat and beat.ready else None
        if self.queue and self.queue.failure and self.failure is None:
            self.failure, self.stopping = self.queue.failure, True  # the queue has told the learner
            if self.queue.phase is Phase.STOPPING:
                self._orders.append(orders.Say(SAVING_FIRST))
        if self.queue is None or was_up:
            return
        self._queue_at_start = self.queue
        if self.config.mode is Mode.EVALUATE:
            self._start("weights", 0)
        for rank in range(self.config.learner_ranks):
            self._start("learner", rank)
        for number in range(len(teacher_servers(self.config))):
            self._start("teacher", number)

    def _start(self, kind: str, number: int) -> None:
        nodes = self._nodes_per_replica if kind == "rollout" else 1
        roles = [RoleId(kind, number, self._attempt, node) for node in range(nodes)]
        for role in roles:
            self.fleet.add(role)
        self._orders.append(orders.StartRoles(roles))

    def _kill(self, names: list[str]) -> None:
        self.fleet.remove(names)
        self._orders.append(orders.KillRoles(names))

    def _stop(self) -> None:
        self.stopping = True
        self._orders.append(
            orders.Say("Stopping: saving a checkpoint. Ctrl-C again exits at once.")
        )
        if self.queue is not None:
            self._orders.append(orders.TellQueue(m.Halt()))

    def _pass_on_changes(self) -> None:
        if self._queue_was_told != (message := m.Retune(self.wanted, self.given_up)):
            self._queue_was_told = message
            self._orders.append(orders.TellQueue(message))

    def _match_replicas(self, queue: QueueStatus) -> None:
        """End the replicas that the queue has drained, and start those that are missing."""
        for number, names in self.fleet.replicas().items():
            leader = self.fleet.roles[names[0]]
            is_drained = queue.evicted.get(names[0], -1) >= leader.id.attempt
            if is_drained or (number >= self.wanted.replicas and not leader.ready):
                self._evict(number)
        running = self.fleet.replicas()
        for number in range(self.wanted.replicas):
            if number not in running and number not in self.given_up:
                self._start("rollout", number)
        in_use = max(self.wanted.replicas, max(self.fleet.replicas(), default=-1) + 1)
        if in_use < self.reserved:
            self.reserved = in_use
            self._orders.append(orders.ReserveReplicas(in_use))

    def _evict(self, replica: int) -> None:
        names = self.fleet.replicas()[replica]
        attempt = self.fleet.roles[names[0]].id.attempt
        self._orders.append(orders.TellQueue(m.Evict(names[0], attempt)))
        self._kill(names)
        self._attempt += 1

    def _recover(self, fault: Fault) -> None:
        role = fault.role.id
        replica = role.number if role.kind == "rollout" else None
        if self.stopping and replica is not None:
            self._kill(self.fleet.replicas()[replica])  # saving needs no replica
            return
        if self.stopping and role.kind == "teacher":
            self._kill([role.name])
            return
        error = f"{role.name} {fault.reason}"
        if fault.is_stuck:
            self._orders.append(orders.SaveStacks(self._logs / "stall.txt"))
            error += f"\nEvery thread's stack is in {self._logs / 'stall.txt'}"
        with_log = f"{error}\nIts log is {self._logs / role.name}.log"
        team = role_name(role.kind, role.number) if role.kind in RESTART_ALONE else None
        earlier = self._budget.errors_of(team)
        if not (fault.fatal or self.stopping) and len(earlier) < self.config.faults.max_restarts:
            self._budget.spend(team, with_log)
            self._restart(fault, error, count=len(earlier) + 1)
        elif replica is not None and self._can_do_without(fault):
            self._give_up(replica, with_log)
        elif replica is not None:
            self._evict(replica)
            self._fail(self._why_no_restart(fault, with_log, earlier))
        elif role.kind == "teacher":
            self._kill([role.name])
            self._fail(self._why_no_restart(fault, with_log, earlier))
        else:
            self._fail(self._why_no_restart(fault, with_log, earlier), can_save=False)

    def _restart(self, fault: Fault, error: str, count: int) -> None:
        role = fault.role.id
        self.restarts += 1
        self._attempt += 1
        self._orders.append(orders.RecordRestart(self.step, role.name, error))
        if role.kind == "rollout" and self.queue is not None:
            for number in self.fleet.replicas_lost_with(fault.role):
                self._evict(number)
            self._match_replicas(self.queue)
            result = "its responses go on from their last chunks"
        elif role.kind == "teacher":
            self._kill([role.name])
            self._start("teacher", role.number)
            result = "the responses that it owes wait for it"
        else:
            self._kill(list(self.fleet.roles))
            self._start_queue()
            result = f"the run goes back to step {self.step}"
        allowed = self.config.faults.max_restarts
        self._orders.append(orders.Say(f"{error}\nRestart {count} of {allowed}: {result}."))

    def _can_do_without(self, fault: Fault) -> bool:
        """Say whether a replica's fault may be its own, and other replicas remain."""
        role = fault.role
        # Any other fatal fault is a mistake in the settings, which every replica would run into.
        cannot_come_back = role.id.attempt > 0 and not role.ready
        others = set(range(self.wanted.replicas)) - {role.id.number, *self.given_up}
        may_go_on = self.config.faults.max_restarts > 0 and (cannot_come_back or not fault.fatal)
        return may_go_on and bool(others)

    def _give_up(self, replica: int, error: str) -> None:
        self._evict(replica)
        self.given_up = [*self.given_up, replica]
        left = len(set(range(self.wanted.replicas)) - set(self.given_up))
        result = f"The run goes on with {left} of {self.wanted.replicas} replicas."
        self._orders.append(orders.Say(f"{error}\nrollout-{replica} is given up. {result}"))

    def _why_no_restart(self, fault: Fault, error: str, earlier: list[str]) -> str:
        if fault.fatal or self.failure is not None:
            return error
        if self.stopping:
            return f"The run could not checkpoint as it stopped, because {error}"
        first = f"The first error: {earlier[0]}\nThe last: " if earlier else ""
        return f"{first}{error}\nfaults.max_restarts={len(earlier)} is used up."

    def _stall(self, queue: QueueStatus) -> None:
        if self.failure is None:
            self._orders.append(orders.ExplainStall(queue.groups))
        else:
            savers = [x for x in self.fleet.roles.values() if x.id.kind not in RESTART_ALONE]
            self._fail(", and ".join(f"{x.id.name} is {x.doing}" for x in savers[:2]) + ".")

    def _fail(self, error: str, can_save: bool = True) -> None:
        if self.failure is not None:
            self._orders.append(orders.FailRun(f"{self.failure}\nThe run could not save: {error}"))
        elif can_save and not self.stopping and self._has_unsaved_work():
            self.stopping = True
            self.fleet.expect_progress_soon()
            self._orders += [orders.Say(SAVING_FIRST), orders.TellQueue(m.Halt())]
        else:
            self._orders.append(orders.FailRun(error))
        self.failure = self.failure or error

    def _has_unsaved_work(self) -> bool:
        """A run that fails before it has done anything leaves no checkpoint to tie its settings."""
        now, at_start = self.queue, self._queue_at_start
        if now is None or at_start is None or not self.config.mode.trains:
            return False
        return (now.step, now.groups) != (at_start.step, at_start.groups)

    def _has_queue_ended_well(self) -> bool:
        """The queue ends well if it has written all, and its only error is the run's failure."""
        queue = self.fleet.roles["queue"]
        if queue.failure is not None and self.queue is not None:
            return queue.failure.summary == as_text(self.queue.failure or "")
        return queue.process.exit_code == 0

    def _what_is_saved(self) -> str:
        step = self._latest_checkpoint()
        return "" if step is None else f"\nThe run is saved at step {step}, and can be resumed."
