"""What the subcommands share: the consoles, the look of a table, and the store option."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from rooftile.runtime.settings import settings

# Without markup, brackets in a user's names and paths stay text.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

CacheDir = Annotated[
    Path | None, typer.Option(help="The store's folder.", show_default="the user's cache folder")
]


def chosen(**options: Any) -> AbstractContextManager[None]:
    """The settings for the options that were given."""
    return settings(**{name: value for name, value in options.items() if value is not None})


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, text: int = 1) -> None:
    """The first `text` columns are words, and the rest are numbers."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index < text else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    # A pipe has no width to fit, and a folded row would be hard to search.
    wide = console if console.is_terminal else Console(markup=False, emoji=False, width=1000)
    wide.print(table, soft_wrap=False)


def size(nbytes: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.4g} {unit}"
        nbytes /= 1024
    return f"{nbytes:.4g} GiB"
