"""These settings choose the prompts: the data, its sources, the filter and evaluation."""

from typing import Annotated, Any, Self

from pydantic import JsonValue, Tag, field_validator, model_validator

from asyncrl.config.env import EnvSettings
from asyncrl.config.lists import TEXT_OR_LIST, Text, entries
from asyncrl.config.reward import RewardSettings
from asyncrl.config.section import Section, setting

COLUMN_KEYS = ("prompt_key", "answer_key", "image_key")
FILTERS = ("all", "varied", "range")


class DataSource(Section):
    """A data source is one entry of `data.train` or `data.eval`."""

    path: str = setting(
        ...,
        "source",
        "The source is a file, a folder with an optional `@split`, a Hugging Face dataset as "
        "`owner/name` with an optional `:subset` and `@split`, or `arithmetic`.",
        min_length=1,
    )
    name: str | None = setting(
        None,
        "name",
        "The run's metrics and records call the source by this name. If unset, they use its path.",
    )
    prompt_key: str | None = setting(
        None,
        "column",
        "This column holds the source's prompts. If unset, `data.prompt_key` applies.",
    )
    answer_key: str | None = setting(
        None,
        "column",
        "This column holds the source's answers. If unset, `data.answer_key` applies.",
    )
    image_key: str | None = setting(
        None,
        "column",
        "This column holds the source's images. If unset, `data.image_key` applies.",
    )
    reward: RewardSettings | None = setting(
        None,
        "section",
        "This section replaces the run's `reward` section for this source, and has the same "
        "settings. If unset, the run's section applies.",
    )
    env: EnvSettings | None = setting(
        None,
        "section",
        "This section replaces the run's `env` section for this source, and has the same "
        "settings. If unset, the run's section applies.",
    )
    teacher: str | None = setting(
        None,
        "name, path or URL",
        "This teacher scores the responses to this source's prompts. If unset, `algo.teacher` "
        "applies.",
        min_length=1,
    )

    @property
    def label(self) -> str:
        return self.name or self.path


class TrainSource(DataSource):
    """A training source may have a weight, which sets how often it is drawn from."""

    weight: float | None = setting(
        None,
        "number",
        "Prompts are drawn from the sources in proportion to their weights. If unset, the weight "
        "is 1, but if no source has a weight above 0, prompts are drawn in proportion to the "
        "sources' sizes. A weight of 0 pauses the source, and a live run can change it.",
        ge=0,
    )


class EvalSet(DataSource):
    """An evaluation set may have its own sampling settings, in place of those in `eval`."""

    temperature: float | None = setting(
        None,
        "number",
        "This set is sampled at this temperature. If unset, `eval.temperature` applies.",
        ge=0,
    )
    top_p: float | None = setting(
        None,
        "number",
        "This set is sampled with this top-p. If unset, `eval.top_p` applies.",
        gt=0,
        le=1,
    )
    samples: int | None = setting(
        None,
        "responses",
        "Each prompt of the set gets this many responses. If unset, `eval.samples` applies.",
        ge=1,
    )
    max_new_tokens: int | None = setting(
        None,
        "tokens",
        "The set's responses are cut off at this many tokens. If unset, `eval.max_new_tokens` "
        "applies.",
        ge=1,
    )


TrainSources = Annotated[
    Text | Annotated[list[TrainSource], entries("path"), Tag("<list>")], TEXT_OR_LIST
]
EvalSets = Annotated[Text | Annotated[list[EvalSet], entries("path"), Tag("<list>")], TEXT_OR_LIST]


