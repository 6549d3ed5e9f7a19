"""These settings say how responses are scored."""

from typing import Annotated, Literal, Self

from pydantic import JsonValue, Tag, model_validator

from asyncrl.config.lists import TEXT_OR_LIST, Text, entries
from asyncrl.config.section import Section, setting


class Term(Section):
    """A term is one entry of `reward.fn`. The reward is the weighted sum of its terms."""

    fn: str = setting(
        ...,
        "name",
        "The function is the name of a built-in, `file.py:function`, `package.module:function` or "
        "a URL.",
        min_length=1,
    )
    name: str | None = setting(
        None,
        "name",
        "With several entries, this entry's score is logged as the sub-score `scores/NAME`. If "
        "unset, the name is that of the function, or `service` for a URL.",
    )
    weight: float = setting(
        1.0,
        "number",
        "The entry's score is multiplied by this weight in the sum that makes the reward.",
    )
    args: dict[str, JsonValue] = setting(
        {}, "mapping", "These keyword arguments are passed to the function."
    )
    batch: Literal["response", "group"] = setting(
        "response",
        "choice",
        "With `response`, each call of your function scores one response. With `group`, one call "
        "gets all responses to a prompt, so that the function can compare them.",
    )
    chat: bool = setting(
        False,
        "switch",
        "A function written for TRL gets its prompts and completions as chat messages, even if "
        "the data's prompts are plain text.",
    )

    @property
    def compares_with(self) -> JsonValue:
        """The `compare` reward compares a response with its `group`, or with the `reference`."""
        return self.args.get("against", "group") if self.fn == "compare" else None


Terms = Annotated[Text | Annotated[list[Term], entries("fn"), Tag("<list>")], TEXT_OR_LIST]


class RewardSettings(Section):
    fn: Terms | None = setting(
        None,
        "name or list",
        "The reward is the name of a built-in, `file.py:function`, `package.module:function` or a "
        "URL. A list gives a weighted sum of several. If unset, the reward is `math`, or the "
        "environment's own reward (`env`) when `env.fn` or `env.agent` is set.",
    )
    args: dict[str, JsonValue] = setting(
        {},
        "mapping",
        "These keyword arguments are passed to the reward function. If `reward.fn` is a list, "
        "each entry has its own `args` instead.",
    )
    timeout_s: float = setting(
        30.0,
        "seconds",
        "A call of the reward function, or one request to a reward service, fails if it takes "
        "longer than this.",
        gt=0,
    )
    retries: int = setting(
        1,
        "calls",
        "A failed reward call is repeated up to this many times. If it still fails, its group is "
        "set aside and not trained on.",
        ge=0,
    )
    workers: int = setting(
        1,
        "processes",
        "Each replica starts with this many worker processes for computing rewards.",
        ge=1,
    )
    max_workers: int | None = setting(
        None,
        "processes",
        "While reward calls are slow, each replica adds worker processes up to this number. If "
        "unset, the limit is 16, except that the `model` reward stays at `reward.workers`, "
        "because each worker loads the model.",
        ge=1,
    )
    max_requests: int | None = setting(
        None,
        "requests",
        "Each replica has at most this many requests in flight to each reward URL or judge. If "
        "unset, the limit is `reward.max_workers` if that is set, and 64 otherwise.",
        ge=1,
    )
    outage_s: float = setting(
        600.0,
        "seconds",
        "When a reward service that has answered before returns 408, 429 or 5xx, or loses the "
        "connection, the request is repeated for up to this long without using up "
        "`reward.retries`.",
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
        return any("group" in (term.batch, term.compares_with) for term in self.terms())

    def in_evaluation(self) -> Self:
        """Return the reward of held-out responses, which `compare` compares with references."""
        terms = self.terms()
        if not any(term.compares_with == "group" for term in terms):
            return self
        terms = [term.model_copy(update={"args": _against_reference(term)}) for term in terms]
        single = {"args": terms[0].args}
        return self.model_copy(update={"fn": terms} if isinstance(self.fn, list) else single)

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


def _against_reference(term: Term) -> dict[str, JsonValue]:
    if term.compares_with != "group":
        return term.args
    kept = {name: value for name, value in term.args.items() if name != "opponents"}
    return kept | {"against": "reference"}
