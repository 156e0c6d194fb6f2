"""Random kernels whose units update shared elements, beside the same source run by CPython.

Every float is a small whole number, so that a sum is exact in any order. For a long sweep:

    python -m tests.differential.updates FIRST_SEED COUNT [DEVICE]
"""

import contextlib
import ctypes
import operator
import random
import runpy
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import numpy as np

import rooftile as rt
from rooftile.backends.cpu import codegen, executable, jit
from rooftile.backends.cpu.codegen import contention, plan, postponing, queues, slots, totals
from rooftile.backends.cpu.device import CpuDevice
from rooftile.backends.cpu.machine import Machine
from rooftile.backends.cpu.native.layouts import JOB, WORKSPACE
from rooftile.ir.nodes import Buffer
from rooftile.ir.passes import pipeline
from rooftile.runtime.device import Device

# What to change in the code generator, so that it takes one way whatever the sizes.
_UNORDERED = {(postponing, "ORDERED_BYTES"): 0, (contention, "SMALL_BYTES"): 0}
STRATEGIES = {
    "as chosen": {},
    "copies by group": {(postponing, "ORDERED_BYTES"): 1 << 20, (totals, "_MAX_TOTALS"): 0},
    "copies by thread": {**_UNORDERED, (contention, "COPIED_BYTE"): 0, (contention, "LOCKED"): 1},
    "one thread": {**_UNORDERED, (contention, "COPIED_BYTE"): 1e30, (contention, "LOCKED"): 1e30},
    "locked": {
        **_UNORDERED,
        **{(contention, name): 0 for name in ("LOCKED", "CONTENDED")},
        (contention, "COPIED_BYTE"): 1e30,
        (slots, "MAX_QUEUES"): 0,
        (totals, "_MAX_TOTALS"): 0,
    },
    "one at a time": {(plan, "FORCED"): plan.Forced(one_at_a_time=True, short_axis="folded")},
    "masked edges": {(plan, "FORCED"): plan.Forced(False, False, "folded", fewest_lanes=1)},
    "scalar edges": {(plan, "FORCED"): plan.Forced(False, True, "narrow", fewest_lanes=9)},
    "short queues": {(queues, "CAPACITY"): 70, (postponing, "_MAX_GROUPS"): 3},
}

_OPERATORS = {"add": "+=", "and": "&=", "or": "|=", "xor": "^=", "mul": "*="}
_ROWS = 7


class Case(NamedTuple):
    source: str
    shape: tuple[int, ...]
    arrays: dict[str, np.ndarray]
    unordered: dict[str, str]  # the outputs that a counter fills, each with that counter


