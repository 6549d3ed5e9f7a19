"""This module decides which responses a judge compares, and turns its verdicts into rewards."""

import itertools
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any

from asyncrl.tasks.rewards.response import Response, Score

# A judge's verdict is the score of the text that it saw first.
FIRST_WINS, TIE, SECOND_WINS = 1.0, 0.5, 0.0
WINS_BOTH_ORDERS = FIRST_WINS, SECOND_WINS
USUAL_OPPONENTS = 7
WIN_RATE = "win_rate"

TextPair = tuple[str, str]


@dataclass(frozen=True)
class Matchup:
    """A matchup is one question to a judge: two texts in this order, and what they respond to."""

    first: str
    second: str
    chat: list[dict[str, Any]]
    reference: dict[str, Any]  # describes the row, as in a `Response`


def pairs_in_group(texts: list[str], opponents: int) -> list[TextPair]:
    """Pair each text with so many others, which are its neighbours when all stand in a ring.

    All texts get equally many. If both their count and `opponents` are odd, that takes one more.
    """
    count = len(texts)
    if opponents >= count - 1:
        return list(itertools.combinations(texts, 2))
    distances = range(1, (opponents + count % 2) // 2 + 1)
    pairs = [(texts[place - far], texts[place]) for far in distances for place in range(count)]
    if opponents % 2 and not count % 2:
        pairs += zip(texts[: count // 2], texts[count // 2 :], strict=True)
    return pairs


def matchups_for(pairs: list[TextPair], response: Response) -> list[Matchup]:
    """List both orders of each pair once. Identical texts tie without being judged."""
    orders = dict.fromkeys(x for pair in pairs if pair[0] != pair[1] for x in (pair, pair[::-1]))
    chat = _opening_of(response)
    return [Matchup(*order, chat, response.reference) for order in orders]


def _opening_of(response: Response) -> list[dict[str, Any]]:
    """Return the messages before the model's first turn, which an environment may have written."""
    messages = [message for message in response.episode if not message.get("sequence")]
    replies = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    own = replies[-response.turns :]  # Any earlier replies belong to the prompt.
    return (messages[: own[0]] if own else messages) or response.chat


def shares_of_wins(pairs: list[TextPair], verdicts: dict[TextPair, float]) -> dict[str, Score]:
    """Score each text. Its copies pool their comparisons, so that none is preferred to another."""
    tallies = defaultdict[str, Counter[str]](Counter)
    for text, other in [*pairs, *(pair[::-1] for pair in pairs)]:
        shown_first = shown_second = TIE
        if text != other:
            shown_first, shown_second = verdicts[text, other], 1 - verdicts[other, text]
        tally = tallies[text]
        tally["comparisons"] += 1
        tally["wins"] += shown_first == shown_second == 1
        tally["ties"] += shown_first != shown_second or shown_first == TIE
        tally["order_decided"] += {shown_first, shown_second} == {0, 1}
    return {
        text: Score(
            (tally["wins"] + tally["ties"] / 2) / tally["comparisons"],
            {name: tally[name] / tally["comparisons"] for name in ("ties", "order_decided")},
        )
        for text, tally in tallies.items()
    }


def scores_in_group(
    texts: list[str], pairs: list[TextPair], verdicts: dict[TextPair, float]
) -> list[Score]:
    """Score a group's responses, and note for each the others that it met and did not beat."""
    shares = shares_of_wins(pairs, verdicts)
    without_a_win = {x for x in verdicts if (verdicts[x], verdicts[x[::-1]]) != WINS_BOTH_ORDERS}
    return [
        replace(
            shares[text],
            failed_to_beat=[at for at, other in enumerate(texts) if (text, other) in without_a_win],
        )
        for text in texts
    ]


def reference_text(answer: Any) -> str:
    """Return a row's answer as a response: a chat's last message, or the first of several."""
    if isinstance(answer, list) and answer:
        return reference_text(answer[-1] if isinstance(answer[-1], dict) else answer[0])
    if isinstance(answer, dict) and "content" in answer:
        return reference_text(answer["content"])
    if answer in (None, "", []):
        raise ValueError("The row has no answer to compare with. Set data.answer_key.")
    return answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
