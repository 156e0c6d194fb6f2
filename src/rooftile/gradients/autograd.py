"""Records a launch in torch's graph, as an in-place op on the tensors that it writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from rooftile.gradients import saved_tensors
from rooftile.gradients.calls import (
    ARRAYS,
    GRADIENT_DTYPES,
    CallPlan,
    GradientError,
    RecordedCall,
    mapped,
)
from rooftile.gradients.kernel_calls import KernelCall
from rooftile.gradients.nodes import GradientPart, LaunchNode, TensorSlot, node_of
from rooftile.language.launch.kernel import Launcher
from rooftile.runtime import tensors
from rooftile.runtime.operands import Pinned

_ORDINARY_VIEW = torch._C._autograd.CreationMeta.DEFAULT


class Autograd:
    def launch(self, launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        call = _bound(launcher, args, kwargs)
        if 0 in call.grid:
            _record_empty(call)
            return
        if odd := [id(x) for place in call.odd if _needs_gradient(x := call.owners.get(place))]:
            dense = mapped((args, kwargs), lambda x: _dense(x) if id(x) in odd else x)
            call = _bound(launcher, *dense)
        record(call)

    def op(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from rooftile.gradients import op_calls

        def dense(x: Any) -> Any:
            if _needs_gradient(x) and x.layout is torch.strided and not x.is_contiguous():
                return _dense(x) if torch._debug_has_internal_overlap(x) else x
            return x

        return op_calls.differentiate(op, args, kwargs, record, dense)


def _bound(launcher: Launcher, args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    torch._C._set_grad_enabled(False)
    try:
        return KernelCall(launcher, args, kwargs)
    finally:
        torch._C._set_grad_enabled(True)


def _needs_gradient(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def record(call: RecordedCall) -> None:
    """Run a call, and add its node if a tensor that it writes will depend on one that needs it."""
    values, owners = call.values, call.owners
    if torch._C._are_functorch_transforms_active():
        raise GradientError(
            f"{call.name} has no gradient under a transform of torch.func: use a backward pass, or "
            "torch.autograd.grad"
        )
    if call.floats.isdisjoint(call.stores):
        _run(call, values, call.stores, range(len(values)))
        return
    active = frozenset([place for place, x in owners.items() if _needs_gradient(x)])
    for place in active.intersection(call.stores):
        _check_written(call, place)
    plan = call.plan(active)
    way, views, then = plan.way_back, plan.views(values), None
    if way.outputs:
        for place in way.outputs:
            if plan.wholes[place] not in active:
                _check_written(call, plan.wholes[place])
        node = LaunchNode(plan, _slots_for(call, plan, views))
        given = [owners[x.place]._base if x.is_base else owners[x.place] for x in node.slots]
        then = partial(node.apply, given, _save(node, call, views))
    _run(call, views, way.writes, plan.wholes, then)


def _record_empty(call: KernelCall) -> None:
    """With no units, as for an empty batch, its inputs' gradients are zeros and not missing."""
    read = [x for at, x in call.owners.items() if at not in call.stores and _needs_gradient(x)]
    written = [at for at in call.floats.intersection(call.stores) if read]
    for place in written:
        _check_written(call, place)

    def subtract_nothing() -> None:
        nothing = sum(x[None][:0].sum().real for x in read)
        for place in written:
            call.owners[place].sub_(nothing)

    if written:
        _run(call, call.values, written, range(len(call.values)), subtract_nothing)


def _check_written(call: RecordedCall, place: int) -> None:
    tensor, name = call.owners.get(place), call.names[place]
    if not isinstance(tensor, torch.Tensor):
        problem = (
            "is no torch tensor, so the gradient would stop there. Pass a tensor, or to do without "
            "gradients, call under torch.no_grad()"
        )
    elif tensor.is_inference():
        problem = "was made under torch.inference_mode(), and can have no gradient. Pass a clone"
    elif (base := tensor._base) is not None and not _is_ordinary_view(tensor):
        problem = (
            "is a view that torch lets no op write: one from unbind, split, iteration or no_grad, "
            "or of a leaf. Take it by indexing, with gradients on"
        )
    elif (root := _root_of(tensor)).requires_grad and root.is_leaf:
        what = "a leaf" if base is None else "a view of a leaf"
        problem = f"is {what} that requires grad. Pass a clone, or call under torch.no_grad()"
    else:
        return
    raise GradientError(f"{call.name} writes to {name}, which {problem}")


def _is_ordinary_view(view: torch.Tensor) -> bool:
    """Whether its gradient is just a part of its base's."""
    assert view._base is not None
    is_ordinary = torch._C._autograd._get_creation_meta(view) == _ORDINARY_VIEW
    return bool(is_ordinary and view.requires_grad == view._base.requires_grad)


