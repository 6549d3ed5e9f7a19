"""This module reads every data source, and checks that its prompts fit the model."""

from dataclasses import dataclass

from asyncrl.config import Config
from asyncrl.config.schema import Mode, longest_response
from asyncrl.errors import ConfigError
from asyncrl.models.source import ModelSource
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.sglang.options import SPARE_CONTEXT
from asyncrl.tasks.data.prepare import Prepared, RowRequirements, prepare
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.envs.episodes import load_episode_function
from asyncrl.tasks.envs.tools import tool_schemas, uses_tags
from asyncrl.tasks.rewards.load import check_reward, needs_answer


@dataclass(frozen=True)
class PreparedTask:
    """A prepared task holds the checked data sources, and what roles must know of the model."""

    train: list[Prepared]
    eval: list[Prepared]
    model: ModelFacts


def prepare_task(config: Config, source: ModelSource) -> PreparedTask:
    """Render and measure the prompts, and raise `ConfigError` if the model cannot take them."""
    data, model = config.data, source.architecture
    if data.chat_template not in (None, "none"):
        source.tokenizer.chat_template = data.chat_template  # the roles and the export get it too
    if config.env.fn:
        load_episode_function(config.env)
    tools = tool_schemas(config.env.tools)
    renderer = Renderer(source.tokenizer, data, tools)
    if tools:
        uses_tags(renderer)

    columns = {"answer"} if needs_answer(config.reward) else set()
    columns |= set() if config.env.fn else {"prompt"}
    is_math = any(term.fn == "math" for term in config.reward.terms())
    needs = RowRequirements(columns, data.max_prompt_tokens, model.context_length, is_math)
    sources = data.train_sources() if config.mode is Mode.TRAIN else []
    train = [prepare(entry, needs, renderer) for entry in sources]
    held_out = [prepare(entry, needs, renderer, True) for entry in data.eval_sets(config.eval)]
    for prepared in train + held_out:
        check_reward(config.reward, list(prepared.first_row))
        if prepared.highest_token >= model.vocab_size:
            raise ConfigError(
                f"model.path: the tokenizer gives the id {prepared.highest_token}, and the model "
                f"has only {model.vocab_size} tokens."
            )

    longest = max(prepared.longest for prepared in train + held_out)
    limit = _prompt_limit(config, model.context_length, longest)
    if config.env.fn or any(prepared.untokenised for prepared in train):
        longest = limit if config.env.fn else min(limit, 2 * longest)
    facts = ModelFacts(str(source.folder), model, source.stop_tokens, longest, limit, tools)
    return PreparedTask(train, held_out, facts)


def _prompt_limit(config: Config, context: int, longest: int) -> int:
    prompt = config.data.max_prompt_tokens or max(1, longest)
    response = longest_response(config)
    spare = SPARE_CONTEXT if config.rollout.engine == "sglang" else 0
    if prompt + response + spare > context:
        reserve = f", less {spare} that SGLang keeps free" if spare else ""
        owner = "rollout" if response == config.rollout.max_new_tokens else "eval"
        raise ConfigError(
            f"A prompt of {prompt} tokens plus {owner}.max_new_tokens={response} is beyond the "
            f"model's context of {context}{reserve}. Lower {owner}.max_new_tokens, "
            "or skip long prompts with data.max_prompt_tokens."
        )
    return config.data.max_prompt_tokens or context - response - spare
