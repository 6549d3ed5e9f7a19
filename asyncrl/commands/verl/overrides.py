"""This module holds verl's overrides, and records which of them have been dealt with."""

import fnmatch
import json
import re
from collections.abc import Callable, Mapping
from typing import Any

from asyncrl.commands.verl.unknown import UNKNOWN, as_written, unknown
from asyncrl.commands.verl.values import MAX_DEPTH, parse_value

OVERRIDE = re.compile(r"\+{0,2}([A-Za-z_][\w.@/-]*)=(.*)", re.DOTALL)
REFERENCE = re.compile(r"\$\{([\w.]+)\}")

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"


class Overrides:
    """This class holds verl's overrides by key. Taking one marks it as carried over.

    A value that is unknown, or of the wrong kind, is never taken. The caller gets its default, and
    the key stays in `left`, so that it is reported.
    """

    def __init__(self, words: list[str], rename: Callable[[str], str] = str) -> None:
        self.left: dict[str, str] = {}  # not dealt with, as they were written
        self.unread: list[str] = []  # words that are no overrides, and may hold some
        self.expected: dict[str, str] = {}  # what a value of the wrong kind should have been
        self.wanted: set[str] = set()  # keys that a setting would have been made from
        self.idle: list[str] = []  # overrides that have no effect in verl either
        self._values: dict[str, Any] = {}
        self._names: dict[str, str] = {}  # how the script wrote each key that was renamed
        written = {}
        for word in words:
            if match := OVERRIDE.fullmatch(word):
                written[match[1]] = match[2]
                self._names[rename(match[1])] = match[1]
                self._add(rename(match[1]), match[2])
            else:
                self.unread.append(word)
        for key, text in list(self.left.items()):
            if "${" in text and UNKNOWN not in text:  # Hydra fills in another key's value
                text = REFERENCE.sub(lambda found: written.get(found[1], found[0]), text)
                self._add(key, unknown(text) if "${" in text else text)
        self._keys = list(self.left)

    def _add(self, key: str, text: str) -> None:
        self._values.pop(key, None)
        if UNKNOWN in text or "${" in text or key.count(".") > MAX_DEPTH:
            self.left[key] = text
        else:
            self.left.pop(key, None)
            self._add_value(key, parse_value(text), text)

    def _add_value(self, key: str, value: Any, text: str) -> None:
        if isinstance(value, dict):
            for name, item in value.items():
                self._add_value(f"{key}.{name}", item, json.dumps(item, ensure_ascii=False))
        else:
            self.left[key], self._values[key] = text, value

    def cite(self, key: str, text: str) -> str:
        """Return an override as the script wrote it."""
        return f"{self._names.get(key, key)}={as_written(text)}"

    def has(self, *patterns: str) -> bool:
        """Return whether any key matches one of these patterns, taken or not."""
        return any(matches(key, *patterns) for key in self._keys)

    def is_unknown(self, key: str) -> bool:
        return key in self._keys and key not in self._values

    def is_missed(self, key: str) -> bool:
        """Return whether the key's value was wanted, and was unknown or of the wrong kind."""
        return key in self.expected or (key in self.wanted and self.is_unknown(key))

    def peek(self, *keys: str, default: Any = None) -> Any:
        """Return the first of these keys' values that is known and not null, and take none."""
        values = [self._values.get(key) for key in keys]
        return next((value for value in values if value is not None), default)

    def take(self, *keys: str, default: Any = None) -> Any:
        """Take these keys, which are names of one setting, and return the first value."""
        return self._take(keys, default, lambda _: True, "")

    def whole(self, *keys: str, default: Any = None, least: int = 1) -> Any:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and value == int(value) and least <= value < 2**53

        value = self._take(keys, default, fits, f"a whole number of at least {least}")
        return None if value is None else int(value)

    def number(self, *keys: str, default: Any = None) -> Any:
        def fits(value: Any) -> bool:
            return type(value) in (int, float) and value >= 0

        return self._take(keys, default, fits, "a number of at least 0")

    def switch(self, *keys: str, default: bool = False) -> bool:
        return bool(self._take(keys, default, lambda value: value in (0, 1), "True or False"))

    def text(self, *keys: str, default: Any = None) -> Any:
        def fits(value: Any) -> bool:
            return type(value) in (str, int) and value != ""

        value = self._take(keys, default, fits, "a name or a path")
        return None if value is None else str(value)

    def choice(self, *keys: str, among: Mapping[str, Any], default: Any = None) -> Any:
        """Take these keys if `among` has their value, and return what it maps that to."""
        value = self._take(keys, None, lambda value: isinstance(value, str) and value in among, "")
        return default if value is None else among[value]

    def take_if(self, key: str, *values: Any) -> bool:
        """Take the key only if it has one of these values, and return whether it has."""
        is_so = key in self._values and self._values[key] in values
        if is_so:
            self.left.pop(key, None)
        return is_so

    def take_below(self, prefix: str) -> dict[str, Any]:
        """Take the keys that are left under this prefix, as nested mappings."""
        self.take_if(prefix, None)
        found: dict[str, Any] = {}
        for key in [key for key in self.left if key.startswith(f"{prefix}.")]:
            *parents, name = key.removeprefix(f"{prefix}.").split(".")
            target: Any = found if key in self._values else None
            for parent in parents:
                target = target.setdefault(parent, {}) if isinstance(target, dict) else None
            if isinstance(target, dict) and name not in target:
                target[name] = self.take(key)
        return found

    def remove(self, *patterns: str) -> list[str]:
        """Remove the keys that match from `left`, and return them as `key=value`."""
        keys = [key for key in self.left if matches(key, *patterns)]
        return [self.cite(key, self.left.pop(key)) for key in keys]

    def ignore(self, *patterns: str) -> None:
        """Forget the keys that match, which verl would not use with the script's other settings."""
        keys = [key for key in self._keys if matches(key, *patterns) and not self.is_missed(key)]
        self.idle += [self.cite(key, self.left.pop(key)) for key in keys if key in self.left]
        self._keys = [key for key in self._keys if key not in keys]
        self._values = {key: self._values[key] for key in self._keys if key in self._values}

    def _take(
        self, keys: tuple[str, ...], default: Any, fits: Callable[[Any], bool], kind: str
    ) -> Any:
        usable = []
        self.wanted.update(keys)
        for key in [key for key in keys if key in self._values]:
            if self._values[key] is None or fits(self._values[key]):
                usable.append(key)
                self.left.pop(key, None)
            elif kind:
                self.expected[key] = kind
        return self.peek(*usable, default=default)


def matches(key: str, *patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns)
