"""`ops.matmul`: NumPy's rules for shapes, brought to the one form that the kernel takes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from rooftile import f32, i8, i32
from rooftile.ops._arguments import (
    FLOATS,
    ArrayView,
    Call,
    as_numpy_would,
    as_strided,
    find_dtype,
    listed,
    shown,
    to_view,
    widens_to,
)
from rooftile.ops._matmul import layouts, tuned
from rooftile.ops._quantization import Quantized, checked_input

_INPUTS = FLOATS | {i8.dtype}
_OUTPUTS = FLOATS | {i8.dtype, i32.dtype}


@listed
def matmul(
    a: Any,
    b: Any,
    *,
    out: Any = None,
    out_dtype: Any = None,
    bias: Any = None,
    epilogue: Callable[[Any], Any] | None = None,
    tf32: bool = False,
) -> Any:
    """`epilogue(a @ b + bias)`, by NumPy's rules for 1-D operands and batches.

    Sums are kept in f32 for f16 and bf16, and in i32 for i8. `bias` broadcasts to the result, and
    `epilogue` is an `rt.function` of one element. Both see the sums before they are rounded to
    `out_dtype`, which is by default the operands' type, or i32 for i8. Either operand may be a
    2-D `Quantized`, which is unpacked as it is loaded. `tf32` lets a device's matrix
    instructions multiply f32 operands with only the first 10 bits of their fractions.
    """
    call = Call("matmul")
    if tf32 is not False and tf32 is not True:
        raise call.error(f"tf32 must be True or False, not {shown(tf32)}")
    weights = None
    if isinstance(b, Quantized):
        if isinstance(a, Quantized):
            raise call.error("a and b are both quantised: pass ops.dequantize of one of them")
        lhs = call.input("a", a)
        weights, rhs = _weights(call, "b", b)
    elif isinstance(a, Quantized):
        rhs = call.input("b", b)
        weights, lhs = _weights(call, "a", a)
        weights = weights.T
    else:
        lhs, rhs = call.input("a", a, _INPUTS), call.input("b", b, _INPUTS)
        if not (widens_to(lhs.dtype, rhs.dtype) or widens_to(rhs.dtype, lhs.dtype)):
            types = f"a is {find_dtype(lhs.dtype)} and b is {find_dtype(rhs.dtype)}"
            raise call.error(f"{types}: give both one type, or f32 with f16 or bf16")
    swapped = isinstance(a, Quantized)  # the kernel takes weights on the right
    dtype = rhs.dtype if swapped or (not weights and rhs.dtype == f32.dtype) else lhs.dtype
    if epilogue is not None and not callable(epilogue):
        raise call.error(f"epilogue must be an @rt.function of one element, not {shown(epilogue)}")
    shape = _result_shape(call, lhs.shape, rhs.shape)
    extra = None if bias is None else _bias(call, bias, {lhs.dtype, rhs.dtype}, shape)
    result, target = call.output(out, shape, _result_type(call, dtype, out_dtype))
    if 0 not in shape:
        x, y, c, added = layouts.views(
            call, (lhs, rhs, target, extra), swapped if weights else None
        )
        tuned.multiply(x, weights or y, c, added, epilogue, tf32)
    return as_numpy_would(result) if out is None else result


def _weights(call: Call, name: str, given: Quantized) -> tuple[Quantized, ArrayView]:
    """The weights as a launch's argument, and an array that only stands for their shape."""
    weights = checked_input(call, name, given)
    if len(shape := weights.shape) != 2:
        raise call.error(f"{name} is quantised, so it must have 2 axes, not {len(shape)}")
    return weights, as_strided(to_view(weights.scales, name), shape, (0, 0))


def _result_shape(call: Call, left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...]:
    if not left or not right:
        raise call.error(f"{'b' if left else 'a'} has no axes, and a product needs at least one")
    if left[-1] != right[-2 if len(right) > 1 else 0]:
        raise call.error("the last axis of a must be as long as the second to last, or only, of b")
    batches = left[:-2]
    if batches != right[:-2]:
        try:
            batches = np.broadcast_shapes(batches, right[:-2])
        except ValueError:
            raise call.error("the batch axes of a and b do not broadcast") from None
    return (*batches, *left[-2:-1], *right[1:][-1:])


def _result_type(call: Call, given: np.dtype[Any], out_dtype: Any) -> np.dtype[Any]:
    if out_dtype is None:
        return i32.dtype if given == i8.dtype else given
    dtype = find_dtype(out_dtype)
    if dtype is None or dtype.dtype not in _OUTPUTS:
        raise call.error(
            f"out_dtype is {shown(out_dtype)}, but must be f16, bf16, f32, f64, i8 or i32"
        )
    return dtype.dtype


def _bias(call: Call, bias: Any, given: set[Any], shape: tuple[int, ...]) -> ArrayView:
    allowed = {*given, i32.dtype if i8.dtype in given else f32.dtype}
    extra = call.input("bias", bias, frozenset(allowed))
    pairs = zip(extra.shape[::-1], shape[::-1], strict=False)
    if len(extra.shape) > len(shape) or any(n not in (1, full) for n, full in pairs):
        raise call.error(f"bias does not broadcast to the result's shape, {shape}")
    return extra
