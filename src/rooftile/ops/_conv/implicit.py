"""Convolution as a product of weights and patches, by the matmul family's kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rooftile.ir.types import find_dtype
from rooftile.language.api import cdiv
from rooftile.ops._arguments import device_for
from rooftile.ops._conv.patches import Patches
from rooftile.ops._matmul import gpu_plans, tuned
from rooftile.ops._matmul.plan import Plan, Problem, accumulation_type
from rooftile.tile import Levels, Reader
from rooftile.tune import Work, autotune

_ROWS = 6  # of a register tile, as in the matmul's plans
_WORTH_A_CORE = 2**17  # multiply-adds


def _depth(patches: Patches, weights: Any) -> int:
    return int(weights.shape[-2 if patches.channels_last else -1])


def problem_of(patches: Patches, weights: Any, c: Any) -> Problem:
    sizes = math.prod(c.shape[:-2]), *c.shape[-2:], _depth(patches, weights)
    batches, m, n, k = (1 << max(size - 1, 0).bit_length() for size in sizes)
    dtype, last = find_dtype(c.dtype), patches.channels_last
    assert dtype is not None
    along_k = last or weights.strides[-1] == dtype.itemsize
    return Problem(batches, m, n, k, dtype, along_k, not last, last, device_for(c).properties)


def plans_for(problem: Problem) -> list[Plan]:
    plans = _packing if problem.properties.serial_units else gpu_plans.plans
    return list(dict.fromkeys(plans(problem)))


def _packing(problem: Problem) -> Iterator[Plan]:
    """The patches are always staged, and a cube is long the other way, to repay the packing."""
    properties, wide = problem.properties, accumulation_type(problem.dtype)
    lanes, on_left = properties.vector_bytes // 4, problem.b_along_k
    vectors = (2 if properties.vector_registers < 32 else 4) * 4 // wide.itemsize
    columns = lanes * max(1, min(vectors, problem.n // lanes))
    as_is = not on_left and problem.a_along_k and problem.dtype is wide
    readers = Reader.IN_PLACE if as_is else Reader.CYCLIC, Reader.CYCLIC
    work = problem.batches * problem.m * problem.n * problem.k
    cores = max(1, min(properties.cores, work // _WORTH_A_CORE))

    def plan(m: int, n: int, depth: int, cubes_a_core: int) -> Plan:
        m, n = min(m, problem.m), max(columns, min(n, problem.n))
        while problem.batches * cdiv(problem.m, m) * cdiv(problem.n, n) < cubes_a_core * cores:
            if n > max(2 * columns, m // 2):
                n //= 2
            elif m > 4 * _ROWS:
                m //= 2
            else:
                break
        depth = max(lanes, min(depth * 4 // wide.itemsize, problem.k))
        levels = Levels.leaf(m=min(_ROWS, problem.m), n=columns, k=4).walk(k=depth // 4)
        levels = levels.walk(n=n // columns).walk(m=cdiv(m, _ROWS))
        return Plan(levels.walk_every("k").cubes("m", "n").batches("b"), readers)

    if on_left:
        shapes = (198, 128, 192, 2), (198, 256, 192, 2), (96, 128, 384, 4), (396, 128, 192, 2)
    else:
        shapes = (512, 64, 576, 2), (512, 64, 576, 1), (512, 128, 288, 4), (256, 32, 1152, 2)
    return (plan(*shape) for shape in shapes)


def _configs(patches: Patches, weights: Any, c: Any) -> list[dict[str, Plan]]:
    return [{"plan": plan} for plan in plans_for(problem_of(patches, weights, c))]


def _work(patches: Patches, weights: Any, c: Any) -> Work:
    return patches.window.work(patches.x, math.prod(weights.shape[-3:]), c, patches.x.shape[2])


@autotune(_configs, work=_work, _writes=("c",))
def implicit_matmul(patches: Patches, weights: Any, c: Any, bias: Any, *, plan: Plan) -> None:
    """`weights`, `c` and `bias` have the batch axes of `patches`."""
    a, b = (patches, weights) if patches.channels_last else (weights, patches)
    tuned.launch(a, b, c, bias, None, plan, _depth(patches, weights))
