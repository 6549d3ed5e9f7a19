"""The queue's decisions. Messages and the time go in, and messages and records come out.

The core opens no socket or file and reads no clock, so a test can put it through any order of
events. `server.py` gives it those things in a run.
"""

import functools
import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.config.distillation import teacher_devices
from asyncrl.config.live import LiveSettings
from asyncrl.config.schedule import is_evaluated
from asyncrl.queue import output
from asyncrl.queue.cursor import DataCursor, GroupResult
from asyncrl.queue.demonstrations import DemonstratedGroups
from asyncrl.queue.evaluation import Evaluated, Evaluator, PromptSet
from asyncrl.queue.flaws import BY_CHOICE
from asyncrl.queue.groups import Finished, Groups
from asyncrl.queue.pacing import Pacing
from asyncrl.queue.repeated_failures import RepeatedFailures
from asyncrl.queue.replicas import Peer, Replicas
from asyncrl.queue.state import QueueState, pack_state
from asyncrl.queue.workload import Workload
from asyncrl.records.metrics.scores import is_usable, score_of
from asyncrl.records.metrics.step import Meter, batch_metrics, source_metrics, supervised_metrics
from asyncrl.records.metrics.weights import Deliveries, drift_alarm
from asyncrl.trajectory import Group, Ints
from asyncrl.wire import messages as m
from asyncrl.wire.status import Phase, QueueStatus, role_name

EVENTS = (
    "reward/retries",
    "reward/errors",
    "filter/groups",
    "episodes/restarted",
    "overdue/groups",
    "overdue/stragglers",
    "overdue/stragglers_lost",
    "overdue/tokens_wasted",
)
# Beyond these, the next step is held back: a slow evaluation or disk must not take more memory.
MAX_PENDING_EVALS = 2  # the learner keeps a copy of the weights for each pending evaluation
MAX_UNWRITTEN_STEPS = 5

MOST_NAMED = 8  # the queue names at most this many replicas when it says what it waits for
GROUP_BYTES_PER_PASS = 2**24  # a whole step takes seconds to send, and replicas must not wait

FromReplica = (
    m.Chunks
    | m.Scored
    | m.GroupScored
    | m.Begin
    | m.Branch
    | m.EpisodeSummary
    | m.StreamPart
    | m.Serving
)


