"""The commands lay out their tables of figures here, as plain text."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table

UNLIMITED_WIDTH = 10_000  # a wrapped row could be neither read nor parsed


def table_lines(columns: Sequence[Column], rows: Iterable[Sequence[str]]) -> list[str]:
    """Return the headings' lines and one line for each row. No cell is read as markup."""
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console = Console(file=io.StringIO(), width=UNLIMITED_WIDTH, markup=False, emoji=False)
    lines = console.render_lines(table, console.options.update_width(UNLIMITED_WIDTH), pad=False)
    return ["".join(segment.text for segment in line) for line in lines]
