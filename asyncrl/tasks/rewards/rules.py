"""These built-in rewards need no model. Each function takes `reward.args` and returns a reward."""

import re
from collections.abc import Callable
from typing import Any

from asyncrl.tasks.rewards import math_answer
from asyncrl.tasks.rewards.response import Response

RuleReward = Callable[[Response], float]

THINK_THEN_ANSWER = r"\s*<think>.*?</think>.*(<answer>.*</answer>|\\boxed\{.*\}).*"


def math() -> RuleReward:
    """Reward a final answer that is mathematically equal to the row's."""
    return lambda response: math_answer.compute_score(
        response.conclusion_with_tags, response.answer
    )


def exact(ignore_case: bool = False) -> RuleReward:
    """Reward a response that is the row's answer and nothing else, apart from white space."""
    return lambda response: float(_equals(response.conclusion, response.answer, ignore_case))


def regex(pattern: str, ignore_case: bool = False) -> RuleReward:
    """Reward a response that matches the pattern.

    If the pattern has a group, what the last match captures must be the row's answer.
    """
    compiled = re.compile(pattern, re.DOTALL | (re.IGNORECASE if ignore_case else 0))

    def rule(response: Response) -> float:
        matches = list(compiled.finditer(response.conclusion))
        if not matches or not compiled.groups:
            return float(bool(matches))
        return float(_equals(matches[-1][1] or "", response.answer, ignore_case))

    return rule


def format(pattern: str = THINK_THEN_ANSWER) -> RuleReward:
    """Reward a response whose whole text matches the pattern.

    A pattern may be written for the response as it was produced, or for its plain text.
    """
    compiled = re.compile(pattern, re.DOTALL)
    return lambda response: float(
        any(map(compiled.fullmatch, {response.as_produced, response.text}))
    )


def overlong(buffer: int, factor: float = 1.0) -> RuleReward:
    """Penalise length as DAPO does: from 0 to -factor over the last `buffer` tokens allowed."""
    if buffer < 1:
        raise ValueError("buffer must be at least 1")

    def rule(response: Response) -> float:
        excess = len(response.tokens) - (response.max_new_tokens - buffer)
        return -factor * excess / buffer if excess > 0 else 0.0

    return rule


def none() -> RuleReward:
    """Give every response 0, for a run that learns only from a teacher."""
    return lambda response: 0.0


def env() -> Callable[[Response], dict[str, Any]]:
    """Pass on the reward that the episode's environment gave."""

    def rule(response: Response) -> dict[str, Any]:
        if response.env_reward is None:
            raise ValueError("env.fn or env.agent gave no reward. Return one, or set reward.fn.")
        return {"score": response.env_reward, "turn_rewards": response.env_turn_rewards}

    return rule


def _equals(text: str, answer: Any, ignore_case: bool) -> bool:
    if isinstance(answer, list):
        return any(_equals(text, each, ignore_case) for each in answer)
    if answer is None:
        raise ValueError("The row has no answer to compare with. Set data.answer_key.")
    if isinstance(answer, float) and answer.is_integer() and text.strip() == str(int(answer)):
        return True
    given, expected = " ".join(text.split()), " ".join(str(answer).split())
    return given.casefold() == expected.casefold() if ignore_case else given == expected
