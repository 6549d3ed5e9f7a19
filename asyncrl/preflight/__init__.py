"""Everything that can be checked before a role starts. Nothing here writes to the run's folder."""

from dataclasses import dataclass
from typing import Any

import pyarrow.compute as pc

from asyncrl.config import Config
from asyncrl.data.prepare import Prepared, prepare
from asyncrl.errors import ConfigError
from asyncrl.learner.check import check_learner
from asyncrl.models.architecture import check_tensor_parallel
from asyncrl.models.source import Source, fetch_weights, open_source
from asyncrl.preflight.resolve import resolve
from asyncrl.preflight.resume import check_resume, identity_of
from asyncrl.rewards.load import load_reward
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.sglang.options import SPARE_CONTEXT, check_sglang
from asyncrl.store.folder import RunFolder


@dataclass(frozen=True)
class Plan:
    config: Config  # with nothing left to default
    folder: RunFolder
    source: Source
    model: ModelFacts
    train: Prepared
    eval: Prepared | None
    identity: dict[str, Any]
    resume_step: int | None
    warnings: list[str]


def preflight(config: Config) -> Plan:
    """Raises `ConfigError` with the first thing that is wrong. Cheap checks come first."""
    config = resolve(config)
    assert config.run.dir is not None
    folder = RunFolder(config.run.dir)
    folder.check_usable()
    load_reward(config.reward.fn)

    source = open_source(config.model)
    warnings = check_learner(config, source.architecture)
    warnings += _check_rollout(config, source)
    train = prepare(config.data.train, config, source.tokenizer)
    held_out = None
    if config.data.eval is not None and config.eval.every_steps:
        held_out = prepare(config.data.eval, config, source.tokenizer, held_out=True)
    longest = _check_prompts(config, source, [train, held_out] if held_out else [train])
    if config.batch.samples_per_prompt == 1:
        warnings.append("With batch.samples_per_prompt=1 every advantage is 0: nothing is learnt.")

    fetch_weights(config.model, source)
    identity = identity_of(config, source, train)
    resume_step = check_resume(config, folder, identity)
    model = ModelFacts(str(source.folder), source.architecture, source.stop_tokens, longest)
    return Plan(config, folder, source, model, train, held_out, identity, resume_step, warnings)


def _check_rollout(config: Config, source: Source) -> list[str]:
    rollout = config.rollout
    if rollout.engine == "sglang":
        check_tensor_parallel(
            source.architecture, "rollout.tensor_parallel", rollout.tensor_parallel
        )
        return check_sglang(config)
    if rollout.tensor_parallel > 1:
        raise ConfigError("rollout.tensor_parallel above 1 needs rollout.engine=sglang.")
    if rollout.sglang_args:
        raise ConfigError("rollout.sglang_args is set, but rollout.engine is not sglang.")
    return []


def _check_prompts(config: Config, source: Source, sets: list[Prepared]) -> int:
    """Returns the length of the longest prompt."""
    model = source.architecture
    highest = max(pc.max(pc.list_flatten(prompts.table["tokens"])).as_py() for prompts in sets)
    if highest >= model.vocab_size:
        raise ConfigError(
            f"model.path: the tokenizer gives the id {highest}, and the model has only "
            f"{model.vocab_size} tokens."
        )
    longest = max(prompts.longest for prompts in sets)
    prompt = config.data.max_prompt_tokens or longest
    response = config.rollout.max_new_tokens
    spare = SPARE_CONTEXT if config.rollout.engine == "sglang" else 0
    if prompt + response + spare > model.context_length:
        reserve = f", less {spare} that SGLang keeps free" if spare else ""
        raise ConfigError(
            f"A prompt of {prompt} tokens plus rollout.max_new_tokens={response} is beyond the "
            f"model's context of {model.context_length}{reserve}. Lower rollout.max_new_tokens, "
            "or skip long prompts with data.max_prompt_tokens."
        )
    return longest
