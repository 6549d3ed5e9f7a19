"""The groups of an older checkpoint lack their source's number, which chooses their reward."""

from msgspec.structs import replace

from asyncrl.queue.state import QueueState
from asyncrl.tasks.data.mixture import Mixture


def restore_source_numbers(state: QueueState, sizes: list[int]) -> None:
    """Repeat each group's draw, which followed from its id. Its label may have changed since.

    `sizes` has the number of usable rows in each training source.
    """
    if not state.lacks_source_numbers or len(sizes) == 1:
        return
    assert state.cursor is not None
    mixture = Mixture(sizes, state.cursor.weights, seed=0, shuffle=False)
    for group in state.groups:
        group.prompt = replace(group.prompt, source_number=mixture.draw(group.id)[0])