class EvalSettings(Section):
    every_steps: int = setting(
        50,
        "steps",
        "The run evaluates on `data.eval` once in this many steps, and also before the first step "
        "and after the last. A value of 0 turns all evaluation off.",
        ge=0,
    )
    temperature: float = setting(
        0.0, "number", "Evaluation samples at this temperature, and 0 means greedy decoding.", ge=0
    )
    top_p: float = setting(
        1.0,
        "number",
        "Evaluation samples with this top-p, and 1 keeps the whole distribution.",
        gt=0,
        le=1,
    )
    samples: int = setting(
        1,
        "responses",
        "Evaluation samples this many responses to each prompt, which is the k of mean@k and "
        "pass@k.",
        ge=1,
    )
    max_new_tokens: int | None = setting(
        None,
        "tokens",
        "A response in an evaluation is cut off at this many tokens. If unset, the limit is "
        "`rollout.max_new_tokens`.",
        ge=1,
    )
    pass_score: float = setting(
        1.0,
        "reward",
        "A response counts as a pass for pass@k if its reward is at least this value.",
    )
    target: float | None = setting(
        None,
        "reward",
        "The run finishes early at the first version whose mean reward, averaged over the "
        "evaluation sets, reaches this value. If unset, the run trains for all of `run.steps`.",
    )


class DataSettings(Section):
    train: TrainSources = setting(
        ...,
        "source or list",
        "The training prompts come from this file, folder or Hugging Face dataset, or from the "
        "built-in task `arithmetic`. A list mixes several sources.",
    )
    eval: EvalSets | None = setting(
        None,
        "source or list",
        "The run evaluates on this source, or on each source of a list. If unset, nothing is "
        "evaluated, except that `arithmetic` evaluates on its held-out sums.",
    )
    shuffle: bool = setting(
        True,
        "switch",
        "Each training source is shuffled anew for each epoch, by `run.seed`. If false, its rows "
        "come in the order of its files.",
    )
    sampler: str | None = setting(
        None,
        "file.py:Class",
        "This class of your own is told each group's rewards, and chooses the next training rows. "
        "If unset, the sources take turns by their weights.",
    )
    prompt_key: str | None = setting(
        None,
        "column",
        "This column holds the prompt, as text or as a list of chat messages. If unset, the "
        "column is found by its usual names, such as `prompt`, `question` or `messages`.",
    )
    answer_key: str | None = setting(
        None,
        "column",
        "This column holds the reference answer, or for `asyncrl sft` the response. A dot reaches "
        "into a nested column, as in `reward_model.ground_truth`. If unset, the column is found "
        "by its usual names, such as `answer` or `ground_truth`.",
    )
    image_key: str | None = setting(
        None,
        "column",
        "This column holds a row's images, as bytes, base64 or paths. If unset, the column is "
        "found by its usual names, such as `images` or `image`.",
    )
    image_args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These options of the model's image processor replace its own, such as `max_pixels` for "
        "Qwen or `do_image_splitting` for SmolVLM. They decide how many tokens an image takes.",
    )
    ignore_columns: list[str] = setting(
        [],
        "columns",
        "These columns are left out of the prompt on purpose. Listing a column such as `images` "
        "or `tools` here lifts the error or warning that it would not reach the model.",
    )
    max_prompt_tokens: int | None = setting(
        None,
        "tokens",
        "Prompts with more tokens than this are skipped and counted. If unset, the limit is what "
        "the model's context leaves beside a full response, and a longer prompt that is found at "
        "the start is an error.",
        ge=1,
    )
    max_row_tokens: int | None = setting(
        None,
        "tokens",
        "`asyncrl sft` skips and counts the rows that have more tokens than this, with all their "
        "turns. If unset, the limit is the model's context, and a longer row that is found at "
        "the start is an error.",
        ge=1,
    )
    system_prompt: str | None = setting(
        None,
        "text",
        "This system message is put before every chat that has none of its own. If unset, asyncrl "
        "adds none.",
    )
    prompt_template: str | None = setting(
        None,
        "Jinja or path",
        "This Jinja template, given as text or as a file, rewrites the last user message. The "
        "template sees that message as `content`, and the row's columns by name. If unset, the "
        "message stays as it is.",
    )
    chat_template: str | None = setting(
        None,
        "Jinja or path",
        "This Jinja template, given as text or as a file, replaces the model's chat template. "
        "With `none`, text prompts go to the model as they are. If unset, the model's own "
        "template is used.",
    )
    chat_template_args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These arguments are passed to the chat template, such as `enable_thinking: false`.",
    )

    def entries(self) -> list[DataSource]:
        """List the sources of `train` and `eval` as they were given, evaluated or not."""
        entries: list[DataSource] = []
        for given in filter(None, [self.train, self.eval]):
            entries += [DataSource(path=given)] if isinstance(given, str) else given
        return entries

    @model_validator(mode="after")
    def _has_one_order(self) -> Self:
        weights = [source.weight for source in self.train_sources()]
        if all(weight == 0 for weight in weights):
            raise ValueError("every source of data.train has the weight 0, so no row can be drawn")
        if self.sampler is not None and any(weight is not None for weight in weights):
            raise ValueError("data.sampler chooses every row, so no source may have a weight")
        if self.sampler is not None and not self.shuffle:
            raise ValueError("data.sampler chooses every row, so data.shuffle cannot be false")
        return self

    def train_sources(self) -> list[TrainSource]:
        """List the training sources, with their unset columns taken from this section."""
        given = [TrainSource(path=self.train)] if isinstance(self.train, str) else self.train
        return [_filled(source, self, *COLUMN_KEYS) for source in given]

    def eval_sets(self, defaults: EvalSettings) -> list[EvalSet]:
        """List the sets that are evaluated, with their unset fields taken from the defaults."""
        if self.eval is None or defaults.every_steps == 0:
            return []
        given = [EvalSet(path=self.eval)] if isinstance(self.eval, str) else self.eval
        sets = [_filled(entry, self, *COLUMN_KEYS) for entry in given]
        sampling = ("temperature", "top_p", "samples", "max_new_tokens")
        return [_filled(entry, defaults, *sampling) for entry in sets]


