"""Matrix products and convolutions, by `rooftile.ops`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rooftile import ops
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.memory import StridedView, TensorMemory, inverse
from rooftile.torch.compiler.rules.table import Lowerer, lowers, need
from rooftile.torch.compiler.rules.views import padded
from rooftile.torch.compiler.sizes import is_fixed, typical
from rooftile.torch.compiler.steps import AllocatingStep
from rooftile.torch.compiler.terms import Number


def pack(weight: Any) -> tuple[ops.Packed]:
    return (ops.pack(weight),)


def _weights(b: Lowerer, x: Lazy) -> StridedView | TensorMemory:
    """Packed, if they are frozen."""
    view = b.stored(x)
    if not x.is_constant():
        return view
    if (recipe := (pack, view)) not in b.known:
        b.known[recipe] = TensorMemory(x.dtype, x.shape, constant=True)
        b.steps.append(AllocatingStep((b.origin,), "pack", pack, [view], [b.known[recipe]]))
    packed: TensorMemory = b.known[recipe]
    return packed


def _require_floats(b: Lowerer, *operands: Lazy | None) -> None:
    types = {b.result.dtype, *(x.dtype for x in operands if x is not None)}
    need(len(types) == 1 and b.result.dtype.is_float, "it is lowered only for floats of one type")


@lowers("mm bmm mv dot vdot")
def _product(b: Lowerer, x: Lazy, y: Lazy, bias: Lazy | None = None) -> Lazy:
    _require_floats(b, x, y, bias)
    inputs = b.stored(x), _weights(b, y) if y.ndim == 2 else b.stored(y)
    target = b.allocate(x.shape[:-1] + y.shape[1:][-1:], x.dtype)
    return b.call(ops.matmul, inputs, target, {"bias": b.stored_if_given(bias)})


@lowers("addmm baddbmm addmv")
def _added_product(
    b: Lowerer, added: Lazy, x: Lazy, y: Lazy, *, beta: Number = 1, alpha: Number = 1
) -> Lazy:
    """With a `beta` of 0, even a NaN in `added` has no effect."""
    if alpha == 1 and beta in (0, 1):
        return _product(b, x, y, added if beta else None)
    _require_floats(b, added)
    need(isinstance(alpha, Number) and isinstance(beta, Number), "a coefficient varies")
    need(alpha and not x.dtype.is_narrow_float, "its product would be rounded twice, or is unused")
    scaled = b.map(lambda v: v * alpha, _product(b, x, y))
    return b.map(lambda v, u: v + u * beta, scaled, added) if beta else scaled


def _by_patches(
    b: Lowerer, x: Lazy, weight: Lazy, bias: Lazy | None, sides: Iterable[tuple[int, int, int]]
) -> Lazy:
    """As a product with packed weights, for a matrix of patches that is smaller than they are."""
    images, outputs, *counts = b.result.shape
    rank, channels_last = len(counts), (0, *range(2, x.ndim), 1)
    steps, widths, spacings = zip(*sides, strict=True)
    x = b.permute(Lazy.of(b.stored(x, channels_last)), channels_last)
    for axis, width in enumerate(widths, 1):
        x = padded(b, x, axis, width, width, 0)
    view = b.stored(x, range(x.ndim))
    for axis, side in enumerate(zip(counts, steps, weight.shape[2:], spacings, strict=True), 1):
        view = view.windowed(axis, *side)
    view = view.permuted([*range(rank + 1), *range(rank + 2, 2 * rank + 2), rank + 1])
    terms = math.prod(weight.shape[1:])
    patches = b.reshape(Lazy.of(view), (images * math.prod(counts), terms))
    filters = b.reshape(b.permute(weight, channels_last), (outputs, terms))
    sums = _product(b, patches, b.permute(filters, (1, 0)), bias)
    memory = b.stored(sums).storage
    assert memory is not None
    memory.leads = True
    return b.permute(b.reshape(sums, (images, *counts, outputs)), inverse(channels_last))


@lowers("convolution")
def _convolution(
    b: Lowerer,
    x: Lazy,
    weight: Lazy,
    bias: Lazy | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Lazy:
    _require_floats(b, x, weight, bias)
    need(not transposed, "it is transposed")
    need(is_fixed((*stride, *padding, *dilation, groups, *weight.shape)), "its window varies")
    need(x.ndim == weight.ndim, "its input is a single image")
    stride, padding, dilation = (
        tuple(given) * ((x.ndim - 2) // len(given)) for given in (stride, padding, dilation)
    )
    pixels = b.result.shape[0] * math.prod(b.result.shape[2:])
    is_pointwise = {*weight.shape[2:], *stride} == {1} and not any(padding)
    if weight.is_constant() and groups == 1 and b.properties.serial_units:
        if is_pointwise or typical(pixels) <= typical(weight.shape[0]):
            return _by_patches(b, x, weight, bias, zip(stride, padding, dilation, strict=True))
    # Channels that come last need weights to match, which are not worth a copy in every call.
    last = weight.is_constant() or (weight.shape[1] != 1 and b.stored(weight).strides[1] == 1)
    if not weight.is_constant() and all(n == 1 for n in weight.shape[2:]):
        last = b.stored(x).strides[1] == 1
    order = (0, *range(2, x.ndim), 1) if last else range(x.ndim)
    inputs = b.stored(x, order), _weights(b, weight), b.stored_if_given(bias)
    target = b.allocate(b.result.shape, x.dtype, order)
    assert target.storage is not None
    target.storage.leads = True
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return b.call(ops.conv, inputs, target, None, **options)
