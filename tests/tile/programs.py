"""Seeded random tile programs under random partitionings. NumPy runs each too, with no padding.

`python -m tests.tile.programs DEVICE FIRST LAST` runs a range of seeds.
"""

import operator
import random
import sys
import time
from dataclasses import dataclass

import numpy as np

import rooftile as rt
from rooftile import tile
from rooftile.ir.passes import pipeline
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES

TABLE_ROWS = 7
LEAF_SIZES = [1, 2, 3, 4, 5, 8], [4, 7, 8, 12, 16, 17], [16, 32], [8, 24, 33, 40], [16, 48, 61, 64]


class Named:
    """An array with named axes, and a tile's operations."""

    def __init__(self, array, axes):
        self.array, self.axes = np.asarray(array), tuple(axes)

    def over(self, axes):
        order = [self.axes.index(axis) for axis in axes if axis in self.axes]
        return self.array.transpose(order)[
            tuple(slice(None) if a in self.axes else None for a in axes)
        ]

    @staticmethod
    def _elementwise(function, *operands):
        axes = tuple(dict.fromkeys(a for x in operands if isinstance(x, Named) for a in x.axes))
        arrays = [x.over(axes) if isinstance(x, Named) else x for x in operands]
        return Named(function(*arrays), axes)

    def _reduced(self, function, axis):
        result, rest = function(self.array, self.axes.index(axis)), [*self.axes]
        rest.remove(axis)
        return Named(result, rest) if rest else result

    def reduce(self, function, axis, identity=None):
        along = np.frompyfunc(function, 2, 1).reduce
        return self._reduced(lambda x, i: np.asarray(along(x, i), x.dtype)[()], axis)

    def cumsum(self, axis):
        return Named(self.array.cumsum(self.axes.index(axis)), self.axes)

    def map(self, function):
        return Named(np.vectorize(function, [np.float32])(self.array), self.axes)

    def astype(self, dtype):
        return Named(self.array.astype(dtype), self.axes)

    def transpose(self, *axes):
        return Named(self.over(axes), axes)

    def __getitem__(self, index):
        rest = [a for a, at in zip(self.axes, index, strict=True) if isinstance(at, slice)]
        return Named(self.array[index], rest) if rest else self.array[index]


for _name in "sum max min argmax argmin".split():
    _f = getattr(np, _name)
    setattr(Named, _name, lambda x, axis, f=_f: x._reduced(f, axis))
for _name in "add sub mul gt le ne mod".split():
    _f = getattr(operator, _name)
    setattr(Named, f"__{_name}__", lambda x, y, f=_f: Named._elementwise(f, x, y))


@dataclass(frozen=True)
class OnHost:
    """A region: a slice along each axis."""

    cuts: dict
    depth: int

    def _index(self, axes):
        sizes = [
            np.arange(self.cuts[a].start, self.cuts[a].stop) if a in self.cuts else a for a in axes
        ]
        named = [
            x if isinstance(x, Named) else Named(x, [a]) for x, a in zip(sizes, axes, strict=True)
        ]
        order = tuple(dict.fromkeys(a for x in named for a in x.axes))
        return tuple(x.over(order) for x in named), order

    def load(self, x, *axes, mask=None):
        index, order = self._index(axes)
        whole = Named(x[index], order)
        return whole if mask is None else rt.where(mask, whole, 0)

    def store(self, x, axes, value, mask=None, combine=None):
        index, order = self._index(axes)
        old = np.zeros_like(x[index]) if combine else x[index]
        new = np.broadcast_to(value.over(order), old.shape)
        new = new if mask is None else np.where(mask.over(order), new, old)
        np.add.at(x, index, new) if combine else x.__setitem__(index, new)

    def indices(self, axis):
        return self.load(np.arange(self.cuts[axis].stop), axis)

    def full(self, value, axes):
        return Named(np.full([self.cuts[a].stop - self.cuts[a].start for a in axes], value), axes)

    def dot(self, a, b, axis, dtype):
        return (a * b).sum(axis)

    def steps(self, start, stop):
        stop = min(stop, self.cuts["k"].stop)
        for at in range(start, stop, self.depth):
            yield OnHost(self.cuts | {"k": slice(at, min(at + self.depth, stop))}, 0)


@dataclass(frozen=True)
class InKernel:
    region: tile.Region
    sizes: tuple

    def load(self, x, *axes, mask=None):
        return tile.view(x, *axes).at(self.region).load(mask=mask)

    def store(self, x, axes, value, mask=None, combine=None):
        separate = "separate" if not combine and "m" in axes else combine
        tile.view(x, *axes).at(self.region).store(value, mask=mask, combine=separate)

    def indices(self, axis):
        return self.region.indices(axis)

    def full(self, value, axes):
        return tile.full(value, rt.f32, **{a: dict(self.sizes)[a] for a in axes})

    def dot(self, a, b, axis, dtype):
        return rt.f32(tile.dot(a.astype(dtype), b.astype(dtype), axis))

    @rt.function
    def steps(self, start, stop):
        cut = self.region if known_whole(start, stop) else self.region.since(k=start).until(k=stop)
        for step in cut:
            yield InKernel(step, self.sizes)


