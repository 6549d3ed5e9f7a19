"""A reward is the weighted sum of its terms, some of which may be remote."""

from itertools import zip_longest

from asyncrl.config.reward import RewardSettings, Term
from asyncrl.tasks.rewards.comparisons import WIN_RATE
from asyncrl.tasks.rewards.response import Score


def is_url(name: str) -> bool:
    return name.startswith(("http://", "https://"))


def is_remote(term: Term) -> bool:
    """Return whether a term asks a service or a judge, and so is scored from an event loop."""
    return term.fn in ("judge", "compare") or is_url(term.fn)


def name_of(term: Term) -> str:
    return term.name or ("service" if is_url(term.fn) else term.fn.rpartition(":")[2])


def win_rate_score(settings: RewardSettings) -> str | None:
    """Name the sub-score of the first term that compares with references, if there is one."""
    terms = settings.terms()
    for term in terms:
        if term.compares_with == "reference":
            return WIN_RATE if len(terms) == 1 else f"{name_of(term)}/{WIN_RATE}"
    return None


def weighted_sum(terms: list[Term], scores: list[Score]) -> Score:
    """Add up the terms' scores. With several terms, each becomes a sub-score under its name."""
    weighted, parts, by_token, by_turn = [], {}, None, None
    for term, score in zip(terms, scores, strict=True):
        if score.reward is None:
            continue
        weighted.append(term.weight * score.reward)
        by_token = _plus(by_token, term.weight, score.token_rewards)
        by_turn = _plus(by_turn, term.weight, score.turn_rewards)
        if len(terms) == 1:
            parts = score.parts
        else:
            parts[name_of(term)] = score.reward
            parts |= {f"{name_of(term)}/{key}": part for key, part in score.parts.items()}
    if not weighted:
        raise ValueError("Every reward function returned None for this response.")
    # Beside other terms, or with its sign turned, a judge's verdict does not settle a pair.
    failed_to_beat = scores[0].failed_to_beat if len(terms) == 1 and terms[0].weight > 0 else []
    return Score(sum(weighted), parts, by_token, by_turn, failed_to_beat)


def _plus(
    sums: list[float] | None, weight: float, values: list[float] | None
) -> list[float] | None:
    if values is None:
        return sums
    return [old + weight * new for old, new in zip_longest(sums or [], values, fillvalue=0.0)]
