"""Launches a plan, and lets the tuner choose it."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from rooftile.ops._arguments import Properties, device_for, dtype_of, scratch, streaming
from rooftile.ops._matmul import cpu_plans, gpu_plans, tensor_plans
from rooftile.ops._matmul.kernels import PRODUCT, SHORT_PRODUCT, SUM_PARTS
from rooftile.ops._matmul.plan import MatmulProblem, Plan, accumulation_type, rounded_sizes
from rooftile.ops._matmul.tensor_plans import Fit
from rooftile.ops._quantization import Quantized
from rooftile.tune import Work, autotune

_NARROW_RUNS = 8  # times as long, where the result's own rounding hides the difference


def _is_dense(x: Any, axis: int) -> bool:
    if isinstance(x, Quantized):
        return x.transposed == (axis == -2)
    return bool(x.strides[axis] == x.dtype.itemsize)


def problem_of(a: Any, b: Any, properties: Properties) -> MatmulProblem:
    sizes = rounded_sizes((*a.shape[:-1], b.shape[-1]), a.shape[-1])
    along_k = _is_dense(b, -2) and (sizes[2] == 1 or not _is_dense(b, -1))
    along_n = _is_dense(b, -1) and not along_k
    return MatmulProblem(*sizes, dtype_of(a), _is_dense(a, -1), along_n, along_k, properties)


def plans_for(problem: MatmulProblem) -> list[Plan]:
    family = cpu_plans if problem.properties.serial_units else gpu_plans
    return list(dict.fromkeys(family.plans(problem)))


def _configs(a: Any, b: Any) -> list[dict[str, Plan]]:
    return [{"plan": plan} for plan in plans_for(problem_of(a, b, device_for(a).properties))]


def _work(a: Any, b: Any, c: Any) -> Work:
    moved = streaming(0, a, *((b.values, b.scales) if isinstance(b, Quantized) else (b,)), c)
    return replace(moved, flops=2 * math.prod(c.shape) * a.shape[-1], dtype=dtype_of(a))


@autotune(_configs, name="ops.matmul", work=_work, writes=("c",), ranked=True)
def matmul(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, *, plan: Plan) -> None:
    """All operands have the same batch axes, and `bias` has the shape of `c`."""
    launch(a, b, c, bias, epilogue, plan, a.shape[-1])


def _matrix_configs(a: Any, b: Any, fit: Fit) -> list[dict[str, Plan]]:
    problem = problem_of(a, b, device_for(a).properties)
    return [{"plan": plan} for plan in tensor_plans.plans(problem, fit)]


def _matrix_work(a: Any, b: Any, c: Any, fit: Fit) -> Work | None:
    """The ceiling of f32 is far below what tf32 reaches, and would end its search at once."""
    return None if fit.kind == "tf32" else _work(a, b, c)


@autotune(_matrix_configs, name="ops.matmul.matrix", work=_matrix_work, writes=("c",), ranked=True)
def matrix_matmul(
    a: Any, b: Any, c: Any, bias: Any, epilogue: Any, fit: Fit, *, plan: Plan
) -> None:
    """`matmul` on matrix instructions. All of its candidates have the precision of `fit.kind`."""
    launch(a, b, c, bias, epilogue, plan, a.shape[-1])


def multiply(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, tf32: bool) -> None:
    """By the tuned function that suits the operands and their device."""
    plain = not isinstance(b, Quantized)
    if plain and (fit := tensor_plans.fit_of(a, b, device_for(a).properties, tf32)):
        matrix_matmul(a, b, c, bias, epilogue, fit)
    else:
        matmul(a, b, c, bias, epilogue)


def launch(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, plan: Plan, k: int) -> None:
    """Either operand may also be a struct that gives a tile view when indexed by a batch."""
    serial, wide = device_for(c).properties.serial_units, accumulation_type(dtype_of(a))
    p = plan.partitioning(c.shape, k).all_dynamic()
    terms = plan.run * (_NARROW_RUNS if dtype_of(c).is_narrow_float else 1)
    run = terms if wide.is_float and k > terms else None  # a short sum needs no total
    if 0 < k <= plan.short:
        SHORT_PRODUCT[p](a, b, c, bias, epilogue, plan)
    elif (sharers := p.sharers("k")) == 1:
        PRODUCT[serial][p](a, b, c, bias, epilogue, plan, run, False)
    else:
        parts = scratch(c, (sharers, *c.shape), wide)
        PRODUCT[serial][p](a, b, parts, None, None, plan, run, True)
        SUM_PARTS[serial][p](parts, c, bias, epilogue)
