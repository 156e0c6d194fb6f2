"""Random kernels with everyday access patterns, under each choice of the CPU's code generator.

    python -m tests.differential.accesses FIRST COUNT

Each kernel is launched at several sizes and layouts. Every array ends at a page that cannot be
read, or starts after one, and all the memory around its elements is compared too. Some arrays are
too short, and the fault must then be one that a unit meets in CPython.
"""

import ctypes
import mmap
import re
import runpy
import sys
import tempfile
import traceback
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu.codegen import plan
from rooftile.ir.passes import pipeline
from tests.differential import oracle

STRATEGIES = {
    "by cost": plan.Forced(),
    "one at a time": plan.Forced(one_at_a_time=True),
    "masked edges": plan.Forced(False, scalar_edges=False, short_axis="folded", fewest_lanes=1),
    "scalar edges": plan.Forced(False, scalar_edges=True, short_axis="narrow", fewest_lanes=9),
}
LAUNCHES = 5


@dataclass(frozen=True)
class Array:
    name: str
    type: str
    shape: str  # an expression of the sizes
    values: str = ""  # one of `rng`, `shape` and the sizes, where the values have a meaning
    twin: str = ""  # an input that a launch may pass for this output too


@dataclass(frozen=True)
class Case:
    seed: int
    rank: int
    source: str
    arrays: tuple[Array, ...]


