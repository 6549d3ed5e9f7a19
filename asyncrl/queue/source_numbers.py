"""The groups of an older checkpoint lack their source's number, which chooses their reward."""

from msgspec.structs import replace

from asyncrl.config import Config
from asyncrl.queue.state import QueueState
from asyncrl.records.folder import RunFolder
from asyncrl.tasks.data.mixture import Mixture
from asyncrl.tasks.data.table import table_size


def restore_source_numbers(state: QueueState, config: Config, folder: RunFolder) -> None:
    """Repeat each group's draw, which followed from its id. Its label may have changed since."""
    count = len(config.data.train_sources())
    if not state.lacks_source_numbers or count == 1:
        return
    assert state.cursor is not None
    sizes = [table_size(folder.prompts / f"train-{number}") for number in range(count)]
    mixture = Mixture(sizes, state.cursor.weights, config.run.seed, shuffle=False)
    for group in state.groups:
        group.prompt = replace(group.prompt, source_number=mixture.draw(group.id)[0])
