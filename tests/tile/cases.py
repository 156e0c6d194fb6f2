"""Partitionings of m, n and k that between them use every builder call. Planes have 4 units."""

import os
import random
from dataclasses import replace

import numpy as np
import pytest

import rooftile as rt
from rooftile.tile import Levels, Partitioning, Space
from tests.devices import DEVICES

LEAF = Levels.leaf(m=2, n=3, k=2)
UNITS = LEAF.units(m=2, n=2)
WALKED = UNITS.planes(m=2).walk_every("k")

LEVELS = {
    "cubes": LEAF.walk_every("k").cubes("m", "n"),
    "planes": WALKED.cubes("m", "n"),
    "surplus units": LEAF.units(n=3).walk_every("k").cubes("m", "n"),
    "walks": UNITS.walk(n=2, k=2).walk(m=2).reversed().walk_every("k").cubes("n", "m"),
    "groups": LEAF.plane_groups(2, m=2).walk_every("k").cubes("m", "n"),
    "groups along k": UNITS.plane_groups(2, k=2).walk_every("k").cubes("m", "n"),
    "turns": LEAF.units_in_turns(m=2, n=3).walk_every("k").cubes("m", "n"),
    "units along k": LEAF.units(k=2, n=2).planes(k=2, m=2).walk_every("k").cubes("m", "n"),
    "planes across": UNITS.planes_across(k=3).interleaved().cubes("m", "n"),
    "launch planes": UNITS.walk_every("k").launch_planes("m", "n", planes=3),
    "launch units": LEAF.walk_every("k").launch_units("m", "n", plane_dim=4, planes=2),
    "batches": WALKED.cubes("n").batches("m"),
    "split-K": WALKED.cubes("m", "n").across(k=3),
    "interleaved split-K": WALKED.cubes("m", "n").across(k=2).interleaved("k"),
    "stream-K": WALKED.cubes("m", "n").shared_by(5),
    "persistent": WALKED.cubes("m", "n").shared_by(3).interleaved(),
    "swizzled": WALKED.reversed("k").cubes("n", "m").swizzled(2).reversed("m"),
    "fillers": WALKED.filled_by(2).cubes("m", "n"),
}
SPACE = Space(m=11, n=14, k=9)


def on_devices(names):
    """Each case on the simulator, and every third on each other device. ALL_PLANS=1: all."""
    every = 1 if os.environ.get("ALL_PLANS") else 3
    return pytest.mark.parametrize(
        ("device", "name"),
        [
            (device, name)
            for d, device in enumerate(DEVICES)
            for i, name in enumerate(names)
            if device == "sim" or (i + d) % every == 0
        ],
    )


def run(function, p, *arrays, device="sim", plane_dim=4, checked=True):
    """Launch on copies of the arrays, and give the last of them back."""
    sizes = rt.device(device).properties.plane_dims
    plane_dim = plane_dim if plane_dim in sizes else None
    if p.unit_cube() and plane_dim is None:  # the same levels, in planes that the device has
        plane_dim, (outer, *inner) = sizes[0], p.levels
        levels = replace(p.levels, _stack=tuple(inner))
        p = replace(p, levels=levels.launch_units(*outer.axes, plane_dim=plane_dim, planes=2))
    given = [rt.asarray(x, device=device) if isinstance(x, np.ndarray) else x for x in arrays]
    rt.kernel(plane_dim=plane_dim, checked=checked)(function)[p](*given)
    return given[-1].numpy()


def integers(*shape, seed=0):
    """Floats whose sums and products are exact."""
    return np.random.default_rng(seed).integers(-9, 10, shape).astype("f4")


def random_partitioning(seed):
    """Any stack that the builder takes, over a space that it covers."""
    draw = random.Random(seed)

    def axes():
        return draw.sample("mnk", draw.randint(1, 2))

    def counts():
        return {axis: draw.randint(1, 3) for axis in axes()}

    def maybe(call, chance):
        nonlocal levels
        try:
            changed = call() if draw.random() < chance else levels
        except rt.InvalidConfig:
            return
        levels = changed if changed._units <= 4 and changed._planes <= 12 else levels

    def reorder():
        maybe(lambda: levels.swizzled(2), 0.15)
        maybe(lambda: levels.reversed(axes()[0]), 0.3)
        maybe(lambda: levels.interleaved(), 0.4)

    levels = Levels.leaf(**{axis: draw.choice([1, 2, 3, 4, 8]) for axis in "mnk"})
    inner = [
        lambda: levels.walk(**counts()),
        lambda: levels.walk_every(*axes()),
        lambda: levels.units(**counts()),
        lambda: levels.units_in_turns(**counts()),
        lambda: levels.planes(**counts()),
        lambda: levels.plane_groups(2, **counts()),
        lambda: levels.planes_across(**counts()),
    ]
    for call in draw.choices(inner, [3, 1, 3, 1, 3, 1, 1], k=draw.randint(0, 4)):
        maybe(call, 1)
        reorder()
    maybe(lambda: levels.walk_every("k").filled_by(draw.choice([0, 0, 1])), 0.8)
    reorder()
    rest = [axis for axis in draw.sample("mnk", 3) if levels._reach_of(axis).span]
    maybe(lambda: levels.launch_planes(*rest, planes=3), 0.15)
    maybe(lambda: levels.launch_units(*rest, plane_dim=4, planes=2), 0.15)
    maybe(lambda: levels.cubes(*rest), 1)
    maybe(lambda: levels.across(**counts()), 0.25)
    maybe(lambda: levels.shared_by(draw.randint(1, 7)), 0.3)
    reorder()
    p = Partitioning(Space(**{axis: draw.randint(1, 21) for axis in "mnk"}), levels)
    return p.dynamic(*(axis for axis in "mnk" if draw.random() < 0.3))
