"""Small programs for the tests of passes, and the simulator as their interpreter."""

from contextlib import contextmanager

import numpy as np

from rooftile.errors import KernelError
from rooftile.ir.builder import Builder
from rooftile.ir.messages import Message, Site
from rooftile.ir.nodes import Buffer, Label, Program, Scalar, Slot
from rooftile.ir.types import i64
from rooftile.runtime.registry import device


class Sketch(Builder):
    """A builder with shorthands: `s.add(x, 1)`, `with s.when(c):`."""

    def __init__(self, **geometry):
        super().__init__(Program("sketch", **geometry))

    def __getattr__(self, kind):
        def apply(*args):
            type = next(arg.type for arg in args if not isinstance(arg, int | float))
            args = [self.const(a, type) if isinstance(a, int | float) else a for a in args]
            return self.apply(kind.rstrip("_"), *args)

        return apply

    def array(self, dtype, ndim=1, alignment=0):
        units = (False,) * (ndim - 1) + (True,)
        buffer = Buffer("x", "global", dtype, (), units, alignment or dtype.itemsize)
        self.program.params.append(buffer)
        return buffer

    def number(self, dtype=i64):
        self.program.params.append(Scalar("n", dtype))
        return self.leaf("arg", self.program.params[-1], dtype)

    def variable(self, value):
        slot = Slot(value.type)
        self.set(slot, value)
        return slot

    def unit(self):
        return self.add(self.mul(self.leaf("plane"), self.program.plane_dim), self.leaf("lane"))

    def check(self, condition):
        self.program.messages.append(Message(("failed",), Site(())))
        self.effect("check", condition, attr=len(self.program.messages) - 1)

    def when(self, condition):
        return self.inside(self.control("if", condition).blocks[0])

    def leave(self, label):
        self.effect("break", attr=label)

    @contextmanager
    def scope(self):
        op = self.control("scope", attr=Label())
        with self.inside(op.blocks[0]):
            yield op.attr

    @contextmanager
    def counting(self, *bounds):
        op = self.control("for", *[self.index(v) if isinstance(v, int) else v for v in bounds])
        with self.inside(op.blocks[0]):
            yield op


def kinds(program):
    return [op.kind for op in program.body.walk()]


def run(program, grid, *args):
    """The bytes of the arrays after a launch on copies of them, or "fault"."""
    args = [arg.copy() if isinstance(arg, np.ndarray) else arg for arg in args]
    try:
        device("sim")._load(program)(grid, *args)
    except KernelError as error:
        if not str(error).startswith("failed"):
            raise
        return "fault"
    return [arg.tolist() for arg in args if isinstance(arg, np.ndarray)]
