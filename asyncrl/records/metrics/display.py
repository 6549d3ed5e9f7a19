"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import TracebackType
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from asyncrl.records.terminal import as_text, discard_output

OF_SOME_OBJECTIVES = {"kl/teacher": "KL to the teacher", "critic/loss": "critic's loss"}


class Display:
    """A display shows the user the steps, evaluations and notes, and passes rows to loggers."""

    def __init__(self, steps: int, score_name: str) -> None:
        # Each logger gets the rows of steps and evaluations.
        self.loggers: list[Callable[[str, dict[str, Any]], None]] = []
        self.has_lost_reader = False  # the pipe that it prints to was closed
        self._steps = steps
        self._score_name = score_name
        self._recent_step_s: deque[float] = deque(maxlen=10)
        self._recent_tokens: deque[float] = deque(maxlen=10)
        self._said_once: set[str] = set()
        self._live = None
        if sys.stdout.isatty():
            waiting = Spinner("dots", "waiting for the first step")
            self._live = Live(waiting, console=Console(), refresh_per_second=2)

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._live:
            with self._printing():
                self._live.stop()

    def say(self, text: str) -> None:
        with self._printing():
            if self._live:
                self._live.console.print(Text(as_text(text)))
            else:
                print(as_text(text), flush=True)

    def show(self, kind: str, row: dict[str, Any]) -> None:
        if kind == "note":
            if row["text"] not in self._said_once:
                self.say(row["text"])
            if row.get("once"):
                self._said_once.add(row["text"])
            return
        for log in self.loggers:
            log(kind, row)
        if kind == "eval" and "loss" in row:
            loss = _figure(row["loss"], ".3f")
            self.say(f"eval at step {row['version']}: loss {loss} on {row['set']}")
        elif kind == "eval":
            score = _figure(row["reward/mean"], ".3f")
            line = f"eval at step {row['version']}: {self._score_name} {score}"
            if (samples := row["samples"]) > 1:
                line += (
                    f" (mean@{samples}), pass@{samples} {_figure(row[f'pass@{samples}'], '.3f')}"
                )
            if "win_rate" in row:
                line += f", win_rate {_figure(row['win_rate'], '.3f')}"
            if "kl/teacher" in row:
                line += f", KL to the teacher {row['kl/teacher']:.3f}"
            if row["reward/errors"]:
                line += f", without {row['reward/errors']} that could not be scored"
            self.say(f"{line} on {row['set']}")
        else:
            self._show_step(row)

    def summarize(self, evals: list[dict[str, Any]]) -> None:
        names = list(dict.fromkeys(row["set"] for row in evals))
        for name in names:
            rows = sorted((x for x in evals if x["set"] == name), key=lambda row: row["version"])
            if len(rows) > 1:
                key = "loss" if "loss" in rows[0] else "reward/mean"
                before, after = (_figure(row[key], ".3f") for row in (rows[0], rows[-1]))
                self.say(
                    f"Held-out {self._score_name}{f' on {name}' if len(names) > 1 else ''}: "
                    f"{before} before, {after} after {rows[-1]['version']} steps."
                )
            if len(rows := [row for row in rows if "kl/teacher" in row]) > 1:
                self.say(
                    f"Held-out KL to the teacher{f' on {name}' if len(names) > 1 else ''}: "
                    f"{rows[0]['kl/teacher']:.3f} at step {rows[0]['version']}, "
                    f"{rows[-1]['kl/teacher']:.3f} at step {rows[-1]['version']}."
                )

    @contextmanager
    def _printing(self) -> Iterator[None]:
        """A closed pipe or terminal, or a full log, must not keep the run from saving."""
        try:
            yield
        except OSError as error:
            self.has_lost_reader |= isinstance(error, BrokenPipeError)
            discard_output(sys.stdout)

    def _show_step(self, row: dict[str, Any]) -> None:
        if row["skipped"]:
            self.say(f"Skipped step {row['step']}: its gradient was not finite.")
        self._recent_step_s.append(row["step_s"])
        step_s = sum(self._recent_step_s) / len(self._recent_step_s)
        left = timedelta(seconds=round(step_s * (self._steps - row["step"])))
        lines = self._with_sampling(row) if "reward/mean" in row else _supervised_lines(row)
        lines[0] = f"step {row['step']}/{self._steps} | {lines[0]}"
        lines[-1] += f" | {left} left"
        if self._live:
            bar = ProgressBar(self._steps, row["step"])
            self._live.update(Group(bar, Text(), *map(Text, lines)))
        else:
            self.say(" | ".join(lines))

    def _with_sampling(self, row: dict[str, Any]) -> list[str]:
        # Sampling runs ahead of training, so one step alone may have seen no tokens.
        self._recent_tokens.append(row["tokens/sampled_per_s"] * row["step_s"])
        rate = sum(self._recent_tokens) / sum(self._recent_step_s)
        speed = f"{rate:,.{0 if rate >= 10 else 2}f} tokens/s" if rate else "sampled ahead"
        lines = [
            f"reward {row['reward/mean']:.3f}"
            f" | length {row['tokens/response']:,.0f} ({row['responses/truncated']:.0%} truncated)",
            f"lag {_figure(row['lag/mean'], '.1f')} (max {_figure(row['lag/max'], 'd')}"
            f", lead {row['staleness/lead']})"
            f" | mismatch {_figure(row.get('mismatch/abs_logprob_gap'), '.3f')}",
            f"{speed} | busy: rollout {row['busy/rollout']:.0%}, learner {row['busy/learner']:.0%}",
        ]
        for name, label in OF_SOME_OBJECTIVES.items():
            if name in row:
                lines[0] += f" | {label} {_figure(row[name], '.3f')}"
        return lines


def _supervised_lines(row: dict[str, Any]) -> list[str]:
    return [
        f"loss {_figure(row['loss'], '.3f')} | gradient norm {_figure(row['grad_norm'], '.3g')}",
        f"epoch {row['epoch']} | {row['tokens/packed'] / row['step_s']:,.0f} tokens/s",
    ]


def _figure(value: float | None, style: str) -> str:
    return "-" if value is None else format(value, style)
