"""Random arithmetic that mixes Python's numbers with NumPy's, and may overflow or divide by zero.

A kernel must give CPython's value, or fail where CPython raises or an int passes 64 bits.
For a long run: `python -m tests.differential.python_numbers FIRST COUNT DEVICE`.
"""

import ast
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random

import numpy as np

import rooftile as rt

UNITS = 19
_INTS = ("i", "i", "n", "int(v)", "1", "3", "-7", "255", "1000", "2**31", "2**40 + 1", "2**62")
_MASKS = ("255", "0xFFFFFFFF", "2**63 - 1", "2**64 - 1")


def _expression(random, depth, typed):
    """`typed` says whether `v` itself may appear."""

    def part(typed=typed):
        return _expression(random, depth - 1, typed)

    if depth <= 0:
        return f"({random.choice(['v', 'v', 'i', 'n', '2'] if typed else _INTS)})"
    condition = random.choice(["i % 2", "i > 6", "v > 9", f"{part()} < {part()}"])
    return random.choice(
        [
            *[f"({part()} {symbol} {part()})" for symbol in random.sample("++--**&|^%", 4)],
            f"({part()} // {part()})",
            f"({part(False)} {random.choice(['<<', '>>'])} {random.choice(['i', 1, 9, 33])})",
            f"({part(False)} & {random.choice(_MASKS)})",
            f"{random.choice(['-', 'abs', 'int'])}({part()})",
            f"{random.choice(['min', 'max'])}({part()}, {part()})",
            *[f"({part()} if {condition} else {part(False)})"] * 2,
        ]
    )


def _float_expression(random, depth):
    if depth <= 0:
        return random.choice(["v", "v", "x", "0.1", "1e-3", "i", "float(v)", "2.0"])
    a, b, c = (_float_expression(random, depth - random.choice([1, 1, 2])) for _ in range(3))
    return random.choice(
        [
            *[f"({a} {symbol} {b})" for symbol in "+-*"],
            f"({a} / 3)",
            f"{random.choice(['-', 'abs', 'float'])}({a})",
            f"{random.choice(['min', 'max'])}({a}, {b})",
            *[f"({a} if {random.choice(['i % 2', f'{c} > 1.1'])} else {b})"] * 2,
        ]
    )


def generate(seed):
    """The source of `f(v, i, n, x)`, and the values of v, n and x."""
    random = Random(seed)
    dtype = random.choice([np.uint8, np.int16, np.int32, np.int64, np.float32, np.float32])

    def make(depth):
        if dtype is np.float32:
            return _float_expression(random, depth)
        return _expression(random, depth, random.random() < 0.6)

    lines = [f"a = {make(random.choice([0, 1, 2]))}"]
    for _ in range(random.choice([0, 1, 2])):
        header = random.choice(["if i % 3:", "if v > 9:", "for _ in range(i % 4):"])
        symbol = random.choice(["", "+", "*", "-"])
        lines += [header, f"    a {symbol}= {make(random.choice([0, 1]))}"]
    lines.append(f"return {random.choice(['a', f'a + {make(1)}', 'a * 3', 'a % 1024', '-a'])}")
    source = "def f(v, i, n, x):\n" + "".join(f"    {line}\n" for line in lines)
    values = np.random.default_rng(seed).uniform(1, 40, UNITS).astype(dtype)
    return source, values, random.choice([1, 5, -9, 300, 2**33, 2**61]), random.random() * 3


class _Noting(ast.NodeTransformer):
    """Passes the result of every operator through `note`."""

    def visit(self, node):
        node = self.generic_visit(node)
        if isinstance(node, ast.AugAssign):
            value = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
            return ast.Assign([node.target], self.noted(value))
        return self.noted(node) if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Call) else node

    def noted(self, node):
        return ast.Call(ast.Name("note", ast.Load()), [node], [])


def in_cpython(source, values, n, x):
    """The results, or None if it raises; and whether a Python int passed 64 bits on the way."""
    long = []

    def note(value):
        long.append(type(value) is int and not -(2**63) <= value < 2**63)
        return value

    namespace = {"note": note}
    exec(ast.unparse(ast.fix_missing_locations(_Noting().visit(ast.parse(source)))), namespace)
    out = np.zeros(UNITS, np.float64 if values.dtype.kind == "f" else np.int64)
    try:
        with np.errstate(all="ignore"):
            for i, v in enumerate(values):
                out[i] = namespace["f"](v, i, n, x)
    except (OverflowError, ZeroDivisionError):
        return None, True
    return out, any(long)


@rt.kernel
def each(f, values, n, x, out):
    i = rt.position()
    out[i] = f(values[i], i, n, x)


def outcome(seed, device, folder):
    """One of "right", "fault" and "refused". Anything else is an AssertionError."""
    source, values, n, x = generate(seed)
    expected, may_fail = in_cpython(source, values, n, x)
    (path := Path(folder) / f"numbers_{seed}.py").write_text(source)
    f = rt.function(runpy.run_path(str(path))["f"])
    out = rt.zeros(UNITS, np.float64 if values.dtype.kind == "f" else np.int64, device=device)
    about = f"seed {seed}, with {n=}, {x=} and {values!r}\n{source}"
    try:
        each.over(UNITS)(f, rt.asarray(values, device=device), n, x, out)
        got = out.numpy()
    except rt.CompileError:
        return "refused"
    except rt.KernelError as error:
        assert may_fail, f"{about}{error}"
        return "fault"
    assert expected is not None, f"{about}CPython raises"
    assert np.array_equal(got, expected, equal_nan=True), f"{about}{got} is not\n{expected}"
    return "right"


def main(first, count, device):
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder, rt.settings(cache_dir=folder):
        for seed in range(int(first), int(first) + int(count)):
            try:
                counts[outcome(seed, device, folder)] += 1
            except AssertionError as error:
                print(error, end="\n\n", flush=True)
                counts["wrong"] += 1
    print(dict(counts))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
