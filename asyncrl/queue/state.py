"""The queue's part of a checkpoint, and its form as bytes."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, BinaryIO

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from asyncrl.config.live import LiveSettings
from asyncrl.queue.cursor import DataCursor
from asyncrl.queue.scheduler import SchedulerState
from asyncrl.queue.scheduler.lead import LeadState
from asyncrl.trajectory import Group, Trajectory
from asyncrl.wire.codec import pack, unpack

CHECKSUM_BYTES = 8
ARRAY_32 = b"\xdd"  # in msgpack, this starts an array, and is followed by its length


class QueueState(Struct):
    """Fields are stored by name. A new one needs a default, so that older checkpoints load."""

    scheduler: SchedulerState = msgspec.field(default_factory=SchedulerState, name="books")
    groups: list[Group] = []  # every admitted group that is not yet trained, tokens and all
    time_s: float = 0.0
    live: LiveSettings | None = None
    lead: LeadState = msgspec.field(default_factory=LeadState)
    cursor: DataCursor | None = None  # Older checkpoints lack it, and `read_state` fills it in.
    lacks_source_numbers: bool = False  # `read_state` sets this for those checkpoints too.
    metrics_bytes: int = 0  # this and the next two say how much of each file the checkpoint covers
    ledger_bytes: int = 0
    timeline_bytes: int = 0


@dataclass(frozen=True)
class PackedState:
    """This record keeps a state as it was, although trajectories grow while it is written."""

    fields: dict[str, msgspec.Raw]  # by their stored names, without the groups
    # Each group comes with the lengths that the sequences of each of its trajectories had.
    groups: list[tuple[Group, list[list[int]]]]


def pack_state(state: QueueState) -> PackedState:
    """Copy all of the state except its tokens. Those are only ever added to, so they can wait."""
    fields = [field for field in msgspec.structs.fields(state) if field.name != "groups"]
    groups = [
        (
            replace(group, trajectories=list(map(_without_later_changes, group.trajectories))),
            [[len(x.tokens) for x in trajectory.sequences] for trajectory in group.trajectories],
        )
        for group in state.groups
    ]
    packed = {x.encode_name: msgspec.Raw(pack(getattr(state, x.name))) for x in fields}
    return PackedState(packed, groups)


def write_state(
    file: BinaryIO, packed: PackedState, after_group: Callable[[], None], **file_sizes: int
) -> None:
    """Write a checksum and then one msgpack map, in which the groups come last and one by one."""
    checksum = xxhash.xxh3_64()
    file.write(bytes(CHECKSUM_BYTES))
    array_start = msgspec.Raw(ARRAY_32 + len(packed.groups).to_bytes(4, "big"))
    groups = (pack(_as_it_was(group, lengths)) for group, lengths in packed.groups)
    for piece in chain([pack({**packed.fields, **file_sizes, "groups": array_start})], groups):
        checksum.update(piece)
        file.write(piece)
        after_group()
    file.seek(0)
    file.write(checksum.digest())


def _without_later_changes(trajectory: Trajectory) -> Trajectory:
    observations, streams = trajectory.observations.copy(), trajectory.streams.copy()
    further = list(map(_without_later_changes, trajectory.further))
    return replace(trajectory, observations=observations, streams=streams, further=further)


def _as_it_was(group: Group, lengths: list[list[int]]) -> Group:
    pairs = zip(group.trajectories, lengths, strict=True)
    return replace(group, trajectories=[_cut(trajectory, *ends) for trajectory, ends in pairs])


def _cut(trajectory: Trajectory, end: int, *further_ends: int) -> Trajectory:
    arrays = {name: getattr(trajectory, name)[:end] for name in ("tokens", "logprobs", "versions")}
    return replace(trajectory, **arrays, further=list(map(_cut, trajectory.further, further_ends)))


def decode_state(data: bytes) -> QueueState:
    checksum, body = data[:CHECKSUM_BYTES], memoryview(data)[CHECKSUM_BYTES:]
    if checksum != xxhash.xxh3_64_digest(body):
        raise ValueError("its checksum is wrong")
    state = unpack(body, QueueState)
    if state.live is None:
        _migrate(state, msgspec.msgpack.decode(body))
    return state


def _migrate(state: QueueState, stored: dict[str, Any]) -> None:
    """Checkpoints without live settings also lack trajectories' streams and groups' `excused`."""
    for group, stored_group in zip(state.groups, stored["groups"], strict=True):
        admission = state.scheduler.admissions.get(group.id)
        group.excused = admission is not None and admission.excused
        for trajectory, fields in zip(
            group.trajectories, stored_group["trajectories"], strict=True
        ):
            if fields.get("routes"):
                trajectory.streams["routes"] = fields["routes"]
