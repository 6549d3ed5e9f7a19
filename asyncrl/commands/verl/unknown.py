"""This module marks text that only running a script could give, and what would settle it."""

import re
from collections.abc import Iterable

UNKNOWN = "\x00"  # stands before such text
NAME = "\x02"  # stands on both sides of a variable that the user could set
SPACE = "\x03"  # stands for white space in such text, so that it stays one word
NAMED = re.compile(rf"{NAME}(\w+){NAME}")


def unknown(text: str, variables: Iterable[str] = ()) -> str:
    """Mark this part of a script as unknown until these variables are set."""
    names = "".join(f"{NAME}{name}{NAME}" for name in dict.fromkeys(variables))
    return UNKNOWN + names + re.sub(r"\s+", SPACE, text)


def variables_to_set(text: str) -> list[str]:
    """List the unset variables that the unknown parts of this text depend on."""
    return list(dict.fromkeys(NAMED.findall(text)))


def as_written(text: str) -> str:
    """Return the text without its marks."""
    return NAMED.sub("", text).replace(UNKNOWN, "").replace(SPACE, " ")
