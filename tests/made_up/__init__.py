"""A stream and some objectives that are made up for the tests, and the means to run them."""

import unittest.mock
from pathlib import Path

from asyncrl.algo import streams

LOSSES_FILE = Path(__file__).with_name("losses.py")


def made_up_streams_visible():
    """Within this context, the package of streams also lists the files in our `streams/`."""
    folders = [*streams.__path__, str(Path(__file__).with_name("streams"))]
    return unittest.mock.patch.object(streams, "__path__", folders)
