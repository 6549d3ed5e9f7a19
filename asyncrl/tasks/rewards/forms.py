"""This module calls a user's reward as the trainer that it was written for would."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from asyncrl.config.reward import Term
from asyncrl.errors import ConfigError
from asyncrl.tasks.rewards.parameters import (
    CARRIERS,
    arguments_for,
    episode_argument,
    parameters_of,
    trl_arguments,
)
from asyncrl.tasks.rewards.response import Response, Score
from asyncrl.tasks.rewards.results import as_scores, check_placed, numbers_in
from asyncrl.tasks.user_code import import_name
from asyncrl.tasks.workers.process import awaited_result

# A function raises these when it takes text for messages, or one response for several.
SHAPE_ERRORS = (TypeError, AttributeError, IndexError, ValueError, ArithmeticError, AssertionError)


class UserReward:
    """A user's reward is a function, a class, or a factory that returns the function."""

    def __init__(self, term: Term) -> None:
        self._term = term
        self.args: dict[str, Any] = dict(term.args)
        self._use(import_name("reward.fn", term.fn))
        if inspect.isclass(self._function) or not self.parameters.can_take_response:
            self._make_function()

    def check(self) -> None:
        """Raise `ConfigError` unless the entry fits the function."""
        name, parameters = self._term.fn, self.parameters
        if not parameters.takes_any and (unknown := self.args.keys() - parameters.named.keys()):
            raise ConfigError(f"reward.args: {name} does not take {', '.join(sorted(unknown))}.")
        if self._term.batch == "group" and not parameters.takes_batch:
            raise ConfigError(
                f"reward.fn: {name} takes one response, and batch: group needs a function that "
                "takes a list, such as completions or solution_strs."
            )
        if self._term.chat and not parameters.is_trl:
            raise ConfigError(f"reward.fn: chat: true needs TRL's completions, which {name} lacks.")

    def __call__(self, responses: list[Response]) -> list[Score]:
        """Score one response, or with `batch: group`, all responses to one prompt."""
        parameters = self.parameters
        logged: dict[str, Any] = {}
        if parameters.is_trl:
            given = trl_arguments(responses, self._term.chat) | {
                "trainer_state": None,
                "log_metric": lambda name, value: logged.update({name: value}),
                "log_extra": lambda *_, **__: None,
            }
            given = {x: given[x] for x in given if parameters.takes_any or x in parameters.named}
        else:
            given = arguments_for(parameters, responses)
        given |= episode_argument(parameters, responses)
        try:
            result = awaited_result(self._function(**given | self.args))
        except SHAPE_ERRORS as error:
            if advice := self._advice(responses[0], error):
                raise RuntimeError(f"{self._term.fn} raised {error!r}. {advice}") from error
            raise
        if callable(result) and not parameters.carrier:  # a factory that takes **kwargs
            self._make_function()
            return self(responses)
        scores = as_scores(result, len(responses), self._term.fn, may_abstain=parameters.is_trl)
        for score, response in zip(scores, responses, strict=True):
            check_placed(score, response, self._term.fn)
        return [replace(score, parts=numbers_in(logged) | score.parts) for score in scores]

    def _use(self, function: Callable[..., Any]) -> None:
        self._function, self.parameters = function, parameters_of(function)
        named = self.parameters.named
        if "args" in named and {"sample", "samples"} & named.keys():  # slime's
            self.args = {"args": SimpleNamespace(**self.args)}

    def _make_function(self) -> None:
        """Call the class or the factory with the entry's `args`, and use what that returns."""
        name, is_class = self._term.fn, inspect.isclass(self._function)
        advice = (
            f"reward.fn: {name} must take one of {', '.join(CARRIERS)}, episode, or return a "
            "function that does when it is called with reward.args."
        )
        try:
            made = self._function(**self.args)
        except Exception as error:
            if is_class:
                raise ConfigError(f"reward.fn: creating {name} raised {error!r}.") from None
            raise ConfigError(f"{advice} That call raised {error!r}.") from None
        made = getattr(made, "get_reward", made)  # OAT's oracles
        if not callable(made):
            raise ConfigError(advice)
        self.args = {}
        self._use(made)
        if not self.parameters.can_take_response:
            raise ConfigError(advice)

    def _advice(self, response: Response, error: Exception) -> str:
        """Name the option of the entry that the function may have needed, given its error."""
        got_text = not (self._term.chat or isinstance(response.reference["prompt"], list))
        if self.parameters.is_trl and got_text and "str" in str(error):
            return "If it expects messages in place of text, give its entry chat: true."
        if self.parameters.takes_batch and self._term.batch != "group":
            return "If it compares a prompt's responses, give its entry batch: group."
        return ""
