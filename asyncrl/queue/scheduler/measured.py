"""This module fits costs to the spans that the roles measure, for the lead and for the planner."""

import math
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

SAMPLING_COUNTS = ("decode_steps", "tokens", "context_tokens", "prefill_tokens")
REMEMBERED_SPANS = 512  # this many spans of each activity are kept
REMEMBERED_STEPS = 96
FEWEST_SPANS = 2 * len(SAMPLING_COUNTS)  # fitting the costs of sampling needs this many spans

SpanFigures = Mapping[str, float]  # a span's `seconds`, and its counts


class SamplingCosts(NamedTuple):
    """These are the seconds that one replica takes for each of a span's `SAMPLING_COUNTS`."""

    decode_step_s: float
    decode_token_s: float
    context_token_s: float
    prefill_token_s: float


class Pace(NamedTuple):
    """This record says how fast both sides of a run have lately been."""

    sampling: SamplingCosts
    load_s: float  # how long a replica pauses at a new version
    delivery_s: float  # the time from a step's last group until the replicas have its version
    learner_s: list[float]  # what each recent step takes when all of its groups are ready


class RecentSpans:
    """This class keeps a live run's latest spans, and works out its pace from them."""

    def __init__(self, round_tokens: int) -> None:
        self._round_tokens = round_tokens  # the number of tokens that fills a round
        self._spans: dict[str, deque[SpanFigures]] = defaultdict(
            lambda: deque(maxlen=REMEMBERED_SPANS)
        )
        self._steps: deque[Counter[str]] = deque(maxlen=REMEMBERED_STEPS)
        self._open_step: Counter[str] | None = None  # None in the first step, which only warms up

    def add(self, activity: str, span: SpanFigures) -> None:
        if activity != "training":
            self._spans[activity].append(span)
        elif self._open_step is not None:
            self._spans[activity].append(span)
            self._open_step.update(span, rounds=span["tokens"] > 0)

    def close_step(self) -> None:
        if self._open_step is not None:
            self._steps.append(self._open_step)
        self._open_step = Counter()

    def pace(self, publish_every: int) -> Pace | None:
        """Return None until both sides have been measured."""
        spans, training = self._spans, self._spans["training"]
        if not (spans["sampling"] and training and self._steps):
            return None
        # A learner that lacks groups takes many small rounds, and so looks busier than it need be.
        work = [[span["tokens"] > 0, span["tokens"], span["pairs"]] for span in training]
        round_s, token_s, pair_s = fit_seconds(work, [span["seconds"] for span in training])
        update_s, publish_s = median_of(spans["updating"]), median_of(spans["publishing"])
        learner_s = [
            round_s * min(step["rounds"], math.ceil(step["tokens"] / self._round_tokens))
            + token_s * step["tokens"]
            + pair_s * step["pairs"]
            + (update_s + publish_s / publish_every)
            for step in self._steps
        ]
        delivery_s = round_s + update_s + publish_s + median_of(spans["loading"], "fetch_s")
        load_s = median_of(spans["loading"])
        return Pace(_fit_with_care(spans["sampling"]), load_s, delivery_s, learner_s)


def _fit_with_care(spans: Sequence[SpanFigures]) -> SamplingCosts:
    """Fit a live run's few spans, of which some include a cold start or a stall.

    While there are too few, load counts as free. That errs towards a higher lead, which costs lag
    and not throughput. Later, a long span counts by its relative error, so that none can dominate.
    """
    if len(spans) < FEWEST_SPANS:
        spans = [{name: x.get(name, 0) for name in ("seconds", "decode_steps")} for x in spans]
    usual_s = max(median_of(spans), 1e-9)
    return fit_sampling(
        [{name: n / max(x["seconds"], usual_s) for name, n in x.items()} for x in spans]
    )


def median_of(spans: Sequence[SpanFigures], name: str = "seconds") -> float:
    return statistics.median([span[name] for span in spans] or [0.0])


def fit_sampling(spans: Sequence[SpanFigures]) -> SamplingCosts:
    counts = [[span.get(name, 0) for name in SAMPLING_COUNTS] for span in spans]
    step_s, *others = fit_seconds(counts, [span["seconds"] for span in spans])
    return SamplingCosts(step_s or 1e-9, *others)


def fit_seconds(counts: list[list[float]], seconds: list[float]) -> list[float]:
    """Fit the seconds that each kind of count takes, by least squares.

    A kind whose cost comes out negative is left out, and the rest are fitted again.
    """
    matrix = np.array(counts, float)
    scales = matrix.max(axis=0)
    used, costs = scales > 0, np.zeros(len(scales))
    while used.any():
        costs[used] = np.linalg.lstsq(matrix[:, used] / scales[used], seconds, rcond=None)[0]
        if costs.min() >= 0:
            break
        used[costs.argmin()] = False
        costs[:] = 0
    return (costs / np.where(used, scales, 1)).tolist()
