"""A rank's loop: train on rounds of groups, and publish and save as steps close."""

import shutil
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch.distributed as dist

from asyncrl.algo.needs import needs_of
from asyncrl.config.schedule import is_evaluated, is_published, is_saved
from asyncrl.learner import publish
from asyncrl.learner.checkpoint import (
    BackgroundSaver,
    load_checkpoint,
    load_model_only,
    verify_on_ranks,
)
from asyncrl.learner.exchange import DealtRound, RoundExchange
from asyncrl.learner.held_out import held_out_losses
from asyncrl.learner.layers import layers_of_stage
from asyncrl.learner.rounds import RoundCollector
from asyncrl.learner.self_check import check_against_transformers
from asyncrl.learner.setup import from_all_ranks, patient_group
from asyncrl.learner.trainer import Trainer
from asyncrl.learner.versions import VersionPublisher
from asyncrl.records import checkpoints
from asyncrl.records.metrics.spans import timed
from asyncrl.role import Role
from asyncrl.tasks.data.dialogue_table import DialogueTable
from asyncrl.wire import messages as m
from asyncrl.wire.sockets import Connection

CRASH_RECORD_S = 30.0


class Learner:
    """One rank of the learner. Only rank 0 talks to the queue."""

    def __init__(self, role: Role) -> None:
        config, spec = role.config, role.spec
        self.config, self.folder, self.heartbeat = config, role.folder, role.heartbeat
        # This group is on the CPU even with GPUs, so a wait takes no GPU time and blocks no stream.
        self.control = patient_group()
        self.saver = BackgroundSaver(patient_group(), self.heartbeat.advance)
        self.saving: int | None = None

        # Preflight has verified the checkpoint from which the run's first attempt resumes.
        unverified = [version for version in spec.unscored if version > 0]
        if spec.resume_step is not None and spec.attempt > 0:
            unverified.append(spec.resume_step)
        for step in unverified:
            self.heartbeat.doing = f"verifying checkpoint {step}"
            verify_on_ranks(checkpoints.path_of(self.folder, step), self.control)

        self.heartbeat.doing = "loading the model"
        publishes_version_0 = spec.resume_step is None or 0 in spec.unscored
        needs_first_weights = publishes_version_0 or needs_of(config).reads_first_weights
        weights = spec.model.stored if needs_first_weights else None
        images = role.open_images() if spec.model.trains_on_images else None
        self.trainer = Trainer(
            config,
            spec.model.architecture,
            weights,
            self.heartbeat.advance,
            images,
            spec.model.companions,
        )
        self.heartbeat.doing = "checking a small copy of the model against transformers"
        check_against_transformers(config, self.folder.parity, self.trainer.fast_paths)
        self.publisher = VersionPublisher(
            config, self.trainer.policy, role.key, spec.ip, role.staging, self.folder.live
        )
        self.sender = self.publisher.sender
        for warning in self.trainer.warnings if spec.index == 0 else []:
            self.heartbeat.say(warning)
        count = len(config.data.eval_sets(config.eval)) if config.is_supervised else 0
        stems = [self.folder.prompts / f"eval-{number}" for number in range(count)]
        self.held_out = [DialogueTable(stem, spec.model.prompt_limit) for stem in stems]
        self.unscored, self.earlier_losses = spec.unscored, {}
        for version in self.unscored:
            if version > 0:
                load_model_only(self.trainer.policy, self._checkpoint_of(version))
            if config.is_supervised:
                self.earlier_losses[version] = held_out_losses(self.trainer, self.held_out)
            else:
                self.publisher.offer(version)
        if spec.resume_step is not None:
            load_checkpoint(self.trainer, self._checkpoint_of(spec.resume_step), spec.resume_step)
        self.saved = spec.resume_step

        addresses = from_all_ranks(self.sender.address if self.sender else None, self.control)
        self.sources = [address for address in addresses if address]
        self.bytes_reported, self.stall_s = 0, 0.0
        self.queue = Connection(spec.queue, role.key) if spec.index == 0 else None
        self.collector = RoundCollector(config, self.queue) if self.queue else None
        layers = layers_of_stage(self.trainer.policy.config)
        self.exchange = RoundExchange(config, spec.model.architecture, layers, self.collector)
        self._queue_access = spec.queue, role.key
        self.open_groups = 0  # the number of groups that the open step has received
        self.published: int | None = None
        self.busy = False
        self.done = False

    @property
    def version(self) -> int:
        return self.trainer.version

    def record_open_step(self) -> None:
        """Have the queue save the open step's groups for `asyncrl replay`, and wait for that."""
        if self.open_groups:
            queue = Connection(*self._queue_access)  # any rank may be the one that fails
            queue.send(m.Crashed(self.open_groups))
            queue.receive(CRASH_RECORD_S)

    def serve(self) -> None:
        """Run until the driver ends the process: replicas still fetch after the last step."""
        self.heartbeat.announce_ready()
        self._tell_queue(m.LearnerHello())
        for version in self.unscored:
            losses = self.earlier_losses.get(version)
            self._tell_queue(
                m.HeldOutLosses(version, losses) if losses else m.Published(version, self.sources)
            )
        self._publish()
        if self.held_out:
            is_scored = self.version in checkpoints.scores_by_version(self.folder)
            if not from_all_ranks(is_scored, self.control)[0]:
                self._measure_held_out_loss()
        while True:
            if self.version == self.config.run.steps and not self.done:
                self._finish(self.version)
            self.heartbeat.doing = self._waiting_for()
            dealt = self.exchange.next_round(self.version)
            this_round = dealt.header.orders
            self._report_busy(dealt.share is not None)
            if this_round.halt and (not self.done or this_round.halt.model_version is not None):
                self._finish(this_round.halt.model_version)
            if not self.done:
                self._train(dealt)
                self._report_save(wait=False)
            for version in this_round.released:
                if self.sender:
                    self.sender.release(version)

    def _train(self, dealt: DealtRound) -> None:
        header, this_round = dealt.header, dealt.header.orders
        if this_round.retune:
            self.trainer.live = this_round.retune.settings
            self._publish()  # a lower bound may admit nothing at the last version published
        if dealt.share is not None:
            self.heartbeat.doing = f"training step {self.version + 1}"
            self.open_groups += header.groups
            with (
                timed(self._tell_queue, "training", tokens=header.tokens, pairs=header.pairs),
                self.exchange.fetching_ahead(this_round, self.version),
            ):
                self.trainer.accumulate_share(dealt.share)
            self.heartbeat.advance()
        if this_round.closes_step:
            with timed(self._tell_queue, "updating"):
                result = self.trainer.close_step()
            self.open_groups = 0
            sent = sum(from_all_ranks(self.sender.bytes_sent if self.sender else 0, self.control))
            metrics = result.metrics | {"weights/bytes_sent": sent - self.bytes_reported}
            metrics["weights/stall_s"] = self.stall_s
            self.bytes_reported, self.stall_s = sent, 0.0
            self._tell_queue(m.StepDone(self.version, result.skipped, metrics))
            if is_published(self.config, self.trainer.live, self.version):
                self._publish()
            if is_saved(self.config, self.version, this_round.seconds_since_save):
                with timed(self._tell_queue, "saving"):
                    self._start_save(trains_on=self.version < self.config.run.steps)
            self._measure_held_out_loss()
        if not self.exchange.has_work:
            self._report_busy(False)

    def _measure_held_out_loss(self) -> None:
        """A stop cuts this short unless training is over, and the resume then measures again."""

        def must_stop() -> bool:
            if self.collector:
                self.collector.read(timeout_s=0)
            has_halt = from_all_ranks(self.collector and self.collector.has_halt, self.control)[0]
            return bool(has_halt) and self.version < self.config.run.steps

        if self.held_out and is_evaluated(self.config, self.version):
            self.heartbeat.doing = f"measuring the held-out loss of version {self.version}"
            with timed(self._tell_queue, "evaluating"):
                rows = held_out_losses(self.trainer, self.held_out, must_stop)
            if rows:
                self._tell_queue(m.HeldOutLosses(self.version, rows))

    def _publish(self) -> None:
        self.trainer.mark_published()
        if self.published == self.version or not self.config.replicas:
            return
        self.heartbeat.doing = f"publishing version {self.version}"
        began = time.monotonic()
        with timed(self._tell_queue, "publishing"):
            self.publisher.offer(self.version)
            dist.barrier(self.control)  # a version is announced only once every rank has it
        self.stall_s += time.monotonic() - began
        self.published = self.version
        self._tell_queue(m.Published(self.version, self.sources))
        self.heartbeat.advance()

    def _checkpoint_of(self, step: int) -> Path:
        return checkpoints.path_of(self.folder, step) / checkpoints.LEARNER

    def _start_save(self, trains_on: bool) -> None:
        self._report_save(wait=True)
        self.heartbeat.doing = f"saving step {self.version}"
        self._tell_queue(m.Saving(self.version))
        if self.saved != self.version:
            draft = checkpoints.draft_of(self.folder, self.version)
            self.saver.start(self.trainer, draft / checkpoints.LEARNER, trains_on)
        self.saving = self.saved = self.version
        if self.collector:
            self.collector.last_save = time.monotonic()

    def _report_save(self, wait: bool) -> None:
        if self.saving is None:
            return
        if wait:
            self.heartbeat.doing = f"waiting for the disk to take checkpoint {self.saving}"
        if self.saver.is_done(wait):
            self._tell_queue(m.Saved(self.saving))
            self.saving = None
            self.heartbeat.advance()

    def _finish(self, model_version: int | None) -> None:
        """The open step's gradient is dropped; the queue's state has its groups as ready."""
        # If the weights are saved already, this adds the queue's newest state.
        self._start_save(trains_on=False)
        if model_version is not None:
            self._write_model(model_version)
        self._report_save(wait=True)
        self._tell_queue(m.LearnerDone(model_version))
        self.done = True

    def _write_model(self, version: int) -> None:
        self.heartbeat.doing = "writing the final model"
        folder, dtype = self.folder, self.config.learner.dtype
        draft, on_progress = self._model_draft(), self.heartbeat.advance
        files: Iterable[np.ndarray] = publish.buckets(self.trainer.policy, dtype)
        if version == self.version:
            policy, first = self.trainer.policy, folder.first_adapter
            publish.write_adapter(
                policy, self.config, draft / "adapter", self.control, on_progress, first
            )
        else:  # training went on while that version was evaluated
            files = self.sender.stored(version) if self.sender else []
            dtype = self.config.weights.dtype
        publish.write_model(
            files, dtype, folder.model_files, draft, folder.model, self.control, on_progress
        )

    def _model_draft(self) -> Path:
        """Choose a folder on the final model's disk, because a copy to it shows no progress."""
        draft, model = self.folder.drafts / "model", self.folder.model
        if self.control.rank() == 0 and (model.is_symlink() or model.is_mount()):
            draft = model / ".writing"
            shutil.rmtree(draft, ignore_errors=True)
        return from_all_ranks(draft, self.control)[0]

    def _report_busy(self, busy: bool) -> None:
        if busy != self.busy:
            self.busy = busy
            self._tell_queue(m.Busy(busy))

    def _waiting_for(self) -> str:
        if self.queue is None:
            return "waiting for learner-0 to send a round"
        if self.done:
            return "waiting for the queue to end the run"
        return f"waiting for the queue to send groups for step {self.version + 1}"

    def _tell_queue(self, message: m.Message) -> None:
        if self.queue:
            self.queue.send(message)
