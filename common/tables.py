"""Tables as plain text, for terminals and logs."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console, JustifyMethod
from rich.table import Column, Table

UNLIMITED_WIDTH = 10_000  # A wrapped or shortened cell could not be searched for.


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], justify: JustifyMethod = "left") -> str:
    """Cells are taken as they are, since they may come from a server: nothing in them is markup."""
    table = Table(*(Column(heading, justify=justify) for heading in headings), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    text = io.StringIO()
    Console(file=text, width=UNLIMITED_WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False).print(
        table
    )
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
