"""This module works out what the few commands print that launch scripts use to find paths."""

import os

from asyncrl.commands.verl.unknown import UNKNOWN


def output_of(commands: list[list[str]], folder: str) -> str | None:
    """Return what a chain of commands prints when it starts in `folder`, or None if unknown."""
    if any(UNKNOWN in word for words in commands for word in words):
        return None
    match commands:
        case [[_, "-c", "import torch_npu"], ["echo", _], ["echo", without_npu]]:
            return without_npu  # verl's scripts probe for Ascend's devices, and asyncrl has none
        case [["cd", *_, path], ["pwd", *_]]:
            return folder_after_cd(folder, path)
        case [["pwd", *_]]:
            return folder
        case [["dirname", *_, path]]:
            return os.path.dirname(path.rstrip("/")) or "."
        case [["basename", path]]:
            return os.path.basename(path.rstrip("/"))
        case [["realpath", path]] | [["readlink", "-f", path]] if UNKNOWN not in folder:
            return os.path.realpath(os.path.join(folder, path))
    return None


def folder_after_cd(folder: str, path: str) -> str:
    """Return the working directory after `cd path`. It is unknown if a part that it needs is."""
    joined = os.path.join(folder, os.path.expanduser(path) if UNKNOWN not in path else path)
    return joined if UNKNOWN in joined else os.path.normpath(joined)
