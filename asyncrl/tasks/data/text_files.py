"""This module reads the rows of JSONL, JSON, CSV and TSV files, as people save them."""

import codecs
import csv
import gzip
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.tasks.data.rows import MAX_ROW_BYTES, Rows, too_deep, too_large

DELIMITERS = ",;\t|"
TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:", re.IGNORECASE)
AMOUNT = re.compile(r"\W*|.*\d.*")  # a blank, or a cell with a number in it
HEADER_WITHIN = 30  # lines


def read_jsonl(path: Path) -> Rows:
    name = str(path)
    for number, line in enumerate(_lines(path), start=1):
        if text := line.strip().removeprefix("\ufeff"):  # files that were joined keep their BOMs
            if number == 1 and text.startswith("["):  # one JSON list, whatever its name says
                yield from read_json(path)
                return
            where = f"{name}, line {number}"
            yield where, _as_row(_parse(text, where), where)


def read_json(path: Path) -> Rows:
    """Yield the rows of a JSON list, of an object that holds one list, or of misnamed JSONL."""
    first, second, *_ = [*itertools.islice(filter(str.strip, _lines(path, None)), 2), "", ""]
    if first.startswith("{") and first.strip().endswith("}") and second.startswith("{"):
        yield from read_jsonl(path)
        return
    content = _parse("".join(_lines(path, None)), str(path))
    if isinstance(content, dict):
        lists = [value for value in content.values() if isinstance(value, list) and value]
        is_wrapped = len(lists) == 1 and isinstance(lists[0][0], dict) and "role" not in lists[0][0]
        content = lists[0] if is_wrapped else [content]
    if not isinstance(content, list):
        raise ConfigError(f"{path} must hold a list of JSON objects.")
    for number, item in enumerate(content):
        where = f"{path}, row {number}"
        yield where, _as_row(item, where)


def read_delimited(path: Path, is_header: Callable[[list[str]], bool]) -> Rows:
    """Yield the rows of a CSV or TSV file. Every cell is text, so that 007 stays 007."""
    csv.field_size_limit(MAX_ROW_BYTES)
    skipped, delimiter = find_header(path, is_header)
    lines = itertools.islice(_lines(path), skipped, None)
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
    header: list[str] = []
    while True:
        where = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(where) from None
            raise ConfigError(f"{where} has a quote that is out of place: {error}.") from None
        if cells is None:
            return
        stripped = [cell.strip() for cell in cells]
        if not header:
            header = _checked_header(stripped, where)
        elif any(stripped) and stripped != header:  # joined files repeat the header
            if any(cell and not name for name, cell in _pair_up(header, stripped)[1:]):
                raise ConfigError(
                    f"{where} has a cell under no heading. Put text that contains "
                    f"{delimiter!r} in double quotes."
                )
            if _is_totals(stripped):
                raise ConfigError(f"{where} looks like a spreadsheet's row of totals. Remove it.")
            yield where, {name: cell for name, cell in _pair_up(header, stripped) if name}


def _is_totals(cells: list[str]) -> bool:
    """Return whether a row sums up the others. "Sum" alone is too common as data to tell that."""
    is_labelled = TOTAL.fullmatch(cells[0]) or (cells[0].lower() == "sum" and "" in cells[1:-1])
    return bool(is_labelled) and all(map(AMOUNT.fullmatch, cells[1:]))


def _pair_up(header: list[str], cells: list[str]) -> list[tuple[str, str]]:
    return list(itertools.zip_longest(header, cells, fillvalue=""))


def find_header(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[int, str]:
    """Return how many lines stand above a table's header, and what separates its cells."""
    lines, found = list(itertools.islice(_lines(path), HEADER_WITHIN)), []
    for number, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line[:65536]], delimiter=delimiter, skipinitialspace=True), [])
            if is_header(cells):
                found.append((sum(map(bool, cells)), number, delimiter))
    # A title may be just "Question", so a line of several cells goes before a line of one.
    if best := min(found, key=lambda entry: (entry[0] == 1, entry[1]), default=None):
        return best[1:]
    first = next((number for number, line in enumerate(lines) if line.strip()), 0)
    return first, max(DELIMITERS, key="".join(lines[first : first + 1]).count)


def _checked_header(names: list[str], where: str) -> list[str]:
    for place, name in enumerate(names):
        if name and name in names[:place]:
            raise ConfigError(f"{where} has the column {name} twice.")
    return names


def _lines(path: Path, limit: int | None = MAX_ROW_BYTES) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        encoding = _encoding_of(file.read(4))
    # Bad bytes become lone surrogates, so that we can name their line.
    with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
        for number in itertools.count(1):
            line = file.readline(limit + 1 if limit else -1)
            if not line:
                return
            if limit and len(line) > limit:
                raise too_large(f"{path}, line {number}")
            try:
                line.isascii() or line.encode()
            except UnicodeError:
                raise ConfigError(
                    f"{path}, line {number} is not UTF-8. Save it as UTF-8."
                ) from None
            yield line


def _encoding_of(start: bytes) -> str:
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    if b"\0" in start[:2]:
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def _parse(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise ConfigError(f"{where} is not JSON: {error}.") from None


def _as_row(value: Any, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a JSON object.")
    return value
