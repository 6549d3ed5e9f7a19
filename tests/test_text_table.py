"""This test checks the tables that `plan` and `bench` print."""

import pytest
from rich.table import Column

from asyncrl.commands.text_table import table_lines


@pytest.mark.parametrize("terminal", ["xterm-256color", "dumb"])
def test_a_table_is_plain_text_on_any_terminal(monkeypatch, terminal):
    for name, value in {"TERM": terminal, "FORCE_COLOR": "1", "COLUMNS": "20"}.items():
        monkeypatch.setenv(name, value)
    long = "word " * 39 + "words"
    columns = [Column("[b]name"), Column("trained\ntokens", justify="right")]
    assert table_lines(columns, [["[/red] :smile:", "7"], [long, "1,234"]]) == [
        " " * 200 + "  trained",
        "[b]name".ljust(200) + "   tokens",
        "[/red] :smile:".ljust(200) + "        7",
        long + "    1,234",
    ]