class QueueCore:
    """The core holds all of the queue's state. Only `advance` changes it."""

    def __init__(
        self,
        config: Config,
        state: QueueState,
        workload: Workload,
        eval_sets: Sequence[PromptSet],
        evaluated_earlier: set[int],  # the versions that were evaluated before this start
        decode: Callable[[Ints], str],
    ) -> None:
        self.config = config
        self.phase = Phase.TRAINING
        self.failure: str | None = None  # why the run ends, once it has saved
        self.refused: Counter[str] = Counter()
        # A start with other values than the checkpoint's is a change like any other.
        self._wanted = LiveSettings.of(config)
        self.live = state.live or self._wanted
        self._order = workload.order
        self._order.go_on_from(state.cursor or DataCursor())
        self._retune_at_once()

        kind = DemonstratedGroups if config.is_supervised else Groups
        self.groups = kind(config, self.live, state, workload)
        self.scheduler = self.groups.scheduler
        self._pacing = Pacing(config, self.scheduler, state.lead)
        self._pacing.apply(self.live)
        self._evaluator = Evaluator(config, eval_sets, self.scheduler)
        self._evaluated_earlier = evaluated_earlier
        self._target_version: int | None = None  # the version that SAVING_TARGET waits for
        self._failures = RepeatedFailures(config, decode)

        self._replicas = Replicas()
        self._given_up: list[int] = []  # replicas that the driver will not start again
        self._learner: bytes | None = None
        self._learner_knows_live = False
        self._unsent: deque[Group] = deque()  # groups of the open step not yet sent to the learner
        self._published: m.Published | None = None
        self._meter = Meter(state.time_s)
        self._deliveries = Deliveries()
        self._spans: list[dict[str, Any]] = []  # the open step's spans for the timeline
        self._now = 0.0
        self._output = output.QueueOutput()

    def advance(
        self, received: Iterable[tuple[bytes, m.Message]], now: float, unwritten_steps: int = 0
    ) -> output.QueueOutput:
        """Take in messages, each with its sender, and then do whatever has become possible.

        The messages that come out refer to live trajectories, so send them before the next call.
        """
        self._now, self._output = now, output.QueueOutput()
        self._meter.count_until(now)
        for peer, message in received:
            self._handle(peer, message)
        if self.phase is Phase.LAST_EVALUATIONS and not self._evaluator.pending:
            self.phase = Phase.FINISHED
        if self.phase.gives_out_work:
            for name, version in self._replicas.take_new_versions(now).items():
                self.scheduler.replica_serves(name, version)
            self._retune_between_steps()
            if self.live.replicas:
                self._drain_replicas()
                self._send_versions()
            self._send_groups(unwritten_steps)
            self._send_tasks()
        self._fail_if(self.groups.fatal_error or self._order.failure)
        self._meter.sampling = len(self.scheduler.at_work) / max(len(self.scheduler.replicas), 1)
        return self._output

    def status(self, address: str) -> QueueStatus:
        step, groups = self.scheduler.state.step - 1, self.scheduler.counts()
        evicted = dict(self._replicas.evicted)
        return QueueStatus(
            address, self.phase, step, groups, evicted, dict(self.refused), self.failure
        )

    def waiting_for(self) -> str:
        """Say what holds the queue up, for `asyncrl status` and for a stall's message."""
        if not self.phase.gives_out_work or self.scheduler.free_seats == 0:
            return f"waiting for learner-0 to finish step {self.scheduler.state.step} or save"
        if self.config.is_supervised:
            return "reading rows" if self._learner else "waiting for learner-0 to start"
        if at_work := self.scheduler.at_work:
            names, others = itertools.islice(at_work, MOST_NAMED), len(at_work) - MOST_NAMED
            rest = f" and {others} more" if others > 0 else ""
            return f"waiting for responses from {', '.join(names)}{rest}"
        if (evaluating := self.scheduler.replicas.get(self._evaluator.replica)) and evaluating.load:
            return f"waiting for responses from {self._evaluator.replica}"
        if self._published is not None:
            return f"waiting for a replica to serve version {self._published.version}"
        return "waiting for learner-0 to publish weights"

    # Incoming

    def _handle(self, peer: bytes, message: m.Message) -> None:
        replica = self._replicas.by_identity.get(peer)
        match message:
            case _ if isinstance(message, FromReplica):
                if replica is not None:
                    self._from_replica(replica, message)
                elif peer not in self._replicas.greeted:  # after a reconnect, messages may be lost
                    self._send(peer, m.Evict("", 0))
            case m.Span() if peer in self._replicas.greeted:
                if replica is not None:  # an evicted replica is None
                    self._add_span(replica.name, message)
            case m.ReplicaHello():
                self._evict(message.name, message.attempt - 1)
                self._replicas.join(peer, message)
            case m.Evict():
                self._evict(message.name, message.attempt)
            case m.Retune():
                self._wanted, self._given_up = message.settings, message.given_up
                self._retune_at_once()
            case m.Halt():
                self._halt()
            case m.Crashed():
                if groups := self.groups.handed_out[: message.groups]:
                    step = self.scheduler.state.step
                    self._output.records.append(output.StepCrashed(step, groups, peer))
            case m.LearnerHello() if self._learner is None and not self.phase.is_final:
                self._learner = peer
            case _ if peer == self._learner:
                self._from_learner(message)
            case _:
                self.refused["unexpected"] += 1

    def _from_replica(self, peer: Peer, message: FromReplica) -> None:
        match message:
            case m.Chunks():
                for chunk in message.chunks:
                    self._meter.tokens_sampled += 0 if chunk.observed else chunk.length
                    if self._evaluator.holds(chunk.lease):
                        self._evaluator.hear(chunk)
                    else:
                        self.groups.add_chunk(chunk)
            case m.Serving():
                self._replicas.serves(peer, message.version, self._now)
                self._deliveries.served(message.version, message.pause_s, self._now)
                self._meter.start(self._now)
            case m.Scored() | m.GroupScored() if self.failure is not None:
                pass  # a resume scores the response again, when the cause may have been mended
            case m.StreamPart() if not self._evaluator.holds(message.lease):
                self.groups.add_part(message)
            case _ if self._evaluator.holds(message.lease):
                if result := self._evaluator.hear(message):
                    self._evaluation_ended(result)
            case m.Begin():
                self.groups.begin(message)
            case m.Branch() | m.EpisodeSummary():
                self.groups.add_part(message)
            case m.Scored():
                self._pacing.response_scored(message)
                if finished := self.groups.add_score(message):
                    self._group_ended(finished)
            case m.GroupScored():
                self._pacing.response_scored(message)
                if finished := self.groups.add_group_score(message):
                    self._group_ended(finished)

    def _from_learner(self, message: m.Message) -> None:
        match message:
            case m.Busy():
                self._meter.is_training = message.busy
                if self.config.is_supervised:  # There is no replica whose start would count.
                    self._meter.start(self._now)
            case m.Span():
                self._add_span("learner-0", message)
            case m.StepDone():
                self._step_ended(message)
            case m.HeldOutLosses():  # Pruning waits until its checkpoint is committed.
                rows = [{"version": message.version} | row for row in message.rows]
                self._record_evaluation(Evaluated(message.version, rows, []))
            case m.Published():
                self._published = message
                if message.version in self._evaluated_earlier:
                    self._tell_learner(m.Release(message.version))
                elif is_evaluated(self.config, message.version):
                    self._evaluator.pending.append(message.version)
            case m.Saving():
                groups = list(self.groups.by_id.values())
                state = QueueState(
                    self.scheduler.state,
                    groups,
                    self._meter.time_s,
                    self.live,
                    self._pacing.tuner.state,
                    self._order.cursor(),
                )
                self._output.records.append(output.StartCheckpoint(message.step, pack_state(state)))
                self._output.made_progress = True
            case m.Saved():
                self._output.records.append(output.CommitCheckpoint(message.step))
                self._prune_checkpoints()
            case m.LearnerDone():
                self._learner_done(message.model_version)
            case _:
                self.refused["unexpected"] += 1

    def _evict(self, name: str, attempt: int) -> None:
        if self._replicas.evict(name, attempt):
            self.scheduler.replica_lost(name)
            self._evaluator.replica_lost(name)

    # Changes of phase

    def _halt(self) -> None:
        if self.phase is Phase.TRAINING:
            self.phase = Phase.STOPPED if self._learner is None else Phase.STOPPING
            self._tell_learner(m.Halt())
        elif self.phase is Phase.LAST_EVALUATIONS and self._evaluator.pending:
            self.phase = Phase.STOPPED  # the learner has saved already

    def _learner_done(self, model_version: int | None) -> None:
        if self.phase is Phase.TRAINING:
            self.phase = Phase.LAST_EVALUATIONS
        elif self.phase is Phase.STOPPING and self.failure is not None:
            self.phase = Phase.FAILED
        elif self.phase is Phase.STOPPING:
            came_too_late = model_version is not None and not self._evaluator.pending
            self.phase = Phase.FINISHED if came_too_late else Phase.STOPPED
        elif self.phase is Phase.SAVING_TARGET and model_version == self._target_version:
            self.phase = Phase.FINISHED

    def _fail_if(self, reason: str | None) -> None:
        """End the run for this reason, but have the learner save first if it has yet to."""
        is_decided = self.failure or self.phase.is_final or self.phase is Phase.SAVING_TARGET
        if reason is None or is_decided:
            return
        self.failure = reason
        self._halt()
        if self.phase is not Phase.STOPPING:
            self.phase = Phase.FAILED

    # Records

    def _evaluation_ended(self, result: Evaluated) -> None:
        if self.phase is Phase.SAVING_TARGET:
            return  # the run ends with the first version that reached the target
        self._fail_if(self._failures.evaluation_ended(result))
        if self.failure or self.phase.is_final:
            # It stays unrecorded and its checkpoint is kept, so a resume runs it again.
            self._evaluator.pending.appendleft(result.version)
            return
        self._record_evaluation(result)
        self._prune_checkpoints()
        score, target = score_of(result.rows), self.config.eval.target
        if target is not None and score is not None and score >= target:
            self.phase, self._target_version = Phase.SAVING_TARGET, result.version
            self._tell_learner(m.Halt(model_version=result.version))
        else:
            self._tell_learner(m.Release(result.version))

    def _record_evaluation(self, result: Evaluated) -> None:
        self._output.records.append(result)
        self._output.reports += [m.Report("eval", row) for row in result.rows]

    def _group_ended(self, finished: Finished) -> None:
        self._pacing.group_ended(finished)
        self._order.group_ended(_result_of(finished))
        self._fail_if(self.groups.fatal_error or self._failures.group_ended(finished))
        if finished.reason is not None:
            self._output.records.append(output.GroupSetAside(finished, self.scheduler.state.step))
        if finished.reason not in (None, *BY_CHOICE):
            last_line = finished.detail.strip().rpartition("\n")[2]
            row = f"row {finished.group.prompt.row} of {finished.group.prompt.source}"
            self._say(f"Set {row} aside ({finished.reason}): {last_line}")

    def _step_ended(self, done: m.StepDone) -> None:
        assert done.step == self.scheduler.state.step
        groups = self.groups.commit_step(done.skipped)
        row: dict[str, Any] = {"step": done.step, **self._meter.close_step()}
        row |= batch_metrics(done.step, groups) | done.metrics
        row |= source_metrics(groups, [each.label for each in self.config.data.train_sources()])
        row |= {f"groups/{name}": count for name, count in self.scheduler.counts().items()}
        row |= {"skipped": done.skipped, "messages/refused": self.refused.total()}
        if self.config.is_supervised:
            row = supervised_metrics(row, groups) | {"devices": self.config.learner_ranks}
        else:
            self._add_sampling_metrics(row)
        spans, self._spans = self._spans, []
        self._output.records.append(output.StepClosed(row, groups, spans))
        self._output.reports.append(m.Report("step", row))
        self._fail_if(self._failures.step_ended(done.skipped))
        self._fail_if(self._failures.broken_source(self.groups.by_id.values()))

    def _add_sampling_metrics(self, row: dict[str, Any]) -> None:
        """Complete a step's row, and tune the lead and raise the alarm by it."""
        row |= {name: self.groups.events.pop(name, 0) for name in EVENTS}
        row |= {f"staleness/{name}": getattr(self.live, name) for name, _ in self.config.staleness}
        sampling_devices = self.live.replicas * self.config.rollout.tensor_parallel
        row["devices"] = self.config.learner_ranks + teacher_devices(self.config) + sampling_devices
        row["staleness/lead"] = self.scheduler.limits.lead_in_force
        for note in self._pacing.step_ended(row, self.live):
            self._say(note)
        alarm = drift_alarm(row, self.config.weights.alarm_gap)
        row |= self._deliveries.take_metrics() | {"mismatch/alarm": alarm is not None}
        self._deliveries.step_closed(row["step"], self._now)
        if alarm is not None:
            self._say(alarm)

    def _add_span(self, role: str, span: m.Span) -> None:
        figures = span.counts | {"end_s": self._meter.time_s, "seconds": span.seconds}
        if self.live.replicas:
            self._pacing.tuner.spans.add(span.activity, figures)
        rounded = {name: round(value, 5) for name, value in figures.items()}
        self._spans.append({"role": role, "activity": span.activity} | rounded)

    def _prune_checkpoints(self) -> None:
        self._output.records.append(output.PruneCheckpoints(set(self._evaluator.pending)))

    # Outgoing

    def _retune_at_once(self) -> None:
        wanted = self._wanted
        self.live = replace(self.live, replicas=wanted.replicas, weights=wanted.weights)
        self._order.set_weights(wanted.weights)

    def _retune_between_steps(self) -> None:
        # A new learner is always told: the user may have changed a value while it was starting.
        must_tell = self._wanted != self.live or not self._learner_knows_live
        if must_tell and self._learner is not None and not self.scheduler.seated:
            self.live, self._learner_knows_live = self._wanted, True
            self.groups.retune(self.live)
            self._pacing.apply(self.live)
            self._tell_learner(m.Retune(self.live))

    def _drain_replicas(self) -> None:
        evaluator = self._evaluator
        staying = _staying(self.live.replicas, tuple(self._given_up))
        last = next(reversed(staying))
        serving = (name for name in reversed(staying) if name in self.scheduler.replicas)
        # Another replica has to go back to an older version, so the last is worth some waiting.
        cannot_wait = self.phase is Phase.LAST_EVALUATIONS or self._is_evaluation_behind()
        evaluator.move_to(next(serving, last) if cannot_wait else last)
        self.scheduler.draining = self.scheduler.replicas.keys() - staying.keys()
        for name in sorted(self.scheduler.draining):
            if not self.scheduler.replicas[name].load and name != evaluator.replica:
                self._evict(name, self._replicas.by_name[name].attempt)

    def _is_evaluation_behind(self) -> bool:
        return len(self._evaluator.pending) > MAX_PENDING_EVALS

    def _send_versions(self) -> None:
        if self._published is None:
            return
        pending = self._evaluator.pending
        pinned = {self._evaluator.replica: pending[0]} if pending else {}
        for peer in self._replicas.new_orders(self._published.version, pinned, self._now):
            order = m.Serve(peer.told_to_serve, self._published.sources, peer.relays)
            self._send(peer.identity, order)

    def _send_groups(self, unwritten_steps: int) -> None:
        is_held_back = self._is_evaluation_behind() or unwritten_steps > MAX_UNWRITTEN_STEPS
        if self._learner is not None and not is_held_back:
            self._unsent += self.groups.hand_out()
        size = 0
        while self._unsent and size < GROUP_BYTES_PER_PASS:
            group = self._unsent.popleft()
            self._tell_learner(m.Train(replace(group, prompt=replace(group.prompt, reference=""))))
            size += sum(trajectory.size for trajectory in group.trajectories)
        self._output.has_more = bool(self._unsent)

    def _send_tasks(self) -> None:
        void_leases, self.groups.void_leases = self.groups.void_leases, []
        for lease in void_leases:
            if replica := self._replicas.by_name.get(lease.replica):
                self._send(replica.identity, m.Cancel(lease.id))
        for to_score in (self.groups.to_score, self._evaluator.to_score):
            for name, request in to_score:
                if request.lease in self.scheduler.leases or self._evaluator.holds(request.lease):
                    self._send(self._replicas.by_name[name].identity, request)
            to_score.clear()
        by_replica = defaultdict(list)
        for name, task in self.groups.dispatch() + self._evaluator.dispatch():
            by_replica[name].append(task)
        for name, tasks in by_replica.items():
            for message in m.Sample.all_for(tasks):
                self._send(self._replicas.by_name[name].identity, message)
        while self.groups.ended_early:
            self._group_ended(self.groups.ended_early.pop(0))
            self._output.made_progress = True
            self._output.has_more |= self.config.is_supervised  # The new rows can be handed out.

    def _tell_learner(self, message: m.Message) -> None:
        if self._learner is not None:
            self._send(self._learner, message)

    def _send(self, peer: bytes, message: m.Message) -> None:
        self._output.messages.append((peer, message))

    def _say(self, text: str) -> None:
        self._output.reports.append(m.Report("note", {"text": text}))


def _result_of(finished: Finished) -> GroupResult:
    prompt, responses = finished.group.prompt, finished.group.trajectories
    rewards = [response.reward or 0.0 for response in responses if is_usable(response.reward)]
    return GroupResult(prompt.source_number, prompt.row, rewards, finished.reason or "kept")


@functools.lru_cache(maxsize=1)
def _staying(replicas: int, given_up: tuple[int, ...]) -> dict[str, None]:
    """Name the replicas that the run keeps, in their order. Every pass of the loop asks."""
    return dict.fromkeys(role_name("rollout", x) for x in range(replicas) if x not in given_up)
