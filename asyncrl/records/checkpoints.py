"""The folders under `checkpoints/`. One is written as a draft, and moved there once it is whole."""

import re
import shutil
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.schedule import is_evaluated
from asyncrl.records.files import read_rows, replace_folder, sync
from asyncrl.records.folder import RunFolder
from asyncrl.records.metrics.scores import score_of

LEARNER = "learner"  # Megatron's distributed checkpoint
QUEUE = "queue.msgpack"


def path_of(folder: RunFolder, step: int) -> Path:
    """Return the folder of a step's checkpoint."""
    return folder.checkpoints / f"step-{step:06d}"


def draft_of(folder: RunFolder, step: int) -> Path:
    """Return the folder in which a step's checkpoint is written until it is whole."""
    return folder.drafts / f"step-{step:06d}"


def saved_steps(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def latest_step(folder: RunFolder) -> int | None:
    return max(saved_steps(folder), default=None)


def scores_by_version(folder: RunFolder) -> dict[int, float | None]:
    rows = defaultdict(list)
    for row in read_rows(folder.evals):
        rows[row["version"]].append(row)
    return {version: score_of(rows[version]) for version in rows}


def best_step(folder: RunFolder) -> int | None:
    """Find the checkpoint with the highest evaluation. Of equals, the latest wins."""
    scores = scores_by_version(folder)
    ranked = [(scores[step], step) for step in saved_steps(folder) if scores.get(step) is not None]
    return max(ranked)[1] if ranked else None


def unscored_versions(folder: RunFolder, config: Config, resume_step: int | None) -> list[int]:
    """List the earlier versions that were due an evaluation and got none, and are still saved."""
    scored = scores_by_version(folder)
    earlier = {step for step in [0, *saved_steps(folder)] if step < (resume_step or 0)}
    return sorted(step for step in earlier - scored.keys() if is_evaluated(config, step))


def commit(folder: RunFolder, step: int) -> None:
    """Make a whole draft durable, and move it to `checkpoints/`."""
    draft, target = draft_of(folder, step), path_of(folder, step)
    if target.exists():
        # No step has closed since it was saved, so only the queue has anything new.
        (draft / QUEUE).replace(target / QUEUE)
        sync(target)
        shutil.rmtree(draft)
        return
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    replace_folder(draft, target)


def prune(folder: RunFolder, keep_last: int, keep_also: Collection[int | None]) -> None:
    """Delete all checkpoints but the newest `keep_last` and those of the steps in `keep_also`."""
    for step in saved_steps(folder)[:-keep_last]:
        if step not in keep_also:
            # Moved out first, so that a crash leaves no half-deleted checkpoint behind.
            doomed = path_of(folder, step).rename(folder.drafts / f"old-{step}")
            shutil.rmtree(doomed)
