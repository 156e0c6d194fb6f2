"""Convolution as a product of weights and patches, by the matmul family's kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from rooftile import Const
from rooftile.ops._arguments import device_for, dtype_of, restrided
from rooftile.ops._conv.patches import Patches
from rooftile.ops._conv.window import AnyWindow, Window
from rooftile.ops._matmul import gpu_plans, tuned
from rooftile.ops._matmul.cpu_configs import CpuConfig
from rooftile.ops._matmul.cpu_plans import Ranking
from rooftile.ops._matmul.plan import MatmulProblem, Plan, rounded_sizes
from rooftile.tune import Work, autotune


def flat_stride(x: Any, axes: Sequence[int]) -> int | None:
    """The stride of these axes taken as one, the last fastest. None if they are not even."""
    shape, strides = x.shape, x.strides
    long = [axis for axis in axes if shape[axis] > 1]
    for outer, inner in pairwise(long):
        if strides[outer] != shape[inner] * strides[inner]:
            return None
    stride: int = strides[long[-1]] if long else x.dtype.itemsize
    return stride


def as_matrix(x: Any, window: Window, sizes: Sequence[int], last: bool) -> Any:
    """Where each patch is one pixel, a plain product reads them from `Patches.x`. Or None."""
    if {*window.taps, *window.stride} != {1} or tuple(sizes) != x.shape[3:]:
        return None
    spatial = range(3, len(x.shape))
    if (step := flat_stride(x, (0, *spatial) if last else spatial)) is None:
        return None
    (images, groups, own, *_), (image, group, channel, *_) = x.shape, x.strides
    if last:
        return restrided(x, (groups, images * math.prod(sizes), own), (group, step, channel))
    return restrided(x, (images, groups, own, math.prod(sizes)), (image, group, channel, step))


def _plain_operands(
    x: Any, weights: Any, sizes: Sequence[int], window: Window, last: bool
) -> tuple[Any, Any] | None:
    serial = device_for(x).properties.serial_units
    if (pixels := as_matrix(x, window, sizes, last) if serial else None) is None:
        return None
    return (pixels, weights) if last else (weights, pixels)


def _problem(weights: Any, c: Any, last: bool) -> MatmulProblem:
    sizes = rounded_sizes(c.shape, weights.shape[-2 if last else -1])
    along_k = last or weights.strides[-1] == c.dtype.itemsize
    return MatmulProblem(*sizes, dtype_of(c), along_k, not last, last, device_for(c).properties)


def _packing(problem: MatmulProblem) -> list[CpuConfig]:
    """The patches are always staged, by whole vectors of 32-bit lanes."""
    ranking = Ranking.of(problem)
    in_place = problem.b_along_n and problem.a_along_k and ranking.as_is
    return ranking.blocked(
        "b" if in_place else "ab", ranking.itemsize // 4, gathers=problem.b_along_n
    )


def _configs(
    x: Any, weights: Any, c: Any, sizes: tuple[int, ...], window: Window, channels_last: bool
) -> list[dict[str, tuned.MatmulConfig]]:
    if plain := _plain_operands(x, weights, sizes, window, channels_last):
        problem = tuned.problem_of(*plain, device_for(c).properties)
        return [{"plan": plan} for plan in tuned.plans_for(problem)]
    problem = _problem(weights, c, channels_last)
    if problem.properties.serial_units:
        return [{"plan": config} for config in dict.fromkeys(_packing(problem))]
    return [{"plan": plan} for plan in dict.fromkeys(gpu_plans.plans(problem))]


def _work(x: Any, weights: Any, c: Any, window: Window) -> Work:
    return window.work(x, math.prod(weights.shape[-3:]), c, x.shape[2])


@autotune(
    _configs,
    name="ops.conv.implicit",
    work=_work,
    writes=("c",),
    ranked=True,
    sum_order=tuned.sum_order,
)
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
    epilogue: Any = None,
    *,
    plan: tuned.MatmulConfig,
) -> None:
    """`weights`, `c` and `bias` have the batch axes of the `Patches` that the rest describe."""
    if plain := _plain_operands(x, weights, sizes, window, channels_last):
        tuned.launch_plain(*plain, c, bias, epilogue, plan)
        return
    assert isinstance(plan, Plan | CpuConfig)
    dense = x.strides[-1] == x.dtype.itemsize
    if channels_last and isinstance(plan, CpuConfig):  # it copies whole runs, whatever the window
        window = AnyWindow(**vars(window))
    patches = Patches(x, rows, sizes, window, channels_last, by_tap, dense)
    multiply_patches(patches, weights, c, bias, epilogue, plan)


def multiply_patches(
    patches: Any, weights: Any, c: Any, bias: Any, epilogue: Any, plan: Plan | CpuConfig
) -> None:
    if patches.channels_last:
        tuned.launch(patches, weights, c, bias, epilogue, plan, weights.shape[-2])
    else:
        tuned.launch(weights, patches, c, bias, epilogue, plan, weights.shape[-1])
