"""The queue's loop: take in messages, then send out whatever has become possible."""

import gc
from collections import defaultdict
from typing import Any

from msgspec.structs import replace
from tokenizers import Tokenizer

from asyncrl.config.live import LiveSettings
from asyncrl.config.schedule import is_evaluated
from asyncrl.config.schema import Mode
from asyncrl.errors import RunError
from asyncrl.queue.evaluation import Evaluated, Evaluator
from asyncrl.queue.groups import Finished, Groups
from asyncrl.queue.prompts import Prompts
from asyncrl.queue.repeated_failures import RepeatedFailures
from asyncrl.queue.replicas import Peer, Replicas
from asyncrl.queue.state import QueueState, read_state, rewind
from asyncrl.queue.workload import read_replayed
from asyncrl.queue.writer import BY_CHOICE, MAX_BACKLOG, RecordWriter
from asyncrl.records.checkpoints import score_of, scores_by_version
from asyncrl.records.metrics.step import Meter, batch_metrics
from asyncrl.records.metrics.weights import Deliveries, drift_alarm
from asyncrl.role import Role, role_name
from asyncrl.trajectory import Ints
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener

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
MAX_PENDING_EVALS = 2  # the learner keeps a copy of the weights for each


def main(role: Role) -> None:
    gc.set_threshold(100_000)  # or the collector keeps walking through every live trajectory
    Queue(role).serve()


