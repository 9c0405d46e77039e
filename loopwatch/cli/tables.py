"""Prints a server's answers as tables."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text

from loopwatch.terminal import escape_controls


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], when_empty: str) -> None:
    table = Table(box=None, pad_edge=False)
    for index, name in enumerate(columns):
        table.add_column(name, no_wrap=index < len(columns) - 1, overflow="fold")
    for row in rows:
        table.add_row(*(Text(escape_controls("" if cell is None else str(cell))) for cell in row))
    console = Console()
    console.width = max(console.width, 140) if console.is_terminal else 400
    console.print(table if table.row_count else when_empty)


def minute(moment: str) -> str:
    return moment[:16].replace("T", " ")
