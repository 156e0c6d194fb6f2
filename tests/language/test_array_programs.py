"""Random programs that bind, view, change and merge small arrays, beside CPython.

`python -m tests.language.test_array_programs FIRST LAST` tries more seeds.
"""

import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from tests.language.running import imported

NAMES = "u", "v", "w"
UNITS = 9
HEAD = """import numpy as np
import rooftile as rt
dtype, wide = np.{}, np.int64([1, -1, 2])
@rt.function
def chosen(a, b, k):
    if k == 2:
        return a
    b[0] += 1
    return b
def unit(i, x, y, out):
    """


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.dtype = ("int32", "complex64", "float32")[seed % 3]

    def index(self):
        return self.pick(["0", "1", "2", "-1", "k", "n"])

    def place(self):
        """Something of 3 elements that can be changed."""
        row = self.pick([f"x[i, {self.index()}, :3]", f"y[i, :3, {self.index()}]", "x[i, 0, 1:4]"])
        name = self.pick(NAMES)
        return self.pick([name, name, name, f"{name}[::-1]", row, f"m[{self.index()}]", "m.T[1]"])

    def value(self):
        a, b = self.place(), self.place()
        fresh = [f"{a} + {b}", f"{a} - 1", f"{a}.copy()", "np.ones(3, dtype)"]
        fresh += [f"np.array([{self.number()}, k, n], dtype)", f"np.where(k > n, {a}, {b})"]
        fresh += ["np.arange(3, dtype=dtype) * 2", f"{a}[[2, 0, 0]]", f"({a} * wide).astype(dtype)"]
        chosen = [f"({a} if {self.test()} else {b})", f"chosen({a}, {b}, k)", f"({a}, {b})[k % 2]"]
        return self.pick([a, a, a, *chosen, *fresh])

    def number(self):
        return f"{self.place()}[{self.index()}]"

    def test(self):
        return self.pick(["k == 1", "n > 0", "k < n", f"{self.number()}.real % 2 == 0"])

    def block(self, depth, in_loop=False):
        lines = []
        for _ in range(self.random.randint(1, 5 - depth)):
            name, other = self.random.sample(NAMES, 2)
            kind = self.pick(range(11 if depth < 2 else 8))
            if kind < 8:
                lines.append(
                    [
                        f"{name} = {self.value()}",
                        f"{name} = {self.value()}",
                        f"{self.place()} {self.pick('+-')}= {self.value()}",
                        f"{self.place()}[:] = {self.value()}",
                        f"{self.number()} {self.pick(['=', '+='])} {self.number()}",
                        f"{name}, {other} = {other}, {name}",
                        f"seen = seen * 3 + {self.place()}",
                        f"{self.place()}.real[{self.index()}] = {self.number()}.imag",
                    ][kind]
                )
                continue
            head = [f"if {self.test()}:", f"for _ in range({self.pick('kn2')}):"][kind == 10]
            lines += [head, *self.indented(depth, in_loop or kind == 10)]
            if kind == 9:
                lines += ["else:", *self.indented(depth, in_loop)]
            elif kind == 8 and self.random.random() < 0.4:
                lines.append(f"    {self.pick(['break', 'continue']) if in_loop else 'return'}")
        return lines

    def indented(self, depth, in_loop):
        return [f"    {line}" for line in self.block(depth + 1, in_loop)]

    def source(self):
        lines = ["k, n = np.int32(i % 3), np.int32(i // 3)", "m = y[i, :3, :3] * 1"]
        lines += ["u, v, w = x[i, 1, :3], y[i, 2, :3] * 2, np.zeros(3, dtype)", "seen = v * 0"]
        lines += self.block(0)
        lines += ["out[i, 0, :3] = seen", f"out[i, 1, :3] = {self.place()}"]
        return HEAD.format(self.dtype) + "\n    ".join(lines) + "\n"


@rt.kernel
def each_unit(unit, x, y, out):
    unit(rt.position(), x, y, out)


def agrees(seed, folder, device="sim"):
    """True if the program gives CPython's results, and False if it is refused for its aliases."""
    source = (writer := Writer(seed)).source()
    unit = imported(folder / f"arrays_{seed}.py", source).unit
    given = np.random.default_rng(seed).integers(-99, 99, (3, UNITS, 3, 4, 2)) @ [1, 1j]
    given = (given if writer.dtype == "complex64" else given.real).astype(writer.dtype)
    picks = 0, seed % 2, 2  # for every other seed, x and y are one array
    want, got = given.copy(), given.copy()
    with np.errstate(all="ignore"):
        for i in range(UNITS):
            unit(i, *(want[k] for k in picks))
    try:
        each_unit.over(UNITS)(rt.function(unit), *(rt.asarray(got[k], device) for k in picks))
    except rt.CompileError as error:
        assert "changed in place" in str(error), source
        return False
    assert (got == want).all(), source
    return True


@pytest.mark.parametrize(("device", "seeds"), [("sim", range(20)), ("cpu", range(20, 23))])
def test_a_program_is_right_or_refused_and_few_are_refused(tmp_path, device, seeds):
    assert sum(agrees(seed, tmp_path, device) for seed in seeds) >= 0.6 * len(seeds)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        seeds = range(int(sys.argv[1]), int(sys.argv[2]))
        right = sum(agrees(seed, Path(folder), *sys.argv[3:]) for seed in seeds)
    print(f"{right} of {len(seeds)} agree with CPython, and the rest are refused")