def known_whole(start, stop):
    return start is WHOLE[0] and stop is WHOLE[1]


WHOLE = 0, 1 << 20


def bounded(x):
    """Small whole numbers, whose sums and products are exact in any order."""
    return rt.minimum(rt.maximum(x.astype(rt.f32), -11), 11)


@rt.function
def folded(v):
    return 3 - v if v > 0 else v + 1


@rt.function
def halvings(v):
    count = 0
    while abs(v) >= 1:
        v, count = v / 2, count + 1
    return rt.f32(count)


@rt.function
def farther(a, b):
    return a if abs(a) > abs(b) or (abs(a) == abs(b) and a > b) else b


@rt.function
def looped(a, b, count):
    a, b = a - b, b - a
    for _ in range(count):
        a, b = bounded(b * 2 - a), a
    return a


@rt.function
def branched(a, b, count):
    a = a - b
    if count > 1:
        a = a * 2 - b.astype(rt.f32)
    return a


def is_tile(x):
    return isinstance(x, Named | tile.Tile)


@rt.function
def one_more(draw, pool, region, given):
    """A tile or a number that is made from some of the pool."""
    a, b, c = (draw.choice(pool[-3:] if draw.random() < 0.6 else pool) for _ in range(3))
    a, b = (x.transpose(*sorted(x.axes)) for x in (a, b))
    axis = draw.choice([name for name in a.axes if name != "m"] or [None])
    shared = [name for name in a.axes if name != "m" and name in b.axes]
    kind, count = draw.randrange(-2, 20), given["count"]
    if len({*a.axes, *b.axes, *c.axes}) == 3 and kind < 8:
        b = c = a * 2 - 1
    if kind < 0:
        near, far = (region.indices(draw.choice(a.axes)) for _ in range(2))
        seen = near <= far * draw.randint(0, 2) + draw.choice([-20, 0, 5, 60])
        return rt.where(seen, a, 3) if kind == -1 else rt.where(seen, -2, a)
    if kind < 4:
        return [operator.add, operator.sub, operator.mul, rt.maximum][kind](a, b)
    if kind == 4:
        return rt.where(a > b, c, a - 1)
    if kind in (5, 6):
        return (looped if kind == 5 else branched)(a, b, count).astype(rt.f32)
    if kind == 7:
        return a.map(draw.choice([folded, halvings]))
    if kind == 8:
        return a - (region.indices(draw.choice(a.axes)) % 5).astype(rt.f32)
    if kind == 9 and a.axes in (("m", "n"), ("m",), ("n",)):
        return region.load(given["x"], "m", "n", mask=a > 0)
    if kind == 10 and len(a.axes) == 1 and a.axes != ("n",):
        return region.load(given["table"], a.astype(rt.i32) % TABLE_ROWS, "n")
    if kind == 10:
        return region.load(given["table"][:, 0], a.astype(rt.i32) % TABLE_ROWS)
    if axis is None:
        return a * a
    if kind < 14:
        how = draw.choice(["sum", "max", "min", "argmax", "argmin", "cumsum"])
        return getattr(a, how)(axis)
    if kind == 14:
        return a.reduce(farther, axis, draw.choice([None, 0]))
    if kind == 15:
        cut = draw.choice([slice(None, None, 2), slice(0, 3), 0])
        part = a[tuple([cut if name == axis else slice(None) for name in a.axes])]
        return part if cut == 0 else part.sum(axis)
    if not shared:
        b = next(x for x in reversed(pool) if axis in x.axes)
    return region.dot(a, b, draw.choice(shared or [axis]), given["dtype"])


@rt.function
def grown(seed, pool, region, given):
    draw, pool = random.Random(seed), [*pool]
    for _ in rt.unroll(range(draw.randint(1, 5))):
        new = one_more(draw, pool, region, given)
        pool.append(bounded(new if is_tile(new) else pool[-1] - rt.f32(new)))
    return pool


def without_k(x):
    return x.sum("k") if "k" in x.axes and len(x.axes) > 1 else x


@rt.function
def program(seed, region, given, start, stop):
    x = region.load(given["x"], "m", "n")
    before = grown(seed, [region.load(given["row"], "n"), x], region, given)
    total, top = region.full(0.0, "mn"), region.full(-9.0, "m")
    for step in region.steps(start, stop):
        lhs, rhs = step.load(given["a"], "m", "k"), step.load(given["b"], "k", "n")
        pool = grown(seed + 1, [*before[-2:], rhs, lhs], step, given)
        last = without_k(pool[-1])
        if "k" in last.axes:
            last = step.dot(last, rhs, "k", given["dtype"])
        total = total + (step.dot(lhs, rhs, "k", given["dtype"]) - last)
        top = rt.maximum(top, lhs.max("k"))
    after = grown(seed + 2, [before[-1], bounded(x - top), bounded(total % 7 - x)], region, given)
    # In place, where one unit may read what another writes.
    region.store(given["x"], ("m", "n"), after[-1] - x, mask=x != 1 if seed % 3 == 0 else None)
    region.store(given["out"], ("m", "n"), total - region.load(given["x"], "m", "n"))
    rows = region.indices("m") % TABLE_ROWS
    region.store(given["sums"], (rows, "n"), after[-2] - x, combine="add")