class _Writer:
    def __init__(self, seed, wide):
        self.rng, self.numbers, self.wide = random.Random(seed), np.random.default_rng(seed), wide
        pick = self.rng.choice
        line, table = (pick([1, 15, 100, 4200, 9001]),), (pick([3, 70]), pick([1, 19, 28, 64]))
        self.shape = pick([line, line, table, table, pick([(2750, 3), (1400, 6)])])
        self.width = pick([1, 3, 8, 13, 20])
        self.units = int(np.prod(self.shape))
        self.arrays = {
            "keys": self.numbers.integers(0, _ROWS, self.units, np.int32),
            "rows": self.numbers.integers(-3, 4, (self.units, self.width), np.int32),
        }
        self.lines, self.unordered = [], {}

    def array(self, shape, dtype):
        rng, name = self.rng, f"a{len(self.arrays)}"
        layout = rng.choice(["dense", "dense", "dense", "gaps", "reversed", "transposed"])
        whole = (*shape[:-1], 2 * shape[-1]) if layout == "gaps" else shape
        values = self.numbers.integers(0, 5, whole).astype(dtype)
        views = {
            "gaps": values[..., ::2],
            "reversed": values[::-1],
            "transposed": values.T.copy().T,
        }
        self.arrays[name] = (
            views.get(layout, values) if self.wide else values[..., : shape[-1]].copy()
        )
        return name

    def guarded(self, lines):
        pick = self.rng.choice
        guard = pick(["", "", "if k > 2:", "if k > 9:", "if n % 5:", "for _ in range(k % 3):"])
        return [guard, *(f"    {line}" for line in lines)] if guard else lines

    def update(self):
        pick = self.rng.choice
        dtype = pick(["f4", "f4", "i4", "u4", *["f8", "i8", "u1", "i2"] * self.wide])
        how = pick(["add"] * 4 + ["min", "max"] + ["and", "or", "xor", "mul"] * (dtype[0] != "f"))
        name = self.array(
            (max(_ROWS, self.shape[0] * (len(self.shape) > 1)), max(self.width, 64)), dtype
        )

        def one(index, value="v", how=how):
            value = f"2 * ({value}) + 1" if how == "mul" else value
            value = f"rt.{dtype[0]}{8 * int(dtype[1])}({value})"
            if how == "mul" or (how in _OPERATORS and spelled):
                return f"{name}[{index}] {_OPERATORS[how]} {value}"
            return f"rt.atomic_{how}({name}, ({index}), {value})"

        spelled, flat = self.rng.random() < 0.5, len(self.shape) == 1
        row, leave = pick(["k", "k", "2"]), pick(["break", "continue", "return"])
        patterns = [
            [one("0, 0")],
            [one("1, 2"), one("2, 1", "k", "max"), one("1, 2", "k")],
            [one("keys[0], 3")],
            [one("k, n % 11")],
            [one("k, 0" if flat else "y, 0")],
            [one("0, n % 64" if flat else "0, x")],
            [one(f"k, {place}", f"v + {place}") for place in range(pick([2, 3, 4, 5]))],
            ["for d in range(rows.shape[1]):", "    " + one(f"{row}, d", "rows[n, d] * k")],
            ["for d in range(1, k + 9):", "    " + one(f"{row}, d - 1", "d + v")],
            ["for d in range(3):", "    " + one(f"{row}, d", "v + d")],
            [one("0, 0", "k > 3"), one("0, 1", "rt.u8(v)")],
            [one("keys[n], 1"), one("keys[n], 2", "k")],
            ["for d in range(k):", "    " + one("keys[n], 5", "d"), "    " + one("d, 5")],
            ["for d in range(6):", "    if d > k:", "        " + leave, "    " + one("k, 1", "d")],
            ["for d in range(6):", "    " + one("1, d", "v + d")],
            [one("0, n // 200" if flat else f"1, x // {pick([2, 4, 16, 40])}")],
            [one("0, min(n, 50)" if flat else "keys[x], x"), one("1, n % 61" if flat else "2, x")],
            [one("k, 0"), "if v > 1:", "    return", one("k, 1")],
        ]
        return self.guarded(pick(patterns))

    def counter(self):
        pick = self.rng.choice
        step, counter = pick([1, 1, 1, 2]), f"a{len(self.arrays)}"
        self.arrays[counter] = np.zeros(1, pick(["i4", "u4", *["i8"] * self.wide]))
        dtypes = ["f4", "i4", *["f8", "i2"] * self.wide]
        flat, table = (f"a{len(self.arrays) + place}" for place in range(2))
        self.arrays[flat] = np.zeros(4 * self.units + 2, pick(dtypes))
        self.arrays[table] = np.zeros((4 * self.units + 2, 2), pick(dtypes))
        self.unordered |= {flat: counter, table: counter}
        take = [f"slot = rt.atomic_add({counter}, 0, {step})"]
        patterns = [
            [*take, f"{flat}[slot] = n"],
            [*take, f"{flat}[slot] = keys[n]", f"{table}[slot, 0] = n", f"{table}[slot, 1] = v"],
            [*take, f"if slot < len({flat}):", f"    {flat}[slot] = rows[n, 0] + 5"],
            [f"{counter}[0] += 1", f"{flat}[{counter}[0] - 1] = n"],
            [
                f"slot = rt.atomic_add({counter}, 0, k % 3)",
                "for d in range(k % 3):",
                f"    {table}[rt.i32(slot) + d, 0] = n",
            ],
        ]
        return self.guarded(pick(patterns))

    def case(self):
        place = ["n = rt.position()"]
        if len(self.shape) == 2:
            place = ["y, x = rt.position()", f"n = y * {self.shape[1]} + x"]
        lines = [*place, "k, v = keys[n], rows[n, 0]"]
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            lines += self.counter() if self.rng.random() < 0.25 else self.update()
        source = f"def kernel({', '.join(self.arrays)}):\n" + "".join(f"    {x}\n" for x in lines)
        return Case(source, self.shape, self.arrays, self.unordered)


def generate(seed, wide=True):
    """Unless `wide`, it keeps to dense arrays of 32-bit types."""
    return _Writer(seed, wide).case()


def _copy(array):
    """With the same strides."""
    if array.base is None:
        return array.copy()
    base = array.base.copy()
    offset = array.ctypes.data - array.base.ctypes.data
    return np.ndarray(array.shape, array.dtype, base, offset, array.strides)


