"""This module checks a source's rows, and spools them to disk with their prompts' tokens.

Tokenising a million prompts takes minutes. So a large source has only its longest prompts
tokenised here, which tells whether they fit, and the queue does the others as it draws them. Rows
with images are all tokenised here, so that the queue needs no image processor.
"""

import functools
import itertools
import json
import os
import re
import tempfile
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
import xxhash
from msgspec import structs

from asyncrl.config.task import DataSource
from asyncrl.errors import ConfigError
from asyncrl.models.processor import ImageLayouts
from asyncrl.tasks.data.chats import contents_of
from asyncrl.tasks.data.columns import (
    CURRENT_RULES,
    Columns,
    ColumnUse,
    find_columns,
    names_a_prompt,
    prompt_of,
    with_finite_answer,
)
from asyncrl.tasks.data.files import read_rows, uses_semicolons
from asyncrl.tasks.data.inspection import Inspector
from asyncrl.tasks.data.prompt_parts import parts_of
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row, Rows, check_depth, encode_row
from asyncrl.tasks.data.source_images import SourceImages
from asyncrl.tasks.data.table import INDEX, SourceInfo
from asyncrl.trajectory import Image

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
    read_columns: Collection[str] = ()  # by a template, a reward or an environment
    ignored_columns: Collection[str] = ()
    column_rules: int = CURRENT_RULES
    image_layouts: ImageLayouts | None = None  # A model without a vision tower has none.


@dataclass
class Prepared:
    """A prepared source has its checked rows in a temporary file, and an index into that file."""

    info: SourceInfo
    spool: IO[bytes]
    index: np.ndarray
    digest: xxhash.xxh3_64
    template_columns: str  # a hash of the columns that `data.prompt_template` reads
    warnings: list[str]
    locate: Callable[[int], str]  # returns the file and the line of the row with that number
    images: SourceImages | None = None
    skipped: int = 0  # rows that were left out for being too long
    highest_token: int = 0
    first_row: Row = field(default_factory=dict)
    tools: list[Any] = field(default_factory=list)  # The prompts describe these tools of `env`.

    @property
    def rows(self) -> int:
        return len(self.index)

    @property
    def longest(self) -> int:
        """The longest row that has been measured has this many tokens."""
        return max(0, int(self.index["tokens"].max()))

    @property
    def image_rows(self) -> int:
        return int((self.index["images"] > 0).sum())

    @property
    def untokenised(self) -> int:
        return int((self.index["tokens"] < 0).sum())

    @property
    def fingerprint(self) -> str:
        """This hash changes with any prompt, image or answer, their order, or the skipped rows."""
        return self.digest.hexdigest()

    def images_of(self, number: int) -> list[Image]:
        """Return the images of the row that has this number in the source."""
        return [x.image for x in self.images.by_row.get(number, ())] if self.images else []

    def tokens_at(self, place: int) -> list[int]:
        """Return the ids of a prompt, or none if it has not been tokenised."""
        start, count = (int(self.index[name][place]) for name in ("tokens_start", "tokens"))
        return array("i", os.pread(self.spool.fileno(), 4 * max(0, count), start)).tolist()

    def place_of_longest(self) -> str:
        return self.locate(int(self.index["row"][self.index["tokens"].argmax()]))

    def row_at(self, place: int) -> Row:
        entry = self.index[place]
        return json.loads(os.pread(self.spool.fileno(), entry["size"], entry["start"]))


def prepare(
    source: DataSource, needs: RowRequirements, renderer: Renderer, held_out: bool = False
) -> Prepared:
    """Check and spool a source's rows, and leave out those whose prompts are too long."""
    try:
        prepared, lengths = _spool(source, needs, held_out, renderer)
        if prepared.info.columns.prompt is None:
            prepared.index["tokens"] = 0  # the environment makes the prompts
        else:
            chosen = places_to_tokenise(prepared.index, lengths, needs.context_length, held_out)
            _tokenise(prepared, chosen, renderer)
    except OSError as error:
        raise ConfigError(f"Cannot spool {source.path} to $TMPDIR: {error}") from None
    skip_long_rows(prepared, source, "max_prompt_tokens", needs.max_prompt_tokens)
    prepared.first_row, prepared.tools = prepared.row_at(0), renderer.tools
    return prepared


