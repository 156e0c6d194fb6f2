"""Traces a function that has a hand-written derivative, from `@function.gradient`."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from enum import Enum
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.gradient.parameters import gradient_type
from rooftile.ir.nodes import Label
from rooftile.ir.types import DType
from rooftile.language.arrays.elements import arranged, at_run_time, gathered
from rooftile.language.arrays.memory import fixed_shape
from rooftile.language.arrays.small import SmallArray, new_array
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.builtins.vectors import vector
from rooftile.language.core.complexes import ComplexValue, parts_of
from rooftile.language.core.rows import MAX_ELEMENTS
from rooftile.language.core.slopes import with_slopes
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, convert, loaded, to_op
from rooftile.language.flow.merging import with_parts
from rooftile.language.rewriting.twins import GRADIENT
from rooftile.language.watching.constants import is_frozen_dataclass

_OWN, _ANY = (SmallArray,), (SmallArray, Tensor)  # which arrays are copied
_WITHOUT_PARTS = Value, int, str, type(None), Enum, DType, np.generic, np.ndarray


def _parts(x: Any) -> list[Any] | None:
    if isinstance(x, tuple | list):
        return list(x)
    if type(x) is dict:
        return list(x.values())
    if isinstance(x, ComplexValue):
        return [x.real, x.imag]
    return [getattr(x, f.name) for f in dataclasses.fields(x)] if is_frozen_dataclass(x) else None


def _joined(like: Any, parts: list[Any]) -> Any:
    if type(like) is dict:
        return dict(zip(like, parts, strict=True))
    return parts if type(like) is list else with_parts(type(like), parts)


def _is_small(x: Any) -> bool:
    shape = fixed_shape(x) if type(x) is Tensor and x.dtype.part.is_float else None
    return type(x) is SmallArray or (shape is not None and 0 < math.prod(shape) <= MAX_ELEMENTS)


def _mapped(x: Any, change: Callable[[Value], Any], arrays: tuple[type, ...] = _ANY) -> Any:
    """A copy in which each run-time float is changed. With no `arrays`, what is mutable stays."""
    if type(x) is Value:
        if x.shape and x.dtype.is_float:
            return vector([change(item) for item in x])
        return change(x) if x.dtype.is_float else x
    if type(x) in arrays and _is_small(x):
        items = gathered(x)
        return new_array(arranged([_mapped(item, change) for item in items.flat], items.shape))
    if (parts := _parts(x)) is None or (isinstance(x, list | dict) and not arrays):
        return x
    changed = [_mapped(part, change, arrays) for part in parts]
    if all(new is old for new, old in zip(changed, parts, strict=True)):
        return x
    return _joined(x, changed)


def _plain(x: Value) -> Value:
    """Without a formula by which it could be computed again from earlier values."""
    return Value(to_op(x), x.weak) if x.beyond else x


def _argument(x: Value) -> Value:
    """A value of its own, so that it is told from the same number got in another way."""
    plain = _plain(x)
    return plain if plain.op.constant is not None else with_slopes(plain, lambda: [(plain, 1.0)])


def _floats(x: Any) -> list[Value]:
    found: list[Value] = []
    _mapped(x, lambda value: found.append(value) or value)  # type: ignore[func-returns-value]
    return found


def _covered(result: Any, name: str) -> Any:
    """The result with each float at run time, so that every one of them gets a gradient."""
    if isinstance(result, complex | np.complexfloating):
        return ComplexValue(_covered(result.real, name), _covered(result.imag, name))
    if isinstance(result, float | np.floating):
        return Value(to_op(result), type(result) is float)
    if isinstance(result, np.ndarray) and result.dtype.kind in "fc":
        return new_array(gathered(result)) if result.size <= MAX_ELEMENTS else result
    if isinstance(result, Tensor | SmallArray):
        is_view = isinstance(result, Tensor) or result._storage.views
        if is_view and result.dtype.part.is_float:
            raise CompileError(
                f"{name} has a gradient of its own, so it cannot return a view of a tensor. "
                "Return its .copy()"
            )
    elif (parts := _parts(result)) is not None:
        return _joined(result, [_covered(part, name) for part in parts])
    elif not isinstance(result, _WITHOUT_PARTS):
        raise CompileError(
            f"{name} has a gradient of its own, so it cannot return a {type(result).__name__}. "
            "Return numbers and small arrays, also in tuples, dicts and structs"
        )
    return result


def _zeroed(seeds: Any) -> Any:
    """With 0 for the gradient of each int and bool."""
    if isinstance(seeds, int | np.integer | np.bool_):
        return 0
    if type(seeds) in (Value, SmallArray, np.ndarray) and seeds.dtype.kind in "biu":
        return seeds * 0
    parts = _parts(seeds)
    return seeds if parts is None else _joined(seeds, [*map(_zeroed, parts)])


def _linked(copy: Any, original: Any) -> None:
    """Refuse a kernel that would tell a result's small arrays from their copies."""
    if type(copy) is SmallArray and copy is not original:
        copy._storage.note("copy", original._storage)
    elif parts := _parts(copy):
        for pair in zip(parts, _parts(original) or (), strict=True):
            _linked(*pair)


