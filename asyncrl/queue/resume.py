"""Reading the queue's part of a checkpoint, and taking the run's records back to it."""

import json
import os
import shutil
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.queue.state import QueueState, decode_state
from asyncrl.records import checkpoints
from asyncrl.records.files import read_rows, write_atomically
from asyncrl.records.folder import RunFolder


def read_state(folder: RunFolder, step: int | None) -> QueueState:
    """Read the state in a checkpoint, or without one, the state before the first step."""
    if step is None:
        return QueueState()
    path = checkpoints.path_of(folder, step)
    try:
        state = decode_state((path / checkpoints.QUEUE).read_bytes())
        if not (path / checkpoints.LEARNER / ".metadata").is_file():
            raise ValueError("the learner's part is missing")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"The checkpoint {path} is damaged: {error}. Move it away to resume from the one "
            "before it, or choose another run.dir."
        ) from None
    return state


def rewind(folder: RunFolder, state: QueueState, has_checkpoint: bool) -> None:
    """Remove all that was recorded after `state`. Safe to repeat if it is cut off."""
    last_step = state.scheduler.step - 1
    _truncate(folder.metrics, state.metrics_bytes)
    _truncate(folder.ledger, state.ledger_bytes)
    _truncate(folder.timeline, state.timeline_bytes)
    for file in [*folder.samples.glob("step-*.parquet"), *folder.eval_samples.glob("*.parquet")]:
        if int(file.stem.rpartition("-")[2]) > last_step:
            file.unlink()
    for file in folder.samples.glob(".*.draft"):
        file.unlink()
    evals = read_rows(folder.evals) if has_checkpoint else []
    kept = "".join(json.dumps(row) + "\n" for row in evals if row["version"] <= last_step)
    write_atomically(folder.evals, kept.encode())
    shutil.rmtree(folder.drafts, ignore_errors=True)
    folder.drafts.mkdir()


def _truncate(path: Path, size: int) -> None:
    path.touch()
    os.truncate(path, min(size, path.stat().st_size))
