"""A run that is only measured. It ends after some steps, and saves no checkpoint."""

from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct


class GroupShape(NamedTuple):
    """Of one group."""

    prompt: int
    lengths: list[int]
    has_signal: bool = True  # without it, the learner makes no pass


class Trial(Struct, frozen=True):
    steps: int
    replayed: list[GroupShape] = []  # group n takes the nth, and they start over when they run out
    modules: dict[str, str] = {}  # by kind of role: what runs in its place, in an emulation


def read_replayed(file: Path) -> list[GroupShape]:
    return msgspec.json.decode(file.read_bytes(), type=list[GroupShape]) if file.exists() else []
