"""Tables as plain text."""

import io
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def make_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """A table whose first `left` columns are aligned left. No cell is read as markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(Text(title), justify="left" if index < left else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    return table


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> str:
    text = io.StringIO()
    console = Console(file=text, width=10_000, color_system=None, force_jupyter=False)
    console.print(make_table(header, rows, left))
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
