"""`rooftile cache`: lists, prunes and clears the store."""

from __future__ import annotations

import time
from typing import Annotated

import typer

from rooftile.cli.output import CacheDir, chosen, console, print_table, size
from rooftile.errors import Error
from rooftile.runtime import store
from rooftile.runtime.store import upkeep as store_upkeep

_DAY = 86400
_DEFAULT_DAYS = 30

app = typer.Typer(help="List, prune or clear the store. With no command, list it.")


@app.callback(invoke_without_command=True)
def cache(context: typer.Context, cache_dir: CacheDir = None) -> None:
    context.with_resource(chosen(cache_dir=cache_dir))
    if context.invoked_subcommand is None:
        list_entries()


@app.command("list")
def list_entries(cache_dir: CacheDir = None) -> None:
    """Show the tuning results and ceilings by device, and how much code is stored."""
    with chosen(cache_dir=cache_dir):
        path, entries = store.file_path(), store_upkeep.entries()
    if not entries:
        console.print(f"{path} is empty")
        return
    code = [entry for entry in entries if entry.kind == "code"]
    console.print(f"{path}: {size(path.stat().st_size)}")
    console.print(f"compiled programs: {len(code)}, {size(sum(len(e.value) for e in code))}")
    results = [entry for entry in entries if entry.kind != "code"]
    for device in sorted({entry.device for entry in results}):
        console.print(f"\n{device}", style="bold")
        rows = [
            (e.kind, e.label or e.key, f"{max(0, time.time() - e.used) // _DAY:.0f}")
            for e in results
            if e.device == device
        ]
        print_table(("kind", "entry", "days unused"), rows, text=2)


@app.command()
def prune(
    days: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=10**6,
            help="Drop what has gone unused for this many days.",
            show_default=f"{_DEFAULT_DAYS}, unless --max-mb is given",
        ),
    ] = None,
    max_mb: Annotated[
        float | None,
        typer.Option(min=0, help="Shrink to this size: code first, least recently used first."),
    ] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Drop entries that have not been used lately."""
    if max_mb is not None and not max_mb < 2**40:
        raise Error(f"--max-mb is {max_mb}, but must be a size in MiB")
    if days is None and max_mb is None:
        days = _DEFAULT_DAYS
    with chosen(cache_dir=cache_dir):
        dropped = store_upkeep.prune(
            unused_seconds=None if days is None else days * _DAY,
            size=None if max_mb is None else int(max_mb * 2**20),
        )
        console.print(f"{store.file_path()}: {dropped} dropped, {len(store_upkeep.entries())} kept")


@app.command()
def clear(cache_dir: CacheDir = None) -> None:
    """Drop every entry."""
    with chosen(cache_dir=cache_dir):
        store_upkeep.clear()
        console.print(f"{store.file_path()} is empty")
