"""The queue's view of the data that the driver prepared."""

import functools
from pathlib import Path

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

        def get_masker() -> LossMasker:
            return LossMasker(get_renderer(0), model.stop_tokens)

        def stems(kind: str, count: int) -> list[Path]:
            return [folder.prompts / f"{kind}-{number}" for number in range(count)]

        limit = model.prompt_limit
        # In supervised training, the learner reads the evaluation sets.
        held_out = 0 if config.is_supervised else len(config.data.eval_sets(config.eval))
        self.eval_sets = [PromptTable(x, get_renderer, limit) for x in stems("eval", held_out)]
        self._sampling = Sampling(config.rollout.max_new_tokens, config.rollout.temperature)
        self._train: list[PromptTable | DialogueTable] = [
            DialogueTable(stem, limit, get_masker)
            if config.is_supervised
            else PromptTable(stem, get_renderer, limit)
            for stem in stems("train", len(config.data.train_sources()) * config.mode.trains)
        ]
        rows = {table.info.label: table.rows for table in self._train}
        self.order: RowOrder = (
            SampledOrder(rows, config)
            if rows and config.data.sampler
            else MixedOrder(rows, config.run.seed, config.data.shuffle)
        )

    def draw(self, group: int) -> DrawnPrompt:
        source, epoch, place = self.order.next_row()
        try:
            found = self._train[source][place]
        except BadPrompt as bad:
            return DrawnPrompt(epoch, bad.prompt, Flaw(bad.reason, bad.detail))
        prompt, response = found if isinstance(found, tuple) else (found, None)
        return DrawnPrompt(epoch, prompt, response=response)

    def sampling_for(self, group: int, index: int) -> Sampling:
        return self._sampling

    def reward_for(self, group: int, index: int, scored: float) -> float:
        return scored
