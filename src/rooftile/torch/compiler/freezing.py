"""Keeps what a segment computes from frozen weights, until torch records a change to one."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from rooftile.torch.compiler.memory import StridedView, TensorMemory
from rooftile.torch.compiler.steps import AllocatingStep, CallFrame, GraphStep

_version, _address = operator.attrgetter("_version"), torch.Tensor.data_ptr


class _Copy:
    def __init__(self, packed: Any) -> None:
        self.packed = packed


class _Prepared(NamedTuple):
    versions: list[int]  # and addresses
    arrays: tuple[Any, ...]
    held: list[object]


# A model's graphs, such as those of a prompt and of one token, share each packed weight.
_copies: weakref.WeakValueDictionary[tuple[Hashable, ...], _Copy] = weakref.WeakValueDictionary()
_everyone: weakref.WeakSet[FrozenPart] = weakref.WeakSet()


def forget_weights() -> None:
    _copies.clear()
    for part in list(_everyone):
        part.prepared.clear()


def _forget_optimised(optimiser: torch.optim.Optimizer, *_: object) -> None:
    stepped = {id(weight) for group in optimiser.param_groups for weight in group["params"]}
    for key in [key for key in _copies if key[0] in stepped]:
        _copies.pop(key, None)
    for part in list(_everyone):
        for ids in [ids for ids in part.prepared if not stepped.isdisjoint(ids)]:
            part.prepared.pop(ids, None)


@cache
def _watch_optimisers() -> None:
    """A fused optimiser writes the weights, and leaves their versions as they were."""
    register_optimizer_step_post_hook(_forget_optimised)


class FrozenPart:
    """`steps` read only `weights`, and the rest of their segment reads `results`."""

    def __init__(
        self, steps: list[GraphStep], weights: list[StridedView], results: list[TensorMemory]
    ) -> None:
        self.steps, self.weights, self.results = steps, weights, results
        # By the weights' ids, since modules of one class share their graphs.
        self.prepared: dict[tuple[int, ...], _Prepared] = {}
        _everyone.add(self)
        _watch_optimisers()

    def arrays(self, like: torch.Tensor, weights: Sequence[torch.Tensor]) -> tuple[Any, ...]:
        key = tuple(map(id, weights))
        try:
            versions = [*map(_version, weights), *map(_address, weights)]
        except RuntimeError:  # an inference tensor counts no changes
            return self._computed(like, weights, None)
        if (found := self.prepared.get(key)) is None or found.versions != versions:
            self.prepared.pop(key, None)
            del found  # before the new copies are made
            # Once a weight is freed, another may come to have its identity and its address.
            prepared = self.prepared
            storages = (weight.untyped_storage() for weight in weights)
            held: list[object] = [
                weakref.ref(x, lambda _: prepared.pop(key, None)) for x in storages
            ]
            found = prepared[key] = _Prepared(versions, self._computed(like, weights, held), held)
        return found.arrays

    def _computed(
        self, like: torch.Tensor, weights: Sequence[torch.Tensor], held: list[object] | None
    ) -> tuple[Any, ...]:
        frame = CallFrame(like, {})
        for view, weight in zip(self.weights, weights, strict=True):
            frame.take(view, weight)
        given = {view.storage: x for view, x in zip(self.weights, weights, strict=True)}
        last_uses = {storage: step for step in self.steps for storage in step.reads()}
        for step in self.steps:
            source = step.inputs[0] if isinstance(step, AllocatingStep) else None
            if held is not None and isinstance(source, StridedView) and source.storage in given:
                weight = given[source.storage]
                key = id(weight), _address(weight), _version(weight), weight.stride(), source[1:]
                if (copy := _copies.get(key)) is None:
                    step.run(frame)
                    copy = _copies[key] = _Copy(frame.arrays[step.writes()[0]])
                frame.arrays[step.writes()[0]] = copy.packed
                held.append(copy)
            else:
                step.run(frame)
            for storage in step.reads():
                if last_uses[storage] is step and storage not in self.results:
                    frame.arrays.pop(storage, None)
        return tuple(frame.arrays[storage] for storage in self.results)
