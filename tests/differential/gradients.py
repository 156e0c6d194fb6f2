"""Compares the gradients of random kernels with finite differences of CPython's results.

Run `python -m tests.differential.gradients FIRST COUNT`.
"""

import argparse
import math
import runpy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np

import rooftile as rt
from tests.differential.expressions import Expr, Scope
from tests.differential.generator import COLUMNS, KEEP, Writer, indent
from tests.differential.run import shrunk
from tests.gradients.checking import gradients_of

# Each is smooth, or has its corners at points that no input hits, and stays of a modest size.
OF_ONE = (
    *(f"math.{name}({{}})" for name in "sin cos tanh atan erf erfc asinh fabs".split()),
    *(f"math.{name}(math.sin({{}}))" for name in "exp exp2 expm1 tan sinh cosh".split()),
    *(f"math.{name}(1.5 + math.cos({{}}))" for name in "log log2 log10 log1p sqrt cbrt".split()),
    *(f"np.{name}(0.9 * np.tanh({{}}))" for name in "arcsin arccos arctanh".split()),
    *("math.lgamma(0.4 * math.sin({}) - 1.5)", "math.acosh(3 + math.sin({}))", "(-{})"),
    *("(({} + 0.0137) % 1.7)", "math.fmod({} + 0.0137, 1.3)", "np.floor({} + 0.0137)"),
    *("math.sin({}) ** 3", "(2 + math.sin({})) ** -1.5", "np.exp(1j * {}).imag"),
)
OF_TWO = (
    *("({} + {})", "({} - {})", "(0.5 * {} - {})", "({} * math.sin({}))", "(np.tanh({}) * {})"),
    *("({} / (2 + math.cos({})))", "(2 + math.sin({})) ** math.cos({})"),
    *("min({}, {} + 0.0137)", "np.maximum({}, {} + 0.0137)", "np.logaddexp({}, {})"),
    *("math.atan2({}, 2 + math.sin({}))", "math.hypot({}, {}, 0.5)"),
    *("abs(complex({}, 2 + math.sin({})))", "(1 / complex(2 + math.sin({}), {})).imag"),
    *("np.sqrt(complex(2 + math.sin({}), {})).real", "np.linalg.norm(np.array([{}, {}, 0.5]))"),
)
# These compile far sooner, so most kernels have only them.
PLAIN = (
    *("({} + {})", "(0.5 * {} - {})", "({} / (1 + abs({} + 0.0137)))", "(-{})"),
    *("({} * min(max({}, -1.0137), 0.9137))", "math.sqrt(1 + {} ** 2)"),
)
# Of an index {0} on an axis of length {1}, moved by {2}.
NEIGHBOURS = (
    *("({0} + {2}) % {1}", "({0} + {1} + {2}) % {1}", "min(max({0} + {2}, 0), {1} - 1)"),
    *("({0} + {2} if 0 <= {0} + {2} < {1} else 0)", "min(abs({0} + {2}), {1} - 1)", "{0}"),
)
HEAD = """@rt.struct
class Arrays:
    x: rt.Tensor
    padded: rt.Tensor
    rows: rt.Tensor
    ids: rt.Tensor
    y: rt.Tensor
    sums: rt.Tensor
    row: int
    column: int

"""
FLOATS = ("x", "padded", "rows", "y", "sums", "out", "s")
WRITTEN = ("y", "sums", "out")


@dataclass(frozen=True)
class Case:
    seed: int
    source: str
    shape: tuple[int, int]
    sources: tuple[str, ...]

    def arguments(self):
        random, size = np.random.default_rng(self.seed), math.prod(self.shape)
        return {
            "x": random.normal(size=self.shape),
            "padded": random.normal(size=(self.shape[0] + 2, self.shape[1] + 2)),
            "rows": random.normal(size=(COLUMNS, size)).T,
            "ids": random.integers(0, size, size),
            "y": random.normal(size=(size, COLUMNS)),
            "sums": random.normal(size=5),
            "out": random.normal(size=self.shape),
            "s": random.normal(size=()),
            "p": int(random.integers(0, 5)),
        }