class Queue:
    def __init__(self, role: Role) -> None:
        config, folder = role.config, role.folder
        state = read_state(folder, role.spec.resume_step)
        rewind(folder, state, has_checkpoint=role.spec.resume_step is not None)
        self.config, self.live = config, LiveSettings.of(config)
        self.heartbeat = role.heartbeat
        self.listener = Listener(role.key, role.spec.ip)
        self.records = RecordWriter(folder, config.checkpoint)
        self.meter = Meter(state.time_s)
        self.replicas = Replicas()
        self.deliveries = Deliveries()

        self.tokenizer = Tokenizer.from_file(str(folder.model_files / "tokenizer.json"))
        self.streaks = RepeatedFailures(config, self._decode)

        prompts = Prompts(role)
        replayed = read_replayed(folder.replayed)
        self.groups = Groups(config, state, prompts.draw, config.mode is Mode.TRAIN, replayed)
        self.scheduler = self.groups.scheduler
        self.evaluator = Evaluator(config, prompts.eval, self.scheduler)
        self.evaluated_earlier = set(scores_by_version(folder))

        self.learner: bytes | None = None
        self.learner_busy = False
        self.learner_done = self.has_model = False
        self.published: m.Published | None = None
        self.retune: m.Retune | None = None  # that waits for the open step to end
        self.halting = False
        self.target_version: int | None = None  # the one that reached eval.target

    def serve(self) -> None:
        self._describe()  # first, or a heartbeat could say ready without our address
        self.heartbeat.announce_ready()
        self.heartbeat.beat()  # the other roles start as soon as the driver has our address
        while not self._is_over():
            for peer, message in self.listener.receive(0.05):
                self._handle(peer, message)
            if not self.halting and self.streaks.failure is None:
                for name, version in self.replicas.take_news().items():
                    self.scheduler.replica_serves(name, version)
                self._retune_between_steps()
                self._drain_replicas()
                self._send_versions()
                self._send_groups()
                self._send_tasks()
            at_work = [bool(replica.leases) for replica in self.scheduler.replicas.values()]
            self.meter.update(sum(at_work) / max(len(at_work), 1), training=self.learner_busy)
            self._describe()
        if self.streaks.failure is not None:
            raise RunError(self.streaks.failure)

    def _is_over(self) -> bool:
        if self.records.backlog:
            return False
        if self.streaks.failure is not None:
            return True
        if self.halting:
            return self.learner_done or self.learner is None
        return self.learner_done and not self.evaluator.pending

    # Incoming

    def _handle(self, peer: bytes, message: m.Message) -> None:
        match message:
            case m.Chunks() | m.Scored() | m.Begin() | m.Serving():
                if replica := self.replicas.by_identity.get(peer):
                    self._from_replica(replica, message)
                elif peer not in self.replicas.greeted:  # it reconnected, so messages may be lost
                    self.listener.send(peer, m.Evict("", 0))
            case m.StreamPart() if peer in self.replicas.by_identity:
                self.groups.add_stream_part(message)
            case m.Span() if peer in self.replicas.by_identity:
                self.records.add_span(self.replicas.by_identity[peer].name, message, self.meter.now)
            case m.Span() if peer in self.replicas.greeted:
                pass  # from one that was evicted
            case m.Retune():
                self.live = replace(self.live, replicas=message.settings.replicas)
                self.retune = message if message.settings != self.live else None
            case m.ReplicaHello():
                self._evict(message.name, message.attempt - 1)
                self.replicas.join(peer, message)
            case m.Evict():
                self._evict(message.name, message.attempt)
            case m.Halt():
                self.halting = True
                self._tell_learner(message)
            case m.LearnerHello() if self.learner is None and not self.halting:
                self.learner = peer
            case _ if peer == self.learner:
                self._from_learner(message)
            case _:
                self.listener.refused["unexpected"] += 1

    def _from_replica(self, peer: Peer, message: m.Chunks | m.Scored | m.Begin | m.Serving) -> None:
        match message:
            case m.Chunks():
                for chunk in message.chunks:
                    self.meter.tokens_sampled += 0 if chunk.observed else chunk.length
                    if self.evaluator.holds(chunk.lease):
                        self.evaluator.hear(chunk)
                    else:
                        self.groups.add_chunk(chunk)
            case m.Serving():
                self.replicas.serves(peer, message.version)
                self.deliveries.served(message.version, message.pause_s)
                self.meter.start()
            case _ if self.evaluator.holds(message.lease):
                if (result := self.evaluator.hear(message)) and self.target_version is None:
                    self._record_eval(result)
            case m.Begin():
                self.groups.begin(message)
            case m.Scored():
                if finished := self.groups.add_score(message):
                    self._record_group(finished)

    def _from_learner(self, message: m.Message) -> None:
        match message:
            case m.Busy():
                self.learner_busy = message.busy
            case m.Span():
                self.records.add_span("learner-0", message, self.meter.now)
            case m.StepDone():
                self._commit_step(message)
            case m.Published():
                self.published = message
                if message.version in self.evaluated_earlier:
                    self._tell_learner(m.Release(message.version))
                elif is_evaluated(self.config, message.version):
                    self.evaluator.pending.append(message.version)
            case m.Saving():
                groups = list(self.groups.by_id.values())
                state = QueueState(self.scheduler.books, groups, self.meter.time_s)
                self.records.start_checkpoint(message.step, state)
            case m.Saved():
                self.records.commit_checkpoint(message.step)
                self.records.prune_checkpoints(set(self.evaluator.pending))
            case m.LearnerDone():
                self.learner_done = self.target_version in (None, message.model_version)
                self.has_model = message.model_version is not None
            case _:
                self.listener.refused["unexpected"] += 1

    def _evict(self, name: str, attempt: int) -> None:
        if self.replicas.evict(name, attempt):
            self.scheduler.replica_lost(name)
            self.evaluator.replica_lost(name)

    def _record_eval(self, result: Evaluated) -> None:
        self.streaks.evaluation_ended(result)
        if self.streaks.failure is not None:
            return  # unrecorded, so that it is run again once the reward is mended
        self.records.add_eval(result, self._decode)
        self.records.prune_checkpoints(set(self.evaluator.pending))
        for row in result.rows:
            self.heartbeat.report("eval", row)
        score, target = score_of(result.rows), self.config.eval.target
        if target is not None and score is not None and score >= target:
            self.target_version, self.halting, self.learner_done = result.version, True, False
            self._tell_learner(m.Halt(model_version=result.version))
        else:
            self._tell_learner(m.Release(result.version))

    def _record_group(self, finished: Finished) -> None:
        self.streaks.group_ended(finished)
        if finished.reason is not None:
            self.records.add_set_aside(finished, self.scheduler.books.step)
        if finished.reason not in (None, *BY_CHOICE):
            last_line = finished.detail.strip().rpartition("\n")[2]
            text = f"Set row {finished.group.prompt.row} aside ({finished.reason}): {last_line}"
            self.heartbeat.say(text)

    def _decode(self, tokens: Ints) -> str:
        return self.tokenizer.decode(tokens.tolist(), skip_special_tokens=True)

    def _commit_step(self, done: m.StepDone) -> None:
        assert done.step == self.scheduler.books.step
        groups = self.groups.commit_step(done.skipped)
        row: dict[str, Any] = {"step": done.step, **self.meter.close_step()}
        row |= batch_metrics(done.step, groups) | done.metrics
        row |= {f"groups/{name}": count for name, count in self.scheduler.counts().items()}
        row |= {"skipped": done.skipped, "messages/refused": self.listener.refused.total()}
        row |= {name: self.groups.events.pop(name, 0) for name in EVENTS}
        row |= {f"staleness/{name}": getattr(self.live, name) for name, _ in self.config.staleness}
        alarm = drift_alarm(row, self.config.weights.alarm_gap)
        row |= self.deliveries.take_metrics() | {"mismatch/alarm": alarm is not None}
        self.deliveries.step_closed(done.step)
        if alarm is not None:
            self.heartbeat.say(alarm)
        self.records.add_step(row, groups, done.skipped)
        self.heartbeat.report("step", row)
        self.streaks.step_ended(done.skipped)

    # Outgoing

    def _retune_between_steps(self) -> None:
        if self.retune is not None and self.learner is not None and not self.scheduler.seated:
            self.live = self.retune.settings
            self.groups.retune(self.live)
            self._tell_learner(self.retune)
            self.retune = None

    def _drain_replicas(self) -> None:
        staying = [role_name("rollout", index) for index in range(self.live.replicas)]
        serving = [name for name in staying if name in self.scheduler.replicas]
        # Another replica has to go back to an older version, so the last is worth some waiting.
        cannot_wait = self.learner_done or len(self.evaluator.pending) > MAX_PENDING_EVALS
        self.evaluator.move_to(serving[-1] if cannot_wait and serving else staying[-1])
        for name, replica in list(self.scheduler.replicas.items()):
            replica.draining = name not in staying
            if replica.draining and not replica.load and name != self.evaluator.replica:
                self._evict(name, self.replicas.by_name[name].attempt)

    def _send_versions(self) -> None:
        if self.published is None:
            return
        pending = self.evaluator.pending
        pinned = {self.evaluator.replica: pending[0]} if pending else {}
        for peer in self.replicas.new_orders(self.published.version, pinned):
            order = m.Serve(peer.told_to_serve, self.published.sources, peer.route)
            self.listener.send(peer.identity, order)

    def _send_tasks(self) -> None:
        void_leases, self.groups.void_leases = self.groups.void_leases, []
        for lease in void_leases:
            if replica := self.replicas.by_name.get(lease.replica):
                self.listener.send(replica.identity, m.Cancel(lease.id))
        by_replica = defaultdict(list)
        for name, task in self.groups.dispatch() + self.evaluator.dispatch():
            by_replica[name].append(task)
        for name, tasks in by_replica.items():
            self.listener.send(self.replicas.by_name[name].identity, m.Sample(tasks))
        while self.groups.withdrawn:
            self._record_group(self.groups.withdrawn.pop(0))
            self.heartbeat.advance()

    def _send_groups(self) -> None:
        # Back-pressure: a slow disk or a slow evaluation holds training back, not more memory.
        behind = len(self.evaluator.pending) > MAX_PENDING_EVALS
        if self.learner is not None and not behind and self.records.backlog <= MAX_BACKLOG:
            for group in self.groups.take_seats():
                self._tell_learner(m.Train(group))

    def _tell_learner(self, message: m.Message) -> None:
        if self.learner is not None:
            self.listener.send(self.learner, message)

    def _describe(self) -> None:
        """What `asyncrl status` and a stall's message say about the queue."""
        scheduler, pending = self.scheduler, self.evaluator.pending
        self.heartbeat.details = {
            "address": self.listener.address,
            "step": scheduler.books.step - 1,
            "groups": scheduler.counts(),
            "finished": self.has_model and (self.target_version is not None or not pending),
            "evicted": dict(self.replicas.evicted),
            "refused": dict(self.listener.refused),
        }
        holders = [name for name, replica in scheduler.replicas.items() if replica.load]
        if self.halting or scheduler.free_seats == 0:
            self.heartbeat.doing = (
                f"waiting for learner-0 to finish step {scheduler.books.step} or save"
            )
        elif holders:
            self.heartbeat.doing = f"waiting for responses from {', '.join(holders)}"
        elif self.published is not None and not self.learner_done:
            self.heartbeat.doing = (
                f"waiting for a replica to serve version {self.published.version}"
            )
        else:
            self.heartbeat.doing = "waiting for learner-0 to publish weights"
