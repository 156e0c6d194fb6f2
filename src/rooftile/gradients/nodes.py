"""A launch's node in torch's graph, and its backward pass."""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

import torch

from rooftile.gradients.calls import GradientError, WayBack, in_parts
from rooftile.gradients.saved_tensors import ArrayLayout, SavedArray, laid_out
from rooftile.runtime import mirrors
from rooftile.runtime.device import Device, Operand
from rooftile.runtime.operands import allocate, as_strided, to_operand

_MOST_READERS = 4096

Gradients = list[torch.Tensor | None]


class GradientPart(NamedTuple):
    """Where a place's gradient lies in that of its tensor, in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class TensorSlot:
    """One of a node's tensors. The written ones come first, and are its outputs too."""

    __slots__ = (
        *("device", "dtype", "earlier", "had_gradient", "is_covered", "is_updated", "is_written"),
        *("places", "shape", "strides"),
    )

    def __init__(self, tensor: torch.Tensor, is_written: bool) -> None:
        self.shape, self.strides, self.device = tensor.shape, tensor.stride(), tensor.device
        self.dtype = torch.float32 if tensor.element_size() < 4 else tensor.dtype
        self.is_written, self.had_gradient = is_written, tensor.requires_grad
        self.places: list[int] = []
        self.is_covered = False  # whether it has one place, which is all of it
        self.is_updated = False  # whether the launch both reads and writes it
        self.earlier: tuple[weakref.ref[Any], int] | None = None  # a node that may have read it

    def blank(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fits(self, gradient: torch.Tensor) -> bool:
        return (
            type(gradient) is torch.Tensor
            and gradient.layout is torch.strided
            and (gradient.stride(), gradient.dtype) == (self.strides, self.dtype)
            and not (gradient.is_conj() or gradient.is_neg() or gradient._is_zerotensor())
        )


class LaunchNode:
    def __init__(self, name: str, device: Device, way_back: WayBack) -> None:
        self.name, self.device, self.way_back = name, device, way_back
        self.slots: list[TensorSlot] = []
        self.parts: dict[int, GradientPart | None] = {}  # None: the whole tensor
        self.numbers: dict[int, int] = {}  # the slot of each 0-d tensor that was a number
        self.saved: dict[int, tuple[SavedArray, str]] = {}
        self.packed: dict[int, ArrayLayout] = {}  # those that saved-tensor hooks have instead
        self.leaves: list[tuple[torch.Tensor, int, str]] = []  # among them, with their versions
        self.handed: dict[tuple[int, int], torch.Tensor] = {}  # by the pass and the slot
        self.passes: set[int] = set()  # that it has run in
        self.is_hooked = False

    def apply(self, tensors: list[torch.Tensor], packed: list[torch.Tensor]) -> None:
        for slot, tensor in zip(self.slots, tensors, strict=True):
            is_replaced = slot.is_covered and slot.places[0] in self.way_back.replaced
            if is_replaced and slot.had_gradient and not tensor.retains_grad:
                tensor.detach_()  # or a buffer would keep the graph of every earlier use
            slot.had_gradient &= not is_replaced
        if RooftileLaunch.holders_of_one is None:
            _count_holders_of_one()
        RooftileLaunch.apply(*tensors, self, packed)

    def backward(
        self, ctx: Any, given: tuple[torch.Tensor | None, ...], owned: list[bool]
    ) -> Gradients:
        self.passes.add(this_pass := torch._C._current_graph_task_id())
        sums = [self.handed.pop((this_pass, at), None) for at in range(len(self.slots))]
        if any(x is not None for x in given):
            if torch.is_grad_enabled():
                raise GradientError(
                    f"the gradient of {self.name} has no gradient of its own: leave out "
                    "create_graph=True"
                )
            owned = self._run(self._contents(ctx.saved_tensors), given, owned, sums)
        else:
            owned = [True] * len(sums)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.saved, self.leaves = {}, []
        for at, slot in enumerate(self.slots):
            if slot.earlier and owned[at] and (total := sums[at]) is not None:
                if not self.is_hooked and _hand_over(ctx, at, slot.earlier, total, this_pass):
                    sums[at] = None
        return sums

    def _contents(self, unpacked: tuple[torch.Tensor, ...]) -> dict[int, Operand]:
        contents = {}
        for place, (saved, name) in self.saved.items():
            if (view := saved.contents()) is None:
                raise self._lost(name)
            contents[place] = view
        for leaf, version, name in self.leaves:
            if leaf._version != version:
                raise self._lost(name)
        for (place, layout), tensor in zip(self.packed.items(), unpacked, strict=True):
            contents[place] = laid_out(tensor, layout, self.device)
        return contents

    def _lost(self, name: str) -> GradientError:
        return GradientError(
            f"the gradient of {self.name} needs what {name} held, but that has been modified by an "
            "inplace operation of torch's. Give the launch a clone, or change it with a kernel"
        )

    def _run(
        self,
        contents: dict[int, Operand],
        given: tuple[torch.Tensor | None, ...],
        owned: list[bool],
        sums: Gradients,
    ) -> list[bool]:
        """Add each slot's gradient to `sums`. Gives which of those no one else holds."""
        way, gradients, blank = self.way_back, dict[int, Operand](), list[int]()
        replaced, found, is_own = [], list[torch.Tensor | None](), []
        for at, slot in enumerate(self.slots):
            gradient, places, is_ours = None, slot.places, True
            if slot.is_written:
                if (gradient := given[at]) is None:
                    gradient = slot.blank().zero_()
                elif slot.fits(gradient) and (owned[at] or not self._modifies(slot)):
                    is_ours = owned[at]
                else:
                    gradient = slot.blank().copy_(gradient)
                if slot.had_gradient:
                    replaced += [place for place in places if place in way.replaced]
            elif (gradient := sums[at]) is not None and slot.fits(gradient):
                sums[at] = None
            elif slot.is_covered:
                gradient = slot.blank()
                blank += places
            elif places:
                gradient = slot.blank().zero_()
            if places:
                whole = in_parts(to_operand(gradient, "a gradient"))
                for place in places:
                    part = self.parts[place]
                    gradients[place] = whole if part is None else as_strided(whole, *part)
            found.append(gradient if slot.had_gradient else None)
            is_own.append(is_ours)
        for place in self.numbers:
            gradients[place] = allocate(self.device, (), way.number_dtype(place))
        way.run(contents, gradients, [*blank, *self.numbers])
        for place in replaced:
            mirrors.zero(gradients[place], self.device)
        for place, at in self.numbers.items():
            number, slot = self.device._read(gradients[place]).item(), self.slots[at]
            found[at] = torch.tensor(number, dtype=slot.dtype, device=slot.device)
        for at, gradient in enumerate(found):
            if (earlier := sums[at]) is None:
                sums[at] = gradient
            else:
                is_own[at] = True
                if gradient is not None:
                    earlier += gradient
        return is_own

    def _modifies(self, slot: TensorSlot) -> bool:
        way = self.way_back
        return any(
            place in way.changes
            or place not in way.outputs
            or (slot.had_gradient and place in way.replaced)
            for place in slot.places
        )


# By the id of a tensor, the last node to read it and its slot there. It may be of another tensor.
_readers: dict[int, tuple[weakref.ref[Any], int]] = {}


def _hand_over(
    ctx: Any, at: int, earlier: tuple[weakref.ref[Any], int], gradient: torch.Tensor, this_pass: int
) -> bool:
    """Give a gradient to a node that will add its own part in place, and so save two passes."""
    other: Any = earlier[0]()
    slot = earlier[1]
    if (node := node_of(other)) is None or node.is_hooked or this_pass in node.passes:
        return False
    if (this_pass, slot) in node.handed or other.next_functions[slot] != ctx.next_functions[at]:
        return False
    if not torch._C._will_engine_execute_node(other):
        return False
    node.handed[this_pass, slot] = gradient
    return True


def node_of(grad_fn: object) -> LaunchNode | None:
    return grad_fn.node if type(grad_fn) is RooftileLaunch._backward_cls else None  # type: ignore[attr-defined]


def _holders(gradient: torch.Tensor) -> tuple[int, int, int]:
    """Counts that go up with each hook, node or caller that holds a gradient or a view of it."""
    storage = gradient.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata) if storage.resizable() else -1
    return gradient._use_count(), sys.getrefcount(gradient), users


