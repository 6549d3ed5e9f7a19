"""`asyncrl score` tries the reward on a file of responses, with no run."""

import contextlib
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from asyncrl.cli.arguments import Settings, config_from
from asyncrl.errors import RunError


def score(
    file: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="The data file has a `response` column, and any columns that the reward needs, "
            "such as `answer`.",
        ),
    ],
    settings: Settings = None,
) -> None:
    """Try the config's reward on a file of responses, without training.

    The command prints a JSON line for each row, with the keys `row`, `reward`, `scores` and
    `error`. It exits with 1 if any row could not be scored. If sources have their own rewards, a
    row's `source` column chooses among them.

    Example:

        asyncrl score responses.jsonl reward.fn=mine.py:compute_score
    """
    config = config_from(settings)

    from asyncrl.commands.score import score_file
    from asyncrl.launch.preflight.resolve import resolve_names

    with contextlib.redirect_stdout(sys.stderr):  # a reward's file may print as it is imported
        results = score_file(str(file), resolve_names(config, data=False), _say)
    rewards, errors = [], []
    for number, (where, outcome) in enumerate(results):
        line: dict[str, Any] = {"row": number, "reward": None, "scores": {}, "error": outcome.error}
        if outcome.error is None and not math.isfinite(outcome.value.reward):
            line["error"] = f"The reward was {outcome.value.reward}."
        if line["error"] is None:
            parts = {name: x for name, x in outcome.value.parts.items() if math.isfinite(x)}
            line |= {"reward": outcome.value.reward, "scores": parts}
            rewards.append(outcome.value.reward)
        else:
            errors.append(f"{where}:\n{line['error']}")
        print(json.dumps(line), flush=True)
    if rewards:
        mean = statistics.mean(rewards)  # exact, where a sum of floats can overflow
        _say(f"The mean of {len(rewards)} rewards is {mean:{'.4f' if abs(mean) < 1e9 else '.4e'}}.")
    if errors:
        raise RunError(f"{len(errors)} rows could not be scored. The first is {errors[0]}")


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
