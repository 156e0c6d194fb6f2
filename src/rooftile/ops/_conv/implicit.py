"""Convolution as a product of weights and patches, by the matmul family's kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from rooftile import Const, cdiv
from rooftile.ops._arguments import device_for, dtype_of
from rooftile.ops._conv.patches import Patches
from rooftile.ops._conv.window import Window
from rooftile.ops._matmul import cpu_plans, gpu_plans, tuned
from rooftile.ops._matmul.cpu_plans import ROWS, WORTH_A_CORE
from rooftile.ops._matmul.plan import MatmulProblem, Plan, accumulation_type, rounded_sizes
from rooftile.tile import Reader
from rooftile.tune import Work, autotune

_WORTH_PACKING = 128  # rows of a cube, over which each packed element is used
# A cube's m and n, a step's k, and the cubes wanted for each core. Nine taps of a power of two
# channels fill these steps, and 198 rows hold a 14 by 14 image.
_PIXELS_BY_OUTPUTS = (198, 128, 192, 2), (198, 256, 192, 2), (96, 128, 384, 4), (396, 128, 192, 2)
_OUTPUTS_BY_PIXELS = (512, 64, 576, 4), (512, 64, 576, 1), (128, 256, 288, 1), (256, 32, 1152, 2)


def _problem(weights: Any, c: Any, last: bool) -> MatmulProblem:
    sizes = rounded_sizes(c.shape, weights.shape[-2 if last else -1])
    along_k = last or weights.strides[-1] == c.dtype.itemsize
    return MatmulProblem(*sizes, dtype_of(c), along_k, not last, last, device_for(c).properties)


def _packing(problem: MatmulProblem) -> Iterator[Plan]:
    """The patches are always staged, and a cube is long the other way, to repay the packing."""
    properties, wide = problem.properties, accumulation_type(problem.dtype)
    lanes, on_left = properties.vector_bytes // 4, problem.b_along_k
    vectors = (2 if properties.vector_registers < 32 else 4) * 4 // wide.itemsize
    columns = lanes * max(1, min(vectors, problem.n // lanes))
    as_is = not on_left and problem.a_along_k and problem.dtype is wide
    readers = Reader.IN_PLACE if as_is else Reader.CYCLIC, Reader.CYCLIC
    work = problem.batches * problem.m * problem.n * problem.k
    cores = max(1, min(properties.cores, work // WORTH_A_CORE))

    def plan(m: int, n: int, depth: int, cubes_a_core: int) -> Plan:
        m, n = min(m, problem.m), max(columns, min(n, problem.n))
        while (
            cubes := problem.batches * cdiv(problem.m, m) * cdiv(problem.n, n)
        ) < cubes_a_core * cores:
            if n > max(2 * columns, m // 2):
                n //= 2
            elif m > (_WORTH_PACKING if cubes >= cores else 4 * ROWS):
                m //= 2
            else:
                break
        depth = max(lanes, min(depth * 4 // wide.itemsize, problem.k))
        return cpu_plans.blocked((min(ROWS, problem.m), columns), (m, n, depth), readers)

    return (plan(*shape) for shape in (_PIXELS_BY_OUTPUTS if on_left else _OUTPUTS_BY_PIXELS))


def _configs(weights: Any, c: Any, channels_last: bool) -> list[dict[str, Plan]]:
    problem = _problem(weights, c, channels_last)
    family = _packing if problem.properties.serial_units else gpu_plans.plans
    return [{"plan": plan} for plan in dict.fromkeys(family(problem))]


def _work(x: Any, weights: Any, c: Any, window: Window) -> Work:
    return window.work(x, math.prod(weights.shape[-3:]), c, x.shape[2])


@autotune(_configs, name="ops.conv.implicit", work=_work, writes=("c",), ranked=True)
def implicit_matmul(
    x: Any,
    rows: Any,
    weights: Any,
    c: Any,
    bias: Any,
    sizes: tuple[int, ...],
    window: Const[Window],
    channels_last: bool,
    by_tap: bool,
    *,
    plan: Plan,
) -> None:
    """`weights`, `c` and `bias` have the batch axes of the `Patches` that the rest describe."""
    dense = x.strides[-1] == x.dtype.itemsize
    patches = Patches(x, rows, sizes, window, channels_last, by_tap, dense)
    if channels_last:
        tuned.launch(patches, weights, c, bias, None, plan, weights.shape[-2])
    else:
        tuned.launch(weights, patches, c, bias, None, plan, weights.shape[-1])
