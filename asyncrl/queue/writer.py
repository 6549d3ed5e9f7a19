"""The queue's writes to the run's folder, done in order by one background thread."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from asyncrl.config.schema import CheckpointSettings
from asyncrl.queue.evaluation import Evaluated
from asyncrl.queue.groups import Finished
from asyncrl.queue.state import QueueState, encode_state
from asyncrl.records import checkpoints
from asyncrl.records.files import append_rows, sync
from asyncrl.records.folder import RunFolder
from asyncrl.records.samples import write_eval_samples, write_samples
from asyncrl.trajectory import Group, Ints
from asyncrl.wire.codec import pack, unpack
from asyncrl.wire.messages import Span

BY_CHOICE = ("filtered", "overdue")  # reasons to set a group aside that are common, and no fault
MAX_BACKLOG = 20  # writes; beyond this the queue holds the next step back


class RecordWriter:
    def __init__(self, folder: RunFolder, settings: CheckpointSettings) -> None:
        self._folder = folder
        self._settings = settings
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="records")
        self._writes: deque[Future[None]] = deque()
        self._has_failed = False
        self._spans: list[dict[str, Any]] = []  # of the open step

    @property
    def backlog(self) -> int:
        """Writes still to be done. Raises the error of one that failed."""
        while self._writes and self._writes[0].done():
            self._writes.popleft().result()
        return len(self._writes)

    def add_step(self, row: dict[str, Any], groups: list[Group], skipped: bool) -> None:
        step = row["step"]
        path = self._folder.samples_of(step)
        reason = "non_finite_gradient" if skipped else None
        self._later(write_samples, path, step, groups)
        if skipped:
            self._later(write_samples, self._folder.rejected / path.name, step, groups)
        fates = [_fate(group, step, reason) for group in groups if group.takes_seat]
        spans, self._spans = self._spans, []
        self._later(append_rows, self._folder.ledger, fates)
        self._later(append_rows, self._folder.timeline, spans)
        self._later(append_rows, self._folder.metrics, [row])

    def add_span(self, role: str, span: Span, end_s: float) -> None:
        figures = span.counts | {"end_s": end_s, "seconds": span.seconds}
        rounded = {name: round(value, 5) for name, value in figures.items()}
        self._spans.append({"role": role, "activity": span.activity} | rounded)

    def add_set_aside(self, finished: Finished, step: int) -> None:
        group = finished.group
        path = self._folder.rejected / f"group-{group.id:08d}.parquet"
        row = _fate(group, step, finished.reason) | {"detail": finished.detail}
        row["lengths"] = [response.sampled for response in group.trajectories]
        if group.trajectories and finished.reason not in BY_CHOICE:
            self._later(write_samples, path, step, [group])
        self._later(append_rows, self._folder.ledger, [row])

    def add_eval(self, result: Evaluated, decode: Callable[[Ints], str]) -> None:
        self._later(self._write_eval, result, decode)

    def start_checkpoint(self, step: int, state: QueueState) -> None:
        # Packed now, because the trajectories grow while the write waits for its turn.
        self._later(self._write_state, checkpoints.draft_of(self._folder, step), pack(state))

    def commit_checkpoint(self, step: int) -> None:
        self._later(checkpoints.commit, self._folder, step)

    def prune_checkpoints(self, awaiting_scores: set[int]) -> None:
        self._later(self._prune, awaiting_scores)

    def _later(self, write: Callable[..., None], *arguments: Any) -> None:
        self._writes.append(self._thread.submit(self._write, write, arguments))

    def _write(self, write: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        # After a failure nothing more is written: a checkpoint must not cover a gap in history.
        if not self._has_failed:
            self._has_failed = True
            write(*arguments)
            self._has_failed = False

    def _write_eval(self, result: Evaluated, decode: Callable[[Ints], str]) -> None:
        path = self._folder.eval_samples / f"version-{result.version:06d}.parquet"
        texts = [decode(trajectory.tokens) for _, trajectory in result.responses]
        write_eval_samples(path, result.version, result.responses, texts)
        append_rows(self._folder.evals, result.rows)

    def _write_state(self, draft: Path, packed: bytes) -> None:
        state = unpack(packed, QueueState)
        # Every earlier write is done and no later one has begun, so these sizes are exact.
        for path in (self._folder.metrics, self._folder.ledger, self._folder.samples):
            sync(path)
        state.metrics_bytes = self._folder.metrics.stat().st_size
        state.ledger_bytes = self._folder.ledger.stat().st_size
        state.timeline_bytes = self._folder.timeline.stat().st_size
        draft.mkdir(exist_ok=True)
        (draft / checkpoints.QUEUE).write_bytes(encode_state(state))
        sync(draft / checkpoints.QUEUE)

    def _prune(self, awaiting_scores: set[int]) -> None:
        best = checkpoints.best_step(self._folder) if self._settings.keep_best else None
        checkpoints.prune(self._folder, self._settings.keep_last, [*awaiting_scores, best])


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
