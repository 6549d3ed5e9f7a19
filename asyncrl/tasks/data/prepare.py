"""This module checks a source's rows, and spools them to disk with their prompts' tokens.

Tokenising a million prompts takes minutes. So a large source has only its longest prompts
tokenised here, which tells whether they fit, and the queue does the others as it draws them.
"""

import functools
import json
import os
import re
import tempfile
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import xxhash

from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.tasks.data.columns import Columns, as_prompt, find_columns, names_a_prompt, value_at
from asyncrl.tasks.data.files import read_rows, uses_semicolons
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row, encode_row
from asyncrl.tasks.data.table import INDEX, SourceInfo

# These decide which rows are skipped at the start, so a stored run depends on them.
SMALL_SOURCE_ROWS = 100_000
TOKENISED_CHARACTERS = {"small": 48 * 2**20, "large": 4 * 2**20}
ROW_OVERHEAD = 200  # characters, for the template
MOST_CHARACTERS_IN_A_TOKEN = 128

BATCH_ROWS = 512
LOCALISED_NUMBER = re.compile(r"-?([\d.\s]+,\d+|[1-9]\d{0,2}(\.\d{3})+)")


@dataclass(frozen=True)
class RowRequirements:
    """A run makes these demands of every row of its data."""

    columns: set[str]  # "prompt" and "answer", where a row cannot do without
    max_prompt_tokens: int | None
    context_length: int
    compares_numbers: bool = False


@dataclass
class Prepared:
    """A prepared source has its checked rows in a temporary file, and an index into that file."""

    info: SourceInfo
    spool: IO[bytes]
    index: np.ndarray
    digest: xxhash.xxh3_64
    template_columns: str  # a hash of the columns that `data.prompt_template` reads
    skipped: int = 0  # rows that were left out for being too long
    longest: int = 0  # the tokens of the longest prompt
    highest_token: int = 0
    first_row: Row = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return len(self.index)

    @property
    def untokenised(self) -> int:
        return int((self.index["tokens"] < 0).sum())

    @property
    def fingerprint(self) -> str:
        """This hash changes with any prompt or answer, their order, or which rows are skipped."""
        return self.digest.hexdigest()

    def row_at(self, place: int) -> Row:
        entry = self.index[place]
        return json.loads(os.pread(self.spool.fileno(), entry["size"], entry["start"]))


def prepare(
    source: DataSource, needs: RowRequirements, renderer: Renderer, held_out: bool = False
) -> Prepared:
    """Check and spool a source's rows, and leave out those whose prompts are too long."""
    try:
        prepared, lengths = _spool(source, needs, held_out, renderer.template_columns)
        if prepared.info.columns.prompt is None:
            prepared.index["tokens"] = 0  # the environment makes the prompts
        else:
            chosen = np.arange(prepared.rows) if held_out else _longest_within_budget(lengths)
            _tokenise(prepared, chosen, lengths, needs, renderer)
    except OSError as error:
        raise ConfigError(f"Cannot spool {source.path} to $TMPDIR: {error}") from None
    if needs.max_prompt_tokens is not None:
        fits = prepared.index["tokens"] <= needs.max_prompt_tokens
        prepared.skipped, prepared.index = int((~fits).sum()), prepared.index[fits]
    if not prepared.rows:
        raise ConfigError(
            f"data.max_prompt_tokens={needs.max_prompt_tokens} skips all {prepared.skipped} rows "
            f"of {source.path}."
        )
    prepared.longest = max(0, int(prepared.index["tokens"].max()))
    prepared.digest.update(prepared.index["row"].tobytes())
    prepared.first_row = prepared.row_at(0)
    return prepared


