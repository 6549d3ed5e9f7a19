"""A row of data is a JSON object, within limits on its size and its depth."""

from collections.abc import Iterator
from typing import Any

import msgspec

from asyncrl.errors import ConfigError

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each row follows its place, such as "d.csv, line 3"

MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 32

_encoder = msgspec.json.Encoder(enc_hook=str)


def too_large(where: str) -> ConfigError:
    """Return the error for a row that has too many bytes."""
    return ConfigError(f"{where} is over {MAX_ROW_BYTES // 2**20} MiB, the limit for one row.")


def too_deep(where: str) -> ConfigError:
    """Return the error for a row that is nested too deeply."""
    return ConfigError(f"{where} is nested more than {MAX_DEPTH} deep, the limit for one row.")


def encode_row(row: Row, where: str) -> bytes:
    """Encode a row as JSON, and check its limits. Dates become text, bytes base64, and NaN null."""
    try:
        encoded = _encoder.encode(row)
    except RecursionError:
        raise too_deep(where) from None
    except UnicodeError:
        raise ConfigError(f"{where} has half of a surrogate pair, which is not text.") from None
    if len(encoded) > MAX_ROW_BYTES:
        raise too_large(where)
    # Counting is far quicker than walking, and rules most rows out.
    if encoded.count(b"[") + encoded.count(b"{") > MAX_DEPTH and _is_deeper(row, MAX_DEPTH):
        raise too_deep(where)
    return encoded


def check_depth(row: Row, where: str) -> None:
    if _is_deeper(row, MAX_DEPTH):
        raise too_deep(where)


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list | tuple):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(item, levels - 1) for item in items)
