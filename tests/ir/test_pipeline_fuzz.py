"""Random programs give the same results before and after each pass."""

import os
import random

import numpy as np
import pytest

from rooftile.ir.nodes import Slot
from rooftile.ir.passes.integers import lower_integers
from rooftile.ir.passes.proofs import apply_ranges
from rooftile.ir.passes.simplify import simplify
from rooftile.ir.passes.vectors import split_vectors
from rooftile.ir.rewriting import clone
from rooftile.ir.types import Type, f64, i8, i32, i64, u8, u32, u64
from rooftile.ir.verifier import verify
from tests.ir.programs import Sketch, run

INTS = (i64, i64, i64, i32, i8, u8, u32, u64)
BINARY = "add add sub sub mul min max floordiv mod and or xor shl shr"
UNITS = 48


def awkward(rng, dtype):
    low, high = dtype.bounds
    edges = [low, low + 1, high, high - 1, 2**31, -(2**31), 2**32, 31, 32, 64]
    value = rng.choice(edges) if rng.random() < 0.2 else rng.randint(-5, 9)
    return value if dtype.holds(value) else rng.randint(0, 4)


class RandomProgram:
    """Each unit folds values that it meets into its own element of the output."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        s = self.s = Sketch(cube_dim=(UNITS // 2, 1, 1), plane_dim=8)
        source, self.out = s.array(i64), s.array(i64)
        self.at = s.add(s.mul(s.leaf("cube", 0), UNITS // 2), s.unit())
        loads = [s.load(source, s.add(self.at, UNITS * row)) for row in range(2)]
        leaves = [s.leaf("lane"), s.leaf("cube", 0), s.leaf("grid", 0), s.number()]
        self.values = [s.leaf("extent", (source, 0)), self.at, *leaves, *loads]
        self.conditions = []
        self.slots = [s.variable(self.value(self.rng.choice(INTS))) for _ in range(3)]
        self.statements(4, [], 8)
        for slot in self.slots:
            self.observe(s.get(slot))

    def value(self, dtype):
        if self.rng.random() < 0.3:
            return self.s.const(awkward(self.rng, dtype), dtype)
        recent = self.values[-4:] if self.rng.random() < 0.6 else self.values
        return self.s.cast(self.rng.choice(recent), dtype)

    def condition(self):
        rng, s = self.rng, self.s
        kind = rng.choice(["lt", "lt", "le", "eq", "ne", "in_range", "and", "or", "not", "again"])
        if kind == "again" and self.conditions:
            return rng.choice(self.conditions)
        if kind in ("and", "or"):
            result = s.apply(kind, self.condition(), self.condition())
        elif kind in ("not", "again"):
            result = s.not_(self.condition())
        elif kind == "in_range":
            result = s.in_range(self.value(i64), s.max(self.value(i64), 0))
        else:
            dtype = rng.choice(INTS)
            result = s.apply(kind, self.value(dtype), self.value(dtype))
        self.conditions.append(result)
        return result

    def expression(self):
        rng, s, dtype = self.rng, self.s, self.rng.choice(INTS)
        x, y, roll = self.value(dtype), self.value(dtype), rng.random()
        if roll < 0.65:
            return s.apply(rng.choice(BINARY.split()), x, y)
        if roll < 0.7:
            return s.apply(rng.choice(["neg", "abs", "not", "clz"]), x)
        if roll < 0.75:
            return s.bitcast(s.cast(x, f64), i64)
        if roll < 0.85:
            return s.select(self.condition(), x, y)
        if roll < 0.9:
            return s.get(rng.choice(self.slots))
        vector, slot = s.pack([x, y, self.value(dtype)]), Slot(Type(dtype, 3))
        other = s.splat(self.value(dtype), 3)
        s.set(slot, s.apply(rng.choice(BINARY.split()), vector, other))
        chosen = s.select(s.lt(vector, other), s.get(slot), s.permute(vector, other, (2, 4, 0)))
        return s.pure("reduce", dtype.scalar, chosen, attr=rng.choice(["add", "min"]))

    def observe(self, value):
        s = self.s
        s.store(self.out, self.at, s.add(s.mul(s.load(self.out, self.at), 31), s.cast(value, i64)))

    def statements(self, depth, labels, most=4, counter=None):
        marks = len(self.values), len(self.conditions), len(self.slots)
        self.values += [counter] if counter else []
        for _ in range(self.rng.randint(most // 2 - 2, most)):
            self.statement(depth, labels)
        if labels and self.rng.random() < 0.3:
            self.s.leave(self.rng.choice(labels[-2:]))
        del self.values[marks[0] :], self.conditions[marks[1] :], self.slots[marks[2] :]

    def statement(self, depth, labels):
        rng, s = self.rng, self.s
        roll = rng.random() * (1 if depth else 0.62)
        if roll < 0.25:
            self.values.append(self.expression())
            if rng.random() < 0.7:
                self.observe(self.values[-1])
        elif roll < 0.42:
            slot = rng.choice(self.slots)
            s.set(slot, s.cast(self.expression(), slot.type.dtype))
        elif roll < 0.48:
            self.values.append(s.get(rng.choice(self.slots)))
        elif roll < 0.51:
            self.slots.append(s.variable(self.value(i64)))
        elif roll < 0.61:
            self.observe(self.condition())
        elif roll < 0.62:
            s.check(s.or_(self.condition(), self.condition()))
        elif roll < 0.8:
            for side in s.control("if", self.condition()).blocks:
                with s.inside(side):
                    self.statements(depth - 1, labels)
        elif roll < 0.88:
            with s.scope() as label:
                self.statements(depth - 1, [*labels, label], 6)
        elif roll < 0.96:
            start, stop = (s.max(s.min(self.value(i64), 4), -3) for _ in range(2))
            step = rng.choice([1, 1, 2, 3, -1, -2, s.or_(s.sub(s.and_(self.value(i64), 7), 4), 1)])
            with s.counting(start, stop, step) as counter:
                self.statements(depth - 2 if depth > 1 else 0, labels, counter=counter)
        else:
            trips = s.variable(s.and_(self.value(i64), 3))
            s.check(s.ne(self.values[0], 1))  # slots' ranges are sought only for checks
            with s.scope() as label, s.inside(s.control("loop").blocks[0]):
                with s.when(s.le(s.get(trips), 0)):
                    s.leave(label)
                self.values.append(s.get(trips))
                s.set(trips, s.sub(s.get(trips), 1))
                self.statements(depth - 1, [*labels, label], counter=self.values.pop())


@pytest.mark.parametrize("batch", range(int(os.environ.get("FUZZ_BATCHES", "8"))))
def test_no_pass_changes_what_a_random_program_computes(batch):
    for seed in range(25 * batch, 25 * batch + 25):
        sample = RandomProgram(seed)
        source = np.array([awkward(sample.rng, i64) for _ in range(2 * UNITS)])
        args = ((2, 1, 1), source, np.zeros(UNITS, np.int64), awkward(sample.rng, i64))
        expected = run(sample.s.program, *args)
        program = clone(sample.s.program)
        for step in (simplify, apply_ranges, simplify, lower_integers, split_vectors):
            step(program)
            verify(program)
            assert run(program, *args) == expected, f"seed {seed}, after {step.__name__}"
