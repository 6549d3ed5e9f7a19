"""Tokenised prompts in an Arrow file, which the driver writes and the queue maps into memory."""

import functools
from pathlib import Path

import numpy as np
import pyarrow as pa

from asyncrl.trajectory import Ints, Prompt

SCHEMA = pa.schema(
    {"row": pa.int64(), "tokens": pa.list_(pa.int32()), "reference": pa.large_string()}
)


def write_table(table: pa.Table, path: Path) -> None:
    with pa.ipc.new_file(str(path), SCHEMA) as writer:
        writer.write_table(table)


class PromptTable:
    def __init__(self, source: str, path: Path) -> None:
        self.source = source
        self._table = pa.ipc.open_file(pa.memory_map(str(path))).read_all()

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: int) -> Prompt:
        record = self._table.slice(index, 1).to_pylist()[0]
        return Prompt(self.source, record["row"], Ints(record["tokens"]), record["reference"])

    def draw(self, count: int, seed: int) -> tuple[int, Prompt]:
        """The epoch and prompt that come after `count` others. So a count is the whole cursor."""
        epoch, place = divmod(count, len(self))
        return epoch, self[int(_shuffle(len(self), seed, epoch)[place])]


@functools.lru_cache(maxsize=1)
def _shuffle(size: int, seed: int, epoch: int) -> np.ndarray:
    # NumPy promises that RandomState's stream never changes, and a resume depends on that.
    return np.random.RandomState([seed, epoch]).permutation(size)