def _filled(entry: Any, defaults: Section, *names: str) -> Any:
    unset = [name for name in names if getattr(entry, name) is None]
    return entry.model_copy(update={name: getattr(defaults, name) for name in unset})


class FilterSettings(Section):
    keep: str = setting(
        "all",
        "choice or file.py:function",
        "`all` trains on every group. `varied` trains only on groups whose scores are not all "
        "equal, as in DAPO's dynamic sampling. `range` trains only on groups whose mean score "
        "lies between `filter.low` and `filter.high`. A function of your own is called as "
        "`keep(rewards, scores, row)`, and returns whether to train on the group.",
    )
    score: str | None = setting(
        None,
        "name",
        "The filter judges groups by this sub-score of the reward. If unset, it judges them by "
        "the reward itself.",
    )
    low: float = setting(
        0.01,
        "score",
        "With `filter.keep=range`, a group's mean score must be strictly above this value.",
    )
    high: float = setting(
        0.99,
        "score",
        "With `filter.keep=range`, a group's mean score must be strictly below this value.",
    )
    patience_steps: int = setting(
        20,
        "steps",
        "The run fails if the filter rejects this many steps' worth of groups in a row.",
        ge=1,
    )

    @property
    def is_own(self) -> bool:
        return self.keep not in FILTERS

    @field_validator("keep")
    @classmethod
    def _is_a_filter(cls, keep: str) -> str:
        if keep not in FILTERS and ".py:" not in keep:
            raise ValueError(f"use {', '.join(FILTERS)} or file.py:function, not {keep!r}")
        return keep

    @model_validator(mode="after")
    def _has_no_unused_setting(self) -> Self:
        for name in ("score", "low", "high") if self.is_own else ():
            if getattr(self, name) != FilterSettings.model_fields[name].default:
                raise ValueError(f"filter.{name} has no effect on a function of your own")
        return self

    @model_validator(mode="after")
    def _can_keep_something(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        return self
