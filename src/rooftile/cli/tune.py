"""`rooftile tune`: fills a store from a file of problems."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from rooftile.cli.output import CacheDir, chosen, console, errors
from rooftile.errors import Error
from rooftile.fleet.cluster import LOCAL, ray_solver
from rooftile.fleet.problem_file import read_problems
from rooftile.fleet.problems import Outcome, fill_store, solve_here
from rooftile.runtime import registry, store
from rooftile.runtime.settings import EFFORTS, current
from rooftile.runtime.store import upkeep as store_upkeep

_MEASURING = [effort for effort in EFFORTS if effort not in ("off", "frozen", "auto")]


def with_ray_address(args: Sequence[str]) -> list[str]:
    """Spell out a bare `--ray`: Typer has no option whose value may be left out."""
    spelt = []
    for arg, following in pairwise([*args, "--"]):
        spelt += [arg, LOCAL] if arg == "--ray" and following.startswith("-") else [arg]
    return spelt


def tune(
    file: Annotated[
        Path,
        typer.Argument(
            help="A CSV with the columns op, dtype and the op's sizes, such as m, n, k."
        ),
    ],
    ray: Annotated[
        str | None,
        typer.Option(
            metavar="[ADDRESS]",
            help="Tune on the Ray cluster at this address, or with none on a local Ray.",
        ),
    ] = None,
    effort: Annotated[
        str | None, typer.Option(help=f"One of {', '.join(_MEASURING)}.", show_default="balanced")
    ] = None,
    device: Annotated[str | None, typer.Option(help="The device.", show_default="cpu")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Tune a file of problems ahead of time. A run that was stopped resumes."""
    if effort is None:
        effort = "balanced" if current.tune_effort == "auto" else current.tune_effort
    effort = effort.strip().lower()
    if effort not in _MEASURING:
        raise Error(f"the effort is {effort!r}, but must be one of {', '.join(_MEASURING)}")
    problems = read_problems(file, lambda text: errors.print(f"note: {text}"))
    with chosen(device=device, cache_dir=cache_dir):
        if ray is None and registry.device().simulated:
            raise Error(f"{current.device} is a simulator, whose timings tell nothing")
        store_upkeep.require_writable()
        with nullcontext(solve_here) if ray is None else ray_solver(ray) as solver:
            with errors.status(f"tuning {len(problems)} problems"):
                _report(fill_store(problems, effort, solver), file)


def _report(outcomes: Iterable[Outcome], file: Path) -> None:
    device, tuned, stored, failures = None, 0, 0, []
    for outcome in outcomes:
        if outcome.device != device:
            console.print(device := outcome.device, style="bold")
        if outcome.error:
            failures.append(f"{file}, line {outcome.problem.line}: {outcome.error}")
            fate = "failed"
        elif outcome.samples:
            tuned += 1
            fate = f"tuned in {outcome.seconds:.1f} s"
        else:
            stored += 1
            fate = "already stored"
        console.print(f"  line {outcome.problem.line}, {outcome.problem}: {fate}")
    console.print(f"{tuned} tuned, {stored} already stored, in {store.file_path()}")
    if failures:
        raise Error("\n".join(failures))