class _Writer:
    """Positions are p0, p1, ... and sizes n0, n1, ... A unit's own rows are m long."""

    def __init__(self, random):
        self.random, self.arrays = random, []
        self.rank = self.pick(1, 2, 2, 3)
        self.type, self.sum = self.pick(
            *[("f32", "f32")] * 3, ("f64", "f64"), *[("u8", "i32")] * 3,
            ("i8", "i32"), ("i16", "i32"), ("u16", "i64"), ("i32", "i32"), ("i32", "i64"),
        )  # fmt: skip
        self.places = [f"p{axis}" for axis in range(self.rank)]
        self.sizes = [f"n{axis}" for axis in range(self.rank)]
        self.at, self.shape = ", ".join(self.places), ", ".join(self.sizes)

    def pick(self, *choices):
        return self.random.choice(choices)

    def array(self, shape, type=None, values="", twin=""):
        name = f"a{len(self.arrays)}"
        self.arrays.append(Array(name, type or self.type, shape, values, twin))
        return name

    def along(self, axis, index, size=None):
        """The index and the shape of an array, changed on one axis."""
        places, sizes = self.places.copy(), self.sizes.copy()
        places[axis], sizes[axis] = index, size or sizes[axis]
        return ", ".join(places), ", ".join(sizes)

    def add(self, element):
        value = f"rt.{self.sum}({element})"
        forms = "total += {}", "total += {}", "total = total * 2 - {}", "total += {} * 3"
        return self.pick(*forms).format(value)

    def plain(self):
        axis = self.random.randrange(self.rank)
        at, shape = self.pick(
            *[(self.at, self.shape)] * 3,
            (f"p{axis}", f"n{axis}"),
            (", ".join(self.places[::-1]), ", ".join(self.sizes[::-1])),
        )
        line = self.add(f"{self.array(shape)}[{at}]")
        test = self.pick(
            *[None] * 4, f"p{axis} == 1", f"p{axis} < n{axis} - 2", "total > 3", "r > 1"
        )
        return [f"if {test}:", f"    {line}"] if test else [line]

    def stencil(self):
        axis, step = self.random.randrange(self.rank), self.pick(1, 1, 1, 2)
        a = self.array(self.along(axis, "", f"{step} * n{axis}")[1])
        steps = self.pick("range(-1, 2)", "range(-r, r + 1)", "range(2, -3, -2)", "(-1, 1)")
        p, read = f"{step} * p{axis}", self.add(f"{a}[{self.along(axis, 'k')[0]}]")
        body = self.pick(
            [f"k = min(max({p} + d, 0), size - 1)", read],
            [f"k = max(0, min(size - 1, {p} - d))", read],
            [f"k = ({p} + d) % size", read],
            [f"k = (rt.i32({p}) + d + size) % size", read],
            [f"k = min(abs({p} + d), size - 1)", read],
            [f"k = {p} + d", "if 0 <= k < size:", f"    {read}"],
            [f"k = {p} + d", "if k < 0 or k >= size:", "    continue", read],
            [
                f"k = {p} + d",
                "if k <= -1:",
                "    k = size - 1",
                "elif k > size - 1:",
                "    k = 0",
                read,
            ],
        )
        return [f"size = {a}.shape[{axis}]", f"for d in {steps}:", *_indent(body)]

    def strided(self):
        p, n, k = self.places[-1], self.sizes[-1], self.pick(2, 3, 4, 5)
        shifts = self.array("2", "i32", "rng.integers(-40, 40, shape)")
        index, size = self.pick(
            (f"{k} * {p} + {self.random.randrange(k)}", f"{k} * {n}"),
            (f"{k} * {p}", f"{k} * {n} - {k - 1}"),
            (f"{k} * ({n} - 1 - {p})", f"{k} * {n} - {k - 1}"),
            (f"{n} - 1 - {p}", n),
            (f"{p} // {self.pick(k, 64, 'm', 'n0')}", n),
            (f"{p} % {self.pick(k, 64, 'm', 'n0')}", n),
            (f"({p} + {shifts}[0]) % {n}", n),
            (f"({p} - {shifts}[1]) // {self.pick('m', '-m')} % {n}", n),
            (f"({p} + r >> 6) + ({p} + r & 63)", f"{n} + 64"),
            (f"{p} ^ 16", f"{n} + 32"),
        )
        at, shape = self.along(-1, index, size)
        return [self.add(f"{self.array(shape)}[{at}]")]

    def short_rows(self):
        k = self.pick(2, 3, 3, 4)
        a = self.array(f"{self.shape}, {k}")
        if self.pick(True, False):
            length = self.pick(k, f"{a}.shape[-1]")
            return [f"for d in range({length}):", f"    {self.add(f'{a}[{self.at}, d]')}"]
        return [self.add(f"{a}[{self.at}, {d}]") for d in self.random.sample(range(k), k)]

    def own_row(self):
        row, shape = self.pick(
            *[(self.at, self.shape)] * 2, (self.places[-1], self.sizes[-1]), ("", "7")
        )
        row = row or f"{self.array(self.shape, 'i32', 'rng.integers(0, 7, shape)')}[{self.at}]"
        lengths = self.array(
            self.shape, self.pick("i32", "u8", "i64"), "lengths(shape, min(m, 255))"
        )
        steps, columns, length = self.pick(
            *[("range(m)", ["d"], "m")] * 2,
            ("range(m - 1, -1, -1)", ["d"], "m"),
            ("range(1, m)", ["d", "d - 1"], "m"),
            ("range(m)", ["2 * d + 1", "2 * d"], "2 * m"),
            ("range(m)", ["m - 1 - d"], "m"),
            (f"range({lengths}[{self.at}])", ["d"], "m"),
            (f"range(m - 1, {lengths}[{self.at}], -1)", ["d"], "m"),
        )
        a = self.array(f"{shape}, {length}")
        body = [self.add(f"{a}[{row}, {column}]") for column in columns]
        body = self.pick(
            body,
            body,
            ["if (d + p0) % 3:", *_indent(body)],
            [*body, "if total > 300:", "    break"],
        )
        lines = [f"for d in {steps}:", *_indent(body)]
        return self.pick(lines, ["for again in range(r):", *_indent(lines)])

    def window(self):
        """A loop whose bounds move with the unit."""
        axis, k = self.pick(-1, -1, 0), self.pick(2, 3, 4, 8)
        p, n = self.places[axis], self.sizes[axis]
        steps, size = self.pick(
            (f"range(max({p} - 1, 0), min({p} + 2, {n}))", n),
            (f"range(max(0, {p} - r), min({n}, {p} + r + 1))", n),
            (f"range({p} + r, {p} - 1, -1)", f"{n} + r"),
            (f"range({p}, {p} + m, 2)", f"{n} + m"),
            (f"range({k} * {p}, {k} * {p} + {k})", f"{k} * {n}"),
            (f"range({p} * m, ({p} + 1) * m)", f"m * {n}"),
            (f"range({p} + 1, {p} + r)", f"{n} + r"),
        )
        at, shape = self.along(axis, "k", size)
        return [f"for k in {steps}:", f"    {self.add(f'{self.array(shape)}[{at}]')}"]

    def count(self):
        """A Python int that counts, adds up bytes, or keeps a counter."""
        a = self.array(f"{self.shape}, m", self.pick("u8", "i8", "u16"))
        item = f"int({a}[{self.at}, d])"
        body = self.pick(
            [f"count += {item}"],
            [f"count -= {item} * 2 - 1"],
            [f"if {item} & 3 == 1:", "    count += 1"],
            [f"if {item} & 7 == 1:", "    count = d"],
            [f"count = max(count, {item}) + 1"],
            [f"count = count + {item} if {item} & 1 else 5"],
            [f"count = (count * 31 + {item}) % {self.pick(251, 65521, 2**31 - 1)}"],
            [f"count += {item}", "if count > 999:", "    break"],
        )
        lines = [f"for d in range({a}.shape[-1]):", *_indent(body)]
        again = ["for again in range(2):", *_indent(self.pick([], ["count = 1"]) + lines)]
        return [f"count = {self.pick(0, -7)}", *self.pick(lines, again), self.add("count")]

    def uneven(self):
        starts = self.array(self.shape, self.pick("i32", "i64"), "rng.integers(0, 20, shape)")
        lengths, a = self.array(self.shape, "i32", "lengths(shape, 40)"), self.array("60")
        picks = self.array("60", "i32", "rng.integers(0, 60, shape)")
        body = [self.add(f"{a}[{self.pick('k', f'{picks}[k]')}]")]
        body += self.pick([], [], ["if total > 200:", f"    {self.pick('break', 'return')}"])
        first = [f"start = {starts}[{self.at}]", f"stop = start + {lengths}[{self.at}]"]
        if self.pick(True, False):
            return [*first, f"for k in range(start, stop, {self.pick(1, 1, 2)}):", *_indent(body)]
        return [*first, "k = start", "while k < stop:", *_indent([*body, "k += 1"]), self.add("k")]

    def finish(self):
        if self.sum[0] == "f":
            return []
        divisor = f"rt.{self.sum}({self.pick('m', '-m', 'r', 'p0 - 3', 'total >> 3')})"
        forms = ["total", "total // 9", "total >> 2", "min(max(total, 0), 255)", "abs(total) % 7"]
        forms += [
            f"total // {divisor}",
            f"total % {divisor}",
            "(total if total < 99 else total ^ 5)",
        ]
        return [f"total = {self.pick(*forms)}"]

    def output(self):
        def like(shape, at):
            source = self.array(shape)
            return self.array(shape, twin=source), f"rt.{self.sum}({source}[{at}]) + total"

        p, n, k = self.places[-1], self.sizes[-1], self.pick(2, 3, 4)
        form, cast = (
            self.pick(*["plain"] * 4, "update", "moved", "pairs", "row", "own", "own"),
            f"rt.{self.type}",
        )
        if form in ("plain", "update"):
            out, value = like(self.shape, self.at)
            line = f"{out}[{self.at}] {'+=' if form == 'update' else '='} {cast}({value})"
            reread = f"{out}[{self.at}] = {cast}({value} - rt.{self.sum}({out}[{self.at}]))"
            again = (
                [reread],
                ["if total > 9:", f"    {reread}"],
                ["for _ in range(r):", f"    {reread}"],
            )
            return [line, *self.pick([], [], [], *again)]
        if form == "moved":
            at, _ = self.along(
                -1, self.pick(f"({p} + m) % {n}", f"{n} - 1 - {p}", f"({p} - 1) % {n}")
            )
            return [f"{self.array(self.shape)}[{at}] = {cast}(total)"]
        if form == "own":
            out, value = like(f"{self.shape}, m", f"{self.at}, d")
            before = f"rt.{self.sum}({out}[{self.at}, max(d - 1, 0)]) + total"
            body = [f"{out}[{self.at}, d] = {cast}({self.pick(value, value, value, before)})"]
            return ["for d in range(m):", *_indent(body + self.pick([], [], [f"total = {value}"]))]
        at, shape = self.along(-1, f"{k} * {p} + {{}}", f"{k} * {n}")
        at, shape = (at, shape) if form == "pairs" else (f"{self.at}, {{}}", f"{self.shape}, {k}")
        (out, value), columns = (
            like(shape, at),
            self.random.sample(range(k), self.pick(k, k, k - 1)),
        )
        sources = [self.pick(column, column, self.random.randrange(k)) for column in columns]
        return [
            f"{out}[{at.format(column)}] = {cast}({value.format(source)})"
            for column, source in zip(columns, sources, strict=True)
        ]


