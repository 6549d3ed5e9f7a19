"""In supervised training, the learner itself measures the loss on each evaluation set."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state

from asyncrl.learner.rounds import round_rule
from asyncrl.learner.shares import deal_round
from asyncrl.learner.trainer import Trainer
from asyncrl.tasks.data.dialogue_table import DialogueTable
from asyncrl.trajectory import Group


def held_out_losses(
    trainer: Trainer, tables: list[DialogueTable], must_stop: Callable[[], bool] = lambda: False
) -> list[dict[str, Any]]:
    """Return each set's figures, or none if the run stops first. Every rank reads every row."""
    copy, rows = parallel_state.get_data_parallel_rank(), []
    for table in tables:
        total, tokens = 0.0, 0
        for groups in _rounds_of(table, round_rule(trainer.config).full_tokens):
            if must_stop():
                return []
            shares = deal_round(groups, trainer.config, trainer.needs, trainer.model)
            logprobs, count = trainer.score(shares[copy])
            total, tokens = total + logprobs, tokens + count
        loss = -total / tokens if math.isfinite(total) else None
        rows.append({"set": table.info.label, "loss": loss, "rows": len(table), "tokens": tokens})
    return rows


def _rounds_of(table: DialogueTable, full_tokens: int) -> Iterator[list[Group]]:
    groups, tokens = [], 0
    for place in range(len(table)):
        prompt, response = table[place]
        groups.append(Group(place, 0, 0, prompt, [response]))
        tokens += sum(len(x.prompt_in(prompt)) + len(x.tokens) for x in response.sequences)
        if tokens >= full_tokens or place == len(table) - 1:
            yield groups
            groups, tokens = [], 0
