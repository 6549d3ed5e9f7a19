"""`asyncrl samples` finds a run's recorded responses, and decodes them one at a time."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import Struct
from tokenizers import Tokenizer

from asyncrl.errors import ConfigError
from asyncrl.records.files import numbered
from asyncrl.records.folder import STEP_SAMPLES, RunFolder
from asyncrl.records.links import require_target

ROWS_AT_A_TIME = 32
READ_BYTES = 2**20
COPIED = ("step", "group", "source", "row", "reward", "advantage", "finish", "turns")
FOR_TEXT = ("prompt_tokens", "tokens", "loss_mask", "logprobs", "straggler", "sequence")


@dataclass(frozen=True)
class Selection:
    """A selection says which responses the user has asked for."""

    step: int | None = None
    source: str | None = None
    min_reward: float = -math.inf
    max_reward: float = math.inf

    def admits(self, reward: float | None) -> bool:
        if reward is None:
            return (self.min_reward, self.max_reward) == (-math.inf, math.inf)
        return self.min_reward <= reward <= self.max_reward

    def names(self, source: str) -> bool:
        """A source without a name is known by its path, of which the end is enough."""
        return self.source is None or f"/{source}".endswith(f"/{self.source}")


class TextPart(Struct, frozen=True):
    """A part is a stretch of tokens that the model sampled, or that its environment added."""

    by: Literal["model", "environment"]
    text: str


class DecodedSequence(Struct, frozen=True):
    """This record holds the text of a sequence, with its special tokens."""

    prompt: str
    parts: list[TextPart]


class DecodedResponse(Struct, frozen=True):
    """This record is one line of the command's JSON output."""

    step: int
    group: int
    source: str
    row: int
    reward: float | None  # Supervised training has no rewards.
    advantage: float
    finish: str
    turns: int
    scores: dict[str, float | None]
    prompt: str
    response: str
    sequences: list[DecodedSequence]


@dataclass(frozen=True)
class StepMatches:
    """This record holds a step's open file, which stays readable if the run rolls the step back."""

    step: int
    file: pq.ParquetFile
    responses: list[range]  # Each response that matches has these rows in the file.


def recorded_steps(folder: RunFolder) -> list[int]:
    require_target(folder.samples)
    return list(numbered(folder.samples, STEP_SAMPLES))


def matches(folder: RunFolder, wanted: Selection, newest_first: bool) -> Iterator[StepMatches]:
    """Yield each step that has a wanted response. Raise if the step or the source is unknown."""
    steps, sources = recorded_steps(folder), set[str]()
    if wanted.step is not None:
        if wanted.step not in steps:
            raise ConfigError(
                f"{folder.root} has no samples of step {wanted.step}. It has {_in_words(steps)}."
            )
        steps = [wanted.step]
    for step in reversed(steps) if newest_first else steps:
        with _reading(folder, step):
            try:
                file = pq.ParquetFile(folder.samples_of(step), buffer_size=READ_BYTES)
            except FileNotFoundError:  # A restart has taken the step back.
                continue
            rows = file.read(_present(file, "source", "reward", "sequence")).to_pylist()
        sources.update(row["source"] for row in rows)
        starts = [place for place, row in enumerate(rows) if not row.get("sequence")]
        responses = [
            range(start, end)
            for start, end in itertools.pairwise([*starts, len(rows)])
            if wanted.names(rows[start]["source"]) and wanted.admits(rows[start]["reward"])
        ]
        if responses:
            yield StepMatches(step, file, responses)
    if sources and not any(map(wanted.names, sources)):
        where = folder.root if wanted.step is None else f"Step {wanted.step}"
        raise ConfigError(
            f"{where} has no samples of the source {wanted.source}. It has: "
            f"{', '.join(sorted(sources))}."
        )


class SampleDecoder:
    """The decoder turns a run's rows of token ids into text, with that run's tokenizer."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, path = folder, folder.model_files / "tokenizer.json"
        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing more specific.
            raise ConfigError(f"Cannot read the run's tokenizer {path}: {error}") from None

    def responses(self, found: StepMatches) -> Iterator[DecodedResponse]:
        rows = _rows_at(found.file, {place for rows in found.responses for place in rows})
        for places in found.responses:
            with _reading(self._folder, found.step):
                first, *further = itertools.islice(rows, len(places))
            sequences = [self._sequence(row) for row in (first, *further)]
            yield DecodedResponse(
                **{name: first[name] for name in COPIED},
                scores={name: x if math.isfinite(x) else None for name, x in first["scores"]},
                prompt=sequences[0].prompt,
                response=self._tokenizer.decode(first["tokens"], skip_special_tokens=True),
                sequences=sequences,
            )

    def _sequence(self, row: dict[str, Any]) -> DecodedSequence:
        is_observed = ~np.array(row["loss_mask"], bool)
        if row.get("straggler"):  # Its oldest tokens are outside the loss too, but were sampled.
            is_observed &= (np.array(row["logprobs"]) == 0) & (row["turns"] > 1)
        edges = [0, *(np.flatnonzero(np.diff(is_observed)) + 1), len(is_observed)]
        parts = [
            TextPart("environment" if is_observed[a] else "model", self._text(row["tokens"][a:b]))
            for a, b in itertools.pairwise(edges)
            if a < b
        ]
        return DecodedSequence(self._text(row["prompt_tokens"]), parts)

    def _text(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)


def _rows_at(file: pq.ParquetFile, places: set[int]) -> Iterator[dict[str, Any]]:
    """Yield these rows in order, and read only the row groups that hold any of them."""
    columns, end = _present(file, *COPIED, "scores", *FOR_TEXT), 0
    for number in range(file.num_row_groups):
        start, end = end, end + file.metadata.row_group(number).num_rows
        if places.isdisjoint(range(start, end)):
            continue
        for batch in file.iter_batches(ROWS_AT_A_TIME, [number], columns):
            for offset in range(batch.num_rows):
                if start + offset in places:
                    yield batch.slice(offset, 1).to_pylist()[0]
            start += batch.num_rows


def _present(file: pq.ParquetFile, *columns: str) -> list[str]:
    """Leave out the columns that an older run's file lacks."""
    return [name for name in columns if name in file.schema_arrow.names]


@contextlib.contextmanager
def _reading(folder: RunFolder, step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"Cannot read {folder.samples_of(step)}: {error}") from None


def _in_words(steps: list[int]) -> str:
    """Name the steps as stretches, such as "steps 1 to 40, 50"."""
    by_stretch = itertools.groupby(enumerate(steps), lambda pair: pair[1] - pair[0])
    stretches = [[step for _, step in pairs] for _, pairs in by_stretch]
    named = [f"{each[0]} to {each[-1]}" if each[1:] else str(each[0]) for each in stretches]
    return f"step{'s' * (len(steps) > 1)} {', '.join(named)}" if steps else "none yet"
