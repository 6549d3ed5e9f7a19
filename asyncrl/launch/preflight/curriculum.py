"""This module tries the user's own filter and sampler before the run starts."""

from contextlib import closing

from asyncrl.algo.filters import load_own_filter
from asyncrl.config import Config
from asyncrl.config.schema import Mode
from asyncrl.errors import ConfigError, RunError
from asyncrl.queue.cursor import DataCursor, GroupResult
from asyncrl.queue.resume import read_state
from asyncrl.queue.sampled_order import SampledOrder
from asyncrl.records.folder import RunFolder
from asyncrl.tasks.data.prepare import Prepared
from asyncrl.tasks.data.source_rows import SourceRows

COMPARED_CHOICES = 8


def check_curriculum(
    config: Config, train: list[Prepared], folder: RunFolder, resume_step: int | None
) -> list[str]:
    """Raise `ConfigError` if the filter or the sampler cannot work, and return any warnings."""
    if config.mode is not Mode.TRAIN:
        return []
    load_own_filter(config.filter)
    if config.data.sampler is None:
        return []
    sources = {each.info.label: SourceRows(each.spool, each.index) for each in train}
    cursor = read_state(folder, resume_step).cursor or DataCursor()
    try:
        if _survives_a_checkpoint(config, sources, cursor):
            return []
    except RunError as error:
        raise ConfigError(str(error)) from None
    return [
        "data.sampler chooses other rows after load_state_dict than it would have chosen, so a "
        "resume will change the order of the rows. Does state_dict include its random generator?"
    ]


def _survives_a_checkpoint(
    config: Config, sources: dict[str, SourceRows], cursor: DataCursor
) -> bool:
    """Give a sampler made-up results, and see whether one that loads its state chooses alike."""
    rewards = [float(n % 2) for n in range(config.batch.samples_per_prompt)]
    results = [(rewards, "kept"), ([0.0] * len(rewards), "filtered"), ([], "reward_error")]
    tables = list(sources.values())
    with (
        closing(SampledOrder(sources, config)) as first,
        closing(SampledOrder(sources, config)) as second,
    ):
        first.go_on_from(cursor)
        for told in results:
            number, _, place = first.next_row()
            first.group_ended(GroupResult(number, tables[number].number_at(place), *told))
        saved = first.cursor()
        if first.failure is not None:
            raise RunError(first.failure)
        second.go_on_from(saved)
        choices = range(len(saved.redraws) + COMPARED_CHOICES)
        return all(first.next_row() == second.next_row() for _ in choices)
