"""Launches a plan, and lets the tuner choose it."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from rooftile import i8
from rooftile.ops._arguments import Properties, device_for, dtype_of, scratch, streaming
from rooftile.ops._matmul import cpu_plans, gpu_plans, tensor_plans
from rooftile.ops._matmul.cpu_configs import ByStride, CallTraits, CpuConfig
from rooftile.ops._matmul.kernels import (
    APPLY,
    LEAFWISE_PRODUCT,
    PRODUCT,
    SUM_PARTS,
    Epilogue,
    for_tiles,
)
from rooftile.ops._matmul.plan import MatmulProblem, Plan, accumulation_type, rounded_sizes
from rooftile.ops._matmul.tensor_plans import Fit
from rooftile.ops._quantization import Quantized
from rooftile.tile import Levels
from rooftile.tune import Work, autotune

_NARROW_RUNS = 8  # times as long, where the result's own rounding hides the difference
_HIDES_A_PASS = 512  # terms, beside which reading and writing a sum again takes about a hundredth

MatmulConfig = Plan | CpuConfig | ByStride


@dataclass(frozen=True, repr=False)
class InRegisters:
    """Quantised weights go straight to the registers, in the calls whose exact sizes allow it."""

    otherwise: MatmulConfig

    @property
    def sum_order(self) -> Hashable:
        return self

    def __repr__(self) -> str:
        return f"in registers, or else {self.otherwise!r}"


def _is_dense(x: Any, axis: int) -> bool:
    if isinstance(x, Quantized):
        return x.transposed == (axis == -2)
    return bool(x.strides[axis] == x.dtype.itemsize)


def problem_of(a: Any, b: Any, properties: Properties) -> MatmulProblem:
    sizes = rounded_sizes((*a.shape[:-1], b.shape[-1]), a.shape[-1])
    along_k = _is_dense(b, -2) and (sizes[2] == 1 or not _is_dense(b, -1))
    along_n = _is_dense(b, -1) and not along_k
    return MatmulProblem(*sizes, dtype_of(a), _is_dense(a, -1), along_n, along_k, properties)


def plans_for(problem: MatmulProblem) -> list[MatmulConfig]:
    family = cpu_plans if problem.properties.serial_units else gpu_plans
    return list(dict.fromkeys(family.plans(problem)))


def _configs(a: Any, b: Any) -> list[dict[str, MatmulConfig | InRegisters]]:
    problem = problem_of(a, b, device_for(a).properties)
    plans = plans_for(problem)
    first = []
    if isinstance(b, Quantized) and b.transposed:
        from rooftile.ops._weights import products  # on demand, since a first call is timed

        if products.are_few(problem.batches * problem.m, problem.properties):
            first = [InRegisters(plans[0])]
    return [{"plan": plan} for plan in (*first, *plans)]


def _work(a: Any, b: Any, c: Any) -> Work:
    moved = streaming(0, a, *((b.values, b.scales) if isinstance(b, Quantized) else (b,)), c)
    return replace(moved, flops=2 * math.prod(c.shape) * a.shape[-1], dtype=dtype_of(a))


def sum_order(config: dict[str, MatmulConfig | InRegisters]) -> Hashable:
    plan = config["plan"]
    return plan if isinstance(plan, Plan) else plan.sum_order


@autotune(_configs, name="ops.matmul", work=_work, writes=("c",), ranked=True, sum_order=sum_order)
def matmul(
    a: Any, b: Any, c: Any, bias: Any, epilogue: Any, *, plan: MatmulConfig | InRegisters
) -> None:
    """All operands have the same batch axes, and `bias` has the shape of `c`."""
    if isinstance(plan, InRegisters):
        from rooftile.ops._weights import products

        if products.suits(a, b, False):
            products.launch(a, b, c, bias, epilogue, False)
            return
        plan = plan.otherwise
    launch_plain(a, b, c, bias, epilogue, plan)


def launch_plain(a: Any, b: Any, c: Any, bias: Any, epilogue: Any, plan: MatmulConfig) -> None:
    if isinstance(plan, ByStride):
        plan = plan.usual if isinstance(b, Quantized) else plan.chosen(b.strides[-2])
    launch(a, b, c, bias, epilogue, plan, a.shape[-1])


def _has_time_for_a_pass(a: Any, c: Any, k: int) -> bool:
    """Over the sums, from a CPU's cache. Then all epilogues share the product's code."""
    properties = device_for(c).properties
    exact = dtype_of(c) is accumulation_type(dtype_of(a)) and _is_dense(c, -1)
    if not (properties.serial_units and exact and k >= _HIDES_A_PASS):
        return False
    return bool(math.prod(c.shape) * c.dtype.itemsize <= properties.cache_bytes[-1] // 2)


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


def launch(
    a: Any, b: Any, c: Any, bias: Any, epilogue: Any, plan: Plan | CpuConfig, k: int
) -> None:
    """Either operand may also be a struct that gives a tile view when indexed by a batch."""
    finish = for_tiles(epilogue)
    apart = finish is not None and _has_time_for_a_pass(a, c, k)
    _launch_product(a, b, c, bias, None if apart else finish, plan, k)
    if apart:
        levels = Levels.leaf(m=8, n=1024).cubes("n", "m").evened().batches("b")
        APPLY[Plan(levels).partitioning(c.shape, 1).all_dynamic()](c, finish)


def _launch_product(
    a: Any, b: Any, c: Any, bias: Any, epilogue: Epilogue | None, plan: Plan | CpuConfig, k: int
) -> None:
    properties, wide = device_for(c).properties, accumulation_type(dtype_of(a))
    serial, counts = properties.serial_units, {}
    if isinstance(plan, CpuConfig):
        terms = 2 if dtype_of(a) is i8 else 1
        call = CallTraits(properties.vector_bytes, wide.itemsize, terms)
        config = plan.for_width(c.shape[-1])
        counts, plan = config.counts(c.shape[-2], c.shape[-1], k), config.plan(call, k)
    p = plan.partitioning(c.shape, k).all_dynamic().with_counts(**counts)
    terms = plan.run * (_NARROW_RUNS if dtype_of(c).is_narrow_float else 1)
    run = terms if wide.is_float and (plan.always_runs or k > terms) else None
    if plan.leafwise:
        LEAFWISE_PRODUCT[p](a, b, c, bias, epilogue, plan)
    elif (sharers := p.sharers("k")) == 1:
        PRODUCT[serial][p](a, b, c, bias, epilogue, plan, run, False)
    else:
        parts = scratch(c, (sharers, *c.shape), wide)
        PRODUCT[serial][p](a, b, parts, None, None, plan, run, True)
        SUM_PARTS[serial][p](parts, c, bias, epilogue)
