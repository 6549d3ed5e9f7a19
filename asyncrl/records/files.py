"""Writing files so that a crash leaves the old content or the new, never a mix."""

import json
import os
import shutil
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes, durable: bool = True) -> None:
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    if durable:
        sync(draft)
    draft.replace(path)


def replace_folder(draft: Path, target: Path) -> None:
    """Put a finished folder in place. One that was there goes beside the draft to be deleted."""
    old = draft.with_name(f"{draft.name}.old")
    if target.exists():
        target.rename(old)
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def append_rows(path: Path, rows: list[dict[str, Any]]) -> None:
    with path.open("a") as file:
        file.write("".join(json.dumps(row, allow_nan=False) + "\n" for row in rows))


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole lines of a JSONL file; a crash may have cut off the last."""
    if not path.exists():
        return []
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
