"""Launches a plan, and lets the tuner choose it."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any

from rooftile.ir.types import DType, find_dtype
from rooftile.ops._arguments import device_for, scratch
from rooftile.ops._matmul import cpu_plans, gpu_plans, tensor_plans
from rooftile.ops._matmul.kernels import LONG_PRODUCT, PRODUCT, SUM_PARTIALS
from rooftile.ops._matmul.plan import MatmulProblem, Plan, accumulation_type
from rooftile.ops._matmul.tensor_plans import Fit
from rooftile.ops._quantization import Quantized
from rooftile.runtime.properties import Properties
from rooftile.tile import Partitioning, Space
from rooftile.tune import Work, autotune


def _dtype(x: Any) -> DType:
    dtype = find_dtype(x.dtype)
    assert dtype is not None
    return dtype


def _is_dense(x: Any, axis: int) -> bool:
    if isinstance(x, Quantized):
        return x.transposed == (axis == -2)
    return bool(x.strides[axis] == _dtype(x).itemsize)


def problem_of(a: Any, b: Any, properties: Properties) -> MatmulProblem:
    sizes = math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1], a.shape[-1]
    batches, m, n, k = (1 << max(size - 1, 0).bit_length() for size in sizes)
    along_k = _is_dense(b, -2) and (n == 1 or not _is_dense(b, -1))
    along_n = _is_dense(b, -1) and not along_k
    return MatmulProblem(
        batches, m, n, k, _dtype(a), _is_dense(a, -1), along_n, along_k, properties
    )


@lru_cache(maxsize=1024)
def plans_for(problem: MatmulProblem) -> list[Plan]:
    family = cpu_plans if problem.properties.serial_units else gpu_plans
    return list(dict.fromkeys(family.plans(problem)))


def _configs(a: Any, b: Any, c: Any, bias: Any, epilogue: Any) -> list[dict[str, Plan]]:
    return [{"plan": plan} for plan in plans_for(problem_of(a, b, device_for(a).properties))]


def _work(a: Any, b: Any, c: Any, bias: Any, epilogue: Any) -> Work:
    def distinct_bytes(x: Any) -> int:
        if isinstance(x, Quantized):
            return distinct_bytes(x.values) + distinct_bytes(x.scales)
        return (
            math.prod(n for n, step in zip(x.shape, x.strides, strict=True) if step)
            * _dtype(x).itemsize
        )

    flops = 2 * math.prod(c.shape) * a.shape[-1]
    return Work(flops=flops, bytes=sum(map(distinct_bytes, (a, b, c))), dtype=_dtype(a))


def partitioning_of(plan: Plan, shape: tuple[int, ...], k: int) -> Partitioning:
    *batches, m, n = shape
    space = Space(b=math.prod(batches), m=m, n=n, k=(k + 1) // 2 if plan.paired else k)
    return Partitioning(space, plan.levels)


@autotune(_configs, name="ops.matmul", work=_work, writes=("c",))
def matmul(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, *, plan: Plan) -> None:
    """All operands have the same batch axes, and `bias` has the shape of `c`."""
    launch(a, b, c, bias, epilogue, plan, a.shape[-1])


def _matrix_configs(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, fit: Fit) -> list[Any]:
    problem = problem_of(a, b, device_for(a).properties)
    return [{"plan": plan} for plan in tensor_plans.plans(problem, fit)]


def _matrix_work(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, fit: Fit) -> Work | None:
    """The ceiling of f32 is far below what tf32 reaches, and would end its search at once."""
    return None if fit.kind == "tf32" else _work(a, b, c, bias, epilogue)


@autotune(_matrix_configs, name="ops.matmul.matrix", work=_matrix_work, writes=("c",))
def matrix_matmul(
    a: Any, b: Any, c: Any, bias: Any, epilogue: Any, fit: Fit, *, plan: Plan
) -> None:
    """`matmul` on matrix instructions. All of its candidates have the precision of `fit.kind`."""
    launch(a, b, c, bias, epilogue, plan, a.shape[-1])


def for_call(arguments: tuple[Any, ...], tf32: bool) -> tuple[Any, tuple[Any, ...]]:
    """The tuned function that suits the arguments of `matmul`, and its own."""
    a, b = arguments[:2]
    properties = device_for(a).properties
    if properties.matrix_instructions and not isinstance(b, Quantized):
        if fit := tensor_plans.fit_of(a, b, properties, tf32):
            return matrix_matmul, (*arguments, fit)
    return matmul, arguments


def launch(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, plan: Plan, k: int) -> None:
    """Either operand may also be a struct that gives a tile view when indexed by a batch."""
    shape, one_unit = c.shape, device_for(c).properties.serial_units
    p = partitioning_of(plan, shape, k).all_dynamic()
    long = _dtype(a).is_float and k > plan.run_length(_dtype(c), one_unit)
    product, sharers = (LONG_PRODUCT if long else PRODUCT)[one_unit][p], p.sharers("k")
    if sharers == 1:
        product(a, b, c, bias, None, plan, epilogue)
        return
    parts = sharers, math.prod(shape[:-2]), *shape[-2:]
    partials = scratch(c, parts, accumulation_type(_dtype(a)))
    product(a, b, c, bias, partials, plan, epilogue)
    SUM_PARTIALS[one_unit][p](partials, c, bias, epilogue)
