"""This module reads the queue's part of a checkpoint, and takes the run's records back to it."""

import json
import shutil
from pathlib import Path

from asyncrl.config.live import SourceWeights, source_weights
from asyncrl.queue.cursor import DataCursor
from asyncrl.queue.state import QueueState, decode_state
from asyncrl.records import checkpoints
from asyncrl.records.checksums import damaged
from asyncrl.records.files import numbered, write_atomically
from asyncrl.records.folder import EVAL_SAMPLES, REJECTED, STEP_SAMPLES, RunFolder
from asyncrl.records.rolled_back import RolledBack

BLOCK_BYTES = 2**16


def read_state(folder: RunFolder, step: int | None) -> QueueState:
    """Read the state in a checkpoint, or without one, the state before the first step."""
    if step is None:
        return QueueState()
    path = checkpoints.path_of(folder, step)
    try:
        state = decode_state((path / checkpoints.QUEUE).read_bytes())
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise damaged(path, f"{checkpoints.QUEUE} cannot be read ({reason})") from None
    if not (path / checkpoints.LEARNER / ".metadata").is_file():
        raise damaged(path, f"{checkpoints.LEARNER}/.metadata is missing")
    if state.cursor is None:
        state.lacks_source_numbers = True
        state.cursor = DataCursor(weights=_first_weights(folder), turn=state.scheduler.admitted)
    return state


def _first_weights(folder: RunFolder) -> SourceWeights:
    """Return the weights that a run began with. Until checkpoints had a cursor, they were fixed."""
    marker = json.loads(folder.marker.read_text()) if folder.marker.exists() else {}
    return source_weights(marker.get("identity", {}).get("data.weights", ()))


def take_up_records(folder: RunFolder) -> list[str]:
    """Take an earlier start's records back to the newest checkpoint. Return what to tell the user.

    This comes before a new start writes anything. Without a checkpoint, the earlier start may
    have been another experiment, so its settings and its rejected groups are kept too.
    """
    if not folder.marker.exists():
        return []
    step, kept = checkpoints.latest_step(folder), RolledBack(folder)
    notes = _roll_back(folder, read_state(folder, step), step is not None, kept)
    if step is None:
        for name in REJECTED:
            for file in numbered(folder.rejected, name).values():
                kept.move(file)
        for file in (folder.marker, folder.config, folder.changes):
            if kept.path and file.exists():
                kept.copy(file)
    return notes + _say_where(kept, step)


def rewind(folder: RunFolder, state: QueueState, has_checkpoint: bool) -> list[str]:
    """Move aside all that was recorded after `state`, and return what to tell the user.

    It is safe to repeat if it is cut off.
    """
    for drafts in (folder.drafts, folder.checkpoint_drafts):
        shutil.rmtree(drafts, ignore_errors=True)
        drafts.mkdir()
    kept = RolledBack(folder)
    notes = _roll_back(folder, state, has_checkpoint, kept)
    return notes + _say_where(kept, state.scheduler.step - 1 if has_checkpoint else None)


def _roll_back(
    folder: RunFolder, state: QueueState, has_checkpoint: bool, kept: RolledBack
) -> list[str]:
    """Move the later records to `kept`. Return a warning for each file that lacks earlier ones."""
    last_step, warnings = state.scheduler.step - 1 if has_checkpoint else -1, []
    for file, size in (
        (folder.metrics, state.metrics_bytes),
        (folder.ledger, state.ledger_bytes),
        (folder.timeline, state.timeline_bytes),
    ):
        file.open("ab").close()
        if (found := file.stat().st_size) < size:
            warnings.append(
                f"warning: {file} is shorter than it was at the checkpoint of step {last_step}, "
                f"with {found:,} of {size:,} bytes. The run goes on without the missing rows."
            )
        kept.cut(file, _end_of_rows(file, min(size, found)))
    for place, name in ((folder.samples, STEP_SAMPLES), (folder.eval_samples, EVAL_SAMPLES)):
        for step, file in numbered(place, name).items():
            if step > last_step:
                kept.move(file)
        for draft in numbered(place, f".{name}.draft").values():
            draft.unlink()
    _roll_back_evals(folder.evals, last_step, kept)
    return warnings


def _roll_back_evals(file: Path, last_step: int, kept: RolledBack) -> None:
    """Evaluations end in any order, so their rows are sorted out by version, and not by place."""
    file.open("ab").close()
    earlier: list[bytes] = []
    later: list[bytes] = []
    for line in file.read_bytes().splitlines(keepends=True):
        stays = line.endswith(b"\n") and json.loads(line)["version"] <= last_step
        (earlier if stays else later).append(line)
    if later:
        write_atomically(kept.place_for(file), b"".join(later))
        write_atomically(file, b"".join(earlier))


def _end_of_rows(file: Path, size: int) -> int:
    """Return where the last whole row within `size` bytes ends. The next row must start there."""
    with file.open("rb") as stream:
        while size:
            start = stream.seek(max(0, size - BLOCK_BYTES))
            if (newline := stream.read(size - start).rfind(b"\n")) >= 0:
                return start + newline + 1
            size = start
    return 0


def _say_where(kept: RolledBack, step: int | None) -> list[str]:
    if kept.path is None:
        return []
    if step is None:
        return [f"The run has no checkpoint, so it starts over. Its records are in {kept.path}"]
    return [f"The records after the checkpoint of step {step} were moved to {kept.path}"]
