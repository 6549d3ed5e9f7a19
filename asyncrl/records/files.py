"""This module writes files so that a crash leaves the old content or the new, never a mix."""

import json
import os
import shutil
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Wait until a file or a folder's list of names is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    """Replace a file in one step. With `durable`, its content reaches the disk first."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    if durable:
        sync(draft)
    draft.replace(path)


def replace_folder(draft: Path, target: Path) -> None:
    """Put the finished folder `draft` in the place of `target`, and delete what was there."""
    old = draft.with_name(f"{draft.name}.old")
    if target.exists():
        target.rename(old)
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def append_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    """Append rows to a JSONL file."""
    with path.open("a") as file:
        file.write("".join(json.dumps(row, allow_nan=False) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """Read the whole lines of a JSONL file, if it exists. A crash may have cut off the last."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
