"""Bad luck is ridden out, and too much of it ends the run with the evidence."""

from collections import deque
from collections.abc import Callable, Iterable

import numpy as np

from asyncrl.config import Config
from asyncrl.queue.broken_sources import BrokenSources
from asyncrl.queue.evaluation import Evaluated
from asyncrl.queue.failure_rate import FailureRate
from asyncrl.queue.groups import Finished
from asyncrl.trajectory import Group, Ints

EXAMPLES = 3
EXAMPLE_CHARACTERS = 300
BAR = 40
USERS_CHOICES = ("prompt_too_long", "overdue")  # The user chose these reasons.


class RepeatedFailures:
    """Each public method hears of one event, and returns why the run must end, if it must."""

    def __init__(self, config: Config, decode: Callable[[Ints], str]) -> None:
        self._config, self._decode = config, decode
        self._rate = FailureRate(config.faults.max_repeats, config.batch.prompts)
        self._sources = BrokenSources(config.faults.max_repeats)
        self._last_failure: dict[int, str] = {}  # by source
        self._skipped = self._filtered = 0  # skipped steps in a row, and filtered groups in a row
        self._filtered_rewards: list[float] = []
        self._examples: deque[Group] = deque(maxlen=EXAMPLES)

    def group_ended(self, finished: Finished) -> str | None:
        self._note_source(finished)
        if finished.reason is None:
            self._filtered = 0
            self._filtered_rewards.clear()
        elif finished.reason == "filtered":
            return self._group_filtered(finished.group)
        elif finished.reason in USERS_CHOICES:
            self._rate.leave_out(finished.group.id)
        elif among := self._rate.add_failure(finished.group.id):
            failed, where = self._rate.limit, finished.replica and f" on {finished.replica}"
            row = f"{finished.group.prompt.source}, row {finished.group.prompt.row}"
            return (
                f"{failed if failed == among else f'{failed} of {among}'} groups in a row were set "
                f"aside (faults.max_repeats={self._config.faults.max_repeats}), and are saved "
                f"under rejected/. The last is {row}, for {finished.reason}{where}:\n"
                f"{finished.detail}"
            )
        return None

    def step_ended(self, skipped: bool) -> str | None:
        self._skipped = self._skipped + 1 if skipped else 0
        if self._skipped < self._config.faults.max_repeats:
            return None
        return (
            f"The gradient was not finite in {self._skipped} steps in a row. "
            "None of them changed the weights; their batches are saved under rejected/."
        )

    def broken_source(self, in_flight: Iterable[Group]) -> str | None:
        """Hear that a step has ended. Working sources hide a broken one from `FailureRate`."""
        sources = self._config.data.train_sources()
        if len(sources) == 1 or (broken := self._sources.step_ended(in_flight)) is None:
            return None
        number, count = broken
        return (
            f"{count} groups of {sources[number].label} in a row were set aside "
            f"(faults.max_repeats={self._config.faults.max_repeats}), and are saved under "
            f"rejected/. The last is {self._last_failure[number]}"
        )

    def evaluation_ended(self, result: Evaluated) -> str | None:
        name = next((row["set"] for row in result.rows if row["reward/mean"] is None), None)
        if name is None:
            return None
        prompt, first = next(pair for pair in result.responses if pair[0].source == name)
        return (
            f"No response of the evaluation on {name} could be scored. The first is to row "
            f"{prompt.row}:\n"
            f"{first.reward_error or f'The reward was {first.reward}.'}"
        )

    def _note_source(self, finished: Finished) -> None:
        group, reason = finished.group, finished.reason
        if reason in (None, "filtered"):
            self._sources.add_success(group)
        elif reason not in USERS_CHOICES:
            self._sources.add_failure(group)
            last = f"row {group.prompt.row}, for {reason}:\n{finished.detail}"
            self._last_failure[group.prompt.source_number] = last

    def _group_filtered(self, group: Group) -> str | None:
        self._filtered += 1
        self._filtered_rewards += [response.reward or 0.0 for response in group.trajectories]
        self._examples.append(group)
        settings = self._config.filter
        if self._filtered != settings.patience_steps * self._config.batch.prompts:
            return None
        lines = [
            f"filter.keep={settings.keep} kept none of the last {self._filtered} groups "
            f"(filter.patience_steps={settings.patience_steps}). Their rewards:",
            *_histogram(self._filtered_rewards),
            "Examples:",
            *map(self._example, self._examples),
        ]
        return "\n".join(lines)

    def _example(self, group: Group) -> str:
        response = group.trajectories[0]
        prompt = self._decode(response.prompt_in(group.prompt))[-EXAMPLE_CHARACTERS:]
        text = self._decode(response.tokens)[-EXAMPLE_CHARACTERS:]
        row = f"{group.prompt.source}, row {group.prompt.row}"
        return f"  {row}: {prompt!r}\n    got {response.reward} for {text!r}"


def _histogram(rewards: list[float]) -> list[str]:
    values, counts = np.unique(rewards, return_counts=True)
    labels = [f"{value:g}" for value in values]
    if len(values) > 10:
        counts, edges = np.histogram(rewards, bins=10)
        labels = [f"from {edge:.3g}" for edge in edges[:-1]]
    return [
        f"  {label:>12} {'#' * int(np.ceil(BAR * count / counts.max()))} {count}"
        for label, count in zip(labels, counts, strict=True)
    ]
