"""NumPy's functions, for arguments that hold run-time values."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import ARRAY_DTYPES, DType, bool_, f64
from rooftile.language.arrays import constants, linear_algebra, memory
from rooftile.language.arrays.elements import (
    Elements,
    Shape,
    at_run_time,
    common_dtype,
    converted,
    each,
    elements_of,
    fitted,
    is_array,
    is_array_like,
    on_device,
    operands_of,
    require_small,
    typed,
)
from rooftile.language.arrays.merging import as_small
from rooftile.language.arrays.reductions import REDUCTIONS, sum_
from rooftile.language.arrays.small import SmallArray, new_array
from rooftile.language.builtins import complex_math, ufuncs
from rooftile.language.builtins import math as rt_math
from rooftile.language.builtins.operators import numpy_scalar
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.complexes import ComplexValue, is_complex
from rooftile.language.core.values import Value, as_dtype, kind_of, loaded

Function = Callable[..., Any]

_PYTHONS = bool, int, float, complex


def mapped(function: Function, *operands: Any) -> Any:
    """`function` of numbers, on each element of the arrays among the operands."""
    if not any(map(is_array_like, operands)):
        return function(*map(loaded, operands))
    results = each(function, *operands_of(*operands))
    if isinstance(results.flat[0], tuple):
        return tuple(new_array(each(lambda pair: pair[k], results)) for k in (0, 1))  # noqa: B023
    return new_array(results)


def _dtype(given: Any) -> DType | None:
    """Python's own types stand for the widest that the device has."""
    if given is None:
        return None
    return on_device(as_dtype(given)) if given in (int, float, complex) else as_dtype(given)


def _typed(x: Any) -> Any:
    """As a function that makes arrays of its arguments sees `x`: a Python number is not weak."""
    is_vector = isinstance(x, Value) and x.shape
    return x if is_array(x) else Value(x.op) if is_vector else new_array(elements_of(x))


def _with_axes(items: Elements) -> Any:
    if not items.ndim:
        raise CompileError("a run-time number cannot become an array with no axes. Use it as it is")
    return new_array(items)


def array(object: Any, dtype: Any = None) -> Any:
    return _with_axes(elements_of(object, _dtype(dtype)))


def asarray(a: Any, dtype: Any = None) -> Any:
    return a if is_array(a) and _dtype(dtype) in (None, a.dtype) else array(a, dtype)


def astype(x: Any, dtype: Any) -> Any:
    return mapped(_dtype(dtype) or on_device(f64), x)


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    require_small(shape := np.broadcast_shapes(shape))
    return _with_axes(fitted(elements_of(fill_value, _dtype(dtype)), shape))


def _described(a: Any) -> tuple[Shape, DType]:
    """Without reading it."""
    if isinstance(a, Tensor):
        return memory.locate(a).shape, a.dtype
    a = a if isinstance(a, SmallArray) else _typed(a)
    return a.shape, on_device(as_dtype(a.dtype))


def full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    shape, own = _described(a)
    return new_array(fitted(elements_of(fill_value, _dtype(dtype) or own), shape))


def _viewed(a: Any) -> SmallArray:
    """An array whose views are views of `a`."""
    if isinstance(a, SmallArray):
        return a
    return as_small(a) if is_array(a) else _with_axes(elements_of(a))


def _viewing(function: Function) -> Function:
    """For a function that gives a view, whatever the array's strides."""

    def view(a: Any, *args: Any, **options: Any) -> Any:
        a = _viewed(a)
        result = a._at(function(a._places, *args, **options))
        return result if result.shape else result._read()[()]

    return view


def reshape(a: Any, shape: Any) -> Any:
    a = _viewed(a)
    if a.ndim > 1 and a._storage.views:
        raise CompileError(
            "whether this is a view or a copy depends on strides that are only known at run time. "
            "Reshape a .copy() of it"
        )
    dense = a if a.ndim == 1 else as_small(a)
    return dense._at(dense._places.reshape(shape))


