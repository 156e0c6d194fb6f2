"""The `rooftile` command. Each subcommand imports what it needs when it runs."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence

import typer

from rooftile.cli import bench, cache, demo, devices, tune
from rooftile.cli.output import errors
from rooftile.errors import Error

app = typer.Typer(
    help="Write a compute kernel once in Python; run it at the hardware's roofline.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(demo.demo)
app.command()(devices.devices)
app.command()(tune.tune)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")


def main(args: Sequence[str] | None = None) -> None:
    # On Windows a pipe has the system's code page, which lacks most characters.
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(
            args=tune.with_ray_address(sys.argv[1:] if args is None else args), prog_name="rooftile"
        )
    except Error as error:
        errors.print(f"error: {error}")
        sys.exit(1)
