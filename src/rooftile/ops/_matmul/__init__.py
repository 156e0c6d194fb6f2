"""`ops.matmul`: NumPy's rules for shapes, brought to the one form that the kernel takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal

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
from rooftile.ops._epilogues import checked_operands, joined, require_broadcast
from rooftile.ops._matmul import layouts, tuned
from rooftile.ops._quantization import Quantized, checked_input, dequantize
from rooftile.ops._weights.packing import Packed, checked_panels
from rooftile.ops._weights.panels import PanelMatrix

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
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    tf32: bool = False,
    activations: Literal["int8"] | None = None,
) -> Any:
    """`epilogue(a @ b + bias, *operands)`, by NumPy's rules for 1-D operands and batches.

    Sums are kept in f32 for f16 and bf16, and in i32 for i8. `bias` broadcasts to the result, and
    so do `operands`. `epilogue` is an `rt.function` of a sum, and of an element of each of those.
    The bias and the epilogue see the sums before they are rounded to `out_dtype`, which is by
    default the type of `a` and `b`, or i32 for i8. Either of those may be what `pack` gives, and
    either or both a 2-D `Quantized`. `tf32` lets a device's matrix instructions multiply f32 with
    only the first 10 bits of the fractions. With int8 or int4 weights, `activations="int8"` rounds
    the other matrix to int8 by blocks of 32, and multiplies ints.
    """
    call = Call("matmul")
    if tf32 is not False and tf32 is not True:
        raise call.error(f"tf32 must be True or False, not {shown(tf32)}")
    levels, bias_types = None, set()
    if isinstance(a, Quantized) and isinstance(b, Quantized):
        own = _result_type(call, f32.dtype, a.dtype)
        out_dtype, bias_types = own if out_dtype is None else out_dtype, {own}
        levels, a = _left_of_two(call, a, b, activations)
    swapped = isinstance(a, Quantized | Packed)  # the kernels take weights on the right
    if swapped and isinstance(b, Quantized | Packed):
        raise call.error(
            "a packed operand multiplies a plain array, and not one that is packed or quantised"
        )
    if swapped:
        rhs = plain = call.input("b", b, _INPUTS)
        weights, lhs = _weights(call, "a", a)
    else:
        lhs = plain = a if levels else call.input("a", a, _INPUTS)
        weights, rhs = _weights(call, "b", b)
    dtype = _operands_type(call, lhs, rhs, plain, weights)
    as_bytes = _as_bytes(call, activations, weights)
    shape = _result_shape(call, lhs.shape, rhs.shape)
    bias_types |= {lhs.dtype, rhs.dtype}
    extra = None if bias is None else _bias(call, bias, bias_types, shape)
    others = checked_operands(call, epilogue, operands, shape)
    result, target = call.output(out, shape, _result_type(call, dtype, out_dtype))
    if 0 not in shape:
        given = lhs, rhs, target, extra, *others
        x, y, c, added, *arrays = layouts.views(call, given, swapped if weights else None)
        epilogue = joined(epilogue, arrays)
        if weights is None:
            tuned.multiply(x, y, c, added, epilogue, tf32)
        else:
            from rooftile.ops._weights import products  # on demand, since a first call is timed

            w = weights.T if swapped else weights
            direct = not levels and products.suits(x, w, as_bytes)
            if direct and (as_bytes or isinstance(w, PanelMatrix)):
                products.multiply(x, w, c, added, epilogue, as_bytes)
            elif not (direct or as_bytes or isinstance(w, PanelMatrix)) and _on_matrices(
                call, levels or x, w
            ):
                from rooftile.ops._matmul import scaled

                scaled.multiply(levels or x, w, c, added, epilogue)
            else:
                x, y = products.for_any_kernel(call, x, w, as_bytes)
                tuned.multiply(x, y, c, added, epilogue, tf32)
    return as_numpy_would(result) if out is None else result


def _on_matrices(call: Call, a: Any, b: Quantized) -> bool:
    if not call.device.properties.matrix_instructions:
        return False
    from rooftile.ops._matmul import scaled  # on demand, since a first call is timed

    return scaled.suits(a, b)


def _left_of_two(call: Call, a: Quantized, b: Quantized, activations: Any) -> tuple[Any, Any]:
    """`a` as `_weights` gives it, if matrix instructions take both. Else None, and `a` as f32."""
    (left, shape), right = _weights(call, "a", a), _weights(call, "b", b)[0]
    if activations is None and isinstance(right, Quantized) and _on_matrices(call, left, right):
        return left, shape
    return None, dequantize(replace(a, dtype=f32))


def _weights(call: Call, name: str, given: Any) -> tuple[PanelMatrix | Quantized | None, ArrayView]:
    """Weights as a launch's argument, and an array that only stands for their shape and type.

    For a plain array, they are None and that array.
    """
    given = given.weight if isinstance(given, Packed) else given
    if isinstance(given, PanelMatrix):
        return checked_panels(call, name, given)
    if not isinstance(given, Quantized):
        return None, call.input(name, given, _INPUTS)
    weights = checked_input(call, name, given)
    if len(shape := weights.shape) != 2:
        raise call.error(f"{name} is quantised, so it must have 2 axes, not {len(shape)}")
    return weights, as_strided(to_view(weights.scales, name), shape, (0, 0))


def _operands_type(
    call: Call,
    lhs: ArrayView,
    rhs: ArrayView,
    plain: ArrayView,
    weights: PanelMatrix | Quantized | None,
) -> np.dtype[Any]:
    if weights is not None and weights.scheme:
        if plain.dtype not in FLOATS:
            raise call.error("quantised weights multiply floats, not i8: convert it")
        return plain.dtype
    for narrow, wide in ((lhs, rhs), (rhs, lhs)):
        if widens_to(narrow.dtype, wide.dtype):
            return wide.dtype
    types = f"a is {find_dtype(lhs.dtype)} and b is {find_dtype(rhs.dtype)}"
    raise call.error(f"{types}: give both one type, or f32 with f16 or bf16")


def _as_bytes(call: Call, activations: Any, weights: PanelMatrix | Quantized | None) -> bool:
    if activations is None:
        return False
    if not isinstance(activations, str) or activations != "int8":
        raise call.error(f'activations must be "int8" or None, not {shown(activations)}')
    if weights is None or weights.scheme not in ("int8", "int4"):
        raise call.error('activations="int8" needs weights from ops.quantize, as int8 or int4')
    return True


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
    require_broadcast(call, "bias", extra, shape)
    return extra