def _spool(
    source: DataSource, needs: RowRequirements, held_out: bool, template_columns: list[str]
) -> tuple[Prepared, np.ndarray]:
    """Write the rows to a temporary file. Return it with each prompt's length in characters."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the checked run)
    digest, encoder = xxhash.xxh3_64(), msgspec.json.Encoder(enc_hook=str)
    columns_digest = xxhash.xxh3_64()
    sizes, lengths, columns = array("q"), array("q"), None
    is_header, may_be_localised = functools.partial(names_a_prompt, source=source), False
    for where, row in read_rows(source.path, held_out, is_header):
        if columns is None and needs.compares_numbers:
            may_be_localised = uses_semicolons(source.path, is_header)
        sizes.append(spool.write(encode_row(row, where)))
        columns = columns or find_columns(row, where, source, needs.columns)
        prompt, answer = _checked(row, where, columns, needs)
        if may_be_localised and LOCALISED_NUMBER.fullmatch(answer):
            raise ConfigError(
                f"{where}: in a file with semicolons, {answer} may have a decimal comma or a "
                "thousands point. Save it with commas between cells, and numbers as 1234.5."
            )
        digest.update(encoder.encode((prompt, answer)))
        if template_columns:
            columns_digest.update(encoder.encode([row.get(name) for name in template_columns]))
        texts = [prompt] if isinstance(prompt, str) else [turn["content"] for turn in prompt]
        lengths.append(sum(map(len, texts)))
    if columns is None:
        raise ConfigError(f"{source.path} has no rows.")
    spool.flush()
    index = np.zeros(len(sizes), INDEX)
    index["row"], index["size"], index["tokens"] = np.arange(len(sizes)), sizes, -1
    index["start"] = np.cumsum(sizes) - index["size"]
    info = SourceInfo(source.label, source.name or Path(source.path).stem, columns)
    return Prepared(info, spool, index, digest, columns_digest.hexdigest()), np.array(lengths)


def _checked(row: Row, where: str, columns: Columns, needs: RowRequirements) -> tuple[Any, Any]:
    answer = value_at(row, columns.answer)
    is_blank = (
        answer is None or answer != answer or (isinstance(answer, str) and not answer.strip())
    )
    if is_blank and "answer" in needs.columns:
        raise ConfigError(f"{where}: {columns.answer} is missing or empty.")
    if columns.prompt is None:
        return json.dumps(row, default=str), answer
    try:
        prompt = as_prompt(value_at(row, columns.prompt))
    except ValueError as error:
        raise ConfigError(f"{where}: {columns.prompt} {error}.") from None
    is_chat = isinstance(prompt, list)
    if is_chat and columns.prompt == "messages" and prompt[-1]["role"] == "assistant":  # type: ignore[index]
        raise ConfigError(
            f"{where}: messages ends with the assistant's reply. Remove that, or if the model is "
            "to continue it, name the column prompt."
        )
    return prompt, answer


def _longest_within_budget(lengths: np.ndarray) -> np.ndarray:
    budget = TOKENISED_CHARACTERS["small" if len(lengths) <= SMALL_SOURCE_ROWS else "large"]
    order = np.argsort(-lengths, kind="stable")
    count = np.searchsorted(np.cumsum(lengths[order] + ROW_OVERHEAD), budget) + 1
    return np.union1d(order[:count], [0])  # the first row too, for `check` to show


def _tokenise(
    prepared: Prepared,
    chosen: np.ndarray,
    lengths: np.ndarray,
    needs: RowRequirements,
    renderer: Renderer,
) -> None:
    # A prompt of megabytes is too long without counting, which would take long.
    at_least = lengths // MOST_CHARACTERS_IN_A_TOKEN
    hopeless = at_least > needs.context_length
    prepared.index["tokens"][hopeless] = at_least[hopeless]
    chosen = chosen[~hopeless[chosen]]
    for first in range(0, len(chosen), BATCH_ROWS):
        places = chosen[first : first + BATCH_ROWS]
        texts = [_text_of(prepared, place, renderer) for place in places]
        for place, tokens in zip(places, renderer.encode_prompts(texts), strict=True):
            if not tokens:
                raise ConfigError(f"{prepared.info.label}, row {place}: the prompt has no tokens.")
            prepared.highest_token = max(prepared.highest_token, max(tokens))
            prepared.index["tokens_start"][place] = prepared.spool.tell()
            prepared.index["tokens"][place] = len(tokens)
            prepared.spool.write(array("i", tokens).tobytes())
    prepared.spool.flush()


def _text_of(prepared: Prepared, place: int, renderer: Renderer) -> str:
    row, column = prepared.row_at(place), prepared.info.columns.prompt
    try:
        return renderer.text(as_prompt(value_at(row, column)), row)
    except Exception as error:
        where = f"{prepared.info.label}, row {place}"
        raise ConfigError(f"{where}: {column} cannot be turned into a prompt: {error}") from None
