"""`asyncrl check` gives a sample of the data's answers to the reward, as if they were responses.

A reward that does not accept the reference is unlikely to accept any response of the model.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np

from asyncrl.config import Config
from asyncrl.config.reward import RewardSettings
from asyncrl.launch.preflight import CheckedRun
from asyncrl.tasks.data.prepare import Prepared
from asyncrl.tasks.data.table import reference_of
from asyncrl.tasks.rewards.load import group_pool, is_own, load_reward, reward_pool
from asyncrl.tasks.rewards.math_answer import expected_answer
from asyncrl.tasks.rewards.response import Response
from asyncrl.tasks.workers.calls import CallResult, error_text

SAMPLED_ROWS = 16  # of each source
RULES_WITH_AN_ANSWER = ("math", "exact", "regex")
# A reward looks for the answer in a place of its own choosing, so a row counts its best form.
FORMS = (
    "{}",
    "\\boxed{{{}}}",
    "#### {}",
    "Answer: {}",
    "<think>\n...\n</think>\n<answer>\n{}\n</answer>",
    "<think>\n...\n</think>\n<answer>\n\\boxed{{{}}}\n</answer>",
)
CLOSING_TAG = re.compile(r"</(\w+)>")  # a prompt may ask for the answer in tags of its own
SENTENCE = re.compile(r"(?:\b[A-Za-z]{2,},? ){4}")

SampledRows = list[tuple[int, list[Response]]]  # each row's number, with a response in each form


@dataclass
class ReferenceRewards:
    """This record says what the references of one source's sample scored."""

    source: str
    rewards: list[float] = field(default_factory=list)  # of the rows that could be scored
    warnings: list[str] = field(default_factory=list)

    def as_json(self) -> dict[str, Any]:
        mean = fmean(self.rewards) if self.rewards else None
        return {"source": self.source, "rows": len(self.rewards), "mean": mean}


def score_references(checked: CheckedRun) -> list[ReferenceRewards]:
    """Score each source's references with its own reward."""
    tasks, by_reward = checked.config.tasks(), defaultdict(list)
    for task, source in zip(tasks, checked.train + checked.eval, strict=True):
        if source.info.columns.answer:
            by_reward[task.reward.model_dump_json()].append(source)
    return [
        summary
        for sources in by_reward.values()
        for summary in _score_sources(sources, tasks[sources[0].info.number].reward, checked)
    ]


def _score_sources(
    sources: list[Prepared], reward: RewardSettings, checked: CheckedRun
) -> list[ReferenceRewards]:
    """Score the references with those terms that compare answers. No service or model is asked."""
    terms = [x for x in reward.terms() if is_own(x) or x.fn in RULES_WITH_AN_ANSWER]
    if not terms:
        return []
    settings = RewardSettings(fn=terms, timeout_s=reward.timeout_s, retries=0, max_workers=1)
    samples = [_sample(source, checked) for source in sources]
    rows = [responses for sample in samples for _, responses in sample]
    results = iter(list(_score(rows, settings, checked.config)) if rows else [])
    is_math = any(term.fn == "math" for term in terms)
    return [
        _summary(source, sample, [next(results) for _ in sample], is_math)
        for source, sample in zip(sources, samples, strict=True)
    ]


def _sample(source: Prepared, checked: CheckedRun) -> SampledRows:
    tokenizer, limit, sample = checked.source.tokenizer, checked.config.rollout.max_new_tokens, []
    for place in np.unique(np.linspace(0, source.rows - 1, SAMPLED_ROWS).astype(int)):
        reference = reference_of(source.row_at(place), source.info)
        answer, prompt = reference["answer"], source.tokens_at(place)
        answer = answer[0] if isinstance(answer, list) and answer else answer
        if answer is None:
            continue
        text, seen = (
            answer if isinstance(answer, str) else json.dumps(answer),
            tokenizer.decode(prompt),
        )
        texts = [form.format(text) for form in FORMS]
        texts += [f"<{tag}>{text}</{tag}>" for tag in CLOSING_TAG.findall(seen)[-2:]]
        ids = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        responses = [
            Response(said, reference, seen, tokens, limit, prompt_tokens=prompt)
            for said, tokens in zip(texts, ids, strict=True)
        ]
        sample.append((int(source.index["row"][place]), responses))
    return sample


def _score(
    rows: list[list[Response]], settings: RewardSettings, config: Config
) -> Iterator[list[CallResult]]:
    """Yield the results of each row's forms. The user's code gets a worker and a time limit."""
    if not any(map(is_own, settings.terms())):
        reward = load_reward(settings)
        for responses in rows:
            try:
                yield [CallResult(reward(response)) for response in responses]
            except Exception as error:
                yield [CallResult(error=error_text(error))]
        return
    with ExitStack() as stack:
        scorer = stack.enter_context(closing(reward_pool(settings, config.faults.start_s)))
        futures: list[list[Future[CallResult]]]
        if settings.scores_groups:
            groups = stack.enter_context(
                closing(group_pool(settings, config.faults.start_s, scorer))
            )
            futures = [[groups.submit(responses)] for responses in rows]
        else:
            futures = [[scorer.submit(response) for response in responses] for responses in rows]
        wait(futures[0][:1])  # the worker's start has a limit of its own
        wait([future for row in futures for future in row], settings.timeout_s)
        for row in futures:
            results = [future.result() for future in row if future.done()]
            if len(results) < len(row):
                results = []  # this row's turn did not come in time
            elif settings.scores_groups and results[0].error is None:
                results = list(map(CallResult, results[0].value))
            yield results


def _summary(
    source: Prepared, sample: SampledRows, results: list[list[CallResult]], is_math: bool
) -> ReferenceRewards:
    summary, column = ReferenceRewards(source.info.label), source.info.columns.answer
    doubts: dict[str, list[tuple[int, str]]] = {}  # by what is wrong: rows, each with a detail
    for (number, responses), each in zip(sample, results, strict=True):
        rewards = [
            x.value.reward for x in each if x.error is None and math.isfinite(x.value.reward)
        ]
        summary.rewards += [max(rewards)] if rewards else []
        shown = f"{column} is {responses[0].text[:80]!r}"
        if each and not rewards:
            error = (each[0].error or "The reward is not finite.").strip().rpartition("\n")[2]
            doubts.setdefault("make the reward fail", []).append((number, error))
        elif rewards and max(rewards) <= 0:
            doubts.setdefault("score 0 or less", []).append((number, shown))
        elif is_math and SENTENCE.search(expected_answer(responses[0].text)):
            what = "are sentences with no final answer, so right responses score 0"
            doubts.setdefault(what, []).append((number, shown))
    for what, found in doubts.items():
        summary.warnings.append(
            f"{len(found)} of {len(sample)} sampled references {what}. Check reward.fn and "
            "data.answer_key, unless the reward wants a format that was not tried. "
            f"The first is in {source.locate(found[0][0])}: {found[0][1]}"
        )
    return summary
