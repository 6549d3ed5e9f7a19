"""The queue's loop: take in messages, then send out whatever has become possible."""

import functools
from collections import defaultdict
from typing import Any

from asyncrl.config.schedule import is_evaluated
from asyncrl.data.table import PromptTable
from asyncrl.errors import RunError
from asyncrl.metrics.step import Meter, batch_metrics
from asyncrl.queue.evaluation import Evaluator
from asyncrl.queue.groups import Finished, Groups
from asyncrl.queue.records import MAX_BACKLOG, Records
from asyncrl.queue.replicas import Replicas
from asyncrl.role import Role, role_name
from asyncrl.store.files import read_rows
from asyncrl.store.state import QueueState, read_state, rewind
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Listener

MAX_PENDING_EVALS = 2  # the learner keeps a copy of the weights for each


def main(role: Role) -> None:
    Queue(role).serve()


class Queue:
    def __init__(self, role: Role) -> None:
        config, folder = role.config, role.folder
        state = read_state(folder, role.spec.resume_step)
        rewind(folder, state, has_checkpoint=role.spec.resume_step is not None)
        self.config = config
        self.pulse = role.pulse
        self.listener = Listener(role.key)
        self.records = Records(folder, config.checkpoint)
        self.meter = Meter(state.time_s)
        self.replicas = Replicas()

        prompts = PromptTable(config.data.train, folder.train_prompts)
        self.groups = Groups(config, state, functools.partial(prompts.draw, seed=config.run.seed))
        self.scheduler = self.groups.scheduler
        self.evaluator = Evaluator(
            PromptTable(config.data.eval or "", folder.eval_prompts),
            role_name("rollout", config.rollout.replicas - 1),
            self.scheduler,
        )
        self.evaluated_earlier = {row["version"] for row in read_rows(folder.evals)}

        self.learner: bytes | None = None
        self.learner_busy = False
        self.learner_done = False
        self.published: m.Published | None = None
        self.halting = False
        self.groups_set_aside_in_a_row = 0
        self.steps_skipped_in_a_row = 0
        self.failure: str | None = None

    def serve(self) -> None:
        self.pulse.ready = True
        self._describe()
        self.pulse.beat()  # the other roles start as soon as the driver has our address
        while not self._is_over():
            for peer, message in self.listener.receive(0.05):
                self._handle(peer, message)
            if not self.halting and self.failure is None:
                self._send_versions()
                self._send_tasks()
                self._send_groups()
            self.meter.update(sampling=bool(self.scheduler.leases), training=self.learner_busy)
            self._describe()
        if self.failure is not None:
            raise RunError(self.failure)

    def _is_over(self) -> bool:
        if self.records.backlog:
            return False
        if self.failure is not None:
            return True
        if self.halting:
            return self.learner_done or self.learner is None
        return self.learner_done and not self.evaluator.pending

    # Incoming

    def _handle(self, peer: bytes, message: m.Message) -> None:
        match message:
            case m.Chunk() | m.Scored() | m.Serving():
                if replica := self.replicas.by_identity.get(peer):
                    self._from_replica(replica.name, message)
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

    def _from_replica(self, name: str, message: m.Chunk | m.Scored | m.Serving) -> None:
        match message:
            case m.Serving():
                self.scheduler.replica_serves(name, message.version)
                self.meter.start()
            case m.Chunk():
                self.meter.tokens_sampled += len(message.tokens)
                self.groups.add_chunk(message)
            case m.Scored() if self.evaluator.holds(message.lease):
                if row := self.evaluator.add_score(message):
                    self._record_eval(row)
            case m.Scored():
                if finished := self.groups.add_score(message):
                    self._record_group(finished)

    def _from_learner(self, message: m.Message) -> None:
        match message:
            case m.Busy():
                self.learner_busy = message.busy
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
                self.learner_done = True
            case _:
                self.listener.refused["unexpected"] += 1

    def _evict(self, name: str, attempt: int) -> None:
        if self.replicas.evict(name, attempt):
            self.scheduler.replica_lost(name)
            self.evaluator.replica_lost(name)

    def _record_eval(self, row: dict[str, Any]) -> None:
        self.records.add_eval(row)
        self.records.prune_checkpoints(set(self.evaluator.pending))
        self.pulse.report("eval", row)
        self._tell_learner(m.Release(row["version"]))

    def _record_group(self, finished: Finished) -> None:
        if finished.reason is None:
            self.groups_set_aside_in_a_row = 0
            return
        self.records.add_set_aside(finished, self.scheduler.books.step)
        last_line = finished.detail.strip().rpartition("\n")[2]
        text = f"Set row {finished.group.prompt.row} aside ({finished.reason}): {last_line}"
        self.pulse.report("note", {"text": text})
        self.groups_set_aside_in_a_row += 1
        if self.groups_set_aside_in_a_row == self.config.faults.max_repeats:
            self.failure = (
                f"{self.groups_set_aside_in_a_row} groups in a row were set aside, and are saved "
                f"under rejected/. The last, for {finished.reason}:\n{finished.detail}"
            )

    def _commit_step(self, done: m.StepDone) -> None:
        assert done.step == self.scheduler.books.step
        groups = self.groups.commit_step(done.skipped)
        row: dict[str, Any] = {"step": done.step, **self.meter.close_step()}
        row |= batch_metrics(done.step, groups) | done.metrics
        row |= {f"groups/{name}": count for name, count in self.scheduler.counts().items()}
        row |= {"skipped": done.skipped, "messages/refused": self.listener.refused.total()}
        self.records.add_step(row, groups, done.skipped)
        self.pulse.report("step", row)
        self.steps_skipped_in_a_row = self.steps_skipped_in_a_row + 1 if done.skipped else 0
        if self.steps_skipped_in_a_row == self.config.faults.max_repeats:
            self.failure = (
                f"The gradient was not finite in {self.steps_skipped_in_a_row} steps in a row. "
                "None of them changed the weights; their batches are saved under rejected/."
            )

    # Outgoing

    def _send_versions(self) -> None:
        if self.published is None:
            return
        for replica in self.replicas.by_name.values():
            version = self.published.version
            if replica.name == self.evaluator.replica and self.evaluator.pending:
                version = self.evaluator.pending[0]
            if version != replica.told_to_serve:
                replica.told_to_serve = version
                self.listener.send(replica.identity, m.Serve(version, self.published.sources))

    def _send_tasks(self) -> None:
        by_replica = defaultdict(list)
        for name, task in self.groups.dispatch() + self.evaluator.dispatch():
            by_replica[name].append(task)
        for name, tasks in by_replica.items():
            self.listener.send(self.replicas.by_name[name].identity, m.Sample(tasks))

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
        scheduler = self.scheduler
        self.pulse.details = {
            "address": self.listener.address,
            "step": scheduler.books.step - 1,
            "groups": scheduler.counts(),
            "refused": dict(self.listener.refused),
        }
        holders = [name for name, replica in scheduler.replicas.items() if replica.load]
        if self.halting or scheduler.free_seats == 0:
            self.pulse.doing = (
                f"waiting for learner-0 to finish step {scheduler.books.step} or save"
            )
        elif holders:
            self.pulse.doing = f"waiting for responses from {', '.join(holders)}"
        elif self.published is not None and not self.learner_done:
            self.pulse.doing = f"waiting for a replica to serve version {self.published.version}"
        else:
            self.pulse.doing = "waiting for learner-0 to publish weights"
