"""Sees to it that no Python object changes under run-time control flow."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.messages import Site
from rooftile.language.rewriting.origins import in_library
from rooftile.language.watching.bytecode import Read, reads
from rooftile.language.watching.reach import ObjectWalk


class Mutation(CompileError):
    """`place` is where the changed object was used, which the traceback cannot show."""

    place: Site | None = None


class Watch:
    """The mutable objects that a statement can reach as it starts.

    `uses` is a lambda that names what the statement uses, each at the place most likely to change
    it. `values` are the variables that it assigns.
    """

    def __init__(self, uses: Any = None, values: Iterable[Any] = ()) -> None:
        walk, uses = ObjectWalk(), uses or (lambda: ())
        self.tests: list[tuple[Callable[[], bool], Read | None]] = []
        self.code = uses.__code__
        module = uses.__globals__.get("__name__")
        ours, walk.package = in_library(module), str(module).partition(".")[0]
        cells = dict(zip(self.code.co_freevars, uses.__closure__ or (), strict=True))
        for read in reads(self.code):
            if read.source == "cell" or not ours:
                walk.visit(walk.resolve(uses.__globals__, cells, read)[1])
                self.tests += [
                    (test, None if ours else read) for test in walk.held[len(self.tests) :]
                ]
        for value in values:
            walk.visit(value)
        self.tests += [(test, None) for test in walk.held[len(self.tests) :]]

    def verify(self) -> None:
        for unchanged, read in self.tests:
            if not unchanged():
                what = f"`{read.name}`, or an object that it reaches," if read else "an object"
                error = Mutation(
                    f"{what} was changed under run-time control flow, where the change would "
                    "happen once, at compile time. Use a plain variable or rt.local, or loop with "
                    "rt.unroll"
                )
                error.place = read and Site(((self.code, read.offset),))
                raise error
