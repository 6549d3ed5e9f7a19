"""A simulated run whose rows come from the real orders, with the real cursor."""

import json
import tempfile

import numpy as np

from asyncrl.queue.order import MixedOrder
from asyncrl.queue.sampled_order import SampledOrder
from asyncrl.queue.workload import DrawnPrompt
from asyncrl.tasks.data.source_rows import SourceRows
from asyncrl.tasks.data.table import INDEX
from asyncrl.trajectory import Ints, Prompt
from tests.support.audit import read_jsonl
from tests.support.simulated.run import SimulatedRun

# The numbers that are missing stand for rows that were skipped as too long.
ROWS_OF = {"a": [0, 1, 3, 4, 7], "b": [1, 2, 3], "c": list(range(11))}
THREE_SOURCES = "data.train=[a, b, c]"


def made_up_sources():
    sources = {}
    for name, numbers in ROWS_OF.items():
        file, index = tempfile.TemporaryFile(buffering=0), np.zeros(len(numbers), INDEX)  # noqa: SIM115
        for entry, number in zip(index, numbers, strict=True):
            entry["row"], entry["start"] = number, file.tell()
            entry["size"] = file.write(json.dumps({"id": f"{name}{number}"}).encode())
        sources[name] = SourceRows(file, index)
    return sources


class RunWithData(SimulatedRun):
    def __init__(self, root, settings, *arguments):
        self.sources = made_up_sources()
        super().__init__(root, [THREE_SOURCES, *settings], *arguments)

    def new_order(self):
        if self.config.data.sampler:
            return SampledOrder(self.sources, self.config)
        return MixedOrder(self.sources, self.config.run.seed, self.config.data.shuffle)

    def draw(self, group):
        number, epoch, place = self.order.next_row()
        flaw = super().draw(group).flaw
        name = list(ROWS_OF)[number]
        row = ROWS_OF[name][place]
        reference = json.dumps({"row": self.sources[name][row]})
        return DrawnPrompt(epoch, Prompt(name, row, Ints([row]), reference, (), number), flaw)

    def ledger(self):
        """Return the ledger's rows in the order in which they were drawn."""
        return sorted(read_jsonl(self.folder.ledger), key=lambda entry: entry["group"])

    def rows(self):
        return [(entry["source"], entry["epoch"], entry["row"]) for entry in self.ledger()]
