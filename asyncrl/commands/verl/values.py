"""This module parses an override's value as Hydra does, which is not as YAML would."""

import re
from typing import Any

INTEGER = re.compile(r"[-+]?\d(_?\d){0,17}", re.ASCII)
DECIMAL = re.compile(r"[-+]?(\d{1,18}(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?", re.ASCII)
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\""""
ITEM = re.compile(rf"\s*({QUOTED}|[^,\[\]{{}}]*)\s*", re.DOTALL)
KEY = re.compile(r"""\s*['"]?([^\s:,'"\[\]{}]+)['"]?\s*:""")
CONSTANTS = {"true": True, "false": False, "null": None}
MAX_DEPTH = 16


def parse_value(text: str) -> Any:
    """Return the number, switch, list or mapping that the text spells, or else the text."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return _scalar(text)
    try:
        value, rest = _item(text, 0)
    except ValueError:
        return text
    return text if rest else value


def _scalar(text: str) -> Any:
    if re.fullmatch(QUOTED, text, re.DOTALL):
        return text[1:-1].replace(f"\\{text[0]}", text[0])
    if INTEGER.fullmatch(text):
        return int(text)
    return float(text) if DECIMAL.fullmatch(text) else CONSTANTS.get(text.lower(), text)


def _item(text: str, depth: int) -> tuple[Any, str]:
    """Parse the value at the start of the text, and return it with the rest."""
    text = text.lstrip()
    closer = {"[": "]", "{": "}"}.get(text[:1])
    if closer is None:
        found = ITEM.match(text)
        if found is None or not found[1]:
            raise ValueError
        return _scalar(found[1].strip()), text[found.end() :]
    keys, values, text = [], [], text[1:].lstrip()
    while not text.startswith(closer):
        if closer == "}" and (key := KEY.match(text)):
            keys.append(key[1])
            text = text[key.end() :]
        if depth > MAX_DEPTH:
            raise ValueError
        value, text = _item(text, depth + 1)
        values.append(value)
        if not text.startswith((",", closer)):
            raise ValueError
        text = text.removeprefix(",").lstrip()
    return values if closer == "]" else dict(zip(keys, values, strict=True)), text[1:].lstrip()
