"""This module reads every data source, and checks that its prompts fit the model."""

import contextlib
from dataclasses import dataclass

from asyncrl.config import Config
from asyncrl.config.schema import Mode, longest_response
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.columns import names_read
from asyncrl.launch.preflight.images import check_image_keys, image_layouts_of
from asyncrl.models.source import ModelSource
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.sglang.options import SPARE_CONTEXT
from asyncrl.tasks.data.prepare import Prepared, RowRequirements, prepare
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.envs.dialect import check_call_format
from asyncrl.tasks.envs.drivers import load_driver
from asyncrl.tasks.envs.tools import tool_schemas
from asyncrl.tasks.rewards.load import check_reward, needs_answer
from asyncrl.tasks.rewards.parameters import ANSWER_NAMES


@dataclass(frozen=True)
class PreparedTask:
    """A prepared task holds the checked data sources, and what roles must know of the model."""

    train: list[Prepared]
    eval: list[Prepared]
    model: ModelFacts
    warnings: list[str]

    @property
    def has_images(self) -> bool:
        """Some prompt, for training or for evaluation, has an image."""
        return any(prepared.image_rows for prepared in self.train + self.eval)

    @property
    def trains_on_images(self) -> bool:
        return any(prepared.image_rows for prepared in self.train)


def prepare_task(
    config: Config, source: ModelSource, column_rules: int, parameters: set[str]
) -> PreparedTask:
    """Render and measure the prompts, and raise `ConfigError` if the model cannot take them.

    `parameters` are those of the user's reward functions.
    """
    data, model = config.data, source.architecture
    if data.chat_template not in (None, "none"):
        source.tokenizer.chat_template = data.chat_template  # the roles and the export get it too
    if config.env.driver:
        load_driver(config.env)
    tools = tool_schemas(config.env)
    renderer = Renderer(source.tokenizer, data, tools)
    if tools:
        check_call_format(renderer)

    columns = {"answer"} if needs_answer(config.reward) else set()
    columns |= set() if config.env.driver else {"prompt"}
    is_math = any(term.fn == "math" for term in config.reward.terms())
    needs = RowRequirements(
        columns,
        data.max_prompt_tokens,
        model.context_length,
        is_math,
        names_read(config, parameters),
        data.ignore_columns,
        column_rules,
        image_layouts_of(config, source),
    )
    sources = data.train_sources() if config.mode is Mode.TRAIN else []
    train = [prepare(entry, needs, renderer) for entry in sources]
    held_out = [prepare(entry, needs, renderer, True) for entry in data.eval_sets(config.eval)]
    check_image_keys([*sources, *data.eval_sets(config.eval)], train + held_out)
    warnings = _endless_turns(renderer, source.stop_tokens)
    for prepared in train + held_out:
        check_reward(config.reward, list(prepared.first_row))
        warnings += prepared.warnings
        if config.env.agent:
            warnings += _check_agent(config, prepared)
        if prepared.info.columns.answer is None and parameters & ANSWER_NAMES:
            warnings.append(
                f"The reward takes an answer, and {prepared.info.label} has no column for one, so "
                "it gets None. Set data.answer_key."
            )
        if prepared.highest_token >= model.vocab_size:
            raise ConfigError(
                f"model.path: the tokenizer gives the id {prepared.highest_token}, and the model "
                f"has only {model.vocab_size} tokens."
            )

    with_longest = max(train + held_out, key=lambda prepared: prepared.longest)
    longest = with_longest.longest
    limit = _prompt_limit(config, model.context_length, with_longest)
    if config.env.driver or any(prepared.untokenised for prepared in train):
        longest = limit if config.env.driver else min(limit, 2 * longest)
    facts = ModelFacts(str(source.folder), model, source.stop_tokens, longest, limit, tools)
    return PreparedTask(train, held_out, facts, list(dict.fromkeys(warnings)))


def _check_agent(config: Config, prepared: Prepared) -> list[str]:
    """An agent writes its own messages, so what the run would add to a prompt is lost."""
    if prepared.image_rows:
        raise ConfigError(
            f"env.agent: {prepared.info.label} has images, and an agent can send only text. Use "
            "env.fn, or list the images' column in data.ignore_columns."
        )
    if config.data.prompt_template:
        return ["data.prompt_template does not reach the messages that env.agent sends."]
    return []


def _endless_turns(renderer: Renderer, stop_tokens: list[int]) -> list[str]:
    """Warn if the token with which the model would end its turn does not stop the sampler."""
    tokenizer, ending = renderer.tokenizer, []
    with contextlib.suppress(Exception):  # a template need not be able to render a reply
        ending = tokenizer.encode(renderer.after_reply(), add_special_tokens=False)
    added = tokenizer.added_tokens_decoder
    marks = [x for x in ending if x in added and added[x].special and x != tokenizer.unk_token_id]
    if marks and not set(stop_tokens) & set(ending):
        wanted = ",".join(map(str, [*stop_tokens, marks[0]]))
        return [
            f"A turn cannot end: the chat template closes it with {added[marks[0]].content}, which "
            "is no stop token, so responses run on to rollout.max_new_tokens. Set "
            f"model.overrides.eos_token_id=[{wanted}]."
        ]
    if not stop_tokens:
        return ["A turn cannot end: the model has no stop token. Set model.overrides.eos_token_id."]
    return []


def _prompt_limit(config: Config, context: int, source: Prepared) -> int:
    prompt = config.data.max_prompt_tokens or max(1, source.longest)
    response = longest_response(config)
    spare = SPARE_CONTEXT if config.rollout.engine == "sglang" else 0
    if prompt + response + spare > context:
        reserve = f", less {spare} that SGLang keeps free" if spare else ""
        owner = "rollout" if response == config.rollout.max_new_tokens else "eval"
        is_measured = source.longest and not config.data.max_prompt_tokens
        place = f" That prompt is in {source.place_of_longest()}." if is_measured else ""
        raise ConfigError(
            f"A prompt of {prompt} tokens plus {owner}.max_new_tokens={response} is beyond the "
            f"model's context of {context}{reserve}. Lower {owner}.max_new_tokens, "
            f"or skip long prompts with data.max_prompt_tokens.{place}"
        )
    return config.data.max_prompt_tokens or context - response - spare