def skip_long_rows(prepared: Prepared, source: DataSource, setting: str, limit: int | None) -> None:
    """Leave out the rows that are beyond a setting's limit, and complete the fingerprint."""
    if limit is not None:
        fits = prepared.index["tokens"] <= limit
        prepared.skipped, prepared.index = int((~fits).sum()), prepared.index[fits]
    if not prepared.rows:
        raise ConfigError(
            f"data.{setting}={limit} skips all {prepared.skipped} rows of {source.path}."
        )
    prepared.digest.update(prepared.index["row"].tobytes())


def _spool(
    source: DataSource, needs: RowRequirements, held_out: bool, renderer: Renderer
) -> tuple[Prepared, np.ndarray]:
    """Write the rows to a temporary file. Return it with each prompt's length in characters."""
    spool = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the checked run)
    digest, encoder = xxhash.xxh3_64(), msgspec.json.Encoder(enc_hook=str)
    columns_digest = xxhash.xxh3_64()
    sizes, lengths, columns = array("q"), array("q"), None
    is_header, may_be_localised = functools.partial(names_a_prompt, source=source), False
    use = ColumnUse(
        needs.columns,
        needs.read_columns,
        needs.ignored_columns,
        needs.column_rules,
        has_environment="prompt" not in needs.columns,
    )
    read = functools.partial(read_rows, source.path, held_out, is_header)
    images = SourceImages(source, needs.image_layouts) if needs.image_layouts else None
    for number, (where, row) in enumerate(read()):
        if columns is None and needs.compares_numbers:
            may_be_localised = uses_semicolons(source.path, is_header)
        if columns is None:
            check_depth(row, where)
            columns = _columns_of(row, where, source, use, renderer)
            inspector = Inspector(columns, use, renderer, images)
        if images:
            row = images.take_from(row, number, where, columns)
        encoded = encode_row(row, where)
        if (spelt_out := with_finite_answer(row, columns.answer)) is not row:
            encoded = encode_row(spelt_out, where)
        sizes.append(spool.write(encoded))
        prompt, answer = inspector.checked(row, where)
        if may_be_localised and LOCALISED_NUMBER.fullmatch(answer):
            raise ConfigError(
                f"{where}: in a file with semicolons, {answer} may have a decimal comma or a "
                "thousands point. Save it with commas between cells, and numbers as 1234.5."
            )
        digest.update(encoder.encode((prompt, answer)))
        if images and number in images.by_row:
            digest.update(encoder.encode([each.image for each in images.by_row[number]]))
        elif images and columns.prompt:
            inspector.check_text_row(prompt, where)
        if renderer.template_columns:
            columns_digest.update(encoder.encode(list(map(row.get, renderer.template_columns))))
        lengths.append(sum(map(len, contents_of(prompt))))
        if (parts := parts_of(row, columns)).system or parts.tools:
            digest.update(added := encoder.encode(parts))
            lengths[-1] += len(added)
    if columns is None:
        raise ConfigError(f"{source.path} has no rows.")
    spool.flush()
    index = index_of(range(len(sizes)), sizes)
    for number, own in images.by_row.items() if images else ():
        index["images"][number] = len(own)
    info = SourceInfo(source.label, source.name or Path(source.path).stem, columns)
    warnings, locate = list(inspector.warnings.values()), functools.partial(locate_row, read)
    used = columns_digest.hexdigest()
    return Prepared(info, spool, index, digest, used, warnings, locate, images), np.array(lengths)


