"""The queue's writes to the run's folder, done in order by one background thread."""

import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from asyncrl.algo.streams.routes import STREAM as ROUTES
from asyncrl.config import Config
from asyncrl.queue import output
from asyncrl.queue.evaluation import Evaluated
from asyncrl.queue.flaws import BY_CHOICE
from asyncrl.queue.groups import Finished
from asyncrl.queue.state import PackedState, write_state
from asyncrl.records import checkpoints
from asyncrl.records.files import append_rows, sync
from asyncrl.records.folder import EVAL_SAMPLES, REJECTED_GROUP, RunFolder
from asyncrl.records.samples import write_eval_samples, write_samples
from asyncrl.trajectory import Group, Ints

PIECE_BYTES = 2**23  # progress is reported after this many bytes of the queue's checkpoint


class RecordWriter:
    """The writer puts the records that the core returns into the run's folder."""

    def __init__(
        self,
        folder: RunFolder,
        config: Config,
        decode: Callable[[Ints], str],
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_progress` is called, on the writing thread, whenever more has been written."""
        self._on_progress = on_progress
        self._folder, self._settings, self._decode = folder, config.checkpoint, decode
        self._left_out = () if config.log.routes else (ROUTES.name,)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="records")
        self._writes: deque[tuple[Future[None], bool]] = deque()  # each with whether it is a step's
        self._unwritten_steps = 0
        self._has_failed = False

    @property
    def unwritten_steps(self) -> int:
        """Count the steps that are still to be written. Raise the error of a write that failed."""
        while self._writes and self._writes[0][0].done():
            self._wait_for_oldest()
        return self._unwritten_steps

    def add(self, record: output.Record) -> None:
        is_step = isinstance(record, output.StepClosed)
        self._unwritten_steps += is_step
        self._writes.append((self._thread.submit(self._write_unless_failed, record), is_step))

    def finish(self) -> None:
        """Wait for every write. The driver's deadline for a stall covers a disk that hangs."""
        while self._writes:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        write, is_step = self._writes.popleft()
        write.result()
        self._unwritten_steps -= is_step

    def _write_unless_failed(self, record: output.Record) -> None:
        # After a failure nothing more is written: a checkpoint must not cover a gap in history.
        if not self._has_failed:
            self._has_failed = True
            self.write(record)
            self._has_failed = False

    def write(self, record: output.Record) -> None:
        """Write one record now, on the caller's thread."""
        match record:
            case output.StepClosed():
                self._write_step(record)
            case output.GroupSetAside(finished, step):
                self._write_set_aside(finished, step)
            case output.StepCrashed(step, groups):
                write_samples(self._folder.crashed_step(step), step, groups)
            case Evaluated():
                self._write_eval(record)
            case output.StartCheckpoint(step, state):
                self._write_state(step, state)
            case output.CommitCheckpoint(step):
                checkpoints.commit(self._folder, step, self._on_progress)
            case output.PruneCheckpoints(awaiting_scores):
                best = checkpoints.best_step(self._folder) if self._settings.keep_best else None
                checkpoints.prune(self._folder, self._settings.keep_last, [*awaiting_scores, best])
        self._on_progress()

    def _write_step(self, closed: output.StepClosed) -> None:
        step, skipped = closed.row["step"], closed.row["skipped"]
        path = self._folder.samples_of(step)
        write_samples(path, step, closed.groups, self._left_out)
        if skipped:
            write_samples(self._folder.rejected / path.name, step, closed.groups)
        reason = "non_finite_gradient" if skipped else None
        fates = [_fate(group, step, reason) for group in closed.groups if group.takes_seat]
        append_rows(self._folder.ledger, fates)
        append_rows(self._folder.timeline, closed.spans)
        append_rows(self._folder.metrics, [closed.row])

    def _write_set_aside(self, finished: Finished, step: int) -> None:
        group = finished.group
        row = _fate(group, step, finished.reason) | {"detail": finished.detail}
        row["lengths"] = [response.sampled for response in group.trajectories]
        if group.trajectories and finished.reason not in BY_CHOICE:
            write_samples(self._folder.rejected / REJECTED_GROUP.format(group.id), step, [group])
        append_rows(self._folder.ledger, [row])

    def _write_eval(self, result: Evaluated) -> None:
        if result.responses:  # A held-out loss has none.
            path = self._folder.eval_samples / EVAL_SAMPLES.format(result.version)
            write_eval_samples(path, result.version, result.responses, self._decode)
        append_rows(self._folder.evals, result.rows)

    def _write_state(self, step: int, state: PackedState) -> None:
        folder, draft = self._folder, checkpoints.draft_of(self._folder, step)
        # Every earlier write is done and no later one has begun, so these sizes are exact.
        for path in (folder.metrics, folder.ledger, folder.timeline, folder.samples):
            sync(path)
        draft.mkdir(exist_ok=True)
        with (draft / checkpoints.QUEUE).open("wb") as file:
            synced = 0

            def sync_now_and_then() -> None:
                """Sync from time to time, or the wait for a slow disk would all come at the end."""
                nonlocal synced
                if file.tell() - synced >= PIECE_BYTES:
                    file.flush()
                    os.fsync(file.fileno())
                    synced = file.tell()
                    self._on_progress()

            write_state(
                file,
                state,
                sync_now_and_then,
                metrics_bytes=folder.metrics.stat().st_size,
                ledger_bytes=folder.ledger.stat().st_size,
                timeline_bytes=folder.timeline.stat().st_size,
            )
        sync(draft / checkpoints.QUEUE)


def _fate(group: Group, step: int, reason: str | None) -> dict[str, Any]:
    return {
        "group": group.id,
        "epoch": group.epoch,
        "source": group.prompt.source,
        "row": group.prompt.row,
        "fate": "set_aside" if reason else "trained",
        "step": step,
        "reason": reason,
    }
