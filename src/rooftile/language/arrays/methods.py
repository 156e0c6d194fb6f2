"""Gives small arrays and tensors NumPy's operators and methods, and all values its ufuncs."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, bool_
from rooftile.language.arrays import constants, functions, linear_algebra, memory
from rooftile.language.arrays.elements import (
    Elements,
    Shape,
    broadcast_shape,
    each,
    fitted,
    gathered,
    is_array,
    is_array_like,
    operands_of,
    typed,
)
from rooftile.language.arrays.functions import FUNCTIONS, mapped
from rooftile.language.arrays.reductions import REDUCTIONS
from rooftile.language.arrays.small import SmallArray, new_array
from rooftile.language.builtins import math, stand_ins, ufuncs
from rooftile.language.builtins.operators import UFUNC_NAMES, is_operand
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.complexes import ComplexValue
from rooftile.language.core.trace import active
from rooftile.language.core.values import InSlots, Value, loaded
from rooftile.language.flow.control import choose

Function = Callable[..., Any]
Target = SmallArray | Tensor

_PRODUCTS: dict[str, Function] = {"matmul": linear_algebra.matmul, "vecdot": linear_algebra.vecdot}
_KINDS = "buifc"  # a result may be stored in place in an array of its own kind, or of a later one
_OPERATORS = {ufunc: name for name, ufunc in UFUNC_NAMES.items()}


def _ufunc(name: str, *operands: Any) -> Any:
    if name in _PRODUCTS:
        return _PRODUCTS[name](*operands)
    return mapped(partial(ufuncs.apply, name), *operands)


def _shape(target: Target, like: Shape = ()) -> Shape:
    return memory.shape_of(target, like) if isinstance(target, Tensor) else target.shape


def _known_shape(target: Target) -> Shape:
    return (memory.fixed_shape(target) or ()) if isinstance(target, Tensor) else target.shape


def _assign(target: Target, value: Any) -> None:
    items = gathered(value, _known_shape(target))
    target._write(typed(fitted(items, _shape(target, items.shape)), target.dtype))


def _require_same_kind(result: DType, target: DType) -> None:
    if _KINDS.index(result.kind) > _KINDS.index(target.kind):
        raise CompileError(
            f"the result is {result}, which cannot be stored in place in an array of {target}. "
            "Give the array that type, or write `v = v + w` for `v += w`"
        )


def _update(name: str, target: Target, operand: Any) -> Target:
    """`target += operand`, or its like by the operator's name."""
    if name == "matmul":
        return _store_result(target, linear_algebra.matmul(target, operand))

    def update(old: Any, item: Any) -> Any:
        new = getattr(operator, f"i{name}")(old, item)
        _require_same_kind(new.dtype, target.dtype)
        return new

    [items] = operands_of(operand, like=_known_shape(target))
    if broadcast_shape(shape := _shape(target, items.shape), items.shape) != shape:
        raise CompileError(f"an array of shape {shape} cannot be updated by shape {items.shape}")
    target._write(fitted(items, shape), update)
    return target


def _store_result(target: Target, result: Any) -> Target:
    _require_same_kind(result.dtype, target.dtype)
    _assign(target, result)
    return target


