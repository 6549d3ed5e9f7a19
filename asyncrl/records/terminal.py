"""Text reaches the user as text, and an output that has gone away does no harm."""

import os
import re
from typing import TextIO

# Control codes other than tab and newline, and the halves of surrogate pairs.
NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def as_text(text: str) -> str:
    """Spell out whatever a terminal would obey or refuse, such as a code that clears the screen."""
    return NOT_TEXT.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def discard_output(stream: TextIO) -> None:
    """Send a broken stream to /dev/null. Python flushes it at its exit, and would exit with 120."""
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())