def _indent(lines):
    return [f"    {line}" for line in lines]


def generate(seed):
    w = _Writer(Random(seed))
    terms = [w.plain, w.plain, w.stencil, w.stencil, w.strided, w.short_rows, w.own_row, w.uneven]
    terms += [w.window, w.count]
    lines = [line for _ in range(w.pick(1, 1, 2)) for line in w.pick(*terms)()]
    lines += [*w.finish(), *w.output()]
    sizes = w.array(w.shape, "u8")
    first = [f"{w.at} = rt.position()", f"{w.shape}, = {sizes}.shape", f"total = rt.{w.sum}(0)"]
    names = ", ".join(f"{array.name}: rt.Tensor" for array in w.arrays)
    header = ["@rt.kernel", f"def kernel({names}, m: int, r: int):"]
    return Case(seed, w.rank, "\n".join([*header, *_indent(first + lines), ""]), tuple(w.arrays))


def _fenced(size, at_end):
    """Bytes next to a page that faults if it is touched."""
    pages = -(-size // mmap.PAGESIZE) + 2
    memory = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
    for page in (0, pages - 1):
        address = ctypes.c_void_p(memory.ctypes.data + page * mmap.PAGESIZE)
        if sys.platform == "win32":
            no_access, before = 1, ctypes.byref(ctypes.c_uint32())
            assert ctypes.windll.kernel32.VirtualProtect(address, mmap.PAGESIZE, no_access, before)
        else:
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    usable = memory[mmap.PAGESIZE : -mmap.PAGESIZE]
    return usable[len(usable) - size :] if at_end else usable[:size]


def arguments(case, launch):
    """The launch's shape, its arguments, and the whole memory of each array."""
    random, rng = Random(f"{case.seed} {launch}"), np.random.default_rng([case.seed, launch])
    short_axis = Random(case.seed).choice([2, 3, 3, 3, 4, 5, 8, 13])
    last = random.choice([short_axis] * 3 + [17, 40, 71] if case.rank > 1 else [5, 16, 70, 150])
    shape = [
        *[random.choice([2, 3])] * (case.rank == 3),
        *[max(2, random.randint(90, 200) // last)] * (case.rank > 1),
        last,
    ]
    numbers = {
        "m": random.choice([2, 3, 6, 17, 17, 35, 70 if launch else 530]),
        "r": random.choice([0, 1, 2, 2]),
    }
    if numbers["m"] > 70 and re.search(r"range\(.*(\bm\b|shape)", case.source):
        shape = [*[2] * (case.rank - 1), 18]

    def lengths(shape, longest):
        return np.minimum(rng.pareto(1, shape) * 3, longest).astype(int)

    names = {
        **numbers,
        **{f"n{axis}": n for axis, n in enumerate(shape)},
        "rng": rng,
        "lengths": lengths,
    }
    short = random.choice(case.arrays[:-1]) if random.random() < 0.12 else None
    plain, arrays, memories = random.random() < 0.6, {}, []
    for array in case.arrays:
        dtype, extents = (
            np.dtype(oracle.NUMPY_TYPES[array.type]),
            list(eval(f"({array.shape},)", names)),
        )
        if array.twin and random.random() < 0.25:
            arrays[array.name] = arrays[array.twin]
            continue
        extents[random.randrange(len(extents))] -= array is short
        padded = [*extents[:-1], extents[-1] + (0 if plain else random.choice([0, 1, 5]))]
        memory = _fenced(int(np.prod(padded)) * dtype.itemsize, random.random() < 0.7).view(dtype)
        limits = (-64, 64) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
        memory[:] = rng.integers(*limits, len(memory)) / (7 if dtype.kind == "f" else 1)
        view = memory.reshape(padded)[..., : extents[-1]]
        view = view[::-1] if view.ndim > 1 and not plain and random.random() < 0.3 else view
        if array.values:
            view[...] = eval(array.values, {**names, "shape": view.shape})
        arrays[array.name] = view
        memories.append(memory)
    return tuple(shape), {**arrays, **numbers}, memories


class _Checked(oracle.Tensor):
    @property
    def shape(self):
        return self.array.shape

    def _check(self, index):
        for place, extent in zip(np.atleast_1d(index).tolist(), self.shape, strict=True):
            if not 0 <= place < extent:
                raise IndexError(place)

    def __getitem__(self, index):
        self._check(index)
        return super().__getitem__(index)

    def __setitem__(self, index, value):
        self._check(index)
        super().__setitem__(index, value)


def in_cpython(case, launch):
    """The memory afterwards, and each line and index at which a unit faults."""
    shape, args, memories = arguments(case, launch)
    casts = {name: partial(oracle.cast, type) for name, type in oracle.NUMPY_TYPES.items()}
    namespace = {"rt": (fake := SimpleNamespace(Tensor=None, kernel=lambda f: f, **casts))}
    exec(compile(f"\n{case.source}", "kernel", "exec"), namespace)
    args = [_Checked(x) if isinstance(x, np.ndarray) else x for x in args.values()]
    faults = set()
    for place in np.ndindex(shape):
        fake.position = lambda place=place: place if len(place) > 1 else place[0]
        try:
            with np.errstate(all="ignore"):
                namespace["kernel"](*args)
        except IndexError as error:
            faults.add((traceback.extract_tb(error.__traceback__)[1].lineno, error.args[0]))
    return memories, faults


@contextmanager
def forcing(strategy, short_axes):
    """With `short_axes`, even a small launch gets the code for its own short last axis."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "FORCED", STRATEGIES[strategy])
        if short_axes:
            patch.setattr("rooftile.language.launch.places._LEAST_SHORT_UNITS", 0)
        yield


def failure(case, strategies, folder):
    """None, or what went wrong. Results must have CPython's very bits."""
    expected = [in_cpython(case, launch) for launch in range(LAUNCHES)]
    for strategy in strategies:
        # Spare parameters make it another program, so that no stored code stands in for it.
        spare = "".join(f", spare{k}: int = 0" for k in range(list(STRATEGIES).index(strategy)))
        path = Path(folder) / f"accesses_{case.seed}_{len(spare)}.py"
        path.write_text("import rooftile as rt\n" + case.source.replace("r: int", f"r: int{spare}"))
        kernel = runpy.run_path(str(path))["kernel"]
        for launch, (wanted, faults) in enumerate(expected):
            shape, args, memories = arguments(case, launch)
            where = f"seed {case.seed}, {strategy}, launch {launch} over {shape}"
            try:
                with forcing(strategy, short_axes=launch > 0):
                    kernel.over(shape if case.rank > 1 else shape[0])(*args.values())
            except IndexError as error:
                found = re.search(r"(?s)index (-?\d+).*line (\d+)", str(error))
                if found and (int(found[2]), int(found[1])) in faults:
                    continue
                return f"{where}: {error}\nbut in CPython: {faults}\n{case.source}"
            if faults:
                return f"{where}: no fault, but in CPython: {faults}\n{case.source}"
            if not all(map(partial(np.array_equal, equal_nan=True), memories, wanted)):
                return f"{where}: a wrong result\n{case.source}"
    return None


def main(first, count):
    failed, pipeline.VERIFY = 0, True
    with tempfile.TemporaryDirectory() as folder, rt.settings(cache_dir=folder):
        for seed in range(first, first + count):
            try:
                found = failure(generate(seed), STRATEGIES, folder)
            except rt.Error:
                found = f"seed {seed}: {traceback.format_exc()}\n{generate(seed).source}"
            if found:
                failed += 1
                print(found, flush=True)
    print(f"{count} seeds, {failed} failures")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
