"""The table of what each op does. A handler turns an op into a step, once for each program.

Pure steps compute for every unit, active or not, since nothing traps and no other unit looks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from rooftile.backends.sim import barriers, planes, primitives
from rooftile.backends.sim.batch import ELEMENT, along, first, quote
from rooftile.backends.sim.groups import Group, Step, Wait
from rooftile.errors import KernelError
from rooftile.ir import numerics
from rooftile.ir.messages import Message
from rooftile.ir.nodes import Op
from rooftile.ir.numerics import Values
from rooftile.ir.ops import OPS

Handler = Callable[[Op], Step]


def _computing(op: Op, function: Callable[..., Values]) -> Step:
    operands = itemgetter(*op.args)

    def unary(group: Group) -> None:
        group.values[op] = function(operands(group.values))

    def general(group: Group) -> None:
        group.values[op] = function(*operands(group.values))

    return unary if len(op.args) == 1 else general


def _elementwise(function: Callable[..., Values]) -> Handler:
    return lambda op: _computing(op, function)


def _pure(function: Callable[..., Values]) -> Handler:
    """For a function of the op and its operands."""
    return lambda op: _computing(op, partial(function, op))


def _effect(function: Callable[[Op, Group], Wait | None]) -> Handler:
    return lambda op: partial(function, op)


def _cooperative(function: Callable[..., Values]) -> Handler:
    """For a function of the op, the mask of active lanes, and the operands."""

    def step(op: Op, group: Group) -> None:
        lanes = np.broadcast_to(group.active, (*group.active.shape[:2], group.batch.lanes, 1))
        group.values[op] = function(op, lanes, *[group.values[arg] for arg in op.args])

    return _effect(step)


def _widen(x: Values, width: int) -> Values:
    return x if x.shape[ELEMENT] == width else np.broadcast_to(x, (*x.shape[:ELEMENT], width))


def _concatenate(parts: tuple[Values, ...], width: int) -> Values:
    return np.concatenate([_widen(x, width) for x in np.broadcast_arrays(*parts)], axis=ELEMENT)


def _extract(op: Op, x: Values) -> Values:
    return x if x.shape[ELEMENT] == 1 else x[..., op.attr : op.attr + 1]


def _permute(op: Op, a: Values, b: Values) -> Values:
    return _concatenate((a, b), op.args[0].type.width)[..., list(op.attr)]


def _regroup(op: Op, x: Values) -> Values:
    return np.ascontiguousarray(_widen(x, op.args[0].type.width)).view(op.dtype.dtype)


def _reduce(op: Op, x: Values) -> Values:
    return planes.reduce(op.attr, _widen(x, op.args[0].type.width), ELEMENT)


def _get(op: Op, group: Group) -> None:
    # Beside a slot's value stands the mask of the units that have not set it, or None.
    unset = group.values.get((op.attr, "unset"), group.units)
    if unset is not None and (reading := unset & group.active).any():
        (unit,) = first(reading, group.batch.ids)
        where = quote(op) if op.site else f"  in {group.batch.program.name}"
        raise KernelError(f"{group.batch.name_unit(unit)} reads an uninitialised variable\n{where}")
    group.values[op] = group.values[op.attr]


def _set(op: Op, group: Group) -> None:
    values, slot, value, unset = group.values, op.attr, group.values[op.args[0]], None
    if group.parked:
        if slot in values:
            value = np.where(group.active, value, values[slot])
        if (unset := values.get((slot, "unset"), group.units)) is not None:
            unset = rest if (rest := unset & ~group.active).any() else None
    values[slot], values[slot, "unset"] = value, unset


def _addresses(op: Op, group: Group, width: int, masks: tuple[Op, ...]) -> tuple[Values, Values]:
    """The offset of each element that an access names, and which of them it touches."""
    offsets = group.values[op.args[0]].astype(np.int64, copy=False)
    if width:
        offsets = offsets + group.values[op.args[1]] * along(ELEMENT, np.arange(width))
    return offsets, group.active & group.values[masks[0]] if masks else group.active


def _load(op: Op, group: Group) -> None:
    offsets, mask = _addresses(op, group, op.type.width, op.args[2:])
    value = group.memories[op.attr].load(op, offsets, mask)
    if op.args[2:]:
        value = np.where(group.values[op.args[2]], value, np.zeros((), value.dtype))
    group.values[op] = value


def _store(op: Op, group: Group) -> None:
    offsets, mask = _addresses(op, group, op.args[2].type.width, op.args[3:])
    group.memories[op.attr].store(op, offsets, mask, group.values[op.args[2]])


def _atomic(op: Op, group: Group) -> None:
    offsets, mask = _addresses(op, group, 0, ())
    operands = [group.values[arg] for arg in op.args[1:]]
    group.values[op] = group.memories[op.attr[0]].update(op, offsets, mask, operands)


def _fields(message: Message, group: Group, args: tuple[Op, ...]) -> list[Values]:
    """A pass may have retyped a field, keeping its bits."""
    pairs = zip(args, message.fields, strict=True)
    return [group.values[arg].view(field.dtype.dtype) for arg, field in pairs]


def _check(op: Op, group: Group) -> None:
    holds = group.values[op.args[0]]
    if not holds.all() and (failing := group.active & ~holds).any():
        message = group.batch.program.messages[op.attr]
        raise message.fault(first(failing, *_fields(message, group, op.args[1:])))


def _print(op: Op, group: Group) -> None:
    batch = group.batch
    message = batch.program.messages[op.attr]
    fields = _fields(message, group, op.args)
    active, *columns = np.broadcast_arrays(group.active, batch.ids, *fields)
    rows: Any = zip(*[column[active] for column in columns], strict=True)
    batch.printed += [(unit, message.text(values)) for unit, *values in rows]


HANDLERS: dict[str, Handler] = {
    **{kind: _elementwise(spec.evaluate) for kind, spec in OPS.items() if spec.evaluate},
    "select": _elementwise(np.where),
    "cast": _pure(lambda op, x: numerics.cast(x, op.dtype)),
    "bitcast": _pure(lambda op, x: x.view(op.dtype.dtype)),
    "lookup": _pure(lambda op, index: op.attr.words.take(index, mode="clip")),
    "splat": _elementwise(lambda x: x),
    "pack": _elementwise(lambda *items: _concatenate(items, 1)),
    "extract": _pure(_extract),
    "permute": _pure(_permute),
    "regroup": _pure(_regroup),
    "reduce": _pure(_reduce),
    "get": _effect(_get),
    "set": _effect(_set),
    "load": _effect(_load),
    "store": _effect(_store),
    "prefetch": _effect(lambda op, group: None),
    "atomic": _effect(_atomic),
    "plane_reduce": _cooperative(planes.plane_reduce),
    "plane_scan": _cooperative(planes.plane_scan),
    "plane_ballot": _cooperative(planes.plane_ballot),
    "plane_shuffle": _cooperative(planes.plane_shuffle),
    "sync_plane": _effect(barriers.sync_plane),
    "sync_cube": _effect(barriers.sync_cube),
    "check": _effect(_check),
    "print": _effect(_print),
    **{kind: _effect(action) for kind, action in primitives.ACTIONS.items()},
}