def in_cpython(case):
    def atomic(combine):
        def update(array, index, value):
            old = array[index]
            array[index] = combine(old, array.dtype.type(value))
            return old

        return update

    def cast(dtype):
        return lambda value: np.array(value).astype(dtype)[()]

    combiners = {"add": operator.add, "min": min, "max": max}
    combiners |= {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
    plain = SimpleNamespace(
        position=lambda: unit if len(unit) > 1 else unit[0],
        **{f"atomic_{name}": atomic(combine) for name, combine in combiners.items()},
        **{f"{kind}{8 * size}": cast(f"{kind}{size}") for kind in "fiu" for size in (1, 2, 4, 8)},
    )
    exec(case.source, names := {"rt": plain})
    arrays = {name: _copy(array) for name, array in case.arrays.items()}
    with np.errstate(over="ignore"):
        for unit in np.ndindex(case.shape):  # noqa: B007
            names["kernel"](**arrays)
    return arrays


def load_dealt(program, threads, rng):
    """Runs a program's tasks in a random order, as `threads` threads with their own memory."""
    machine = Machine.host()
    module = codegen.emit(program, machine)
    code, *pieces = (jit.compile_object(text, machine) for text in (module.text, *module.pieces))
    loaded = executable.link(code, module.scratch_bytes, pieces, module.exports)

    def call(name, *args):
        signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(args))
        return signature(loaded.library.addresses[name])(*args)

    def pages(size):
        memory = np.full(size + 4096, 0xA5, np.uint8)
        return memory[-memory.ctypes.data % 4096 :]

    def run(grid, *arrays):
        assert all(isinstance(param, Buffer) for param in program.params)
        words = [*grid, *(n for x in arrays for n in (x.ctypes.data, *x.shape, *x.strides))]
        args, context, team = np.array(words, np.int64), np.zeros(8, np.int64), threads
        if "prepare" in module.exports:
            needed = call("prepare", args.ctypes.data, threads, 0, 0)
            workspace = pages(needed)
            call("prepare", args.ctypes.data, threads, workspace.ctypes.data, needed)
            team = int(workspace[WORKSPACE["threads"] :][:8].view(np.int64)[0])
            context[JOB["workspace"] // 8] = workspace.ctypes.data
        context[JOB["stop_address"] // 8] = context.ctypes.data + 56
        tasks, scratch = (
            call("tasks", args.ctypes.data),
            [pages(module.scratch_bytes) for _ in range(team)],
        )
        cuts = sorted({0, tasks, *(rng.randrange(tasks) for _ in range(9))})
        for begin, end in rng.sample(list(pairwise(cuts)), len(cuts) - 1):
            memory = rng.choice(scratch).ctypes.data
            call("run", args.ctypes.data, begin, end, memory, context.ctypes.data)
        if "finish" in module.exports:
            call("finish", args.ctypes.data, workspace.ctypes.data)
            assert (workspace[needed:] == 0xA5).all()

    return run


@contextlib.contextmanager
def dealt(strategy="as chosen", threads=3, seed=0):
    """The CPU kernels that are first launched in here take `strategy`, under `load_dealt`."""
    rng = random.Random(seed)
    with contextlib.ExitStack() as stack:
        for (module, name), value in STRATEGIES[strategy].items():
            stack.enter_context(mock.patch.object(module, name, value))
        load = lambda device, program: load_dealt(program, threads, rng)  # noqa: E731
        stack.enter_context(mock.patch.object(CpuDevice, "_load", load))
        stack.enter_context(
            mock.patch.object(CpuDevice, "_launches_natively", Device._launches_natively)
        )
        yield


def check(case, expected, folder, device="cpu"):
    path = Path(tempfile.mkdtemp(dir=folder), "case.py")
    path.write_text(f"import rooftile as rt\n\n\n@rt.kernel\n{case.source}")
    arrays = {name: _copy(array) for name, array in case.arrays.items()}
    if device != "cpu":
        arrays = {name: rt.asarray(array, device=device) for name, array in arrays.items()}
    shape = case.shape if len(case.shape) > 1 else case.shape[0]
    runpy.run_path(str(path))["kernel"].over(shape)(*arrays.values())
    for name, wanted in expected.items():
        found = arrays[name] if device == "cpu" else arrays[name].numpy()
        if name in case.unordered:
            found, wanted = (sorted(x.tolist()) for x in (found, wanted))
        elif device == "cpu" and wanted.base is not None:  # the gaps too
            found, wanted = found.base, wanted.base
        np.testing.assert_array_equal(found, wanted, f"{name} over {shape}:\n{case.source}")


def main(first, count, device="cpu"):
    pipeline.VERIFY = True
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(int(first), int(first) + int(count)):
            print(seed, end=" ", flush=True)
            case = generate(seed, wide=not device.startswith("wgpu"))
            check(case, expected := in_cpython(case), folder, device)
            for strategy in STRATEGIES if device == "cpu" else ():
                with dealt(strategy, seed=seed):
                    check(case, expected, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
