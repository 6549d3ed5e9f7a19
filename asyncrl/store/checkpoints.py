"""The folders under `checkpoints/`. One is written as a draft, and moved there once it is whole."""

import re
import shutil
from collections.abc import Collection
from pathlib import Path

from asyncrl.store.files import read_rows, replace_folder, sync
from asyncrl.store.folder import RunFolder

LEARNER = "learner"  # Megatron's distributed checkpoint
QUEUE = "queue.msgpack"


def path_of(folder: RunFolder, step: int) -> Path:
    return folder.checkpoints / f"step-{step:06d}"


def draft_of(folder: RunFolder, step: int) -> Path:
    return folder.drafts / f"step-{step:06d}"


def saved_steps(folder: RunFolder) -> list[int]:
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.checkpoints.glob("step-*"))
    return sorted(int(name[1]) for name in names if name)


def latest_step(folder: RunFolder) -> int | None:
    return max(saved_steps(folder), default=None)


def best_step(folder: RunFolder) -> int | None:
    """The checkpoint with the highest evaluation; of equals, the latest."""
    saved = saved_steps(folder)
    scores = [
        (row["reward/mean"], row["version"])
        for row in read_rows(folder.evals)
        if row["version"] in saved and row["reward/mean"] is not None
    ]
    return max(scores)[1] if scores else None


def commit(folder: RunFolder, step: int) -> None:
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
    for step in saved_steps(folder)[:-keep_last]:
        if step not in keep_also:
            # Moved out first, so that a crash leaves no half-deleted checkpoint behind.
            doomed = path_of(folder, step).rename(folder.drafts / f"old-{step}")
            shutil.rmtree(doomed)
