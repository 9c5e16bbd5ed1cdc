"""Tables of figures on standard output."""

from typing import Any

from podserve.common.tables import format_table


def print_table(columns: dict[str, str], rows: list[dict[str, Any]]) -> None:
    """Each heading has a format string, which is filled in from each row."""
    cells = [[cell.format(**row) for cell in columns.values()] for row in rows]
    print(format_table(list(columns), cells))