def _slots_for(call: RecordedCall, plan: CallPlan, views: list[Any]) -> list[TensorSlot]:
    """Like calls share them, unless views or repeated tensors tie some arguments together."""
    way, owners = plan.way_back, call.owners
    if way.slices or way.same or len(set(map(id, owners.values()))) < len(owners):
        return _new_slots(call, plan, views)
    for place in way.outputs:
        if owners[place]._base is not None:
            return _new_slots(call, plan, views)
    if (slots := plan.notes.get(TensorSlot)) is None:
        slots = plan.notes[TensorSlot] = _new_slots(call, plan, views)
    return slots


def _new_slots(call: RecordedCall, plan: CallPlan, views: list[Any]) -> list[TensorSlot]:
    """A written view is given as its base, whose gradient the node then changes in place.

    Torch would copy all of that for each view, and allows only one such view in a node.
    """
    way, owners = plan.way_back, call.owners
    slots: dict[Hashable, TensorSlot] = {}  # by the id of the tensor
    for place in dict.fromkeys((*way.outputs, *way.inputs)):
        is_output, whole = place in way.outputs, plan.wholes[place]
        root = tensor = owners[whole]
        if not isinstance(view := views[place], ARRAYS):
            slots["number", place] = TensorSlot(tensor, place, False, False)
            continue
        if (base := tensor._base) is not None:
            is_shared = id(base) in slots and slots[id(base)].is_written
            root = base if is_output or (is_shared and _is_ordinary_view(tensor)) else tensor
        if (slot := slots.get(id(root))) is None:
            slot = slots[id(root)] = TensorSlot(root, whole, root is not tensor, is_output)
        slot.parts[place] = None
        if root is not tensor or place != whole:
            offset = _offset(tensor) - _offset(root)
            if place != whole:
                _, axis, index = way.slices[place]
                offset += index * views[whole].strides[axis]
            scale = GRADIENT_DTYPES[view.dtype].itemsize // view.dtype.itemsize
            strides = tuple([stride * scale for stride in view.strides])
            slot.parts[place] = GradientPart(view.shape, strides, offset * scale)
        slot.is_updated |= is_output and place in plan.loaded
        slot.is_covered = len(slot.parts) == 1 and view.nbytes == root.nbytes
    for slot in slots.values():
        slot.finish(way)
    for pair in way.same.items():
        first, second = (owners.get(plan.wholes[place]) for place in pair)
        if _root_of(first) is not _root_of(second):
            raise GradientError(
                f"{call.name} writes to {' or '.join(plan.names[place] for place in pair)}, which "
                "share memory but not their gradient. Pass a clone"
            )
    return list(slots.values())


def _root_of(x: Any) -> Any:
    return x if (base := getattr(x, "_base", None)) is None else base


def _offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset() * tensor.element_size())


def _tensor_of(owner: object) -> torch.Tensor | None:
    """Whose memory it is."""
    if isinstance(owner, Pinned):
        return owner._lender[0].tensor if owner._lender else None
    return owner if isinstance(owner, torch.Tensor) else None


def _save(node: LaunchNode, call: RecordedCall, views: list[Any]) -> list[torch.Tensor]:
    """Gives those that must pass through the user's saved-tensor hooks."""
    way, wholes, packed = node.plan.way_back, node.plan.wholes, []
    has_hooks = saved_tensors.has_hooks()
    for place in way.reads:
        owner, view = call.owners.get(wholes[place]), views[place]
        if has_hooks and isinstance(owner, torch.Tensor):
            part, root = owner.detach(), _root_of(owner)
            part = part.select(*way.slices[place][1:]) if place in way.slices else part
            if root.requires_grad and root.is_leaf:  # which nothing may write while it does
                node.leaves[place] = part, part._version
            else:
                part = saved_tensors.shared_clone(part, view)
            node.packed[place] = saved_tensors.ArrayLayout(view.shape, view.strides, view.dtype)
            packed.append(part)
        else:
            tensor = _tensor_of(owner)
            node.saved[place] = saved_tensors.save(view, tensor, call.device, _is_a_sum(tensor))
    return packed


def _is_a_sum(tensor: torch.Tensor | None) -> bool:
    """Whether a launch has just updated it. Then torch's `zero_` is likely to come next."""
    if tensor is None or tensor._base is not None or (node := node_of(tensor.grad_fn)) is None:
        return False
    return node.slots[int(tensor.output_nr)].is_updated


def _run(
    call: RecordedCall,
    views: list[Any],
    writes: Collection[int],
    wholes: Sequence[int],
    then: Callable[[], None] | None = None,
) -> None:
    """Only what is saved of the places in `writes` is copied first, and not all of their arrays."""
    written, watchers = [], []
    for place in writes:
        if (tensor := _tensor_of(call.owners.get(wholes[place]))) is not None:
            written.append(tensor)
            if watcher := tensors.watcher_of(tensor.untyped_storage()):
                watcher.about_to_write(views[place])
                watchers.append(watcher)
    try:
        call.run()
        if then:
            then()
    finally:
        torch._C._increment_version(written)
        for watcher in watchers:
            watcher.counted()