def _array_ufunc(_: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    name, outs = ufunc.__name__, options.pop("out", ())
    if method != "__call__" or options or len(outs) > 1 or not all(map(is_array, outs)):
        raise CompileError(f"in a kernel, call {name} with its operands alone, and cast the result")
    operands = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
    if not outs:
        return _ufunc(name, *operands)
    if isinstance(target := outs[0], np.ndarray):
        constants.refuse_change(target)
    is_first = target is inputs[0] or (
        isinstance(target, Tensor) and memory.same_elements(target, inputs[0])
    )
    if is_first and len(inputs) == 2 and hasattr(operator, f"i{_OPERATORS.get(name)}"):
        return _update(_OPERATORS[name], target, operands[1])
    return _store_result(target, _ufunc(name, *operands))


def _array_function(_: Any, function: Any, types: Any, args: Any, options: Any) -> Any:
    if function in FUNCTIONS:
        return functions.call(function, *args, **options)
    if function in (np.ndim, np.shape, np.size, np.result_type, np.can_cast, np.iscomplexobj):
        return function._implementation(*args, **options)
    known = sorted({f.__name__ for f in FUNCTIONS if not isinstance(f, type)})
    active().refuse(
        f"NumPy's {function.__name__} cannot take a run-time value. Its ufuncs can, and so can "
        f"these: {', '.join(known)}"
    )


def _no_array(*_: Any, **__: Any) -> NoReturn:
    active().refuse(  # NumPy's own functions may catch the error
        "NumPy cannot hold a run-time value here. Use Rooftile's math, a small array from "
        "np.array([...]) in an @rt.function, or rt.local"
    )


def _as_power(array: Target, exponent: Any) -> str | None:
    """The ufunc that NumPy's `**` calls in place of `power`, if there is one."""
    if type(exponent) is float and exponent == 0.5 and array.dtype.kind == "f":
        return "sqrt"
    return "square" if type(exponent) is int and exponent == 2 else None


def _operator(name: str, reflected: bool = False) -> Function:
    def method(array: Target, *others: Any) -> Any:
        operands = (*others, array) if reflected else (array, *others)
        if not array.shape:
            function: Any = divmod if name == "divmod" else getattr(operator, f"__{name}__")
            return function(*(loaded(x) if x is array else x for x in operands))
        if not all(is_operand(x) or is_array_like(x) for x in others):
            return NotImplemented
        if name == "pow" and not reflected and (quick := _as_power(array, *others)):
            return _ufunc(quick, array)
        return _ufunc(UFUNC_NAMES[name], *operands)

    return method


def _in_place(name: str) -> Function:
    """As in NumPy, `total += v` changes even an array with no axes, and rebinds no name."""

    def method(array: Target, other: Any) -> Any:
        if array.shape:
            return _update(name, array, other)
        array[()] = getattr(operator, f"i{name}")(array[()], other)  # type: ignore[index]
        return array

    return method


def _of_element(name: str) -> Function:
    def method(array: Target, *args: Any) -> Any:
        if array.shape:
            raise CompileError(f"{array!r} has axes, and a number is needed. Work on its elements")
        return getattr(array[()], name)(*args)

    return method


def _item(self: Target) -> Any:
    if self.shape and _shape(self) != (1,) * self.ndim:
        raise CompileError(f"{self!r} has several elements, and .item() needs one")
    return self[(0,) * self.ndim].item()


def _part(imaginary: bool) -> property:
    def part(array: Target) -> Any:
        if array.dtype.is_complex:
            return array._part(imaginary)
        return functions.full_like(array, 0) if imaginary else array

    return property(part)


def _as_tuple(given: tuple[Any, ...]) -> Any:
    """The shape or the axes that a method takes either as one tuple, or one by one."""
    return given[0] if len(given) == 1 else given or None


def _transpose(self: Target, *axes: Any) -> Any:
    return FUNCTIONS[np.transpose](self, _as_tuple(axes)) if axes else self.T


def _listed(items: Elements) -> Any:
    return [_listed(items[k, ...]) for k in range(len(items))] if items.ndim else items[()].item()


def _is_mask(index: Any, value: Any) -> bool:
    """As in `v[v < 0] = 0`."""
    return isinstance(index, SmallArray) and index.dtype is bool_ and not is_array_like(value)


def _scatter(tensor: Tensor, index: Any, value: Any) -> None:
    if not _is_mask(index, value):
        raise CompileError(
            f"{tensor!r} cannot be written through an array of indices. Loop over them, as in "
            "`for k in corners: x[k, :3] += v`, or write x[tuple(cell)] for one element"
        )
    chosen = index._read()
    if chosen.shape != _shape(tensor, chosen.shape):
        raise CompileError(f"a mask of shape {chosen.shape} does not fit {tensor!r}")
    number = loaded(value)
    offsets = memory.locate(tensor, chosen.shape).offsets
    for offset, wanted in zip(offsets, chosen.flat, strict=True):
        element = memory.element_at(tensor._buffer, offset, tensor.dtype)
        choose(wanted, partial(element.__setitem__, (), number), lambda: None)


def _set_item(array: SmallArray, index: Any, value: Any) -> None:
    if _is_mask(index, value) and index.shape == array.shape:
        new = typed(gathered(value), array.dtype)
        array._write(each(math.where, index._read(), new, array._read()))
        return
    view, _ = array._indexed(index)
    if not _is_written_back(view, value):
        _assign(view, value)


def _is_written_back(view: SmallArray, value: Any) -> bool:
    """Python ends `m[0] += v` by storing the changed view in itself."""
    if not isinstance(value, SmallArray) or value._storage is not view._storage:
        return False
    layouts = [(x._places.tolist(), x._choices, x.dtype) for x in (view, value)]
    return layouts[0] == layouts[1]


def _assign_to_tensor(view: Tensor, value: Any) -> bool:
    if not (is_array_like(value) or (isinstance(value, Value) and value.shape)):
        return False
    if not memory.same_elements(view, value):  # as at the end of `x[i, :3] += v`
        _assign(view, value)
    return True


_METHODS: dict[str, Any] = {
    **{f"__{name}__": _operator(name) for name in UFUNC_NAMES},
    **{
        f"__r{name}__": _operator(name, reflected=True)
        for name in UFUNC_NAMES
        if hasattr(np.ndarray, f"__r{name}__")
    },
    **{f"__i{n}__": _in_place(n) for n in UFUNC_NAMES if hasattr(np.ndarray, f"__i{n}__")},
    **{n: _of_element(n) for n in ("__floor__", "__ceil__", "__trunc__", "__round__")},
    "item": _item,
    **{
        name: lambda *args, _name=name, **options: functions.call(
            getattr(np, _name), *args, **options
        )
        for name in (
            *REDUCTIONS,
            *"astype clip copy diagonal dot ravel round swapaxes trace".split(),
        )
    },
    "real": _part(False),
    "imag": _part(True),
    "conj": lambda self: _ufunc("conjugate", self) if self.dtype.is_complex else self,
    "fill": lambda self, value: self.__setitem__(..., value),
    "flatten": lambda self: new_array(gathered(self).reshape(-1)),
    "reshape": lambda self, *shape: functions.reshape(self, _as_tuple(shape)),
    "tolist": lambda self: _listed(gathered(self)),
    "transpose": _transpose,
}
_METHODS["conjugate"] = _METHODS["conj"]
for _cls in (SmallArray, Tensor):
    for _name, _method in _METHODS.items():
        setattr(_cls, _name, _method)
for _any in (SmallArray, Tensor, Value, ComplexValue):
    _any.__array_ufunc__, _any.__array__ = _array_ufunc, _no_array  # type: ignore[union-attr]
    if _any is not Value:
        _any.__array_function__ = _array_function  # type: ignore[union-attr]
for _name, _method in {
    "_read": memory.read,
    "_write": memory.write,
    "_gather": lambda tensor, index: new_array(memory.gather(tensor, index)),
    "_scatter": _scatter,
    "_assign_array": _assign_to_tensor,
    "_lacks_length": lambda tensor: memory.fixed_shape(tensor) is None,
}.items():
    setattr(Tensor, _name, _method)
setattr(SmallArray, "__setitem__", _set_item)  # noqa: B010 - mypy would take it for a use
SmallArray.__copy__ = SmallArray.__deepcopy__ = lambda a, _=None: a.copy()  # type: ignore[attr-defined]
InSlots._elementwise = staticmethod(mapped)
stand_ins.refuse_missing(SmallArray, np.ndarray)
