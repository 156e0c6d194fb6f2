"""The simulations' inputs. Each loss is the squared distance of the result from a target."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


class GradientCase(NamedTuple):
    """A contender has a function of this `name`, which takes the sources and then the others."""

    name: str
    sources: tuple[Floats, ...]  # whose gradients are wanted
    others: tuple[NDArray[np.generic] | int, ...]
    needed_bytes: int  # one copy of each value that a run makes and its backward pass needs


def wave(side: int, steps: int) -> GradientCase:
    random = np.random.default_rng(0)
    speed = random.uniform(0.8, 1.2, (side, side)).astype(np.float32)
    start, seen = random.standard_normal((2, side, side), np.float32)
    return GradientCase("wave", (speed,), (start, seen, steps), steps * start.nbytes)


def springs(side: int, steps: int) -> GradientCase:
    """A crumpled cloth, whose points have springs to the right, down and across."""
    random = np.random.default_rng(0)
    ids = np.arange(side * side, dtype=np.int32).reshape(side, side)
    pairs = (ids[:, :-1], ids[:, 1:]), (ids[:-1], ids[1:]), (ids[:-1, :-1], ids[1:, 1:])
    ends = np.concatenate([np.stack([a.ravel(), b.ravel()], axis=1) for a, b in pairs])
    flat = np.stack([ids.ravel() // side, ids.ravel() % side, 0 * ids.ravel()], axis=1)
    rest = np.linalg.norm(flat[ends[:, 0]] - flat[ends[:, 1]], axis=1).astype(np.float32)
    place, target = (flat + random.normal(0, 0.1, (2, *flat.shape))).astype(np.float32)
    stiffness = random.uniform(50, 100, len(ends)).astype(np.float32)
    velocity = random.standard_normal(flat.shape, np.float32)
    others = place, ends, rest, target, steps
    return GradientCase("springs", (stiffness, velocity), others, steps * place.nbytes)


def scan(batch: int, length: int, channels: int) -> GradientCase:
    """Mamba's selective scan, with 16 states for each channel."""
    random = np.random.default_rng(0)
    x, target = random.standard_normal((2, batch, length, channels), np.float32)
    delta = random.uniform(0.01, 0.1, x.shape).astype(np.float32)
    a = -random.uniform(0.5, 4, (channels, 16)).astype(np.float32)
    b, c = random.standard_normal((2, batch, length, 16), np.float32)
    return GradientCase("scan", (x, delta, a, b, c), (target,), x.nbytes)


CASES: dict[str, Callable[[], GradientCase]] = {
    "wave 512^2 x 100": lambda: wave(512, 100),
    "wave 1024^2 x 100": lambda: wave(1024, 100),
    "springs 256^2 x 40": lambda: springs(256, 40),
    "scan 4 x 1024 x 512": lambda: scan(4, 1024, 512),
}