class Smooth(Writer):
    """The statements of any random kernel, on expressions that have derivatives."""

    PASSED = ("m", "i")

    def __init__(self, random):
        super().__init__(random, ["f64"], wide=True)
        self.plain = random.random() < 0.8
        self.stores = random.random() < 0.6  # or else it writes only at its end

    def any_type(self):
        return self.pick("f64", "f64", "f64", "int")

    def index(self, scope, count):
        return self.within(0, count - 1, scope, 0)

    def element(self, scope):
        axes = (("m.row", "m.x.shape[0]"), ("m.column", "m.x.shape[1]"))
        near = (self.pick(*NEIGHBOURS).format(*axis, self.pick(-1, 1, 2)) for axis in axes)
        forms = [f"m.x[{', '.join(near)}]"] * 3
        forms += [f"m.padded[m.row + {self.pick(0, 1, 2)}, m.column + {self.pick(0, 1, 2)}]"] * 2
        forms += [f"m.rows[{self.pick('i', 'm.ids[i]')}, {self.index(scope, COLUMNS)}]"]
        if self.stores:
            forms += [f"m.y[i, {self.index(scope, COLUMNS)}]"]
        if self.stores and scope.tensors:
            forms += [f"{name}[{self.index(scope, 3)}]" for name in ("local", "small")]
        return self.pick(*forms)

    def make(self, type, scope, depth):
        if type == "int":
            known = [Expr(name, (-100, 100)) for name in scope.named("int")]
            n = self.random.randint(0, 4)
            return self.pick(*known, *known, Expr(str(n), (n, n)))
        if depth <= 0 or self.chance(0.1):
            named = scope.named("f64")
            return Expr(self.pick(*named) if named and self.chance(0.65) else self.element(scope))
        a, b = (self.make(type, scope, depth - 1) for _ in range(2))
        helpers = [h for h in self.helpers if h.gives == (type,) and not h.yields]
        if helpers and self.chance(0.25):
            return Expr(self.call(self.pick(*helpers), scope, depth - 1))
        if self.chance(0.15):
            forms = "({1} if {0} else {2})", "rt.where({0}, {1}, {2})"
            return Expr(self.pick(*forms).format(self.condition(scope, 1), a, b))
        text = self.pick(*OF_ONE) if self.chance(0.4) else self.pick(*OF_TWO[:5], *OF_TWO)
        text = self.pick(*PLAIN) if self.plain else text
        return Expr(f"rt.f64({text.format(a, b)})")

    def condition(self, scope, depth):
        if self.chance(0.4):
            return f"({self.make('int', scope, 0)} % {self.pick(2, 3)} == {self.pick(0, 1)})"
        return (
            f"({self.make('f64', scope, depth - 1)} {self.pick(*'<>')} {self.pick(0.137, -0.419)})"
        )

    def update(self, scope, depth):
        names = [name for name in scope.named("f64") if name not in scope.frozen]
        if not names:
            return self.observe(scope, depth)
        return [f"{self.pick(*names)} {self.pick(*'+-')}= {self.make('f64', scope, 2)}"]

    def observe(self, scope, depth):
        places = [(f"m.sums[{self.index(scope, 5)}]", self.pick("+=", "-="))]
        if self.stores:
            places += [(f"m.y[i, {self.index(scope, COLUMNS)}]", self.pick("=", "+="))] * 2
        if self.stores and scope.tensors:
            places += [(f"{x}[{self.index(scope, 3)}]", "=") for x in ("local", "small")]
        return [f"value = {self.make('f64', scope, 2)}", f"{' '.join(self.pick(*places))} value"]

    def kernel(self):
        scope = Scope({"i": "int", "p": "int"}, frozenset("i"), ("f64",))
        start = [
            "row, column = rt.position()",
            "i, m = row * x.shape[1] + column, Arrays(x, padded, rows, ids, y, sums, row, column)",
            "local, small = rt.local(3, rt.f64), rows[i, :3].copy()",
            "local[0], local[1], local[2] = x[row, column], s[()], 0.5",
            f"{self.fresh(scope, 'f64')}, {self.fresh(scope, 'f64')} = x[row, column], s[()]",
        ]
        lines = [line + KEEP for line in start] + self.body(scope, self.pick(2, 4, 7), 3)
        lines.append(f"out[row, column] = {' + '.join(scope.named('f64'))}")
        header = "def kernel(x, padded, rows, ids, y, sums, out, s, p):"
        return ["@rt.kernel", header, *indent(lines)]


