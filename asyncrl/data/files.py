"""The rows of a JSONL or Parquet file."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from asyncrl.errors import ConfigError

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[tuple[str, Row]]:
    """Each row, after the words that tell a user where it is."""
    readers = {".jsonl": _read_jsonl, ".ndjson": _read_jsonl, ".parquet": _read_parquet}
    if not path.is_file():
        raise ConfigError(f"There is no data file {path}.")
    if path.suffix.lower() not in readers:
        raise ConfigError(f"{path}: a data file must be .jsonl or .parquet.")
    try:
        yield from readers[path.suffix.lower()](path)
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, pa.ArrowException) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from None


def _read_jsonl(path: Path) -> Iterator[tuple[str, Row]]:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if is_utf16 else "utf-8-sig") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip():
                continue
            where = f"{path}, line {number}"
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise ConfigError(f"{where} is not JSON: {getattr(error, 'msg', error)}.") from None
            if not isinstance(row, dict):
                raise ConfigError(f"{where} must be a JSON object.")
            yield where, row


def _read_parquet(path: Path) -> Iterator[tuple[str, Row]]:
    # In batches: Arrow cannot read a very large nested column at once.
    batches = pq.ParquetFile(path).iter_batches(batch_size=1024)
    rows = (row for batch in batches for row in batch.to_pylist())
    for number, row in enumerate(rows):
        yield f"{path}, row {number}", row
