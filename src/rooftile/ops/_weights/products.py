"""Which kernel multiplies by packed or quantised weights, and what comes before and after it."""

from __future__ import annotations

import math
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import (
    Call,
    Properties,
    computed_in,
    device_for,
    scratch,
    streaming,
    to_view,
)
from rooftile.ops._epilogues import parted
from rooftile.ops._quantization import Quantized, rounded_to_bytes
from rooftile.ops._weights import activations, on_panels, on_rows, panels
from rooftile.ops._weights.packing import arrays_of, copy_elements
from rooftile.ops._weights.panels import PanelMatrix

_REPAY_PACKING = {"int8": 32, "int4": 12}  # rows of bytes, for weights that are not packed


def are_few(rows: int, properties: Properties) -> bool:
    """More rows of floats repay staging a `Quantized`, as the general kernel does."""
    return rows <= (16 if properties.serial_units else 4)


def suits(a: Any, w: PanelMatrix | Quantized, as_bytes: bool) -> bool:
    """Whether `launch` takes these. The general kernel takes what `for_any_kernel` gives."""
    if a.dtype == rt.f64.dtype:
        return isinstance(w, PanelMatrix) and not w.transposed and w.scheme is None
    if isinstance(w, PanelMatrix):
        return not w.transposed
    properties = device_for(a).properties
    if as_bytes and properties.serial_units and panels.chunk_of(w):
        return True
    few = as_bytes or are_few(math.prod(a.shape[:-1]), properties)
    return few and on_rows.fits(w, as_bytes, properties)


def for_any_kernel(
    call: Call, a: Any, w: PanelMatrix | Quantized, as_bytes: bool
) -> tuple[Any, Any]:
    """Operands with the same product, as plain arrays or a `Quantized`."""
    a = rounded_to_bytes(a, activations.BLOCK) if as_bytes else a
    if isinstance(w, Quantized):
        return a, w
    copy_elements.over(w.shape)(w, plain := scratch(a, w.shape, arrays_of(w)[-1].dtype))
    matrix, batches = to_view(plain, "scratch"), a.shape[:-2]
    return a, call.view(matrix, (*batches, *w.shape), (*[0] * len(batches), *matrix.strides))


def _work(a: Any, w: PanelMatrix | Quantized, c: Any, as_bytes: bool) -> rt.Work:
    """No ceiling is measured for products of bytes."""
    flops = 0 if as_bytes else 2 * math.prod(c.shape) * a.shape[-1]
    moved = streaming(0, a, *arrays_of(w), c).bytes
    return rt.Work(flops=flops, bytes=moved, dtype=computed_in(a.dtype))


@rt.autotune([{}], name="ops.matmul.weights", work=_work, writes=("c",), ranked=True)
def multiply(a: Any, w: Any, c: Any, bias: Any, epilogue: Any, as_bytes: bool) -> None:
    """For panels, or with bytes. Floats by a `Quantized` are a config of the general product."""
    launch(a, w, c, bias, epilogue, as_bytes)


def launch(a: Any, w: Any, c: Any, bias: Any, epilogue: Any, as_bytes: bool) -> None:
    """`a`, `c` and `bias` have the same batch axes, and `bias` has the shape of `c`."""
    properties, rows = device_for(c).properties, math.prod(c.shape[:-1])
    if isinstance(w, Quantized):
        many = as_bytes and properties.serial_units and rows > _REPAY_PACKING[w.scheme]
        if (many or not on_rows.fits(w, as_bytes, properties)) and panels.chunk_of(w):
            given, w = w, panels.empty_panels(w, properties, lambda *form: scratch(c, *form))
            panels.fill(given, w)
    kernel = on_panels if isinstance(w, PanelMatrix) else on_rows
    if epilogue is None and len(c.shape) == 2:
        kernel.multiply(a, w, c, bias, as_bytes, properties)
        return
    wide = computed_in(a.dtype)
    in_place = len(c.shape) == 2 and c.dtype == wide.dtype
    sums = c if in_place else scratch(c, (rows, c.shape[-1]), wide)
    kernel.multiply(a, w, sums, None, as_bytes, properties)
    _finish.over(sums.shape)(sums, c, bias, *parted(epilogue))


@rt.kernel(checked=False)
def _finish(
    sums: rt.Tensor, c: rt.Tensor, bias: rt.Tensor, epilogue: rt.Const[Any], operands: Any
) -> None:
    row, column = rt.position()
    found = sums[row, column]
    if bias is not None:
        found += sums.dtype(activations.row_of(bias, row)[column])
    if epilogue is not None:
        found = epilogue(found, *[activations.row_of(x, row)[column] for x in operands])
    activations.row_of(c, row)[column] = c.dtype(found)
