"""Random programs give the simulator's results, whatever the lanes make of them."""

import os
import random

import numpy as np
import pytest

from rooftile.ir.nodes import Buffer
from rooftile.ir.types import bool_, i8, i32, i64, u8, u32
from tests.backends.cpu.lanes import agree
from tests.ir.programs import Sketch

CUBES = 2
ROWS, COLUMNS = 2, 37
SOURCE = 512


class RandomProgram:
    """Leans to what vectorising can get wrong: lines of lanes, exits, barriers and plane ops."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.over = seed % 3 == 0
        self.cooperates = seed % 3 == 1
        plane_dim = rng.choice([1, 4, 8, 8, 16])
        self.units = rng.choice([plane_dim, 4 * plane_dim, 2 * plane_dim + 1])
        geometry = {"cube_dim": (self.units, 1, 1), "plane_dim": plane_dim}
        s = self.s = Sketch(**({"over_rank": 2} if self.over else geometry))
        self.source, self.out = s.array(i64), s.array(i64)
        if self.over:
            outer, self.unit = s.leaf("position", 0), s.leaf("position", 1)
            self.grid, self.size = (ROWS, COLUMNS), ROWS * COLUMNS
        else:
            outer, self.unit = s.leaf("cube", 0), s.unit()
            self.grid, self.size = (CUBES, 1, 1), CUBES * self.units
        self.at = s.add(s.mul(outer, COLUMNS if self.over else self.units), self.unit)
        self.shared = Buffer("shared", "shared", i64, (self.units,))
        self.local = Buffer("local", "local", i64, (4,))
        for index in range(4):
            s.store(self.local, s.index(index), s.add(self.unit, index))
        self.uniforms = [outer, s.number()]
        self.values = [*self.uniforms, self.at, s.load(self.source, self.at), self.unit]
        self.slots = [s.variable(self.value()) for _ in range(3)]
        with s.scope() as label:
            self.statements(3, [], [] if self.over else [label], 7)
            self.statements(2, [label], None, 3)
            for slot in self.slots[:2]:
                self.observe(s.get(slot))

    def value(self):
        if self.rng.random() < 0.25:
            return self.s.index(self.rng.choice([0, 1, 2, 3, 8, 9, 16, -1, 120, 2**63 - 4]))
        return self.rng.choice(self.values[-3:] if self.rng.random() < 0.5 else self.values)

    def condition(self):
        rng, s = self.rng, self.s
        kind = rng.choice(["lt", "lt", "le", "eq", "ne", "in_range", "and", "or", "not", "odd"])
        if kind in ("and", "or"):
            return s.apply(kind, self.condition(), self.condition())
        if kind == "not":
            return s.not_(self.condition())
        if kind == "odd":
            return s.cast(s.and_(self.value(), 1), bool_)
        if kind == "in_range":
            return s.in_range(self.value(), s.max(self.value(), 0))
        dtype = rng.choice([i64, i64, i32, u32, i8, u8])
        return s.apply(kind, s.cast(self.value(), dtype), s.cast(self.value(), dtype))

    def expression(self):
        rng, s, x, y = self.rng, self.s, self.value(), self.value()
        match rng.randrange(10):
            case 0 | 1 | 2:
                return s.apply(rng.choice(["add", "add", "sub", "mul", "floordiv", "shl"]), x, y)
            case 3:
                return s.cast(s.cast(x, rng.choice([i8, u8, i32, u32])), i64)
            case 4:
                return s.select(self.condition(), x, y)
            case 5:
                line = s.mul(self.unit, rng.choice([1, -1, 2, s.and_(self.uniforms[-1], 3)]))
                return s.load(
                    self.source, s.add(rng.choice([line, s.min(line, 11), s.and_(x, 63)]), 100)
                )
            case 6:
                return s.load(self.local, s.and_(x, 3))
            case 7 if self.cooperates:
                if rng.random() < 0.5:
                    return s.effect("plane_scan", x, type=x.type, attr=rng.random() < 0.5)
                return s.effect("plane_reduce", x, type=x.type, attr=rng.choice(["add", "min"]))
        return s.get(rng.choice(self.slots))

    def observe(self, value):
        s = self.s
        s.store(self.out, self.at, s.add(s.mul(s.load(self.out, self.at), 31), s.cast(value, i64)))

    def statements(self, depth, labels, whole, most=4):
        """`whole` is None if the units may have parted, and else the scopes all may leave."""
        marks = len(self.values), len(self.slots), len(self.uniforms)
        for _ in range(self.rng.randint(most // 2 - 1, most)):
            if whole and self.rng.random() < 0.4:
                self.cube_statement(depth, whole)
            else:
                self.statement(depth, labels)
        if labels and self.rng.random() < 0.3:
            with self.s.when(self.condition()):
                self.s.leave(self.rng.choice(labels))
        del self.values[marks[0] :], self.slots[marks[1] :], self.uniforms[marks[2] :]

    def cube_statement(self, depth, whole):
        rng, s = self.rng, self.s
        agreed = s.eq(s.and_(rng.choice(self.uniforms), 1), rng.randrange(2))
        match rng.randrange(6) if depth else 0:
            case 0 | 1:
                s.store(self.shared, self.unit, self.value())
                s.effect("sync_cube")
                self.values.append(s.load(self.shared, s.mod(self.value(), self.units)))
                s.effect("sync_cube")
            case 2:
                for side in s.control("if", agreed).blocks:
                    with s.inside(side):
                        self.statements(depth - 1, [], whole)
            case 3:
                with s.counting(0, 3, rng.choice([1, 2])) as counter:
                    self.uniforms.append(counter)
                    self.values.append(counter)
                    self.statements(depth - 1, [], whole)
                    del self.uniforms[-1], self.values[-1]
            case 4:
                with s.scope() as label:
                    self.statements(depth - 1, [], [*whole, label])
                    self.statements(1, [label], None)
            case 5:
                with s.when(agreed):
                    s.leave(whole[-1])

    def statement(self, depth, labels):
        rng, s = self.rng, self.s
        match rng.randrange(12 if depth else 7):
            case 0 | 1:
                self.values.append(self.expression())
            case 2 | 3:
                self.observe(rng.choice([self.expression, self.condition])())
            case 4:
                slot = rng.choice(self.slots)
                s.set(slot, s.add(s.get(slot), 5) if rng.random() < 0.5 else self.expression())
            case 5:
                self.slots.append(s.variable(self.value()))
            case 6:
                s.store(self.local, s.and_(self.value(), 3), self.value())
            case 7 | 8:
                for side in s.control("if", self.condition()).blocks:
                    with s.inside(side):
                        self.statements(depth - 1, labels, None, rng.choice([2, 4]))
            case 9:
                with s.scope() as label:
                    self.statements(depth - 1, [*labels, label], None)
            case 10:
                small = [s.and_(self.value(), 7), self.unit, s.index(0), s.index(21)]
                step = rng.choice([1, 8, -3, s.or_(s.sub(s.and_(self.value(), 15), 4), 1)])
                with s.counting(rng.choice(small), rng.choice(small), step) as counter:
                    self.values.append(counter)
                    self.statements(max(depth - 2, 0), labels, None)
                    self.values.pop()
            case 11:
                trips = s.variable(rng.choice([self.unit, s.and_(self.value(), 31)]))
                passes = s.variable(s.index(0))
                with s.scope() as label, s.inside(s.control("loop").blocks[0]):
                    with s.when(s.le(s.get(trips), 0)):
                        s.leave(label)
                    self.values.append(s.get(trips))
                    s.set(trips, s.sub(s.get(trips), 11))
                    self.statements(depth - 1, [*labels, label], None)
                    s.set(passes, s.add(s.get(passes), 1))
                    self.values.pop()
                self.observe(s.get(passes))


@pytest.mark.parametrize("seed", range(int(os.environ.get("FUZZ_SEEDS", "30"))))
def test_a_random_program_gives_the_simulators_result(seed):
    sample = RandomProgram(seed)
    source = np.random.default_rng(seed).integers(-4, 20, SOURCE)
    args = (source, np.zeros(sample.size, np.int64), seed % 7)
    agree(sample.s.program, sample.grid, *args, vector_bytes=(32, 32, 16, 64)[seed % 4])
