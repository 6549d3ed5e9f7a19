"""This module adds a family that does not exist, to show that one file is all that it takes.

That file is families/xyz.py. `in_transformers` plays the part that transformers has for a real one.
"""

from pathlib import Path

from asyncrl.models import families

FOLDER = str(Path(__file__).parent / "families")


def add_family(*_):
    """Let this process find the family. Learner ranks call this with a config and a model."""
    if FOLDER not in families.__path__:
        families.__path__.append(FOLDER)
