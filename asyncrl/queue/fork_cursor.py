"""This module decides where in its data a fork begins."""

from typing import Any

from msgspec.structs import replace

from asyncrl.queue.cursor import DataCursor, Redraw
from asyncrl.queue.source_numbers import restore_source_numbers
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
    parent: QueueState, parent_identity: dict[str, Any], identity: dict[str, Any], sizes: list[int]
) -> DataCursor:
    """Return the `cursor` of a fork's first state, given the state that `read_state` returned.

    If the fork has the same order of rows, it first draws the rows that its parent had in flight,
    and then goes on from the parent's place. Otherwise it starts at the beginning of its data.
    """
    if not has_same_order(parent_identity, identity):
        return DataCursor()
    assert parent.cursor is not None
    restore_source_numbers(parent, sizes)
    redraws, observed = [], parent.cursor.observed.copy()
    for group in parent.groups:
        if (admission := parent.scheduler.admissions.get(group.id)) is None:
            continue  # The group was trained but for its stragglers.
        redraws.append(Redraw(group.prompt.source_number, group.epoch, group.prompt.row))
        has_ended = all(group.trajectories[index].straggler for index in admission.unfinished)
        if has_ended and identity.get("data.sampler"):
            observed.append((group.prompt.source_number, group.prompt.row))
    return replace(parent.cursor, redraws=redraws + parent.cursor.redraws, observed=observed)
