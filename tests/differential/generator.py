"""Writes a random kernel, with its helpers, launch and arguments, from a seed.

Each unit owns row `i` of every output, and `log[i]`, a hash of the path that it took. Helpers write
to the log too, which shows the order and the number of their calls.
"""

from dataclasses import dataclass, replace
from itertools import count
from random import Random

import numpy as np

from tests.differential.expressions import MAX_UNITS, WEAK_LIMIT, Expressions, Helper, Scope, is_int
from tests.differential.oracle import NUMPY_TYPES

COLUMNS = 4
KEEP = "  # keep"  # marks the lines without which a loop might not end, or a type might change


@dataclass(frozen=True)
class Case:
    seed: int
    source: str  # defines `kernel`, given `rt`
    tensors: tuple[str, ...]
    size: int
    over: int | tuple[int, int] | None
    cube_dim: int

    @property
    def cubes(self):
        return -(-self.size // self.cube_dim)

    def arguments(self):
        """Fresh arguments, by name."""
        random = np.random.default_rng(self.seed)
        arguments = {"log": np.zeros(self.size, np.uint32)}
        for type in self.tensors:
            arguments[f"x_{type}"] = _inputs(random, NUMPY_TYPES[type], self.size)
            arguments[f"y_{type}"] = np.ones((self.size, COLUMNS), NUMPY_TYPES[type])
        return {**arguments, "p": int(random.integers(-3, 7))}


def _inputs(random, dtype, size):
    """Mostly small values, so that comparisons go both ways; some large ones, and some edges."""
    if issubclass(dtype, np.integer):
        limits = np.iinfo(dtype)
        small = random.integers(max(limits.min, -4), 9, size, dtype)
        large = random.integers(limits.min, limits.max, size, dtype)
        edges = np.array([limits.min, limits.max], dtype)
    else:
        small = (random.integers(-16, 32, size) / 4).astype(dtype)
        large = random.normal(0, 300, size).astype(dtype)
        edges = np.array([np.nan, np.inf, -np.inf, -0.0], dtype)
    kinds = random.choice(3, size, p=[0.6, 0.3, 0.1])
    return np.choose(kinds, [small, large, random.choice(edges, size)])


def indent(lines):
    return [f"    {line}" for line in lines]


class Writer(Expressions):
    """Each statement gives its lines. One that defines a variable adds it to the scope."""

    def __init__(self, random, types, wide):
        super().__init__(random, types, wide)
        self.numbers = count()
        self.budget = 0  # statements left

    def fresh(self, scope, type, prefix="v"):
        name = f"{prefix}{next(self.numbers)}"
        scope.variables[name] = type
        return name

    def inner(self, scope, **changes):
        return replace(scope, variables=dict(scope.variables), **changes)

    def assignable(self, scope):
        return [name for name in scope.variables if name not in scope.frozen]

    def block(self, scope, depth, may_leave=False):
        scope, lines = self.inner(scope), []
        for _ in range(self.pick(1, 2, 2, 3)):
            lines += self.statement(scope, depth)
        return indent(lines + (self.leave(scope) if may_leave and self.chance(0.3) else []))

    def statement(self, scope, depth):
        self.budget -= 1
        forms = [self.assign, self.assign, self.update, self.define, self.swap, self.observe]
        forms += [self.observe, self.unpack, self.guard]
        if scope.function and scope.function.yields:
            forms += [self.emit] * 3
        if depth > 0 and self.budget > 0 and self.chance(0.55):
            forms = [self.branch] * 4 + [self.count, self.count, self.repeat, self.repeat]
            forms += [self.fixed, self.unrolled, self.accumulate]
            forms += [self.consume] * (1 + 2 * any(helper.yields for helper in self.helpers))
        return self.pick(*forms)(scope, depth - 1)

    def define(self, scope, depth, type=None):
        type = type or self.any_type()
        value = self.value(type, scope, 2)
        return [f"{self.fresh(scope, type)} = {value}"]

    def assign(self, scope, depth):
        name = self.pick(*self.assignable(scope))
        return [f"{name} = {self.value(scope.variables[name], scope, self.pick(1, 2, 3))}"]

    def update(self, scope, depth):
        places = {n: t for n in self.assignable(scope) if (t := scope.variables[n]) in self.types}
        places |= {f"y_{t}[i, {self.within(0, COLUMNS - 1, scope, 0)}]": t for t in scope.tensors}
        if not places:
            return self.assign(scope, depth)
        place, type = self.pick(*places.items())
        symbol = self.pick(*"+-*^|", "//", ">>") if is_int(type) else self.pick(*"+-/")
        return [f"{place} {symbol}= {self.meeting(self.pick(type, 'int'), type, scope, 2)}"]

    def swap(self, scope, depth):
        a = self.pick(*self.assignable(scope))
        b = self.pick(
            *[name for name in scope.named(scope.variables[a]) if name not in scope.frozen]
        )
        return [f"{a}, {b} = {b}, {self.pick(a, self.value(scope.variables[a], scope, 1))}"]

    def unpack(self, scope, depth):
        helpers = [h for h in self.helpers if len(h.gives) > 1 and not h.yields]
        if not helpers:
            return self.observe(scope, depth)
        call = self.call(helper := self.pick(*helpers), scope, 1)
        return [f"{', '.join(self.fresh(scope, type) for type in helper.gives)} = {call}"]

    def observe(self, scope, depth):
        if scope.tensors and self.chance(0.5):
            type, column = self.pick(*scope.tensors), self.within(0, COLUMNS - 1, scope, 1)
            source = self.pick(type, type, *self.types)
            return [f"y_{type}[i, {column}] = {self.make(source, scope, 2)}"]
        return [f"log[i] = log[i] * 31 + {self.cast('u32', scope, 1)} + {next(self.numbers)}"]

    def results(self, scope):
        return ", ".join(str(self.value(type, scope, 2)) for type in scope.function.gives)

    def emit(self, scope, depth):
        return [f"yield {self.results(scope)}"]

    def leave(self, scope):
        if scope.in_loop and self.chance(0.8):
            return [self.pick("break", "continue")]
        gives = scope.function and not scope.function.yields
        return [f"return {self.results(scope)}" if gives else "return"]

    def guard(self, scope, depth):
        """A rare exit outside loops, so that most units reach most of the kernel."""
        condition = self.condition(scope, 1)
        if not scope.in_loop:
            condition = f"i % {self.pick(3, 4, 7)} == 1 and {condition}"
        return [f"if {condition}:", *indent(self.leave(scope))]

    def branch(self, scope, depth):
        headers = [f"if {self.condition(scope, 2)}:"]
        headers += [f"elif {self.condition(scope, 1)}:" for _ in range(self.pick(0, 0, 1, 2))]
        headers += ["else:"] * self.chance(0.6)
        # A variable that every arm defines is there afterwards.
        type = self.any_type() if headers[-1] == "else:" and self.chance(0.4) else None
        name, lines = f"v{next(self.numbers)}", []
        for header in headers:
            lines += [header, *[f"    {name} = {self.value(t, scope, 1)}" for t in [type] if t]]
            lines += self.block(scope, depth, scope.in_loop or header != "else:")
        if type:
            scope.variables[name] = type
        return lines

    def loop(self, header, scope, body, depth, first=()):
        lines = [header, *indent(first), *self.block(replace(body, in_loop=True), depth)]
        return [*lines, "else:", *self.block(scope, depth - 1)] if self.chance(0.25) else lines

    def range(self, scope):
        stop = self.within(-1, 5, scope, 1) if self.chance(0.6) else f"i % {self.pick(3, 4, 5)}"
        if self.chance(0.6):
            return f"range({stop})"
        step = self.pick(1, 2, -1, -2, "(i % 2 * 3 - 1)", "(i % 3 + 1)")
        return f"range({self.within(-2, 6, scope, 1)}, {stop}, {step})"

    def count(self, scope, depth):
        steps, body = self.range(scope), self.inner(scope)
        reusable = [name for name in scope.named("int") if name not in scope.frozen]
        name = (
            self.pick(*reusable) if reusable and self.chance(0.2) else self.fresh(body, "int", "k")
        )
        return self.loop(f"for {name} in {steps}:", scope, body, depth)

    def fixed(self, scope, depth):
        """A loop that surely runs, so its counter is there afterwards."""
        steps = self.pick("range(1)", "range(3)", "range(5, 0, -2)")
        body = self.inner(scope)
        name = self.fresh(body, "int", "k")
        lines = self.loop(f"for {name} in {steps}:", scope, body, depth)
        scope.variables[name] = "int"
        return lines

    def repeat(self, scope, depth):
        limit = self.pick(self.within(0, 4, scope, 1), "i % 4", 3)
        name = self.fresh(scope, "int", "w")
        body = self.inner(scope, frozen=scope.frozen | {name})
        first = [f"{name} += 1{KEEP}"]
        if self.chance(0.3):
            header, first = "while True:", [*first, f"if {name} > {limit}: break{KEEP}"]
        else:
            also = f" and {self.condition(body, 1)}" if self.chance(0.5) else ""
            header = f"while {name} < {limit}{also}:"
        return [f"{name} = 0{KEEP}", *self.loop(header, scope, body, depth, first)]

    def unrolled(self, scope, depth):
        body = self.inner(scope)
        steps = self.pick("rt.unroll(range(2))", "rt.unroll(range(3, 0, -1))", "(4, -1)")
        return self.loop(f"for {self.fresh(body, 'int', 'k')} in {steps}:", scope, body, depth - 1)

    def consume(self, scope, depth):
        generators = [helper for helper in self.helpers if helper.yields]
        if not generators:
            return self.count(scope, depth)
        helper, body = self.pick(*generators), self.inner(scope)
        names = ", ".join(self.fresh(body, type) for type in helper.gives)
        return self.loop(f"for {names} in {self.call(helper, scope, 1)}:", scope, body, depth - 1)

    def accumulate(self, scope, depth):
        """A weak start, which takes the type of what a loop adds to it."""
        type = self.pick(*[type for type in self.types if int(type[1:]) >= 32])
        steps, body = self.range(scope), self.inner(scope)
        counter = self.fresh(body, "int", "k")
        term, name = self.make(type, body, 2), self.fresh(scope, type)
        return [
            f"{name} = {0 if is_int(type) else 0.0}",
            f"for {counter} in {steps}:",
            f"    {name} += {term}",
            f"{name} = rt.{type}({name}){KEEP}",  # in CPython it is still weak after no iterations
        ]

    def body(self, scope, budget, depth):
        self.budget, lines = budget, []
        while self.budget > 0:
            lines += self.statement(scope, depth)
        return lines

    def helper(self):
        takes = tuple(self.any_type() for _ in range(self.pick(1, 2, 3)))
        gives = tuple(self.any_type() for _ in range(self.pick(1, 1, 2)))
        helper = Helper(f"f{len(self.helpers)}", takes, gives, yields=self.chance(0.3))
        scope = Scope({"i": "int"}, frozenset("i"), function=helper)
        names = [self.fresh(scope, type, "a") for type in takes]
        lines = self.body(scope, 3, 2)
        lines.append(f"{'yield' if helper.yields else 'return'} {self.results(scope)}{KEEP}")
        self.helpers.append(helper)
        header = f"def {helper.name}({', '.join([*self.PASSED, *names])}):"
        return ["@rt.function", header, *indent(lines), "", ""]

    def kernel(self, tensors, position):
        scope = Scope({"i": "int", "p": "int"}, frozenset("i"), tensors)
        lines = [line + KEEP for line in position]
        lines += [f"{self.fresh(scope, type)} = x_{type}[i]" for type in tensors]
        lines += self.define(scope, 0, "int") + self.body(scope, self.pick(5, 9, 14), 3)
        for type in tensors:
            for column, name in enumerate(scope.named(type)[: COLUMNS - 1], 1):
                lines.append(f"y_{type}[i, {column}] += {name}")
        for name, type in scope.variables.items():
            if name != "i" and type not in tensors:
                value = f"{name} + {WEAK_LIMIT}" if type == "int" else name
                value = f"abs({name})" if type == "float" else value
                lines.append(f"log[i] = log[i] * 31 + rt.u32({value})")
        arrays = ["log", *[f"{role}_{type}" for type in tensors for role in "xy"]]
        header = f"def kernel({', '.join(f'{name}: rt.Tensor' for name in arrays)}, p: int):"
        return ["@rt.kernel", header, *indent(lines)]


def generate(seed, wide=True):
    """The case of this seed. Unless `wide`, no value in it needs 64 bits."""
    random = Random(seed)
    usable = [type for type in NUMPY_TYPES if wide or type[1:] != "64"]
    first = random.choice([type for type in usable if int(type[1:]) >= 32])
    types = list(dict.fromkeys([first, *random.sample(usable, 3)]))
    rows, columns = random.randint(1, 4), random.randint(5, MAX_UNITS // 4)
    over = random.choice([rows * columns, (rows, columns), None, None])
    if over is None:
        position = ["i = rt.cube_pos() * rt.cube_dim() + rt.unit_pos()", "if i >= len(log): return"]
    elif isinstance(over, tuple):
        position = ["row, column = rt.position()", f"i = row * {columns} + column"]
    else:
        position = ["i = rt.position()"]
    writer = Writer(random, types, wide)
    lines = [line for _ in range(random.choice([0, 1, 1, 2])) for line in writer.helper()]
    lines += writer.kernel(tensors := tuple(types[:3]), position)
    cube_dim = random.choice([1, 5, 16, 32, 40])
    return Case(seed, "\n".join([*lines, ""]), tensors, rows * columns, over, cube_dim)
