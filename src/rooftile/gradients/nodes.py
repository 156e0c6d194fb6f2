"""A launch's node in torch's graph, and its backward pass."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rooftile.gradients.calls import CallPlan, GradientError, WayBack, in_parts
from rooftile.gradients.saved_tensors import ArrayLayout, SavedArray, laid_out
from rooftile.runtime import mirrors, tensors
from rooftile.runtime.device import Operand
from rooftile.runtime.operands import allocate, as_strided, to_operand

_MOST_READERS = 4096

Gradients = list[torch.Tensor | None]
Reader = tuple[weakref.ref[Any], int]  # a node of torch's, and one of its slots


class GradientPart(NamedTuple):
    """Where a place's gradient lies in that of its tensor, in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class TensorSlot:
    """One of a node's tensors. The written ones come first, and are its outputs too."""

    def __init__(self, tensor: torch.Tensor, place: int, is_base: bool, is_written: bool) -> None:
        self.place, self.is_base = place, is_base  # of the argument that it is, or is the base of
        self.shape, self.strides, self.device = tensor.shape, tensor.stride(), tensor.device
        self.dtype = torch.float32 if tensor.element_size() < 4 else tensor.dtype
        self.is_written, self.is_on_host = is_written, tensor.is_cpu
        self.gets_gradient = tensor.requires_grad  # whether its old contents do
        self.parts: dict[int, GradientPart | None] = {}  # by place. None: the whole tensor
        self.is_covered = False  # whether it has one place, which is all of it
        self.is_updated = False  # whether the launch both reads and writes it
        self.is_replaced = False  # whether nothing is left of its old contents
        self.is_modified = False  # whether the backward pass writes to the gradient that it gets
        self.zeroed: list[int] = []  # places that are replaced, in a tensor that is not
        self._view: Callable[[torch.Tensor], Operand] | None = None

    def finish(self, way: WayBack) -> None:
        """Once it has all its parts."""
        replaced = [place for place in self.parts if place in way.replaced]
        self.is_replaced = self.is_covered and bool(replaced)
        self.gets_gradient &= not self.is_replaced
        self.zeroed = replaced if self.gets_gradient else []
        self.is_modified = bool(self.zeroed) or any(
            place in way.changes or place not in way.outputs for place in self.parts
        )

    def blank(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def fits(self, gradient: torch.Tensor) -> bool:
        return (
            gradient.dtype is self.dtype
            and gradient.stride() == self.strides
            and not (gradient.is_conj() or gradient.is_neg() or gradient._is_zerotensor())
        )

    def view(self, gradient: torch.Tensor) -> Operand:
        """Of a gradient that fits."""
        if self._view:
            return self._view(gradient)
        whole = in_parts(to_operand(gradient, "a gradient"))
        if isinstance(whole, np.ndarray) and whole.size:
            self._view = tensors.viewer(whole.shape, whole.strides, whole.dtype)
        return whole


class LaunchNode:
    __slots__ = (
        *("earlier", "edges", "handed", "is_hooked", "leaves", "packed", "passes", "plan"),
        *("saved", "slots"),
    )

    def __init__(self, plan: CallPlan, slots: list[TensorSlot]) -> None:
        """A slot with no parts is a 0-d tensor that was passed as a number."""
        self.plan, self.slots = plan, slots
        self.saved: dict[int, SavedArray] = {}
        self.packed: dict[int, ArrayLayout] = {}  # those that saved-tensor hooks have instead
        self.leaves: dict[int, tuple[torch.Tensor, int]] = {}  # among them, with their versions
        self.earlier: dict[int, Reader] = {}  # for a slot, a node that may have read it too
        self.handed: dict[tuple[int, int], torch.Tensor] = {}  # by the pass and the slot
        self.edges: tuple[object, ...] = ()  # its `next_functions`, from then until it runs
        self.passes: set[int] = set()  # that it has run in
        self.is_hooked = False

    def apply(self, given: list[torch.Tensor], packed: list[torch.Tensor]) -> None:
        for slot, tensor in zip(self.slots, given, strict=True):
            if slot.is_replaced and tensor.requires_grad and not tensor.retains_grad:
                tensor.detach_()  # or a buffer would keep the graph of every earlier use
        if RooftileLaunch.holders_of_one is None:
            _count_holders_of_one()
        _apply(*given, self, packed)

    def backward(
        self, ctx: Any, given: Sequence[torch.Tensor | None], owned: list[bool]
    ) -> Gradients:
        """`owned` says which of the outputs' gradients nobody else holds."""
        self.passes.add(this_pass := torch._C._current_graph_task_id())
        sums: Gradients = [None] * len(self.slots)
        for key in [key for key in self.handed if key[0] == this_pass]:
            sums[key[1]] = self.handed.pop(key)
        edges, self.edges, shared = self.edges, (), set[int]()
        if any(x is not None for x in given):
            if torch.is_grad_enabled():
                raise GradientError(
                    f"the gradient of {self.plan.name} has no gradient of its own: leave out "
                    "create_graph=True"
                )
            shared = self._run(self._contents(ctx.saved_tensors), given, owned, sums)
        if not torch._C._autograd._get_current_graph_task_keep_graph():
            self.saved, self.leaves = {}, {}
        for at, reader in () if self.is_hooked else self.earlier.items():
            if (total := sums[at]) is not None and at not in shared:
                edges = edges or ctx.next_functions
                if _hand_over(total, edges[at], reader, this_pass):
                    sums[at] = None
        return sums

    def _contents(self, unpacked: tuple[torch.Tensor, ...]) -> dict[int, Operand]:
        contents = {}
        for place, saved in self.saved.items():
            if (view := saved.contents()) is None:
                raise self._lost(place)
            contents[place] = view
        if unpacked:
            for place, (leaf, version) in self.leaves.items():
                if leaf._version != version:
                    raise self._lost(place)
            for (place, layout), tensor in zip(self.packed.items(), unpacked, strict=True):
                contents[place] = laid_out(tensor, layout, self.plan.device)
        return contents

    def _lost(self, place: int) -> GradientError:
        return GradientError(
            f"the gradient of {self.plan.name} needs what {self.plan.names[place]} held, but that "
            "has been modified by an inplace operation of torch's. Give the launch a clone, or "
            "make the change with a kernel"
        )

    def _run(
        self,
        contents: dict[int, Operand],
        given: Sequence[torch.Tensor | None],
        owned: list[bool],
        sums: Gradients,
    ) -> set[int]:
        """Add each slot's gradient to `sums`. Gives the slots whose sums someone else holds."""
        way, device = self.plan.way_back, self.plan.device
        gradients, blank, shared = dict[int, Operand](), list[int](), set[int]()
        passed_on: list[tuple[int, torch.Tensor]] = []
        for at, slot in enumerate(self.slots):
            if not slot.parts:
                gradients[slot.place] = allocate(device, (), way.number_dtype(slot.place))
                blank.append(slot.place)
                continue
            if slot.is_written:
                if (gradient := given[at]) is None:
                    gradient = slot.blank().zero_()
                elif not ((owned[at] or _is_plain(gradient)) and slot.fits(gradient)):
                    gradient = _copy_into(slot.blank(), gradient)
                elif not owned[at] and slot.is_modified:
                    gradient = slot.blank().copy_(gradient)
                elif not owned[at]:
                    shared.add(at)
                if slot.gets_gradient:
                    passed_on.append((at, gradient))
            elif (gradient := sums[at]) is None:
                gradient = sums[at] = slot.blank()
                if slot.is_covered:
                    blank += slot.parts
                else:
                    gradient.zero_()
            elif not slot.fits(gradient):
                gradient = sums[at] = slot.blank().copy_(gradient)
            whole = slot.view(gradient)
            for place, part in slot.parts.items():
                gradients[place] = whole if part is None else as_strided(whole, *part)
        way.run(contents, gradients, blank)
        for at, gradient in passed_on:
            for place in self.slots[at].zeroed:
                mirrors.zero(gradients[place], device)
            if (handed := sums[at]) is not None:
                gradient = handed.add_(gradient)
                shared.discard(at)
            sums[at] = gradient
        for at, slot in enumerate(self.slots):
            if not slot.parts:
                number = device._read(gradients[slot.place]).item()
                sums[at] = torch.tensor(number, dtype=slot.dtype, device=slot.device)
        return shared


def _copy_into(blank: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout is not torch.strided:
        gradient = gradient.to_dense()
    elif not torch._C._has_storage(gradient) and not gradient._is_zerotensor():
        raise GradientError("a launch's backward pass takes no batch of gradients, as from vmap")
    return blank.copy_(gradient)


# By the id of a tensor, the last node to read it. The id may since have passed to another tensor.
_readers: dict[int, Reader] = {}


def _hand_over(gradient: torch.Tensor, edge: object, reader: Reader, this_pass: int) -> bool:
    """Give a gradient to a node that will add its own part in place, and so save two passes."""
    other: Any = reader[0]()
    if other is None or (node := other.node).is_hooked or this_pass in node.passes:
        return False
    if (key := (this_pass, reader[1])) in node.handed:
        return False
    if not torch._C._will_engine_execute_node(other):
        return False
    node.edges = edges = node.edges or other.next_functions
    if edges[reader[1]] != edge:
        return False
    node.handed[key] = gradient
    return True


def node_of(grad_fn: object) -> LaunchNode | None:
    return grad_fn.node if type(grad_fn) is RooftileLaunch._backward_cls else None  # type: ignore[attr-defined]


def _holders(gradient: torch.Tensor) -> tuple[int, int, int] | None:
    """Counts that go up with each hook, node or caller that holds a gradient or a view of it."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # as in torch 2.7 for a CPU
        return None
    storage = gradient.untyped_storage()
    if not storage.resizable():  # the memory is another library's
        return None
    users = torch._C._storage_Use_Count(storage._cdata)
    return gradient._use_count(), sys.getrefcount(gradient), users


class RooftileLaunch(torch.autograd.Function):  # type: ignore[misc]
    """It only notes a launch that has run. With no node, it measures `holders_of_one`."""

    holders_of_one: tuple[int, ...] | None = None  # of a gradient that is ours alone

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, ...]:
        *given, node, packed = inputs
        ctx.node = node
        ctx.set_materialize_grads(False)
        if node is None:
            return (given[0].clone(),)
        if packed:
            ctx.save_for_backward(*packed)
        if len(_readers) > _MOST_READERS:
            _readers.clear()
        written, reader = [], weakref.ref(ctx)
        for at, (slot, tensor) in enumerate(zip(node.slots, given, strict=True)):
            if slot.gets_gradient and slot.parts and slot.is_on_host:  # a GPU's streams may differ
                if earlier := _readers.get(id(tensor)):
                    node.earlier[at] = earlier
                _readers[id(tensor)] = reader, at
            if slot.is_written:
                written.append(tensor)
        ctx.mark_dirty(*written)
        return tuple(written)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        holders = [_holders(x) if _is_plain(x) else None for x in given]
        if ctx.node is None:
            RooftileLaunch.holders_of_one = holders[0] or ()
            return None, None, None
        owned = [x is not None and x == RooftileLaunch.holders_of_one for x in holders]
        return *ctx.node.backward(ctx, given, owned), None, None


def _is_plain(gradient: torch.Tensor | None) -> bool:
    return type(gradient) is torch.Tensor and torch._C._has_storage(gradient)


# Less the wrapper that serves torch.func, whose transforms have been refused by then.
_apply = super(torch.autograd.Function, RooftileLaunch).apply


def _register_hook(ctx: Any, hook: Any) -> Any:
    """A hook on a node must see that node's own gradients."""
    ctx.node.is_hooked = True
    return super(RooftileLaunch._backward_cls, ctx).register_hook(hook)


RooftileLaunch._backward_cls.register_hook = _register_hook


def _count_holders_of_one() -> None:
    source, seed = torch.ones(2, device="cpu", requires_grad=True), torch.ones(2, device="cpu")
    (-RooftileLaunch.apply(source, None, None)[0]).backward(seed)
