"""The queue's view of the data that the driver prepared."""

import functools

from asyncrl.config.schema import Mode
from asyncrl.queue.demonstrations import Demonstrations
from asyncrl.queue.flaws import Flaw
from asyncrl.queue.order import MixedOrder, RowOrder
from asyncrl.queue.sampled_order import SampledOrder
from asyncrl.queue.workload import DrawnPrompt
from asyncrl.role import Role
from asyncrl.tasks.data.dialogue_table import DialogueTable
from asyncrl.tasks.data.loss_masks import LossMasker
from asyncrl.tasks.data.render import Renderer, load_renderer
from asyncrl.tasks.data.table import BadPrompt, PromptTable
from asyncrl.wire.messages import Sampling


class DataWorkload:
    """The work of a real run: its data, sampled as the settings say, with the real rewards."""

    def __init__(self, role: Role) -> None:
        config, folder, model = role.config, role.folder, role.spec.model

        @functools.cache
        def get_tokenizer() -> object:
            return load_renderer(folder.model_files, config.data, []).tokenizer

        def get_renderer(source_number: int) -> Renderer:
            return Renderer(get_tokenizer(), config.data, model.tools[source_number])

        def open_tables(kind: str, count: int) -> list[PromptTable]:
            stems = [folder.prompts / f"{kind}-{number}" for number in range(count)]
            return [PromptTable(stem, get_renderer, model.prompt_limit) for stem in stems]

        self.eval_sets = open_tables("eval", len(config.data.eval_sets(config.eval)))
        self._sampling = Sampling(config.rollout.max_new_tokens, config.rollout.temperature)
        sources = config.data.train_sources() if config.mode is Mode.TRAIN else []
        self._train = open_tables("train", len(sources))
        rows = {table.info.label: table.rows for table in self._train}
        self.order: RowOrder = (
            SampledOrder(rows, config)
            if rows and config.data.sampler
            else MixedOrder(rows, config.run.seed, config.data.shuffle)
        )

    def draw(self, group: int) -> DrawnPrompt:
        source, epoch, place = self.order.next_row()
        try:
            return DrawnPrompt(epoch, self._train[source][place])
        except BadPrompt as bad:
            return DrawnPrompt(epoch, bad.prompt, Flaw(bad.reason, bad.detail))

    def sampling_for(self, group: int, index: int) -> Sampling:
        return self._sampling

    def reward_for(self, group: int, index: int, scored: float) -> float:
        return scored


def open_demonstrations(role: Role) -> Demonstrations:
    """Open the training rows of a supervised run."""
    config, folder, model = role.config, role.folder, role.spec.model

    @functools.cache
    def get_masker() -> LossMasker:
        return LossMasker(load_renderer(folder.model_files, config.data, []), model.stop_tokens)

    stems = [folder.prompts / f"train-{x}" for x in range(len(config.data.train_sources()))]
    return Demonstrations(config, [DialogueTable(x, model.prompt_limit, get_masker) for x in stems])