def index_of(numbers: Sequence[int], sizes: Sequence[int]) -> np.ndarray:
    """Index the rows of these numbers and sizes, which lie one after another, without tokens."""
    index = np.zeros(len(sizes), INDEX)
    index["row"], index["size"], index["tokens"] = numbers, sizes, -1
    index["start"] = np.cumsum(sizes) - index["size"]
    return index


def _columns_of(
    row: Row, where: str, source: DataSource, use: ColumnUse, renderer: Renderer
) -> Columns:
    """Find the columns. What the prompt's template reads is in the prompt already."""
    columns = find_columns(row, where, source, replace(use, read=renderer.template_columns))
    return structs.replace(columns, left_alone=(*use.ignored, *renderer.template_columns))


def locate_row(read: Callable[[], Rows], number: int) -> str:
    """Read a source again up to one row, which is cheaper than to remember every row's place."""
    where, _ = next(itertools.islice(read(), number, None))
    is_numbered = where.endswith(f", row {number}")
    return where if is_numbered else f"{where}, which is row {number}"


def places_to_tokenise(
    index: np.ndarray, lengths: np.ndarray, context: int, held_out: bool
) -> np.ndarray:
    """Choose the rows that are tokenised at the start, given their lengths in characters.

    A row of megabytes is too long without counting, so the index gets a lower bound for it.
    """
    chosen = np.arange(len(index)) if held_out else _longest_within_budget(lengths)
    chosen = np.union1d(chosen, np.flatnonzero(index["images"]))
    at_least = lengths // MOST_CHARACTERS_IN_A_TOKEN
    hopeless = at_least > context
    index["tokens"][hopeless] = at_least[hopeless]
    return chosen[~hopeless[chosen]]


def _longest_within_budget(lengths: np.ndarray) -> np.ndarray:
    budget = TOKENISED_CHARACTERS["small" if len(lengths) <= SMALL_SOURCE_ROWS else "large"]
    order = np.argsort(-lengths, kind="stable")
    count = np.searchsorted(np.cumsum(lengths[order] + ROW_OVERHEAD), budget) + 1
    return np.union1d(order[:count], [0])  # the first row too, for `check` to show


def _tokenise(prepared: Prepared, chosen: np.ndarray, renderer: Renderer) -> None:
    for first in range(0, len(chosen), BATCH_ROWS):
        places = chosen[first : first + BATCH_ROWS]
        texts = [_text_of(prepared, place, renderer) for place in places]
        for place, tokens in zip(places, renderer.encode_prompts(texts), strict=True):
            if not tokens:
                raise ConfigError(f"{prepared.locate(place)}: the prompt has no tokens.")
            prepared.highest_token = max(prepared.highest_token, max(tokens))
            prepared.index["tokens_start"][place] = prepared.spool.tell()
            prepared.index["tokens"][place] = len(tokens)
            prepared.spool.write(array("i", tokens).tobytes())
            if prepared.index["images"][place]:
                _spool_images(prepared, int(place), tokens)
    prepared.spool.flush()


def _spool_images(prepared: Prepared, place: int, tokens: list[int]) -> None:
    assert prepared.images is not None
    images, layouts = prepared.images_of(place), prepared.images.layouts
    if tokens.count(layouts.token) != sum(image.tokens for image in images):
        raise ConfigError(
            f"{prepared.locate(place)}: the prompt's text spells {layouts.placeholder}, which "
            "stands for an image."
        )
    prepared.spool.write(np.array([(x.key, x.tokens) for x in images], np.int64).tobytes())


def _text_of(prepared: Prepared, place: int, renderer: Renderer) -> str:
    row, columns = prepared.row_at(place), prepared.info.columns
    try:
        count = int(prepared.index["images"][place])
        text = renderer.text(prompt_of(row, columns), row, parts_of(row, columns), count)
        return prepared.images.expanded(text, int(place)) if prepared.images and count else text
    except Exception as error:
        where, column = prepared.locate(place), columns.prompt
        raise ConfigError(f"{where}: {column} cannot be turned into a prompt: {error}") from None
