"""Records a launch in torch's graph, as an in-place op on the tensors that it writes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from rooftile.gradients import saved_tensors
from rooftile.gradients.calls import (
    ARRAYS,
    GRADIENT_DTYPES,
    GradientError,
    KernelCall,
    RecordedCall,
    WayBack,
    is_float_array,
    mapped,
    needs_dense_copy,
    with_slices,
)
from rooftile.gradients.nodes import GradientPart, LaunchNode, TensorSlot, node_of
from rooftile.runtime import tensors
from rooftile.runtime.operands import Pinned

_ORDINARY_VIEW = torch._C._autograd.CreationMeta.DEFAULT


class Autograd:
    def launch(
        self, bind: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        call = _bound(bind, args, kwargs)
        if 0 in call.grid:
            return
        values = call.values
        odd = {
            id(x)
            for place, x in call.owners.items()
            if _needs_gradient(x) and place not in call.stores and _is_odd(x, values[place])
        }
        if odd:
            dense = mapped((args, kwargs), lambda x: _dense(x) if id(x) in odd else x)
            call = _bound(bind, *dense)
        record(call)

    def op(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        from rooftile.gradients import op_calls

        def dense(x: Any) -> Any:
            if _needs_gradient(x) and x.layout is torch.strided and not x.is_contiguous():
                return _dense(x) if torch._debug_has_internal_overlap(x) else x
            return x

        return op_calls.differentiate(op, args, kwargs, record, dense)


def _bound(bind: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> KernelCall:
    torch._C._set_grad_enabled(False)
    try:
        return KernelCall(bind(args, kwargs))
    finally:
        torch._C._set_grad_enabled(True)


def _needs_gradient(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _is_odd(tensor: torch.Tensor, value: Any) -> bool:
    return isinstance(value, ARRAYS) and needs_dense_copy(value)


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
    active = frozenset([place for place, x in owners.items() if _needs_gradient(x)])
    if not any(is_float_array(values[place]) for place in call.stores):
        return _run(call, values, {place: place for place in call.stores})
    for place in active.intersection(call.stores):
        _check_written(call, place)
    way = call.backward(active)
    views = with_slices(values, way.slices) if way.slices else values
    wholes = [*range(len(values)), *[whole for whole, _, _ in way.slices.values()]]
    writes = {place: wholes[place] for place in way.writes}
    if not way.outputs:
        return _run(call, views, writes)
    node, roots = _node_for(call, way, views, wholes)
    packed = _save(node, call, views, wholes)
    _run(call, views, writes, lambda: node.apply(roots, packed))
    return None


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
    elif (root := tensor if base is None else base).requires_grad and root.is_leaf:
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


def _node_for(
    call: RecordedCall, way: WayBack, views: list[Any], wholes: list[int]
) -> tuple[LaunchNode, list[torch.Tensor]]:
    """A written view is given as its base, whose gradient the node then changes in place.

    Torch would copy all of that for each view, and allows only one such view in a node.
    """
    node, roots, owners = LaunchNode(call.name, call.device, way), list[torch.Tensor](), call.owners
    slots: dict[int, TensorSlot] = {}  # by the id of the root
    for place in (*way.outputs, *way.inputs):
        if place in node.parts:
            continue
        is_output, whole = place in way.outputs, wholes[place]
        if is_output and not _needs_gradient(owners.get(whole)):
            _check_written(call, whole)
        root = tensor = owners[whole]
        if not isinstance(view := views[place], ARRAYS):
            node.numbers[place] = len(roots)
            node.slots.append(TensorSlot(tensor, False))
            roots.append(tensor)
            continue
        if (base := tensor._base) is not None:
            is_shared = id(base) in slots and slots[id(base)].is_written
            root = base if is_output or (is_shared and _is_ordinary_view(tensor)) else tensor
        if (slot := slots.get(id(root))) is None:
            slot = slots[id(root)] = TensorSlot(root, is_output)
            node.slots.append(slot)
            roots.append(root)
        slot.places.append(place)
        slot.is_updated |= is_output and whole in call.loads
        if root is tensor and place == whole:
            node.parts[place] = None
        else:
            offset = _offset(tensor) - _offset(root)
            if place != whole:
                _, axis, index = way.slices[place]
                offset += index * views[whole].strides[axis]
            scale = GRADIENT_DTYPES[view.dtype].itemsize // view.dtype.itemsize
            strides = tuple([stride * scale for stride in view.strides])
            node.parts[place] = GradientPart(view.shape, strides, offset * scale)
        slot.is_covered = len(slot.places) == 1 and view.nbytes == root.nbytes
    for first, second in way.same.items():
        ends = [owners.get(wholes[place]) for place in (first, second)]
        bases = [x if getattr(x, "_base", None) is None else x._base for x in ends]  # type: ignore[union-attr]
        if bases[0] is not bases[1]:
            names = " or ".join(call.names[wholes[place]] for place in (first, second))
            raise GradientError(
                f"{call.name} writes to {names}, which share memory but not their gradient. Pass "
                "a clone"
            )
    return node, roots


def _offset(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset() * tensor.element_size())


def _tensor_of(owner: object) -> torch.Tensor | None:
    """Whose memory it is."""
    if isinstance(owner, Pinned):
        return owner._lender[0].tensor if owner._lender else None
    return owner if isinstance(owner, torch.Tensor) else None


def _save(
    node: LaunchNode, call: RecordedCall, views: list[Any], wholes: list[int]
) -> list[torch.Tensor]:
    """Gives those that must pass through the user's saved-tensor hooks."""
    way, packed = node.way_back, []
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
    for place in way.reads:
        owner, view = call.owners.get(wholes[place]), views[place]
        if has_hooks and isinstance(owner, torch.Tensor):
            part = owner.detach()
            part = part.select(*way.slices[place][1:]) if place in way.slices else part
            root = owner if owner._base is None else owner._base
            if root.requires_grad and root.is_leaf:  # which nothing may write while it does
                node.leaves.append((part, part._version, call.names[wholes[place]]))
            else:
                part = saved_tensors.shared_clone(part, view)
            node.packed[place] = saved_tensors.ArrayLayout(view.shape, view.strides, view.dtype)
            packed.append(part)
        else:
            tensor = _tensor_of(owner)
            saved = saved_tensors.save(view, tensor, call.device, at_once=_is_a_sum(tensor))
            node.saved[place] = saved, call.names[wholes[place]]
    return packed


def _is_a_sum(tensor: torch.Tensor | None) -> bool:
    """Whether a launch has just updated it. Then torch's `zero_` is likely to come next."""
    if tensor is None or tensor._base is not None or (node := node_of(tensor.grad_fn)) is None:
        return False
    return node.slots[int(tensor.output_nr)].is_updated


def _run(
    call: RecordedCall,
    views: list[Any],
    writes: dict[int, int],
    then: Callable[[], None] | None = None,
) -> None:
    """`writes` are places, each with that of its whole array. Only they are saved first."""
    written, watchers = [], []
    for place, whole in writes.items():
        if (tensor := _tensor_of(call.owners.get(whole))) is not None:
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
