"""The folders under `checkpoints/`. One is written as a draft, and moved there once it is whole."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path

from asyncrl.config import Config
from asyncrl.config.schedule import is_evaluated
from asyncrl.records.files import (
    delete_ours,
    has_only,
    move_file,
    numbered,
    read_rows,
    replace_folder,
    sync,
)
from asyncrl.records.folder import CHECKPOINT, RunFolder
from asyncrl.records.links import require_target
from asyncrl.records.metrics.scores import scores_of_versions

LEARNER = "learner"  # Megatron's distributed checkpoint
QUEUE = "queue.msgpack"
OUR_FILES = (
    r"queue\.msgpack"
    r"|learner/(__\d+_\d+\.distcp|\.metadata|metadata\.json|common\.pt|checksums\.json)"
)
PRUNED = ".pruned"  # marks a folder that is no checkpoint, and stays for a user's files in it


def path_of(folder: RunFolder, step: int) -> Path:
    """Return the folder of a step's checkpoint."""
    return folder.checkpoints / CHECKPOINT.format(step)


def draft_of(folder: RunFolder, step: int) -> Path:
    """Return the folder in which a step's checkpoint is written until it is whole."""
    return folder.checkpoint_drafts / CHECKPOINT.format(step)


def saved_steps(folder: RunFolder) -> list[int]:
    found = numbered(folder.checkpoints, CHECKPOINT)
    return [step for step, path in found.items() if not (path / PRUNED).exists()]


def latest_step(folder: RunFolder) -> int | None:
    """Find the step to resume from. A link that leads nowhere is an error, not a fresh start."""
    require_target(folder.checkpoints)
    return max(saved_steps(folder), default=None)


def scores_by_version(folder: RunFolder) -> dict[int, float | None]:
    return scores_of_versions(read_rows(folder.evals))


def target_version(folder: RunFolder, config: Config) -> int | None:
    """Find the first version whose recorded evaluation reached `eval.target`."""
    target = config.eval.target
    for version, score in scores_by_version(folder).items():
        if target is not None and score is not None and score >= target:
            return version
    return None


def best_step(folder: RunFolder) -> int | None:
    """Find the checkpoint with the highest evaluation. Of equals, the latest wins."""
    scores = scores_by_version(folder)
    ranked = [(scores[step], step) for step in saved_steps(folder) if scores.get(step) is not None]
    return max(ranked)[1] if ranked else None


def unscored_versions(folder: RunFolder, config: Config, resume_step: int | None) -> list[int]:
    """List the earlier versions that were due an evaluation and got none, and are still saved."""
    scored = scores_by_version(folder)
    versions = [folder.first_version(), *saved_steps(folder)]
    earlier = {step for step in versions if step < (resume_step or 0)}
    return sorted(step for step in earlier - scored.keys() if is_evaluated(config, step))


def commit(folder: RunFolder, step: int, on_progress: Callable[[], None] = lambda: None) -> None:
    """Make a whole draft durable, and move it to `checkpoints/`."""
    draft, target = draft_of(folder, step), path_of(folder, step)
    if step in saved_steps(folder):
        # No step has closed since it was saved, so only the queue has anything new.
        move_file(draft / QUEUE, target / QUEUE)
        sync(target)
        shutil.rmtree(draft)
        return
    for path in [*draft.rglob("*"), draft]:
        sync(path)
        on_progress()
    replace_folder(draft, target, OUR_FILES)
    (target / PRUNED).unlink(missing_ok=True)


def prune(folder: RunFolder, keep_last: int, keep_also: Collection[int | None]) -> None:
    """Delete all checkpoints but the newest `keep_last` and those of the steps in `keep_also`.

    A checkpoint that a user has replaced with a link stays, and so do a user's files in one.
    So does the checkpoint that a fork began with, since a replay of the fork starts there.
    """
    keep_also = [*keep_also, folder.first_version() or None]
    for step in saved_steps(folder)[:-keep_last]:
        if step not in keep_also and not path_of(folder, step).is_symlink():
            delete(folder, step)


def delete(folder: RunFolder, step: int) -> None:
    """Delete our files of a checkpoint. It ceases to be one at once, so a crash leaves no half."""
    path = path_of(folder, step)
    if has_only(path, OUR_FILES):
        folder.checkpoint_drafts.mkdir(exist_ok=True)
        shutil.rmtree(path.rename(folder.checkpoint_drafts / f"old-{step}"))
    else:
        (path / PRUNED).touch()
        sync(path)
        delete_ours(path, OUR_FILES)
