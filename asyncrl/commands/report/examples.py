"""The report shows some of a run's last responses, in pieces by the version that sampled them."""

import itertools
from dataclasses import dataclass
from typing import Any

import pyarrow.parquet as pq
from tokenizers import Tokenizer

from asyncrl.commands.report.reading import (
    ROWS_AT_A_TIME,
    ReportedRun,
    open_samples,
    sequence_numbers,
)
from asyncrl.models.images import shorten_placeholders

COLUMNS = ["step", "prompt_tokens", "tokens", "versions", "loss_mask", "reward", "source"]
MOST_SEQUENCES = 8  # of one episode


@dataclass(frozen=True)
class VersionedText:
    """This is a piece of a response that one version sampled."""

    text: str
    version: int
    lag: int
    is_trained: bool


@dataclass(frozen=True)
class ExampleResponse:
    step: int
    about: str  # its source, and which of its episode's sequences it is
    reward: float | None  # Supervised training has no rewards.
    prompt: str
    pieces: list[VersionedText]


def examples_of(run: ReportedRun) -> list[ExampleResponse]:
    """Return the last step's best response, its worst, and the one that spans most versions."""
    file = open_samples(run.folder.samples_of(run.last_step))
    if file is None or not file.metadata.num_rows:
        return []
    rewards = file.read(["reward"])["reward"].fill_null(0.0).to_pylist()
    batches = file.iter_batches(ROWS_AT_A_TIME, columns=["versions"])
    spans = [len(cell.values.unique()) for batch in batches for cell in batch["versions"]]
    places = [spans.index(max(spans)), rewards.index(max(rewards)), rewards.index(min(rewards))]
    tokenizer = Tokenizer.from_file(str(run.folder.model_files / "tokenizer.json"))
    numbers, examples = [*sequence_numbers(file), 0], []
    for first in dict.fromkeys(place - numbers[place] for place in places):
        count = numbers.index(0, first + 1) - first
        for number in range(min(count, MOST_SEQUENCES)):
            part = f", sequence {number + 1} of {count}" if count > 1 else ""
            examples.append(_example(_row_at(file, first + number), part, tokenizer))
    return examples


def _row_at(file: pq.ParquetFile, place: int) -> dict[str, Any]:
    number = 0
    while place >= (rows := file.metadata.row_group(number).num_rows):
        place, number = place - rows, number + 1
    return file.read_row_group(number, COLUMNS).slice(place, 1).to_pylist()[0]


def _example(row: dict[str, Any], part: str, tokenizer: Tokenizer) -> ExampleResponse:
    pieces, end, shown = [], 0, 0
    marks = zip(row["versions"], row["loss_mask"], strict=True)
    for (version, is_trained), tokens in itertools.groupby(marks):
        end += len(list(tokens))
        # Decoding starts over each time, because a character may take several tokens.
        text = tokenizer.decode(row["tokens"][:end], skip_special_tokens=False)
        text = text.rstrip("\N{REPLACEMENT CHARACTER}") if end < len(row["tokens"]) else text
        pieces.append(VersionedText(text[shown:], version, row["step"] - 1 - version, is_trained))
        shown = len(text)
    prompt = tokenizer.decode(row["prompt_tokens"], skip_special_tokens=False)
    about = row["source"].rpartition("/")[2] + part
    return ExampleResponse(row["step"], about, row["reward"], shorten_placeholders(prompt), pieces)