def ravel(a: Any) -> Any:
    a = _viewed(a)
    if a._storage.views:
        raise CompileError("only run time knows whether ravel would copy this. Use .flatten()")
    return reshape(as_small(a), -1)


def _rearranging(function: Function, several: bool = False) -> Function:
    """For a function that copies the elements of its first argument, or of `several` in it."""

    def copy(arrays: Any, *args: Any, **options: Any) -> Any:
        given = [elements_of(a) for a in (arrays if several else [arrays])]
        dtype = common_dtype(items.flat[0].dtype for items in given)
        parts = [typed(items, dtype) for items in given]
        result = function(parts if several else parts[0], *args, **options)
        require_small(result.shape)
        return new_array(typed(result, dtype))  # any zeros that NumPy has filled in

    return copy


def diag(v: Any, k: int = 0) -> Any:
    is_matrix = len(_described(v)[0]) == 2
    return (_viewing if is_matrix else _rearranging)(np.diag)(v, k)


def trace(a: Any, offset: int = 0) -> Any:
    return sum_(new_array(elements_of(a).diagonal(offset)), axis=-1)


def real(val: Any) -> Any:
    return (_typed(val) if isinstance(val, tuple | list) else loaded(val)).real


def imag(val: Any) -> Any:
    return (_typed(val) if isinstance(val, tuple | list) else loaded(val)).imag


def angle(z: Any) -> Any:
    return mapped(
        lambda x: complex_math.angle(x) if is_complex(x) else rt_math.atan2(0, x), _typed(z)
    )


def where(condition: Any, x: Any, y: Any) -> Any:
    result = mapped(rt_math.where, condition, x, y)
    return _typed(result) if getattr(result, "weak", False) or type(result) in _PYTHONS else result


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    result = _typed(a)
    limits = {
        "maximum": min if a_min is None else a_min,
        "minimum": max if a_max is None else a_max,
    }
    for side, (name, limit) in enumerate(limits.items()):
        dtype = as_dtype(result.dtype)
        beyond = type(limit) is int and dtype.is_int and (limit > dtype.bounds[side]) == side
        if limit is not None and not (beyond and not dtype.holds(limit)):
            result = mapped(partial(ufuncs.apply, name), result, limit)
    return mapped(lambda x: x, result) if result is a else result


def round_(a: Any, decimals: int = 0) -> Any:
    def rounded(x: Any) -> Any:
        if is_complex(x):
            return ComplexValue(rounded(x.real), rounded(x.imag))
        if kind_of(x).dtype.is_float:
            scale = 10.0 ** abs(decimals)
            if decimals < 0:
                return rt_math.rint(x / scale) * scale
            return rt_math.rint(x * scale) / scale if decimals else rt_math.rint(x)
        if decimals < 0:
            raise CompileError("np.round cannot round an int to tens in a kernel. Use // and *")
        return rt_math.rint(x) if x.dtype is bool_ else x

    return mapped(rounded, _typed(a))


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    def close(x: Any, y: Any) -> Any:
        y = y if is_complex(y) or kind_of(y).dtype.is_float else y * 1.0
        near = (abs(x - y) <= atol + rtol * abs(y)) & ufuncs.apply("isfinite", y) | (x == y)
        return near | ((x != x) & (y != y)) if equal_nan else near

    return mapped(close, a, b)


def _as_python_bool(x: Any) -> Value:
    return Value(REDUCTIONS["all"](x).op, True)


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    return _as_python_bool(isclose(a, b, rtol, atol, equal_nan))


def array_equal(a1: Any, a2: Any) -> Any:
    x, y = elements_of(a1), elements_of(a2)
    same = partial(ufuncs.apply, "equal")
    return x.shape == y.shape and _as_python_bool(new_array(each(same, x, y)))


def _scalar_type(dtype: DType, x: Any) -> Any:
    """`np.float32(x)` and its like, which also make arrays."""
    if is_array_like(x):
        return asarray(x, dtype)
    return converted(x, dtype) if dtype.is_complex else numpy_scalar(dtype, x)


