"""This module decides where in its data a fork begins."""

from typing import Any

from msgspec.structs import replace

from asyncrl.queue.cursor import DataCursor, Redraw
from asyncrl.queue.state import QueueState

# These parts of a run's identity decide the order of its rows. Older runs have these defaults.
ORDER_OF_ROWS = {"data.rows": None, "run.seed": None, "data.shuffle": True, "data.sampler": None}


def has_same_order(parent_identity: dict[str, Any], identity: dict[str, Any]) -> bool:
    """Say whether a fork can go on from its parent's place in the data. Weights may differ."""
    return all(
        parent_identity.get(key, default) == identity.get(key, default)
        for key, default in ORDER_OF_ROWS.items()
    )


def cursor_for_fork(
    parent: QueueState, parent_identity: dict[str, Any], identity: dict[str, Any]
) -> DataCursor:
    """Return the `cursor` of a fork's first state, given the state that `read_state` returned.

    If the fork has the same order of rows, it first draws the rows that its parent had in flight,
    and then goes on from the parent's place. Otherwise it starts at the beginning of its data.
    """
    if not has_same_order(parent_identity, identity):
        return DataCursor()
    assert parent.cursor is not None
    in_flight = [
        Redraw(group.prompt.source, group.prompt.source_number, group.epoch, group.prompt.row)
        for group in parent.groups
        if group.id in parent.scheduler.admissions  # The others were trained but for stragglers.
    ]
    return replace(parent.cursor, redraws=in_flight + parent.cursor.redraws)
