"""`ops.conv`: torch's rules for shapes, brought to the views that the two kernels take."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import (
    ArrayView,
    Call,
    as_strided,
    find_dtype,
    listed,
    scratch,
    to_view,
    transposed,
    widens_to,
)
from rooftile.ops._conv.depthwise import depthwise_conv
from rooftile.ops._conv.implicit import as_matrix, flat_stride, implicit_matmul
from rooftile.ops._conv.window import Window, window_of
from rooftile.ops._epilogues import checked_operands, joined
from rooftile.ops._matmul.layouts import along, broadcast_strides
from rooftile.ops._matmul.tuned import multiply
from rooftile.ops._weights.packing import Packed, copy_elements

_FEW_OUTPUTS = 4  # of a group with one channel: up to here, they do not fill a register tile
_MATRIX_OUTPUTS = 8  # of a group. With fewer, nearly all of an instruction's sums go unused


@listed
def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Any] = (),
    out: Any = None,
) -> Any:
    """torch's `conv1d`, `conv2d` or `conv3d`, as `weight` has 3, 4 or 5 axes.

    `x` is [images, channels, *spatial], or one image. `weight` is [outputs, channels / groups,
    *taps], and `bias` is [outputs]. If the channels of `x` come last in memory, so do the result's.
    `epilogue` and `operands` are as for `matmul`.
    """
    call = Call("conv")
    if isinstance(weight, Packed) and len(weight.shape) < 3:
        raise call.error(
            f"weight was packed for matmul, with shape {weight.shape}: it needs 3 to 5 axes"
        )
    source = call.input("x", x)
    filters = call.input("weight", weight.weight if isinstance(weight, Packed) else weight)
    extra = None if bias is None else call.input("bias", bias)
    groups = int(call.integer("groups", groups))
    _check(call, source, filters, extra, groups)
    rank, outputs = len(filters.shape) - 2, filters.shape[0]
    window, sizes = window_of(
        call, source.shape[-rank:], filters.shape[2:], stride, padding, dilation
    )
    last, shape = _has_channels_last(source, rank), (*source.shape[: -rank - 1], outputs, *sizes)
    others = checked_operands(call, epilogue, operands, shape)
    if last and out is None:
        result, target = _new_with_channels_last(call, shape, source.dtype, rank)
    else:
        result, target = call.output(out, shape, source.dtype)
    if 0 in shape:
        return result
    if len(shape) == rank + 1:
        source, target = (as_strided(a, (1, *a.shape), (0, *a.strides)) for a in (source, target))
    others = [as_strided(a, target.shape, broadcast_strides(a, rank + 2)) for a in others]
    if filters.shape[1] == 1 and outputs <= _FEW_OUTPUTS * groups:
        added = None if extra is None else call.bind(extra)
        arrays = call.bind(source), call.bind(filters), added, call.bind(target)
        depthwise_conv(*arrays, window, last, joined(epilogue, [call.bind(a) for a in others]))
    else:
        _multiply(call, source, filters, extra, target, window, groups, last, epilogue, others)
    return result


def _check(
    call: Call, x: ArrayView, weight: ArrayView, bias: ArrayView | None, groups: int
) -> None:
    rank = len(weight.shape) - 2
    if not 1 <= rank <= 3:
        raise call.error("weight must have 3 to 5 axes: outputs, channels, and 1 to 3 spatial ones")
    if len(x.shape) - rank not in (1, 2):
        raise call.error(
            f"x must have {rank + 2} axes, as weight does, or {rank + 1} for one image"
        )
    if not widens_to(weight.dtype, x.dtype):
        types = f"x is {find_dtype(x.dtype)} and weight is {find_dtype(weight.dtype)}"
        raise call.error(f"{types}: give both one type, or an f32 x with f16 or bf16")
    if groups < 1:
        raise call.error(f"groups is {groups}, but must be at least 1")
    channels, outputs = x.shape[-rank - 1], weight.shape[0]
    for count, what in ((channels, "channels of x"), (outputs, "outputs of weight")):
        if count % groups:
            raise call.error(f"the {count} {what} do not divide into {groups} groups")
    if channels != weight.shape[1] * groups:
        has = f"x has {channels // groups} channels" + f" in each of {groups} groups" * (groups > 1)
        raise call.error(f"{has}, but weight takes {weight.shape[1]}")
    if bias is not None and bias.shape != (outputs,):
        raise call.error(f"bias must have shape ({outputs},), one for each output")
    if bias is not None and bias.dtype not in (x.dtype, weight.dtype, rt.f32.dtype):
        raise call.error(
            f"bias is {find_dtype(bias.dtype)}: convert it to the type of x, or to f32"
        )


def _has_channels_last(x: ArrayView, rank: int) -> bool:
    step = abs(x.strides[-rank - 1])
    pixels = zip(x.shape[-rank:], x.strides[-rank:], strict=True)
    return step > 0 and all(step <= abs(stride) for n, stride in pixels if n > 1)


def _new_with_channels_last(
    call: Call, shape: tuple[int, ...], dtype: Any, rank: int
) -> tuple[Any, ArrayView]:
    *images, channels = shape[:-rank]
    stored, memory = call.output(None, (*images, *shape[-rank:], channels), dtype)
    axes = range(len(shape))
    order = (*axes[: len(images)], axes[-1], *axes[len(images) : -1])
    target = as_strided(memory, shape, tuple([memory.strides[axis] for axis in order]))
    return transposed(stored, order), target


def _dense_like(call: Call, x: ArrayView, order: Sequence[int]) -> ArrayView:
    """Uninitialised, of the shape of `x`, with its axes in this order in memory."""
    made = to_view(scratch(call.bind(x), tuple(x.shape[a] for a in order), x.dtype), "scratch")
    return as_strided(made, x.shape, [made.strides[order.index(a)] for a in range(len(order))])


def _copy(call: Call, source: ArrayView, target: ArrayView, order: Sequence[int]) -> None:
    shape = tuple(source.shape[a] for a in order)
    views = [call.view(x, shape, tuple(x.strides[a] for a in order)) for x in (source, target)]
    copy_elements.over(shape)(*views)


def _suits_matrices(call: Call, x: ArrayView, weight: ArrayView, groups: int) -> bool:
    """Whether this convolution runs on matrix instructions."""
    if x.dtype != weight.dtype or x.dtype.itemsize != 2:
        return False
    has = f"mma.{find_dtype(x.dtype)}" in call.device.properties.matrix_instructions
    return has and weight.shape[0] >= _MATRIX_OUTPUTS * groups and 0 not in x.shape


def _multiply(
    call: Call,
    x: ArrayView,
    weight: ArrayView,
    bias: ArrayView | None,
    out: ArrayView,
    window: Window,
    groups: int,
    last: bool,
    epilogue: Any,
    operands: list[ArrayView],
) -> None:
    """A filter, and the result's pixels, must each be one axis. If not, they go through a copy."""
    spatial = range(2, len(x.shape))
    if on_matrices := _suits_matrices(call, x, weight, groups):
        from rooftile.ops._conv import chunks  # on demand, since a first call is timed

        flat = flat_stride(weight, (*spatial, 1)) is not None
        x, weight = chunks.in_chunks(call, x, groups), chunks.in_chunks(call, weight, 1, flat)
    by_tap = on_matrices or last or flat_stride(weight, (1, *spatial)) is None
    if (k_step := flat_stride(weight, (*spatial, 1) if by_tap else (1, *spatial))) is None:
        given, weight = weight, _dense_like(call, weight, (0, *spatial, 1))
        _copy(call, given, weight, (0, *spatial, 1))
        k_step = weight.dtype.itemsize
    target, order = out, (0, *spatial, 1) if last else (0, 1, *spatial)
    pixel_axes = (0, *spatial) if last else spatial
    if (pixel_step := flat_stride(out, pixel_axes)) is None:
        target = _dense_like(call, out, order)
        pixel_step = x.dtype.itemsize * (out.shape[1] if last else 1)

    for at, operand in enumerate(operands):
        if flat_stride(operand, pixel_axes) is None:
            operands[at] = _dense_like(call, operand, order)
            _copy(call, operand, operands[at], order)

    # Each axis is its extent, then the strides of the weights, the result, the bias and the rest.
    images, outputs, *sizes = out.shape
    steps = weight.strides[0], target.strides[1], 0 if bias is None else bias.strides[0]
    output = outputs // groups, *steps, *[a.strides[1] for a in operands]
    group = groups, *[output[0] * step for step in output[1:]]
    others = [flat_stride(a, pixel_axes) or 0 for a in operands]
    pixel = math.prod(sizes) * (images if last else 1), 0, pixel_step, 0, *others
    k = math.prod(weight.shape[1:]), k_step
    if last:
        of_weights, of_result = [group, k, output], [group, pixel, output]
    else:
        image = images, 0, target.strides[0], 0, *[a.strides[0] for a in operands]
        of_weights, of_result = [image, group, output, k], [image, group, output, pixel]

    filters = along(call, weight, of_weights, 1)
    sums = along(call, target, of_result, 2), along(call, bias, of_result, 3)
    finish = joined(epilogue, [along(call, a, of_result, at) for at, a in enumerate(operands, 4)])
    views = _image_views(call, x, window, groups, last)
    if on_matrices and last and (pixels := as_matrix(views[0], window, sizes, last)) is not None:
        multiply(pixels, filters, *sums, finish, False)
    elif on_matrices:
        grouped = chunks.by_group(call, x, groups)
        chunks.matrix_conv(grouped, filters, *sums, tuple(sizes), window, last, finish)
    else:
        implicit_matmul(*views, filters, *sums, tuple(sizes), window, last, by_tap, finish)
    if target is not out:
        _copy(call, target, out, order)


def _image_views(
    call: Call, x: ArrayView, window: Window, groups: int, last: bool
) -> tuple[Any, Any]:
    """`Patches.x` and `Patches.rows`."""
    (images, channels, *extents), (image, channel, *steps) = x.shape, x.strides
    own = channels // groups
    split = call.view(x, (images, groups, own, *extents), (image, own * channel, channel, *steps))
    adjacent = window.dilation[-1] == 1 and steps[-1] == own * channel
    if not (last and adjacent and call.device.properties.serial_units):
        return split, None
    shape = images, groups, *extents[:-1], extents[-1] * own
    return split, call.view(x, shape, (image, own * channel, *steps[:-1], channel))
