"""This module writes files so that a crash leaves the old content or the new, never a mix."""

import contextlib
import errno
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A model may have fewer of these files than the one that it replaces.
WEIGHT_FILES = r"model-\d{4,}-\d{3,}\.safetensors|adapter/adapter_(model\.safetensors|config\.json)"
MODEL_CONFIG = "config.json"  # nothing loads a model's folder that lacks it


def sync(path: Path) -> None:
    """Wait until a file or a folder's list of names is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def drafting(path: Path, durable: bool = True) -> Iterator[Path]:
    """Give a draft that replaces `path` at the end. With `durable`, it is on the disk first."""
    draft = path.with_name(f".{path.name}.draft")
    yield draft
    if durable:
        sync(draft)
    draft.replace(path)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    with drafting(path, durable) as draft:
        draft.write_bytes(content)


def move_file(source: Path, target: Path) -> None:
    """Move a file, also to another disk. The target appears whole, before the source goes."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        draft = shutil.copyfile(source, target.with_name(f".{target.name}.draft"))
        sync(draft)
        draft.replace(target)
        sync(target.parent)
        source.unlink()


def replace_folder(draft: Path, target: Path, ours: str = WEIGHT_FILES) -> None:
    """Move the finished folder `draft` to `target`, where all that others wrote stays in place.

    Of the files that were there, those with a name in the draft are replaced, and those whose
    path matches `ours` are deleted. The target may be a link or a mount. It lacks its config.json
    for the instant in which the files change, so that a mix of two models never loads.
    """
    if not target.exists():
        draft.rename(target)
        sync(target.parent)
        return
    staged = target / ".draft"  # the draft is on the target's disk, so the rest is only renaming
    shutil.rmtree(staged, ignore_errors=True)
    try:
        shutil.move(draft, staged, shutil.copyfile)
        files = sorted(_files_in(staged), key=lambda name: name == MODEL_CONFIG)
        for name in files:
            sync(staged / name)
        if MODEL_CONFIG in files:
            (target / MODEL_CONFIG).unlink(missing_ok=True)
            sync(target)
        delete_ours(target, ours)
        for name in files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            move_file(staged / name, target / name)
        sync(target)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def delete_ours(folder: Path, ours: str) -> None:
    """Delete the files whose path in the folder matches `ours`, and the folders this empties."""
    for name in _files_in(folder):
        if re.fullmatch(ours, name):
            (folder / name).unlink()
            if "/" in name:
                with contextlib.suppress(OSError):  # the folder may hold other files
                    (folder / name).parent.rmdir()


def has_only(folder: Path, ours: str) -> bool:
    """Return whether the path of every file in the folder matches `ours`."""
    return all(re.fullmatch(ours, name) for name in _files_in(folder))


def _files_in(folder: Path) -> list[str]:
    """List the paths of all files in a folder. A link counts as a file, and is not followed."""
    files = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    return [str(file.relative_to(folder)) for file in files]


def numbered(folder: Path, name: str) -> dict[int, Path]:
    """Find, in order, what is called exactly `name.format(number)`, as "step-{:06d}" would be."""
    found = {}
    for path in folder.glob("*"):
        digits = re.search("[0-9]+", path.name)
        if digits and path.name == name.format(int(digits[0])):
            found[int(digits[0])] = path
    return dict(sorted(found.items()))


def append_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Append rows to a JSONL file."""
    with path.open("a") as file:
        file.write("".join(json.dumps(row, allow_nan=False) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read the whole lines of a JSONL file, if it exists. A crash may have cut off the last."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
