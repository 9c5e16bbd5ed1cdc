"""Tables of figures on standard output."""

from typing import Any

from rich.console import Console
from rich.table import Table


def print_table(columns: dict[str, str], rows: list[dict[str, Any]]) -> None:
    """Each heading has a format string, which is filled in from each row."""
    table = Table(*columns, box=None, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*(cell.format(**row) for cell in columns.values()))
    Console().print(table)