@dataclass(frozen=True)
class Case:
    p: Partitioning
    depth: int  # of the region that the program runs at
    sizes: tuple  # of its tiles


def random_case(draw, plane_dim, small):
    choices = draw.choice(LEAF_SIZES[: 2 if small else None])
    leaf = {axis: draw.choice(choices) for axis in "mnk"}
    levels, sizes = Levels.leaf(**leaf), dict(leaf)
    scope = draw.choice(["cube", "cube", "cube", "plane", "group", "launch", "unit"])

    def cut(call, most):
        axis, count = draw.choice("mmnk"), draw.randint(1, most)
        sizes[axis] *= count
        return call(**{axis: count})

    if scope != "unit" and draw.random() < 0.3:
        levels = cut(levels.units, 2)
    if scope == "cube" and draw.random() < 0.6:
        grouped = draw.random() < 0.3
        levels = cut(
            lambda **n: levels.plane_groups(4, **n) if grouped else levels.planes(**n),
            2 + (not grouped),
        )
    levels = levels.walk_every("k")
    if scope == "launch":
        levels = levels.launch_planes("m", planes=2)
    else:
        outer = {
            "cube": lambda: levels,
            "plane": lambda: levels.planes(m=3),
            "group": lambda: levels.plane_groups(2, m=2),
            "unit": lambda: levels.units(m=min(3, plane_dim)),
        }
        levels = outer[scope]().cubes("m")

    def extent(size, most):
        return size * draw.randint(1, most) if draw.random() < 0.4 else draw.randint(1, size * most)

    space = Space(m=extent(sizes["m"], 4), n=extent(sizes["n"], 1), k=extent(sizes["k"], 3))
    p = Partitioning(space, levels).dynamic(*(axis for axis in "mnk" if draw.random() < 0.4))
    return Case(p, 1 + (scope in ("plane", "group", "unit")), tuple(sizes.items()))


@rt.function
def regions(region, depth):
    if depth:
        for inner in region:
            yield from regions(inner, depth - 1)
    else:
        yield region


NAMES = "x row a b table out sums".split()


def check(seed, device, small=False):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    properties = rt.device(device).properties
    # A software driver takes minutes to compile a shader that holds large tiles in few units.
    case = random_case(draw, properties.plane_dim, small or device.startswith("wgpu"))
    m, n, k = case.p.space.values()
    shapes = (m, n), (n,), (m, k), (k, n), (TABLE_ROWS, n), (m, n), (TABLE_ROWS, n)
    arrays = [numbers.integers(-5, 6, shape).astype("f4") for shape in shapes]
    turned = [draw.random() < 0.25 for _ in arrays]
    dtype = draw.choice([t for t in (rt.f32, rt.f16, rt.i8) if t in properties.dtypes])
    count, bounded_walk = draw.randint(1, 3), draw.random() < 0.3
    walk = (draw.randint(0, k - 1) // 2, draw.randint(k // 2 + 1, k + 2)) if bounded_walk else WHOLE

    @rt.kernel
    def kernel(p, x, row, a, b, table, out, sums, count, start, stop):
        tensors = x, row, a, b, table, out, sums
        given = {name: t.T if on else t for name, t, on in zip(NAMES, tensors, turned, strict=True)}
        given = given | {"count": count, "dtype": dtype}
        ends = (start, stop) if bounded_walk else WHOLE
        for region in regions(p, case.depth):
            program(seed, InKernel(region, case.sizes), given, *ends)

    copies = [(x.T if on else x).copy() for x, on in zip(arrays, turned, strict=True)]
    on_device = [rt.asarray(x, device=device) for x in copies]
    kernel[case.p](*on_device, count, *walk)

    given = dict(zip(NAMES, arrays, strict=True)) | {"count": count, "dtype": dtype}
    whole = {"m": slice(0, m), "n": slice(0, n), "k": slice(0, k)}
    program(seed, OnHost(whole, dict(case.sizes)["k"]), given, *walk)
    for name, result, on in zip(NAMES, on_device, turned, strict=True):
        got = result.numpy().T if on else result.numpy()
        np.testing.assert_array_equal(got, given[name], f"{name} of seed {seed}, under {case}")


def main(device, first, last):
    if device not in DEVICES:
        return f"the device is one of {DEVICES}"
    pipeline.VERIFY, failures = True, 0
    for seed in range(int(first), int(last)):
        outcome, began = "ok", time.process_time()
        try:
            check(seed, device)
        except rt.InvalidConfig as error:
            outcome = f"does not fit: {str(error).splitlines()[0]}"
        except Exception as error:
            outcome = f"FAILED with {type(error).__name__}: {str(error)[:400]}"
            failures += 1
        print(f"{seed} ({time.process_time() - began:.1f} s) {outcome}", flush=True)
    return failures > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
