"""The settings that make up a task: its data, reward, environment, filter and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator

from asyncrl.config.section import Section, setting

UNION_TAGS = ("<text>", "<list>")  # pydantic puts them into the place of an error
Text = Annotated[str, Field(min_length=1), Tag("<text>")]
TEXT_OR_LIST = Discriminator(lambda value: "<text>" if isinstance(value, str) else "<list>")


def _entries(main_key: str) -> BeforeValidator:
    """One mapping counts as a list of one, and text in a list as an entry's main key."""

    def normalise(value: Any) -> Any:
        value = [value] if isinstance(value, dict) else value
        if not isinstance(value, list):
            return value
        if not value:
            raise ValueError("the list is empty")
        return [{main_key: entry} if isinstance(entry, str) else entry for entry in value]

    return BeforeValidator(normalise)


class DataSource(Section):
    path: str = Field(min_length=1)
    name: str | None = None  # in records; unset, the path
    prompt_key: str | None = None
    answer_key: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.path


class TrainSource(DataSource):
    weight: float | None = Field(default=None, gt=0)


class EvalSet(DataSource):
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    samples: int | None = Field(default=None, ge=1)
    max_new_tokens: int | None = Field(default=None, ge=1)


class Term(Section):
    fn: str = Field(min_length=1)
    name: str | None = None  # of its sub-score
    weight: float = 1.0
    args: dict[str, JsonValue] = Field(default_factory=dict)


TrainSources = Annotated[
    Text | Annotated[list[TrainSource], _entries("path"), Tag("<list>")], TEXT_OR_LIST
]
EvalSets = Annotated[Text | Annotated[list[EvalSet], _entries("path"), Tag("<list>")], TEXT_OR_LIST]
Terms = Annotated[Text | Annotated[list[Term], _entries("fn"), Tag("<list>")], TEXT_OR_LIST]


class EvalSettings(Section):
    every_steps: int = setting(
        50, "steps", "0: never. Otherwise also before the first step and after the last.", ge=0
    )
    temperature: float = setting(0.0, "number", "0 is greedy. A set may have its own.", ge=0)
    top_p: float = setting(1.0, "number", "A set may have its own.", gt=0, le=1)
    samples: int = setting(1, "responses", "For each prompt. A set may have its own.", ge=1)
    max_new_tokens: int | None = setting(
        None, "tokens", "Unset: the rollout's. A set may have its own.", ge=1
    )
    pass_score: float = setting(1.0, "reward", "The least reward that counts for pass@k.")
    target: float | None = setting(
        None, "reward", "Finish at the first version whose mean over the sets reaches it."
    )


class DataSettings(Section):
    train: TrainSources = setting(
        ..., "source or list", "A file, a folder, a Hugging Face dataset, or `arithmetic`."
    )
    eval: EvalSets | None = setting(
        None, "source or list", "To evaluate on. Unset: what `arithmetic` holds out, or nothing."
    )
    prompt_key: str | None = setting(None, "column", "The prompt's column. Unset: found by name.")
    answer_key: str | None = setting(
        None, "column", "The answer's column; a dot enters a struct. Unset: found by name."
    )
    max_prompt_tokens: int | None = setting(
        None, "tokens", "Longer prompts are skipped and counted. Unset: they are an error.", ge=1
    )
    system_prompt: str | None = setting(None, "text", "For every chat that has none of its own.")
    prompt_template: str | None = setting(
        None, "Jinja or path", "Rewrites the last user message, from `content` and the columns."
    )
    chat_template: str | None = setting(
        None, "Jinja or path", "Replaces the model's. `none`: text prompts go in as they are."
    )
    chat_template_args: dict[str, JsonValue] = setting(
        {}, "mapping", "For the chat template, such as `enable_thinking: false`."
    )

    def train_sources(self) -> list[TrainSource]:
        given = [TrainSource(path=self.train)] if isinstance(self.train, str) else self.train
        return [_filled(source, self, "prompt_key", "answer_key") for source in given]

    def eval_sets(self, defaults: EvalSettings) -> list[EvalSet]:
        """Those that are evaluated, with what each leaves open taken from the defaults."""
        if self.eval is None or defaults.every_steps == 0:
            return []
        given = [EvalSet(path=self.eval)] if isinstance(self.eval, str) else self.eval
        sets = [_filled(entry, self, "prompt_key", "answer_key") for entry in given]
        sampling = ("temperature", "top_p", "samples", "max_new_tokens")
        return [_filled(entry, defaults, *sampling) for entry in sets]


def _filled(entry: Any, defaults: Section, *names: str) -> Any:
    unset = [name for name in names if getattr(entry, name) is None]
    return entry.model_copy(update={name: getattr(defaults, name) for name in unset})


class RewardSettings(Section):
    fn: Terms | None = setting(
        None,
        "name or list",
        "A built-in, `file.py:function` or a URL. Unset: `math`, or with `env.fn`, `env`.",
    )
    args: dict[str, JsonValue] = setting({}, "mapping", "Keyword arguments for a single `fn`.")
    timeout_s: float = setting(30.0, "seconds", "A call that takes longer is killed.", gt=0)
    retries: int = setting(1, "calls", "After an error, before the group is set aside.", ge=0)
    workers: int = setting(1, "processes", "Scoring processes for each replica, at first.", ge=1)
    max_workers: int | None = setting(
        None, "processes", "More start while calls are slow. Unset: 16; for `model`, none.", ge=1
    )

    def terms(self) -> list[Term]:
        if isinstance(self.fn, list):
            return self.fn
        return [Term(fn=self.fn or "math", args=self.args)]

    @model_validator(mode="after")
    def _args_have_one_owner(self) -> Self:
        if self.args and isinstance(self.fn, list):
            raise ValueError("with a list in fn, each entry has its own args")
        return self


class EnvSettings(Section):
    fn: str | None = setting(
        None, "file.py:name", "A class with `reset` and `step`, or `async def f(row, generate)`."
    )
    args: dict[str, JsonValue] = setting({}, "mapping", "Keyword arguments for that.")
    tools: list[str] = setting([], "file.py:function", "Functions that the model may call.")
    max_turns: int = setting(8, "turns", "Of the model, in one episode.", ge=1)
    max_concurrent: int = setting(8, "calls", "Of tools or `step`, on one replica.", ge=1)
    timeout_s: float = setting(60.0, "seconds", "For a tool, or between two turns.", gt=0)
    max_observation_tokens: int = setting(1024, "tokens", "A longer observation is cut.", ge=1)

    @property
    def has_episodes(self) -> bool:
        return self.fn is not None or bool(self.tools)

    @model_validator(mode="after")
    def _has_one_driver(self) -> Self:
        if self.fn and self.tools:
            raise ValueError("set fn or tools, not both")
        if self.args and not self.fn:
            raise ValueError("args are for fn, which is not set")
        return self


class FilterSettings(Section):
    keep: Literal["all", "varied", "range"] = setting(
        "all", "choice", "Groups to train on: whose scores differ, or whose mean is in a range."
    )
    score: str | None = setting(None, "name", "The sub-score to judge by. Unset: the reward.")
    low: float = setting(0.01, "score", "`range` keeps a mean strictly above this")
    high: float = setting(0.99, "score", "and strictly below this.")
    patience_steps: int = setting(
        20, "steps", "The run fails when this many steps' groups in a row are filtered.", ge=1
    )

    @model_validator(mode="after")
    def _can_keep_something(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        return self
