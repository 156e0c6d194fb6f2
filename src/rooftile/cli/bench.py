"""`rooftile bench`: one subcommand for each suite."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.text import Text

from rooftile.bench import SUITES
from rooftile.bench.suite import Column, Request, fair_environment, run_suite
from rooftile.cli.output import console, errors, print_table

app = typer.Typer(help="Measure Rooftile beside its peers.", no_args_is_help=True)


def _command(suite: str) -> Callable[..., None]:
    def run(
        only: Annotated[
            str, typer.Option(metavar="SUBSTRING", help="Only the cases with this in their name.")
        ] = "",
        more: Annotated[bool, typer.Option("--more", help="The longer set of cases.")] = False,
        as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    ) -> None:
        # malloc and OpenBLAS read the environment as the process starts.
        if (environment := fair_environment()) != dict(os.environ):
            options = [f"--only={only}", *["--more"] * more, *["--json"] * as_json]
            command = [sys.executable, "-m", "rooftile", "bench", suite, *options]
            raise typer.Exit(subprocess.call(command, env=environment))
        _show(suite, only, more, as_json)

    return run


def _show(suite: str, only: str, more: bool, as_json: bool) -> None:
    # Plain lines, since an animation's thread would take time from the contenders.
    def progress(doing: str) -> None:
        if errors.is_terminal:
            errors.print(Text(doing, style="dim"))

    machine, tables = run_suite(suite, Request(only, more, progress))
    if as_json:
        results = {table.name: table.rows for table in tables}
        print(json.dumps({"suite": suite, "machine": machine, **results}, indent=2))
        return
    for name, fact in machine.items():
        console.print(f"{name}: {fact}")
    for table in tables:
        console.print(f"\n{table.title}", style="bold")
        cells = [[_cell(column, row) for column in table.columns] for row in table.rows]
        print_table([column.heading for column in table.columns], cells)


def _cell(column: Column, row: dict[str, Any]) -> str:
    try:
        return column.form.format_map(row)
    except KeyError:  # the column does not apply to this row
        return ""


for _suite, _summary in SUITES.items():
    app.command(_suite, help=f"Measure {_summary}.")(_command(_suite))
