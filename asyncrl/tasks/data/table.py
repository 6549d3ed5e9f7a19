"""A table holds a source's rows in a file, which the driver writes and the queue reads by row."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Struct

from asyncrl.tasks.data.columns import Columns, prompt_of, value_at
from asyncrl.tasks.data.prompt_parts import parts_of
from asyncrl.tasks.data.render import Renderer
from asyncrl.tasks.data.rows import Row
from asyncrl.tasks.data.source_rows import SourceRows
from asyncrl.trajectory import Image, Ints, Prompt

# Where a row's JSON and its token ids are in the file. `tokens` is -1 if it has not been tokenised.
# The ids are followed by a key and a count of placeholders, in int64, for each of the row's images.
INDEX = np.dtype(
    [(name, np.int64) for name in ("row", "start", "size", "tokens_start", "tokens", "images")]
)


class SourceInfo(Struct, frozen=True):
    """This record says what a source is called, and which of its columns are used."""

    label: str
    data_source: str  # for rows that do not name one
    columns: Columns
    number: int = 0  # This becomes `Prompt.source_number`.


class BadPrompt(Exception):
    """This error reports a row that turned out to be unusable only when it was drawn."""

    def __init__(self, prompt: Prompt, reason: str, detail: str) -> None:
        self.prompt, self.reason, self.detail = prompt, reason, detail


def reference_of(row: Row, info: SourceInfo) -> dict[str, Any]:
    """Return what a reward needs to know about a row. Raise ValueError if its prompt is none."""
    prompt, parts = value_at(row, info.columns.prompt), parts_of(row, info.columns)
    return {
        "data_source": row.get("data_source") or info.data_source,
        "prompt_key": info.columns.prompt,
        "answer": value_at(row, info.columns.answer),
        "prompt": prompt_of(row, info.columns) if prompt or info.columns.prompt_input else prompt,
        "row": row,
    } | ({"parts": vars(parts)} if parts.system or parts.tools else {})


def save_table(stem: Path, info: SourceInfo, spool: IO[bytes], index: np.ndarray) -> None:
    """Write a prepared source as the three files beside `stem` that a `SavedTable` opens."""
    stem.parent.mkdir(exist_ok=True)
    stem.with_suffix(".json").write_bytes(msgspec.json.encode(info))
    np.save(stem.with_suffix(".npy"), index)
    spool.seek(0)
    with stem.with_suffix(".rows").open("wb") as file:
        shutil.copyfileobj(spool, file, 2**22)


class SavedTable:
    """A saved table holds a source's files open. Its subclasses say what a row is read as."""

    def __init__(self, stem: Path, limit: int) -> None:
        self.info = msgspec.json.decode(stem.with_suffix(".json").read_bytes(), type=SourceInfo)
        self._index = np.load(stem.with_suffix(".npy"))
        self._file = stem.with_suffix(".rows").open("rb")
        self.rows = SourceRows(self._file, self._index)
        self._limit = limit
        self._has_untokenised = bool((self._index["tokens"] < 0).any())

    def __len__(self) -> int:
        return len(self._index)

    def _check_length(self, prompt: Prompt, tokens: int) -> None:
        if tokens > self._limit:
            raise BadPrompt(prompt, "prompt_too_long", f"It has {tokens} tokens.")


class PromptTable(SavedTable):
    """A prompt table reads saved rows as prompts, and tokenises those that are not yet."""

    def __init__(self, stem: Path, get_renderer: Callable[[int], Renderer], limit: int) -> None:
        super().__init__(stem, limit)
        self._renderer = get_renderer(self.info.number) if self._has_untokenised else None

    def __getitem__(self, place: int) -> Prompt:
        number, start, size, tokens_start, count, images = self._index[place].tolist()
        row = json.loads(os.pread(self._file.fileno(), size, start))
        reference = reference_of(row, self.info)
        own_images = self._images_at(tokens_start + 4 * count, images) if images else ()
        label, encoded = self.info.label, json.dumps(reference)
        prompt = Prompt(label, number, Ints(), encoded, own_images, self.info.number)
        if count >= 0:
            prompt.tokens.frombytes(os.pread(self._file.fileno(), 4 * count, tokens_start))
        else:
            prompt.tokens.extend(self._tokenise(prompt, reference))
        return prompt

    def _images_at(self, start: int, count: int) -> tuple[Image, ...]:
        pairs = np.frombuffer(os.pread(self._file.fileno(), 16 * count, start), np.int64)
        return tuple(Image(*pair) for pair in pairs.reshape(count, 2).tolist())

    def _tokenise(self, prompt: Prompt, reference: dict[str, Any]) -> list[int]:
        assert self._renderer is not None
        try:
            parts = parts_of(reference["row"], self.info.columns)
            text = self._renderer.text(reference["prompt"], reference["row"], parts)
        except Exception as error:
            raise BadPrompt(prompt, "bad_prompt", f"It cannot be rendered: {error}") from None
        tokens = self._renderer.encode_prompts([text])[0]
        if not tokens:
            raise BadPrompt(prompt, "bad_prompt", "It has no tokens.")
        self._check_length(prompt, len(tokens))
        return tokens