def generate(seed):
    random = Random(seed)
    writer = Smooth(random)
    lines = [line for _ in range(random.choice([0, 0, 1])) for line in writer.helper()]
    lines += writer.kernel()
    shape = random.randint(1, 4), random.randint(2, 19)
    sources = FLOATS if seed % 3 == 0 else tuple(random.sample(FLOATS, random.randint(1, 4)))
    return Case(seed, "\n".join([HEAD, *lines, ""]), shape, sources)


def in_cpython(case, arguments):
    """The written arrays, after a plain run on copies."""
    place = None
    shim = SimpleNamespace(
        **dict.fromkeys(("kernel", "function", "unroll"), lambda given: given),
        **{"Tensor": np.ndarray, "struct": dataclass, "f64": np.float64},
        position=lambda: place,
        local=np.empty,
        where=lambda condition, yes, no: yes if condition else no,
    )
    names = {"rt": shim, "np": np, "math": math, "__name__": __name__}
    exec(case.source, names)
    copies = {name: np.copy(x) if name in FLOATS else x for name, x in arguments.items()}
    for place in np.ndindex(case.shape):  # noqa: B007
        names["kernel"](**copies)
    return {name: copies[name] for name in WRITTEN}


def failure(case, device, folder):
    """None, or what went wrong and the details."""
    path = Path(folder) / f"kernel_{abs(hash(case.source))}.py"
    path.write_text(f"import math\nimport numpy as np\nimport rooftile as rt\n\n\n{case.source}")
    arguments, random = case.arguments(), np.random.default_rng(case.seed + 1)
    weights = {name: random.normal(size=arguments[name].shape) for name in WRITTEN}

    def loss(name, step):
        results = in_cpython(case, {**arguments, name: arguments[name] + step})
        return math.fsum(math.fsum((weights[x] * results[x]).ravel()) for x in WRITTEN)

    loss("x", 0)
    try:
        launcher = runpy.run_path(str(path))["kernel"].over(case.shape)
        found = gradients_of(launcher, arguments, weights, case.sources, device)
    except Exception as error:
        summary, _, rest = str(error).partition("\n")
        return f"{type(error).__name__}: {summary}", rest
    for name, gradient in found.items():
        direction = random.normal(size=gradient.shape)
        got, scale = (gradient * direction).sum(), 1 + np.abs(gradient * direction).sum()
        # A step may cross a corner, or be too long for a sharp curve. A shorter one then agrees.
        steps = (1e-5, 1e-6, 1e-7, 1e-8)
        slopes = ((loss(name, h * direction) - loss(name, -h * direction)) / 2 / h for h in steps)
        if not any(abs((slope := x) - got) < 1e-6 * scale for x in slopes):
            return "a wrong gradient", f"of {name}: {got}, but {slope} by differences"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds")
    parser.add_argument("--device", action="append", help="may be repeated; default: cpu and sim")
    parser.add_argument("--no-shrink", action="store_true", help="print failing kernels whole")
    options, failed = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder, rt.settings(cache_dir=folder):
        for seed in range(options.first, options.first + options.count):
            for device in options.device or ("cpu", "sim"):
                if found := failure(case := generate(seed), device, folder):
                    if not options.no_shrink:
                        case = shrunk(case, lambda x, device=device: failure(x, device, folder))
                    source = case.source.removeprefix(HEAD).replace(KEEP, "")
                    print(f"seed {seed} on {device}", *found, source, sep="\n", flush=True)
                    failed.append(f"{seed} on {device}")
    print(f"{options.count} seeds, {len(failed)} failures", *failed, sep="\n  ")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
