"""Launches a plan, and lets the tuner choose it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.ops import _reductions
from rooftile.ops._arguments import computed_in, scratch, streaming
from rooftile.ops._attention.flash import STEPS_IN_A_RUN, flash, merge
from rooftile.ops._attention.gradient import backward, backward_for_keys, backward_for_queries
from rooftile.ops._attention.plans import (
    NARROW_RUN,
    AttentionProblem,
    Blocks,
    Runs,
    StagedBlocks,
    VectorBlocks,
    blocks_of,
    candidates,
    gradient_candidates,
    value_features,
)
from rooftile.ops._attention.scores import Band
from rooftile.tile import Levels, Partitioning, Space


def _kernels(function: Callable[..., None]) -> dict[bool, Any]:
    """By whether one unit fills a core. Shapes are checked on the host."""
    return {
        serial: rt.kernel(plane_dim=1 if serial else None, checked=False, fast_math=True)(function)
        for serial in (True, False)
    }


FLASH, MERGE, BACKWARD = _kernels(flash), _kernels(merge), _kernels(backward)
FOR_QUERIES, FOR_KEYS = _kernels(backward_for_queries)[False], _kernels(backward_for_keys)[False]


def _configs(k: Any, mask: Any, out: Any, causal: bool | Band) -> list[list[dict[str, Any]]]:
    problem = AttentionProblem.of(k, out, mask)._replace(banded=causal is not False)
    return _tiers(candidates(problem), problem.queries > 1 and problem.rounded().is_small)


def _gradient_configs(k: Any, mask: Any, out: Any) -> list[list[dict[str, Any]]]:
    problem = AttentionProblem.of(k, out, mask)
    *usual, last = gradient_candidates(problem)  # which is for heads so large that no other fits
    return [*_tiers(usual, problem.rounded().is_small), [{"plan": last}]]


def _tiers(plans: Sequence[Blocks | Runs], small: bool) -> list[list[dict[str, Any]]]:
    """A small problem takes the first plan that fits, since a second cannot repay its compile."""
    configs = [{"plan": plan} for plan in dict.fromkeys(plans)]
    return [[config] for config in configs] if small else [configs]


def _band(causal: bool | Band, queries: int) -> Band | None:
    return causal if isinstance(causal, Band) else Band(0, queries) if causal else None


def _seen(queries: int, keys: int, band: Band | None) -> tuple[int, int]:
    """How many scores of a head are not hidden, and how many keys."""
    if band is None:
        return queries * keys, keys
    stops = np.arange(queries) + band.shift + 1
    firsts, stops = np.clip(stops - band.width, 0, keys), np.clip(stops, 0, keys)
    return int((stops - firsts).sum()), int(stops.max(initial=0) - firsts.min(initial=keys))


def _work(q: Any, k: Any, v: Any, mask: Any, out: Any, causal: bool | Band) -> rt.Work:
    """A mask's contents are unknown, and might hide every key: only `out` is certain."""
    queries, keys = q.shape[-2], k.shape[-2]
    dtype = q.dtype if AttentionProblem.of(k, out).has("mma") else computed_in(q.dtype)
    if mask is not None:
        return rt.Work(bytes=streaming(0, out).bytes, dtype=dtype)
    pairs, seen = _seen(queries, keys, _band(causal, queries))
    flops = 2 * math.prod(out.shape[:-2]) * pairs * (q.shape[-1] + v.shape[-1])
    cached = streaming(0, k, v).bytes * max(seen, 0) / max(keys, 1)
    return rt.Work(flops=flops, bytes=streaming(0, q, out).bytes + cached, dtype=dtype)


def _gradient_work(q: Any, k: Any, v: Any, mask: Any, out: Any, causal: bool | Band) -> rt.Work:
    """Three products over the features of keys, and two over those of values."""
    work, d, e = _work(q, k, v, mask, out, causal), q.shape[-1], v.shape[-1]
    return replace(work, flops=work.flops * (3 * d + 2 * e) / max(d + e, 1), bytes=2 * work.bytes)


def _cut(problem: AttentionProblem, levels: Levels, parts: int) -> Partitioning:
    """A walk of the kernel's own cuts one axis, whose length is then nothing to its code."""
    sizes = {"i": problem.queries, "j": problem.keys, "d": problem.d, "e": problem.e}
    return Partitioning(Space(b=problem.heads * parts, **sizes).dynamic("b", "i", "j"), levels)


