"""This module checks the data of a supervised run, and shows which of its tokens have a loss."""

import itertools
from typing import Any

from msgspec import structs

from asyncrl.config import Config
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.prompts import PreparedTask, check_vocabulary, endless_turns
from asyncrl.models.source import ModelSource
from asyncrl.role import ModelFacts
from asyncrl.tasks.data.dialogue_table import read_sequences
from asyncrl.tasks.data.loss_masks import LossMasker
from asyncrl.tasks.data.prepare import Prepared
from asyncrl.tasks.data.prepare_dialogues import prepare_dialogues
from asyncrl.tasks.data.render import Renderer


def prepare_supervised(config: Config, source: ModelSource) -> PreparedTask:
    """Render and measure the rows, and raise `ConfigError` if the model cannot take them."""
    data, model, tasks = config.data, source.architecture, config.tasks()
    if any(task.source.image_key for task in tasks):
        raise ConfigError("data.image_key is set, and supervised training takes no images.")
    if (limit := data.max_row_tokens or model.context_length) > model.context_length:
        raise ConfigError(
            f"data.max_row_tokens={limit} is beyond the model's context of {model.context_length}."
        )
    if data.chat_template not in (None, "none"):
        source.tokenizer.chat_template = data.chat_template  # the roles and the export get it too
    renderer = Renderer(source.tokenizer, data, [])
    masker, sources = LossMasker(renderer, source.stop_tokens), []
    warnings = endless_turns(renderer, source.stop_tokens) if renderer.template else []
    for number, task in enumerate(tasks):
        prepared = prepare_dialogues(
            task.source, data, renderer, masker, model.context_length, task.is_held_out
        )
        prepared.info = structs.replace(prepared.info, number=number)
        sources.append(prepared)
        warnings += prepared.warnings
    check_vocabulary(sources, model)
    # If a source's longest rows were skipped, those that are not measured may reach the limit.
    longest = max(limit if x.skipped and x.untokenised else x.longest for x in sources)
    count = len(data.train_sources())
    tools: list[list[Any]] = [[] for _ in sources]
    facts = ModelFacts(str(source.folder), model, source.stop_tokens, longest, limit, tools)
    return PreparedTask(sources[:count], sources[count:], facts, list(dict.fromkeys(warnings)))


def unused_settings(config: Config) -> list[str]:
    """Return a warning that names the settings for which the run's mode has no use."""
    if config.is_supervised:
        names = ", ".join(config._unused)
        return [f"Supervised training does not use these settings: {names}."] if names else []
    return ["Only asyncrl sft uses data.max_row_tokens."] if config.data.max_row_tokens else []


def first_row_parts(prepared: Prepared, tokenizer: Any) -> list[list[dict[str, Any]]]:
    """Decode each sequence of a source's first row, in parts with and without a loss."""
    sequences = []
    for sequence in read_sequences(prepared.spool, prepared.index[0]):
        edges = itertools.pairwise([0, *itertools.chain(*sequence.trained)])
        texts = [tokenizer.decode(sequence.tokens[start:end]) for start, end in edges]
        sequences.append([{"text": x, "loss": at % 2 == 1} for at, x in enumerate(texts)])
    return sequences
