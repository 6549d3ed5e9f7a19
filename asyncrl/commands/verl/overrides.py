"""This module parses verl's overrides, and records which of them have been carried over."""

import re
from typing import Any

import yaml

from asyncrl.commands.verl.words import UNKNOWN
from asyncrl.config.load import EXPONENT
from asyncrl.errors import ConfigError

OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.@/]*)=(.*)", re.DOTALL)


class Overrides:
    """This class holds verl's overrides by key. Taking one marks it as carried over."""

    def __init__(self, words: list[str]) -> None:
        self.left: dict[str, str] = {}  # not carried over, as they were written
        self.unread: list[str] = []  # words that may hold more settings
        self._values: dict[str, Any] = {}
        for word in words:
            if match := OVERRIDE.fullmatch(word):
                key, text = match.groups()
                self.left[key] = text
                self._values.pop(key, None)
                if UNKNOWN not in text and "${" not in text:
                    self._values[key] = _parse(text)
            elif word.startswith((UNKNOWN, "--config-", "~")):
                self.unread.append(word)

    def has(self, prefix: str) -> bool:
        """Return whether any key starts with this prefix, taken or not."""
        return any(key.startswith(prefix) for key in [*self._values, *self.left])

    def take(self, *keys: str, default: Any = None) -> Any:
        """Take the value of the first of these keys that is set and could be resolved."""
        for key in keys:
            if key in self._values:
                self.left.pop(key, None)
                return default if self._values[key] is None else self._values[key]
        return default

    def take_number(self, *keys: str, default: Any = None, kind: type = int) -> Any:
        value = self.take(*keys, default=default)
        try:
            return None if value is None else kind(value)
        except (TypeError, ValueError):
            raise ConfigError(f"{keys[0]} must be a number, not {value!r}.") from None

    def take_below(self, prefix: str) -> dict[str, Any]:
        """Take all the keys under this prefix, as one mapping."""
        below = [key for key in self._values if key.startswith(f"{prefix}.")]
        whole = self.take(prefix, default={})
        found = {key.removeprefix(f"{prefix}."): self.take(key) for key in below}
        return (whole if isinstance(whole, dict) else {}) | found

    def take_if(self, key: str, *values: Any) -> bool:
        """Take the key only if it has one of these values, and return whether it has."""
        is_so = key in self._values and self._values[key] in values
        if is_so:
            self.take(key)
        return is_so


def _parse(text: str) -> Any:
    """Parse a Hydra value. It is YAML, except that 1e-6 is a number and mappings need no spaces."""
    if EXPONENT.fullmatch(text):
        return float(text)
    if text.startswith("{"):
        text = re.sub(r"(?<=[\w'\"]):(?=[^\s/])", ": ", text)
    try:
        value = yaml.safe_load(text)
    except (yaml.YAMLError, RecursionError):
        return text
    return value if isinstance(value, str | int | float | list | dict | None) else text