def _forward(
    given: tuple[Any, ...], totals: Any, scale: float, causal: bool | Band, plan: Blocks | Runs
) -> None:
    q, k, v, _, out = given
    problem = AttentionProblem.of(k, out)
    blocks, serial = blocks_of(plan, problem), problem.properties.serial_units
    narrow = isinstance(plan, Blocks) and problem.has("mma")
    staging = plan.staging(k, v) if isinstance(plan, StagedBlocks) else None
    d, e = problem.features(narrow, staging is not None)
    leaf = {"i": blocks.queries, "d": d, "e": value_features(e)}
    if isinstance(plan, StagedBlocks):
        levels = plan.walk("i", staging, j=plan.keys, **leaf)
    else:
        levels = blocks.levels("i", **leaf).walk_every("j")
    # Under a causal mask late queries take longest, so they go first and the rest fill in.
    levels = levels.cubes("i", "e", "b").reversed("i").flattened()
    levels = levels.evened("i") if isinstance(plan, VectorBlocks) else levels
    parts = None
    if blocks.parts > 1:
        shapes = (problem.queries, problem.e), (2, problem.queries)
        each = problem.heads, blocks.parts
        parts = tuple(scratch(out, (*each, *shape), computed_in(q.dtype)) for shape in shapes)
    given = *given, totals, scale, _band(causal, problem.queries), parts
    short = NARROW_RUN if narrow else 2 * STEPS_IN_A_RUN * blocks.keys
    long = isinstance(plan, Runs) or problem.keys > short
    FLASH[serial][_cut(problem, levels, blocks.parts)](*given, blocks.keys, narrow, long, staging)
    if parts:
        MERGE[serial][_cut(problem, levels, 1)](*given)


@rt.autotune(_configs, name="ops.attention", work=_work, writes=("out",), ranked=True)
def attention(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    out: Any,
    scale: float,
    causal: bool | Band,
    *,
    plan: Blocks | Runs,
) -> None:
    """The last two axes of `mask` are whole. Others may be missing, or divide those of `out`."""
    _forward((q, k, v, mask, out), None, scale, causal, plan)


@rt.autotune(
    _configs, name="ops.attention.totals", work=_work, writes=("out", "totals"), ranked=True
)
def attention_with_totals(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    out: Any,
    totals: Any,
    scale: float,
    causal: bool | Band,
    *,
    plan: Blocks | Runs,
) -> None:
    _forward((q, k, v, mask, out), totals, scale, causal, plan)


@rt.autotune(
    _gradient_configs,
    name="ops.attention.gradient",
    work=_gradient_work,
    writes=("of_q", "of_k", "of_v", "of_scores"),
    ranked=True,
)
def gradients(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    out: Any,
    totals: Any,
    grad: Any,
    of_q: Any,
    of_k: Any,
    of_v: Any,
    of_scores: Any,
    scale: float,
    causal: bool | Band,
    *,
    plan: Blocks,
) -> None:
    problem = AttentionProblem.of(k, out)
    band, narrow = _band(causal, problem.queries), problem.has("mma")
    if isinstance(plan, StagedBlocks):
        given = q, k, v, mask, out, totals, grad
        _in_two_launches(problem, given, of_q, (of_k, of_v, of_scores), scale, band, plan)
        return
    d, e = problem.features(narrow)
    levels = plan.levels("j", j=plan.keys, d=d, e=e).walk_every("i")
    levels = levels.walk_every("j").cubes("b")
    copies = of_q if plan.parts == 1 else scratch(out, (plan.parts, *of_q.shape), of_q.dtype)
    means = scratch(out, (problem.heads * plan.parts, problem.queries), of_q.dtype)
    BACKWARD[problem.properties.serial_units][_cut(problem, levels, plan.parts)](
        *(q, k, v, mask, out, totals, grad, copies, of_k, of_v, of_scores, means),
        *(scale, band, plan.queries, plan.parts, narrow),
    )
    if plan.parts > 1:
        _reductions.sum(copies, 0, out=of_q)


def _in_two_launches(
    problem: AttentionProblem,
    given: tuple[Any, ...],
    of_q: Any,
    others: tuple[Any, ...],
    scale: float,
    band: Band | None,
    plan: StagedBlocks,
) -> None:
    """In the first, a cube holds as many queries as it holds keys in the second."""
    q, k, v, _, out, _, grad = given
    held, step = plan.keys, plan.queries
    notes = scratch(out, (problem.heads, 2, problem.queries), of_q.dtype)

    staging = plan.staging(k, v)
    d, e = problem.features(True, staging is not None)
    levels = plan.walk("i", staging, i=held, j=step, d=d, e=e).cubes("i", "b").reversed("i")
    FOR_QUERIES[_cut(problem, levels.flattened(), 1)](
        *given, of_q, notes, scale, band, step, staging
    )

    staging = plan.staging(q, grad)
    d, e = problem.features(True, staging is not None)
    levels = plan.walk("j", staging, i=step, j=held, d=d, e=e).cubes("j", "b")
    FOR_KEYS[_cut(problem, levels.flattened(), 1)](
        *given, *others, notes, scale, band, step, staging
    )
