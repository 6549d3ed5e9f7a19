"""This module reads what the report shows of a run, which may still be writing to its folder."""

import contextlib
import io
import json
import operator
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pyarrow.parquet as pq

from asyncrl.commands.report.progress import JsonRows, RunProgress, reading
from asyncrl.config import Config
from asyncrl.records.folder import RunFolder

STEPS_READ = 50
TOKENS_READ_OF_A_STEP = 2**19
GOLDEN_RATIO = 1.618  # steps of this size spread evenly, so each step gives another part
ROWS_AT_A_TIME = 256
LEDGER_BLOCK_BYTES = 2**22
TIMELINE_STEPS = 8
TIMELINE_BYTES = 2**22


@dataclass(frozen=True)
class ReportedRun:
    """This record holds all that the report reads about a setting's first run."""

    name: str
    folder: RunFolder
    config: Config
    metrics: JsonRows
    evals: JsonRows
    fates: Counter[str | None]  # the groups by why they were set aside, or None if trained
    timeline: JsonRows
    # These come from the samples of up to STEPS_READ evenly spread steps.
    tokens_by_lag: np.ndarray
    sampled_lengths: list[int]
    trained_lengths: list[int]

    @property
    def last_step(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else self.folder.first_version()


class LedgerRow(msgspec.Struct, gc=False):
    step: int
    reason: str | None
    lengths: tuple[int, ...] = ()  # the responses' lengths, if the group was set aside


def read_run(run: RunProgress, name: str) -> ReportedRun:
    folder, metrics = run.folder, run.metrics
    places = np.linspace(0, len(metrics) - 1, STEPS_READ if metrics else 0).round().astype(int)
    steps = sorted({metrics[place]["step"] for place in places})
    with reading(folder):
        fates, set_aside = _read_ledger(folder.ledger, set(steps))
        timeline = _last_spans(folder.timeline, metrics)
    by_lag, sampled, trained = np.zeros(1, int), [], []
    for turn, step in enumerate(steps):
        part, responses = _some_responses(folder.samples_of(step), turn)
        for versions, mask in responses:
            counts = np.bincount(step - 1 - versions[mask], minlength=len(by_lag))
            by_lag = counts + np.pad(by_lag, (0, len(counts) - len(by_lag)))
            trained.append(int(mask.sum()))
            sampled.append(len(mask))
        sampled += [length for lengths in set_aside[step][part] for length in lengths]
    return ReportedRun(
        name, folder, run.config, metrics, run.evals, fates, timeline, by_lag, sampled, trained
    )


def open_samples(path: Path) -> pq.ParquetFile | None:
    """Open a step's samples. Return None if the file is not there."""
    with contextlib.suppress(FileNotFoundError):  # a restart has taken the step back
        return pq.ParquetFile(path)
    return None


def sequence_numbers(file: pq.ParquetFile) -> list[int]:
    """Return each row's number within its episode. In older files, every row is a response."""
    if "sequence" not in file.schema_arrow.names:
        return [0] * file.metadata.num_rows
    return file.read(["sequence"])["sequence"].to_pylist()


def _read_ledger(
    path: Path, steps: set[int]
) -> tuple[Counter[str | None], dict[int, list[tuple[int, ...]]]]:
    """Count the groups by why they were set aside, and list those groups' lengths in `steps`."""
    fates, set_aside = Counter[str | None](), defaultdict(list)
    decoder = msgspec.json.Decoder(LedgerRow)
    with path.open("rb") if path.exists() else io.BytesIO() as file:
        while block := file.read(LEDGER_BLOCK_BYTES) + file.readline():
            rows = decoder.decode_lines(block[: block.rfind(b"\n") + 1])
            fates.update(map(operator.attrgetter("reason"), rows))
            for row in [row for row in rows if row.lengths and row.step in steps]:
                set_aside[row.step].append(row.lengths)
            if not block.endswith(b"\n"):  # the run is writing this line
                break
    return fates, set_aside


def _some_responses(path: Path, turn: int) -> tuple[slice, list[tuple[np.ndarray, np.ndarray]]]:
    """Return which part of a step was read, and its responses' versions and loss masks.

    Of a large step every n-th row group is read. Tokens that an environment added are left out.
    """
    file = open_samples(path)
    if file is None:
        return slice(None), []
    row_groups = [file.metadata.row_group(number) for number in range(file.num_row_groups)]
    column = [entry.path.partition(".")[0] for entry in file.schema].index("versions")
    tokens = sum(row_group.column(column).num_values for row_group in row_groups)
    every = max(1, min(round(tokens / TOKENS_READ_OF_A_STEP), len(row_groups)))
    part = slice(int(turn * GOLDEN_RATIO % 1 * every), None, every)
    found: list[tuple[np.ndarray, np.ndarray]] = []
    chosen, all_numbers = range(len(row_groups))[part], sequence_numbers(file)
    starts = np.cumsum([0, *(row_group.num_rows for row_group in row_groups)])
    numbers, previous = (x for at in chosen for x in all_numbers[starts[at] : starts[at + 1]]), -1
    for batch in file.iter_batches(ROWS_AT_A_TIME, chosen, ["versions", "loss_mask", "logprobs"]):
        for row in zip(*batch.columns, strict=True):
            versions, mask, logprobs = (cell.values.to_numpy(zero_copy_only=False) for cell in row)
            own = mask | (logprobs != 0)
            if (number := next(numbers)) == 0:
                found.append((versions[own], mask[own]))
            elif number == previous + 1:  # The sequences of an episode make one response.
                found[-1] = (
                    np.append(found[-1][0], versions[own]),
                    np.append(found[-1][1], mask[own]),
                )
            else:
                number = -1  # The episode began in a row group that is not read.
            previous = number
    return part, found


def _last_spans(path: Path, metrics: JsonRows) -> JsonRows:
    if not path.exists():
        return []
    with path.open("rb") as file:
        start = file.seek(max(0, os.fstat(file.fileno()).st_size - TIMELINE_BYTES))
        lines = file.read().split(b"\n")[bool(start) : -1]
    since = metrics[-TIMELINE_STEPS - 1]["time_s"] if len(metrics) > TIMELINE_STEPS else 0
    return [span for span in map(json.loads, lines) if span["end_s"] > since]
