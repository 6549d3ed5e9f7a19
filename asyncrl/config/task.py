"""These settings make up a task: its data, reward, environment, filter and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, JsonValue, Tag, model_validator

from asyncrl.config.section import Section, setting

UNION_TAGS = ("<text>", "<list>")  # pydantic puts them into the place of an error
Text = Annotated[str, Field(min_length=1), Tag("<text>")]
TEXT_OR_LIST = Discriminator(lambda value: "<text>" if isinstance(value, str) else "<list>")


def _entries(main_key: str) -> BeforeValidator:
    """Make a validator that takes one mapping as a list of one, and text as an entry's main key."""

    def normalise(value: Any) -> Any:
        value = [value] if isinstance(value, dict) else value
        if not isinstance(value, list):
            return value
        if not value:
            raise ValueError("the list is empty")
        return [{main_key: entry} if isinstance(entry, str) else entry for entry in value]

    return BeforeValidator(normalise)


class DataSource(Section):
    """A data source is one entry of `data.train` or `data.eval`."""

    path: str = Field(min_length=1)
    name: str | None = None  # what the run's records call it; unset, the path
    prompt_key: str | None = None
    answer_key: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.path


class TrainSource(DataSource):
    """A training source may have a weight, which sets how often it is drawn from."""

    weight: float | None = Field(default=None, gt=0)


class EvalSet(DataSource):
    """An evaluation set may have its own sampling settings, in place of those in `eval`."""

    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    samples: int | None = Field(default=None, ge=1)
    max_new_tokens: int | None = Field(default=None, ge=1)


class Term(Section):
    """A term is one entry of `reward.fn`. The reward is the weighted sum of its terms."""

    fn: str = Field(min_length=1)
    name: str | None = None  # of the term's sub-score
    weight: float = 1.0
    args: dict[str, JsonValue] = Field(default_factory=dict)
    batch: Literal["response", "group"] = "response"  # what one call of the function gets
    chat: bool = False  # a TRL function gets messages even if the prompt is text


TrainSources = Annotated[
    Text | Annotated[list[TrainSource], _entries("path"), Tag("<list>")], TEXT_OR_LIST
]
EvalSets = Annotated[Text | Annotated[list[EvalSet], _entries("path"), Tag("<list>")], TEXT_OR_LIST]
Terms = Annotated[Text | Annotated[list[Term], _entries("fn"), Tag("<list>")], TEXT_OR_LIST]


class EvalSettings(Section):
    every_steps: int = setting(
        50,
        "steps",
        "How often to evaluate, besides before the first step and after the last. 0: never.",
        ge=0,
    )
    temperature: float = setting(
        0.0, "number", "The temperature of evaluations; 0 is greedy. A set may have its own.", ge=0
    )
    top_p: float = setting(
        1.0, "number", "The top-p of evaluations. A set may have its own.", gt=0, le=1
    )
    samples: int = setting(
        1, "responses", "Responses to each prompt. A set may have its own.", ge=1
    )
    max_new_tokens: int | None = setting(
        None, "tokens", "The longest response. Unset: the rollout's. A set may have its own.", ge=1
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
        None,
        "source or list",
        "The sets to evaluate on. Unset: what `arithmetic` holds out, or nothing.",
    )
    prompt_key: str | None = setting(None, "column", "The prompt's column. Unset: found by name.")
    answer_key: str | None = setting(
        None, "column", "The answer's column; a dot enters a struct. Unset: found by name."
    )
    ignore_columns: list[str] = setting(
        [], "columns", "Columns, such as `images` or `tools`, to keep out of the prompt on purpose."
    )
    max_prompt_tokens: int | None = setting(
        None, "tokens", "Longer prompts are skipped and counted. Unset: they are an error.", ge=1
    )
    system_prompt: str | None = setting(
        None, "text", "The system message of every chat that has none of its own."
    )
    prompt_template: str | None = setting(
        None, "Jinja or path", "Rewrites the last user message, from `content` and the columns."
    )
    chat_template: str | None = setting(
        None,
        "Jinja or path",
        "Replaces the model's chat template. `none`: text prompts go in as they are.",
    )
    chat_template_args: dict[str, JsonValue] = setting(
        {}, "mapping", "Arguments for the chat template, such as `enable_thinking: false`."
    )

    def train_sources(self) -> list[TrainSource]:
        """List the training sources, with their unset columns taken from this section."""
        given = [TrainSource(path=self.train)] if isinstance(self.train, str) else self.train
        return [_filled(source, self, "prompt_key", "answer_key") for source in given]

    def eval_sets(self, defaults: EvalSettings) -> list[EvalSet]:
        """List the sets that are evaluated, with their unset fields taken from the defaults."""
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
        "A built-in, `file.py:function`, `package.module:function` or a URL. Unset: `math`, or "
        "with `env.fn`, `env`.",
    )
    args: dict[str, JsonValue] = setting({}, "mapping", "Keyword arguments for a single `fn`.")
    timeout_s: float = setting(
        30.0, "seconds", "A call, or one request, that takes longer fails.", gt=0
    )
    retries: int = setting(
        1, "calls", "How often a failed call is repeated before its group is set aside.", ge=0
    )
    workers: int = setting(1, "processes", "Scoring processes for each replica, at first.", ge=1)
    max_workers: int | None = setting(
        None,
        "processes",
        "A replica adds scoring processes up to this many while calls are slow. Unset: 16, or "
        "`reward.workers` with the `model` reward.",
        ge=1,
    )
    max_requests: int | None = setting(
        None,
        "requests",
        "The most requests that a replica has in flight to each URL or judge. Unset: "
        "`reward.max_workers` if that is set, or else 64.",
        ge=1,
    )
    outage_s: float = setting(
        600.0,
        "seconds",
        "How long a service's 408, 429, 5xx or lost connections are waited out.",
        ge=0,
    )

    def request_limit(self) -> int:
        """Return the most requests that may be in flight to one service."""
        return self.max_requests or (
            max(self.max_workers, self.workers) if self.max_workers else 64
        )

    @property
    def scores_groups(self) -> bool:
        """A reward that scores groups is called only when all responses to a prompt have ended."""
        return any(term.batch == "group" for term in self.terms())

    def terms(self) -> list[Term]:
        """List the reward's terms. A single `fn`, or none, gives one term."""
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
    args: dict[str, JsonValue] = setting({}, "mapping", "Keyword arguments for `env.fn`.")
    tools: list[str] = setting([], "file.py:function", "Functions that the model may call.")
    max_turns: int = setting(
        8, "turns", "The most turns that the model takes in one episode.", ge=1
    )
    max_concurrent: int = setting(
        8, "calls", "The most calls of tools or `step` that one replica runs at once.", ge=1
    )
    timeout_s: float = setting(
        60.0, "seconds", "The time limit for a tool's call, or between two turns.", gt=0
    )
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
    low: float = setting(0.01, "score", "`range` keeps a mean strictly above this.")
    high: float = setting(0.99, "score", "`range` keeps a mean strictly below this.")
    patience_steps: int = setting(
        20, "steps", "The run fails when this many steps' groups in a row are filtered.", ge=1
    )

    @model_validator(mode="after")
    def _can_keep_something(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        return self
