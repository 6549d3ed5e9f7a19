"""The built-in rewards that need no model. Each function takes `reward.args`, and gives one."""

import re
from collections.abc import Callable
from typing import Any

from asyncrl.tasks.rewards import math_answer
from asyncrl.tasks.rewards.response import Response

RuleReward = Callable[[Response], float]

THINK_THEN_ANSWER = r"\s*<think>.*?</think>.*(<answer>.*</answer>|\\boxed\{.*\}).*"


def math() -> RuleReward:
    return lambda response: math_answer.compute_score(response.conclusion, response.answer)


def exact(ignore_case: bool = False) -> RuleReward:
    return lambda response: float(_equals(response.conclusion, response.answer, ignore_case))


def regex(pattern: str, ignore_case: bool = False) -> RuleReward:
    """With a group, what the last match captures must be the answer. Without, any match will do."""
    compiled = re.compile(pattern, re.DOTALL | (re.IGNORECASE if ignore_case else 0))

    def rule(response: Response) -> float:
        matches = list(compiled.finditer(response.conclusion))
        if not matches or not compiled.groups:
            return float(bool(matches))
        return float(_equals(matches[-1][1] or "", response.answer, ignore_case))

    return rule


def format(pattern: str = THINK_THEN_ANSWER) -> RuleReward:
    compiled = re.compile(pattern, re.DOTALL)
    return lambda response: float(compiled.fullmatch(response.text) is not None)


def overlong(buffer: int, factor: float = 1.0) -> RuleReward:
    """DAPO's: falls from 0 to -factor over the last `buffer` tokens that a response may have."""
    if buffer < 1:
        raise ValueError("buffer must be at least 1")

    def rule(response: Response) -> float:
        excess = len(response.tokens) - (response.max_new_tokens - buffer)
        return -factor * excess / buffer if excess > 0 else 0.0

    return rule


def env() -> RuleReward:
    def rule(response: Response) -> float:
        if response.env_reward is None:
            raise ValueError("env.fn gave no reward. Return one, or set reward.fn.")
        return response.env_reward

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
