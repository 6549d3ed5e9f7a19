"""This module presents a benchmark's result as text for people."""

import shlex
from typing import Any

from rich.table import Column

from asyncrl.commands.text_table import table_lines

LINES = {
    "max_lag": ("max_lag", "d"),
    "step_s": ("s/step", ",.2f"),
    "tokens": ("trained tokens", ",d"),
    "with_pass": ("responses with a pass", ".0%"),
    "tokens_per_s": ("tokens/s", ",.0f"),
    "tokens_per_s_per_device": ("tokens/s per {device}", ",.0f"),
    "mfu": ("model FLOP utilisation", ".1%"),
    "rollout_idle": ("idle: replicas", ".0%"),
    "learner_idle": ("idle: learner", ".0%"),
    "mean_lag": ("lag: mean", ".2f"),
    "greatest_lag": ("lag: greatest", "d"),
}


def as_text(result: dict[str, Any]) -> str:
    device, runs = "GPU" if result["device"] == "cuda" else "rank", ("synchronous", "configured")
    columns = [Column(), *(Column(run, justify="right") for run in runs)]
    rows = [
        [label.format(device=device), *(_cell(result[run][key], style) for run in runs)]
        for key, (label, style) in LINES.items()
    ]
    lines = [
        f"{result['steps']} steps after {result['warmup']} of warm-up, on "
        f"{result['configured']['devices']} {device}s ({result['device']}).",
        "",
        *table_lines(columns, rows),
        "",
        f"Speed-up: {result['speedup']:.2f}x",
    ]
    if peak := result["peak_flops"]:
        lines.append(f"Utilisation is of {peak / 1e12:.3g} TFLOP/s per {device}.")
    else:
        lines.append("The device's rate could not be measured here. Give --peak-tflops.")
    lines += result["not_counted"]
    lines.append(f"For asyncrl plan: --costs {shlex.quote(result['folder'])}")
    return "\n".join(lines)


def _cell(figure: float | None, style: str) -> str:
    return "-" if figure is None else format(figure, style)
