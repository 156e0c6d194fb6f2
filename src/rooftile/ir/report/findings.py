"""Remarks on the lines of a kernel, each with what would help."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from rooftile.errors import KernelAssertionError
from rooftile.ir.analyses.atomics import buffer_of
from rooftile.ir.analyses.uniformity import Agreement, analyze
from rooftile.ir.messages import Site
from rooftile.ir.nodes import Op, Program, Slot
from rooftile.ir.ops import OPS
from rooftile.ir.passes.dead_code import remove_dead_code
from rooftile.ir.report.outcome import CodeOutcome
from rooftile.ir.rewriting import clone
from rooftile.ir.types import f64


class Finding(NamedTuple):
    site: Site
    text: str
    advice: str = ""


_BY_DATA = (
    "Neighbouring units touch unrelated elements, which move one at a time. If the index is data, "
    "sorting by it keeps them in the cache. If not, let it follow the last axis of position()."
)
_STRIDED = (
    "Neighbouring units touch elements that lie far apart. Index the array's dense axis, which is "
    "usually its last, with the last axis of position(): swap the launch's axes, or pass a "
    "transposed copy."
)
_SHUFFLED = (
    "Shuffles sort the elements out to the units. One array for each column would need none."
)
_ACCESSES = {  # for each way: its words, and what would help
    "scalar": ("scalar", ""),
    "vector": ("vector", ""),
    "compressed": ("compressing store", ""),
    "shuffled": ("vectors, shuffled", _SHUFFLED),
    "transposed": ("vectors, transposed", _SHUFFLED),
    "strided": ("strided {irregular}", _STRIDED),
    "gather": ("gather", _BY_DATA),
    "scatter": ("scatter", _BY_DATA),
    "row gather": ("gather of short rows", _BY_DATA),
    "row scatter": ("scatter of short rows", _BY_DATA),
}
_ATOMICS = {
    "total": "reduced in registers",
    "per cube": "reduced, and then one for each cube",
    "queued": "one for a queue of units",
    "per plane": "one for each plane",
    "vector": "one vector for each plane",
    "run": "combined for each plane whose elements lie together",
    "row": "a row at once for each unit",
    "per unit": "one for each unit",
}
_UPDATES = {
    "private": ("into private copies where that pays", ""),
    "alone": (
        "locked unless one thread runs",
        "Threads can't update private copies of this array, so they lock, or leave the work to "
        "one. Copies need one kind of update for the array, whose result is unused, no later "
        "access to it in the kernel, and no overlap with another argument.",
    ),
    "locked": (
        "locked",
        "A unit may be waiting for this array in a `while`, so each update goes to memory at once.",
    ),
}
_CONTENDED = (
    "Units that update the same element take turns. Combine their values first, in the unit, with "
    "a plane operation, or in shared memory."
)
_BOUNDS = (
    "This index is checked for each unit, since sizes alone do not show that it is in range. "
    "A test such as `if 0 <= k < len(x):` takes its place. @rt.kernel(checked=False) drops the "
    "checks of a kernel that is known to be right."
)
_OVERFLOW = (
    "A Python int that may pass 64 bits is checked. An int of a fixed type, as from rt.i32(...), "
    "wraps instead, and a register holds more of those."
)
_FITS = {  # by words of their errors: the other checks for overflow, and what would help
    "does not fit the": (
        "that an int fits its new type",
        "A Python int must fit the type that it meets or is stored as. A cast, such as "
        "rt.u8(...) or rt.i32(...), wraps it with no check.",
    ),
    "cannot become": (
        "that a float fits an int",
        "int(), round() and math.floor() raise for NaN and for too large a float. A cast, such as "
        "rt.i32(...), clamps it with no check, and a register holds more of those.",
    ),
}
_WIDE = (
    "64-bit floats start here, and not from an array of them. They take twice the registers, and "
    "many times longer on most GPUs. They come from `/` on ints, from an int or a Python float "
    "that meets a Python float, and from an f64 number. Cast with rt.f32(...), annotate a float "
    "argument as rt.f32, or use @rt.kernel(narrow_weak=True)."
)
_MAX_QUOTED = 50


def accesses_and_checks(program: Program, outcome: CodeOutcome) -> Iterator[Finding]:
    for op, way in outcome.ways.items():
        if op.kind == "check":
            yield _check(program, op, way)
        elif op.site:
            text, advice = (_atomic if op.kind == "atomic" else _access)(op, way, outcome)
            masked = ", masked" * (op in outcome.masked and way != "scalar")
            yield Finding(op.site, f"{op.kind} {buffer_of(op).name}: {text}{masked}", advice)


def _access(op: Op, way: str, outcome: CodeOutcome) -> tuple[str, str]:
    text, advice = _ACCESSES.get(way, (way, ""))
    return text.format(irregular="gather" if op.kind == "load" else "scatter"), advice


def _atomic(op: Op, way: str, outcome: CodeOutcome) -> tuple[str, str]:
    text = f"{op.attr[1]}, {_ATOMICS.get(way, way)}"
    if way in ("total", "per cube", "queued"):
        return text, ""
    if not outcome.on_cpu:
        return text, _CONTENDED
    where, advice = _UPDATES.get(outcome.updates.get(op.attr[0], ""), ("with plain stores", ""))
    return f"{text}, {where}", advice


def _check(program: Program, op: Op, way: str) -> Finding:
    message, test = program.messages[op.attr], op.args[0]
    of_bounds, advice = issubclass(message.error, IndexError), _BOUNDS
    words = "".join(part if isinstance(part, str) else "..." for part in message.parts)
    if of_bounds and test.args and (limit := _extent_in(test.args[-1])):
        buffer, axis = limit.attr
        what = f"bounds of {buffer.name}{f' on axis {axis}' * (buffer.ndim > 1)}"
    elif of_bounds:
        what = "bounds"
    elif issubclass(message.error, OverflowError):
        what, advice = next(
            (x for key, x in _FITS.items() if key in words), ("overflow", _OVERFLOW)
        )
    elif issubclass(message.error, KernelAssertionError):
        what, advice = "assert", ""
    else:
        what, advice = repr(words.partition(". ")[0][:_MAX_QUOTED]), ""
    often = way == "per unit"
    text = f"check {what}: for each {'unit' if often else 'plane'}"
    return Finding(message.site, text, advice * often)


def _extent_in(limit: Op) -> Op | None:
    """The back end may compare in fewer bits, with an extent that it has clamped."""
    while limit.kind in ("cast", "min"):
        limit = limit.args[0]
    return limit if limit.kind == "extent" else None


def wide_floats(traced: Program) -> Iterator[Finding]:
    """The arithmetic in f64 that each unit does for itself."""
    remove_dead_code(program := clone(traced))
    ops, levels = list(program.body.walk()), analyze(program).values
    users: defaultdict[Op | Slot, list[Op | Slot]] = defaultdict(list)
    for op in ops:
        if op.kind == "set" or op.dtype is f64:
            for source in (op.attr,) if op.kind == "get" else op.args:
                users[source].append(op.attr if op.kind == "set" else op)
    explained: set[Op | Slot] = set()

    def spread(source: Op) -> None:
        pending: list[Op | Slot] = [source]
        while pending:
            if (value := pending.pop()) not in explained:
                explained.add(value)
                pending += users[value]

    for op in ops:
        if op.kind in ("load", "atomic") and op.dtype is f64:
            spread(op)
    for op in ops:
        computes = op.dtype is f64 and OPS[op.kind].kinds
        if computes and op.site and levels[op] is Agreement.VARYING:
            yield Finding(op.site, "64-bit floats (f64)", _WIDE * (op not in explained))
            spread(op)