_LIKE = {np.zeros_like: 0, np.ones_like: 1, np.empty_like: 0}
FUNCTIONS: dict[Any, Function] = {
    **{getattr(np, f.__name__): f for f in (array, asarray, astype, full, full_like, where, clip)},
    **{getattr(np, f.__name__): f for f in (reshape, ravel, diag, trace, real, imag, angle)},
    **{getattr(np, f.__name__): f for f in (isclose, allclose, array_equal)},
    **{getattr(np, name): function for name, function in REDUCTIONS.items()},
    **{getattr(np, n): getattr(linear_algebra, n) for n in "dot vdot inner outer cross".split()},
    **{getattr(np.linalg, n): getattr(linear_algebra, n) for n in "norm det inv solve".split()},
    **{f: _viewing(f) for f in (np.transpose, np.swapaxes, np.diagonal, np.flip)},
    **{f: _viewing(f) for f in (np.squeeze, np.expand_dims)},
    **{f: _rearranging(f) for f in (np.roll, np.tril, np.triu, np.tile, np.repeat)},
    **{
        f: _rearranging(f, several=True)
        for f in (np.stack, np.concatenate, np.hstack, np.vstack, np.column_stack)
    },
    **{f: (lambda a, dtype=None, n=n: full_like(a, n, dtype)) for f, n in _LIKE.items()},
    np.append: lambda arr, values, axis=None: FUNCTIONS[np.concatenate]((arr, values), axis),
    np.linalg.cross: linear_algebra.cross,
    np.count_nonzero: lambda a, axis=None: sum_(_typed(a) != 0, axis),
    np.copy: lambda a: array(a),
    np.amin: REDUCTIONS["min"],
    np.amax: REDUCTIONS["max"],
    np.round: round_,
    np.around: round_,
    **{dtype.dtype.type: partial(_scalar_type, dtype) for dtype in ARRAY_DTYPES},
}
_MAKING = {
    *(np.array, np.asarray, np.copy, np.zeros, np.ones, np.empty, np.full, np.eye, np.identity),
    *(*_LIKE, np.full_like, np.arange, np.linspace, np.diag),
    *(dtype.dtype.type for dtype in ARRAY_DTYPES),
}


def call(function: Any, /, *args: Any, **options: Any) -> Any:
    """One of FUNCTIONS. NumPy's own methods pass on the options that were not given as None."""
    ours = FUNCTIONS[function]
    options = {name: x for name, x in options.items() if name != "out" or x is not None}
    try:
        inspect.signature(ours).bind(*args, **options)
    except TypeError as problem:
        raise CompileError(
            f"in a kernel, {function.__name__} cannot be called so: {problem}"
        ) from None
    return ours(*args, **options)


def _stand_in(function: Any, /, *args: Any, **options: Any) -> Any:
    if function in FUNCTIONS and at_run_time((args, tuple(options.values()))):
        return call(function, *args, **options)
    if function in _MAKING:
        return constants.making(function, *args, **options)
    return function(*args, **options)


def call_ufunc(ufunc: np.ufunc, /, *args: Any, **options: Any) -> Any:
    """NumPy would try to make its own array of a list of run-time numbers."""
    operands = (array(x) if isinstance(x, tuple | list) and at_run_time(x) else x for x in args)
    return ufunc(*operands, **options)


def method_of_constant(method: Any, /, *args: Any, **options: Any) -> Any:
    """Call a method of one of NumPy's own arrays."""
    array, name = method.__self__, method.__name__
    if at_run_time((args, tuple(options.values()))):
        if name == "fill":
            constants.refuse_change(array)
        if name in ("dot", "clip"):
            return call(getattr(np, name), array, *args, **options)
    if name in ("fill", "sort"):
        constants.suspect(array)
    if name in ("copy", "flatten") or (name == "astype" and not options):
        return constants.making(method, *args, **options)
    return method(*args, **options)


STAND_INS: dict[Any, Function] = {f: partial(_stand_in, f) for f in (*FUNCTIONS, *_MAKING)}
