"""This module reads every data source, and checks that its prompts fit the model."""

import contextlib
from dataclasses import dataclass, replace

from msgspec import structs

from asyncrl.config import Config
from asyncrl.config.env import EnvSettings
from asyncrl.config.schema import longest_response
from asyncrl.config.sources import SourceTask
from asyncrl.config.task import DataSettings
from asyncrl.errors import ConfigError
from asyncrl.launch.preflight.columns import names_read
from asyncrl.launch.preflight.images import check_image_keys, image_layouts_of
from asyncrl.launch.preflight.sections import naming_source
from asyncrl.models.architecture import Architecture
from asyncrl.models.source import ModelSource
from asyncrl.role import ModelFacts
from asyncrl.rollout.engines.sglang.options import SPARE_CONTEXT
from asyncrl.tasks.data.prepare import Prepared, RowRequirements, prepare
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.envs.dialect import agent_warnings, check_call_format
from asyncrl.tasks.envs.drivers import load_driver
from asyncrl.tasks.envs.tools import tool_schemas
from asyncrl.tasks.rewards.load import CheckedReward, needs_answer
from asyncrl.tasks.rewards.parameters import ANSWER_NAMES, EPISODE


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
    config: Config, source: ModelSource, column_rules: int, rewards: list[CheckedReward]
) -> PreparedTask:
    """Render and measure the prompts, and raise `ConfigError` if the model cannot take them."""
    data, model, tasks = config.data, source.architecture, config.tasks()
    if data.chat_template not in (None, "none"):
        source.tokenizer.chat_template = data.chat_template  # the roles and the export get it too
    common = RowRequirements(
        set(),
        data.max_prompt_tokens,
        model.context_length,
        ignored_columns=data.ignore_columns,
        column_rules=column_rules,
        image_layouts=image_layouts_of(config, source),
    )
    renderers: dict[str, Renderer] = {}  # by the `env` section
    sources, warnings = [], []
    for number, task in enumerate(tasks):
        with naming_source(config, task):
            if (env := task.env.model_dump_json()) not in renderers:
                renderers[env] = _renderer_for(task.env, data, source)
                warnings += endless_turns(renderers[env], source.stop_tokens)
                if task.env.agent:
                    warnings += agent_warnings(renderers[env], source.stop_tokens)
            prepared = _prepare_source(config, task, rewards[number], common, renderers[env])
        prepared.info = structs.replace(prepared.info, number=number)
        sources.append(prepared)
        warnings += prepared.warnings
    check_image_keys([task.source for task in tasks], sources)
    check_vocabulary(sources, model)

    count = sum(not task.is_held_out for task in tasks)
    train, held_out = sources[:count], sources[count:]
    with_longest = max(sources, key=lambda prepared: prepared.longest)
    longest = with_longest.longest
    limit = _prompt_limit(config, model.context_length, with_longest)
    if any(task.env.driver for task in tasks):
        longest = limit
    elif any(prepared.untokenised for prepared in train):
        longest = min(limit, 2 * longest)
    tools = [prepared.tools for prepared in sources]
    facts = ModelFacts(str(source.folder), model, source.stop_tokens, longest, limit, tools)
    return PreparedTask(train, held_out, facts, list(dict.fromkeys(warnings)))


def check_vocabulary(sources: list[Prepared], model: Architecture) -> None:
    if (highest := max(prepared.highest_token for prepared in sources)) >= model.vocab_size:
        raise ConfigError(
            f"model.path: the tokenizer gives the id {highest}, and the model has only "
            f"{model.vocab_size} tokens."
        )


def _renderer_for(env: EnvSettings, data: DataSettings, source: ModelSource) -> Renderer:
    """Check that an `env` section can work, and return a renderer that knows its tools."""
    if env.driver:
        load_driver(env)
    renderer = Renderer(source.tokenizer, data, tool_schemas(env))
    if renderer.tools:
        check_call_format(renderer, source.stop_tokens)
    return renderer


def _prepare_source(
    config: Config,
    task: SourceTask,
    reward: CheckedReward,
    common: RowRequirements,
    renderer: Renderer,
) -> Prepared:
    """Prepare one source's rows for what its own reward and environment need of them."""
    parameters = reward.parameters
    columns = {"answer"} if needs_answer(task.reward) else set()
    needs = replace(
        common,
        columns=columns if task.env.driver else columns | {"prompt"},
        compares_numbers=any(term.fn == "math" for term in task.reward.terms()),
        read_columns=names_read(config, task, parameters),
    )
    prepared = prepare(task.source, needs, renderer, task.is_held_out)
    reward.check_columns(list(prepared.first_row))
    if task.env.agent:
        prepared.warnings += _check_agent(config, prepared)
    if prepared.info.columns.answer is None and parameters & ANSWER_NAMES:
        prepared.warnings.append(
            f"The reward takes an answer, and {prepared.info.label} has no column for one, so it "
            "gets None. Set data.answer_key."
        )
    if EPISODE in parameters and EPISODE in prepared.first_row:
        prepared.warnings.append(
            f"The reward's parameter {EPISODE} gets the column of that name in "
            f"{prepared.info.label}. To get the episode's messages, rename the column."
        )
    return prepared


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


def endless_turns(renderer: Renderer, stop_tokens: list[int]) -> list[str]:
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
