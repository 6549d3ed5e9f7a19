"""The cursor is a run's place in its data. It does not depend on the numbers of the groups."""

from msgspec import Struct

from asyncrl.config.live import SourceWeights
from asyncrl.trajectory import Ints


class Redraw(Struct, frozen=True):
    """This row was in flight at the checkpoint that the run was forked from."""

    source_number: int
    epoch: int
    row: int


class GroupResult(Struct, frozen=True):
    """A user's sampler is told this much about a group that has ended."""

    source_number: int
    row: int
    rewards: list[float]
    fate: str  # This is "kept", or the ledger's reason for setting the group aside.


class DataCursor(Struct):
    """Checkpoints store these fields by name. A run that has drawn nothing has their defaults."""

    redraws: list[Redraw] = []  # These rows come before all others.

    # These three fields are the place in a mixture, whose pattern begins anew with new weights.
    weights: SourceWeights = ()
    drawn_before: tuple[int, ...] = ()  # Each source gave so many rows before the pattern began.
    turn: int = 0  # The pattern has given this many rows.

    # These four fields are the place of a user's sampler.
    times_drawn: list[Ints] = []  # There is a count for each usable row of each source.
    sampler_state: str | None = None  # This JSON is what its `state_dict` last returned.
    # The sampler has had these calls since then. None stands for a call of `choose`.
    later_calls: list[GroupResult | None] = []
    # A fork redraws these rows, each a source's number and a row, although it has their results.
    observed: list[tuple[int, int]] = []