class RooftileLaunch(torch.autograd.Function):  # type: ignore[misc]
    """It only notes a launch that has run. With no node, it measures `holders_of_one`."""

    holders_of_one: tuple[int, int, int] | None = None  # of a gradient that is ours alone

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        *tensors, node, packed = inputs
        ctx.node = node
        ctx.set_materialize_grads(False)
        if node is None:
            return (tensors[0].clone(),)
        if packed:
            ctx.save_for_backward(*packed)
        if len(_readers) > _MOST_READERS:
            _readers.clear()
        written, reader = [], weakref.ref(ctx)
        for at, (slot, tensor) in enumerate(zip(node.slots, tensors, strict=True)):
            if slot.had_gradient and slot.places and tensor.is_cpu:  # a GPU's streams may differ
                slot.earlier, _readers[id(tensor)] = _readers.get(id(tensor)), (reader, at)
            if slot.is_written:
                written.append(tensor)
        ctx.mark_dirty(*written)
        return tuple(written)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        holders = [_holders(x) if _has_memory(x) else None for x in given]
        if ctx.node is None:
            RooftileLaunch.holders_of_one = holders[0]
            return None, None, None
        owned = [x is not None and x == RooftileLaunch.holders_of_one for x in holders]
        return *ctx.node.backward(ctx, given, owned), None, None


def _has_memory(gradient: torch.Tensor | None) -> bool:
    return type(gradient) is torch.Tensor and torch._C._has_storage(gradient)


def _register_hook(ctx: Any, hook: Any) -> Any:
    """A hook on a node must see that node's own gradients."""
    ctx.node.is_hooked = True
    return super(RooftileLaunch._backward_cls, ctx).register_hook(hook)


RooftileLaunch._backward_cls.register_hook = _register_hook


def _count_holders_of_one() -> None:
    source, seed = torch.ones(2, device="cpu", requires_grad=True), torch.ones(2, device="cpu")
    (-RooftileLaunch.apply(source, None, None)[0]).backward(seed)
