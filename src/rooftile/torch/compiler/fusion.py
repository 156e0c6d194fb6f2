"""Passes over a segment's steps: drop the dead ones, and fuse epilogues into products."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import replace

from rooftile import ops
from rooftile.torch.compiler.memory import StridedView, inverse
from rooftile.torch.compiler.sizes import has_no_gaps, order_of, same, steps_alike
from rooftile.torch.compiler.steps import ElementwiseStep, GraphStep, LibraryStep

_MOST_OPERANDS = 6  # of an epilogue, beside the sum


def without_dead(steps: list[GraphStep]) -> list[GraphStep]:
    read, kept = set(), []
    for step in reversed(steps):
        if any(storage.leaves or storage in read for storage in step.writes()):
            read.update(step.reads())
            kept.append(step)
    return kept[::-1]


def with_epilogues(steps: list[GraphStep]) -> list[GraphStep]:
    """A product that one element-wise step reads, and nothing else, takes that step's place."""
    readers = Counter(storage for step in steps for storage in step.reads())
    products: dict[object, LibraryStep] = {}
    found: dict[GraphStep, None] = {}
    for step in steps:
        if isinstance(step, ElementwiseStep):
            views = {view.storage: view for view in step.term.views()}
            for storage in reversed([storage for storage in products if storage in views]):
                if fused := _fused(products[storage], step, views[storage]):
                    del found[products.pop(storage)]
                    step = fused
                    break
        elif isinstance(step, LibraryStep) and step.function in (ops.matmul, ops.conv):
            (storage,) = step.writes()
            if readers[storage] == 1 and not storage.leaves:
                products[storage] = step
        found[step] = None
    return list(found)


def _fused(product: LibraryStep, step: ElementwiseStep, sums: StridedView) -> LibraryStep | None:
    others = [view for view in step.term.views() if view is not sums and view != sums]
    formula, result = step.term.formula([sums, *others]), product.target
    if len(others) > _MOST_OPERANDS or formula.checks or not all(x.storage for x in others):
        return None
    if not (
        sums.storage and step.target.storage and sums.storage.dtype is step.target.storage.dtype
    ):
        return None
    reads_all = sums.offset == 0 and same(math.prod(sums.shape), math.prod(result.shape))
    if not (reads_all and has_no_gaps(sums.shape, sums.strides)):
        return None
    order, own = order_of(sums.strides), order_of(result.strides)

    def as_result(view: StridedView) -> StridedView | None:
        in_memory = view.permuted(order).reshaped(result.permuted(own).shape)
        return in_memory and in_memory.permuted(inverse(own))

    target, *operands = map(as_result, (step.target, *others))
    if not (target and all(operands) and steps_alike(result.shape, target.strides, result.strides)):
        return None
    origins = tuple(dict.fromkeys(product.origins + step.origins))
    kept = [operand for operand in operands if operand]
    return replace(product, origins=origins, target=target, epilogue=formula, operands=kept)
