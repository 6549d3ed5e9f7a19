"""This module finds damage in the learner's part of a checkpoint, and says how to go on."""

import itertools
import pickle
import shlex
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from asyncrl.errors import ConfigError
from asyncrl.records.checkpoints import LEARNER, path_of, saved_steps
from asyncrl.records.folder import RunFolder

MANIFEST = "checksums.json"
TORCH_INDEX = ".metadata"
COUNTERS_FILE = "common.pt"
COUNTERS_KEY = "common_state/shard_0_1"  # where Megatron 0.19 itself puts the counters
THREADS = 4
READ_BYTES = 2**22


class Checksum(msgspec.Struct, frozen=True):
    """This record is a file's entry in the manifest."""

    size: int
    xxh3: str


def checksum_of(file: Path) -> Checksum:
    """Read a file, and return its entry for the manifest."""
    digest, size = xxhash.xxh3_64(), 0
    with file.open("rb") as stream:
        while content := stream.read(READ_BYTES):
            digest.update(content)
            size += len(content)
    return Checksum(size, digest.hexdigest())


def encode_manifest(files: dict[str, Checksum]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(files, order="sorted"))


def verify(checkpoint_folder: Path, rank: int = 0, ranks: int = 1) -> None:
    """Raise a ConfigError if a file is damaged. Each of several ranks reads its share of them."""
    learner = checkpoint_folder / LEARNER
    if not (learner / MANIFEST).exists():
        if flaw := _flaw_without_manifest(learner):
            raise damaged(checkpoint_folder, flaw)
        return
    try:
        files = msgspec.json.decode((learner / MANIFEST).read_bytes(), type=dict[str, Checksum])
    except (OSError, ValueError, msgspec.DecodeError):
        files = {}
    if TORCH_INDEX not in files:
        raise damaged(checkpoint_folder, f"{LEARNER}/{MANIFEST} cannot be read")
    ours = sorted(files, key=lambda name: files[name].size, reverse=True)[rank::ranks]
    with ThreadPoolExecutor(THREADS, thread_name_prefix="checksum") as threads:
        for flaw in threads.map(lambda name: _flaw(learner / name, files[name]), ours):
            if flaw:
                threads.shutdown(cancel_futures=True)
                raise damaged(checkpoint_folder, flaw)


def damaged(checkpoint_folder: Path, what: str) -> ConfigError:
    """Make the error for a checkpoint. `what` is a clause that names the file and its flaw."""
    folder = checkpoint_folder.absolute()
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    places = (folder.with_name(f"damaged-{folder.name}{suffix}") for suffix in suffixes)
    aside = next(place for place in places if not place.exists())
    run = RunFolder(folder.parent.parent)
    latest = max((step for step in saved_steps(run) if path_of(run, step) != folder), default=None)
    outcome = (
        "There is no checkpoint before it, so the run would then start again from its first step."
        if latest is None
        else f"The run would then resume from step {latest}."
    )
    if latest is None and run.first_version():
        outcome = "There is no checkpoint before it, so the run would then have to be forked again."
    return ConfigError(
        f"The checkpoint {folder} is damaged: {what.rstrip('.')}. Restore it from a copy, or move "
        f"it away:\n  {shlex.join(['mv', str(folder), str(aside)])}\n{outcome}"
    )


def _flaw(file: Path, written: Checksum) -> str | None:
    name = f"{LEARNER}/{file.name}"
    try:
        if (size := file.stat().st_size) != written.size:
            return f"{name} has {size:,} bytes, and {written.size:,} were written"
        if checksum_of(file) != written:
            return f"{name} does not match its checksum"
    except FileNotFoundError:
        return f"{name} is missing"
    except OSError as error:
        return f"{name} cannot be read ({error.strerror})"
    return None


def _flaw_without_manifest(learner: Path) -> str | None:
    """The first release wrote no checksums, but torch's index tells how long each file must be."""
    if not (learner / TORCH_INDEX).exists():
        return f"{LEARNER}/{TORCH_INDEX} is missing"
    ends: dict[str, int] = {}
    try:
        with (learner / TORCH_INDEX).open("rb") as stream:
            index = _IndexReader(stream).load().state
        for place in (stored.state for stored in index["storage_data"].values()):
            name = place["relative_path"]
            ends[name] = max(ends.get(name, 0), place["offset"] + place["length"])
        if COUNTERS_KEY not in index["state_dict_metadata"]:
            ends[COUNTERS_FILE] = 0
    except Exception:  # a damaged pickle can raise anything
        return f"{LEARNER}/{TORCH_INDEX} cannot be read"
    for name, end in ends.items():
        file = learner / name
        if not file.exists():
            return f"{LEARNER}/{name} is missing"
        if file.stat().st_size < end or (name == COUNTERS_FILE and not zipfile.is_zipfile(file)):
            return f"{LEARNER}/{name} is cut short"
    return None


class _IndexReader(pickle.Unpickler):
    """This reader takes torch's index as plain data, so that it imports and runs nothing."""

    def find_class(self, module: str, name: str) -> type:
        return _Pickled


class _Pickled:
    """This class stands in for every class in the index, and keeps only an object's state."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state