def _paired(argument: Any, gradient: Any, name: str) -> Iterator[tuple[Value, Any]]:
    """Each float of an argument, with its gradient."""
    gradient, parts = loaded(gradient), _parts(argument)
    if gradient is None:
        yield from ((value, 0.0) for value in _floats(argument))
    elif type(argument) is Tensor and argument.dtype.part.is_float and at_run_time(gradient):
        raise CompileError(
            f"`{name}` is a tensor, so its gradient must be None. Pass a row with constant bounds, "
            "such as x[i, :3]"
        )
    elif not _floats(argument):
        return
    elif isinstance(argument, ComplexValue):
        yield from zip(parts_of(argument), parts_of(gradient), strict=True)
    elif parts is not None:
        if type(argument) is type(gradient) is dict:
            gradient = [gradient.get(key) for key in {**argument, **gradient}]
        given = list(gradient) if type(gradient) is SmallArray else _parts(gradient)
        if given is None or len(given) != len(parts):
            raise CompileError(f"the gradient of `{name}` must have {len(parts)} parts, as it has")
        for part, own in zip(parts, given, strict=True):
            yield from _paired(part, own, name)
    elif (own := gathered(gradient, argument.shape)).shape != argument.shape:
        raise CompileError(f"the gradient of `{name}` has shape {own.shape}, not {argument.shape}")
    elif argument.shape:
        for item, part in zip(gathered(argument).flat, own.flat, strict=True):
            yield from _paired(item, part, name)
    else:
        yield argument, own[()]


def call_with_gradient(
    function: Callable[..., Any], call: Callable[..., Any], /, *args: Any, **named: Any
) -> Any:
    """`call` runs the `function`. Its gradient is traced too, in a block for the way back."""
    trace = active()
    b, label, site = trace.builder, Label(), trace.site()
    bound = inspect.signature(function).bind(*args, **named)
    bound.apply_defaults()
    bound.arguments.update({n: _mapped(x, _argument, ()) for n, x in bound.arguments.items()})
    before = {name: _mapped(x, _plain) for name, x in bound.arguments.items()}
    returned = call(*bound.args, **bound.kwargs)
    if _floats(before):
        returned = _covered(returned, function.__name__)
        if not _floats(returned):
            raise CompileError(
                f"{function.__name__} returns no float, so its gradient would never be used. "
                "Cast its result, as in rt.f32(v > 0)"
            )
    result = _mapped(returned, _plain, _OWN)

    def numbered(kind: str) -> Callable[[Value], Value]:
        places = itertools.count()

        def change(x: Value) -> Value:
            operands, attr = [x.op] * (kind == "result"), (label, next(places))
            return Value(b.effect(kind, *operands, type=x.op.type, attr=attr, site=site), x.weak)

        return change

    by_hand = b.control("by_hand", attr=label)
    by_hand.site, trace.differentiating = site, None
    with b.inside(by_hand.blocks[0]):
        bound.arguments.update({name: _mapped(x, _plain) for name, x in before.items()})
        seeds = _zeroed(_mapped(result, numbered("seed"), _OWN))
        given = vars(function)[GRADIENT](*bound.args, seeds, **bound.kwargs)
        gradients = [given] if len(before) == 1 else given
        if not isinstance(gradients, tuple | list) or len(gradients) != len(before):
            raise CompileError(
                f"the gradient of {function.__name__} must return a tuple, with a gradient or None "
                f"for each of {', '.join(before)}"
            )
        pairs = [
            (value.op, convert(own, gradient_type(value.dtype)))
            for (name, argument), gradient in zip(before.items(), gradients, strict=True)
            for value, own in _paired(argument, gradient, name)
        ]
        for pair in pairs:
            b.effect("pass_back", *pair)
    trace.differentiating = call_with_gradient
    _linked(marked := _mapped(result, numbered("result"), _OWN), returned)
    return marked
