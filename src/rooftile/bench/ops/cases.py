"""What is measured: each case makes its operands, then the same call of Rooftile and of torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rooftile import ops

Calls = tuple[Callable[[], Any], Callable[[], Any]]

ROW_SHAPES = [(4096, 1024), (16384, 4096)]
ATTENTION_SHAPE = (8, 1024, 64)  # heads, tokens, channels


class Layer(NamedTuple):
    channels: int
    side: int  # of the image
    outputs: int
    taps: int  # along each side of the window
    stride: int


# Each shape once, however many layers have it.
RESNET_18 = [
    Layer(3, 224, 64, 7, 2),
    Layer(64, 56, 64, 3, 1),
    Layer(64, 56, 128, 3, 2),
    Layer(64, 56, 128, 1, 2),
    Layer(128, 28, 128, 3, 1),
    Layer(128, 28, 256, 3, 2),
    Layer(128, 28, 256, 1, 2),
    Layer(256, 14, 256, 3, 1),
    Layer(256, 14, 512, 3, 2),
    Layer(256, 14, 512, 1, 2),
    Layer(512, 7, 512, 3, 1),
]


class OpCase(NamedTuple):
    name: str
    calls: Callable[[Any], Calls]  # given the torch module
    group: str = ""  # the cases that it shares a geometric mean with


def _rows(op: str, shape: tuple[int, int], torch: Any) -> Calls:
    x, weight, bias = torch.randn(shape), torch.randn(shape[1]), torch.randn(shape[1])
    functional = torch.nn.functional
    if op == "layer_norm":
        peer = partial(functional.layer_norm, x, shape[1:], weight, bias)
        return partial(ops.layer_norm, x, weight, bias), peer
    if op == "rms_norm":
        peer = partial(functional.rms_norm, x, shape[1:], weight, 1e-6)
        return partial(ops.rms_norm, x, weight), peer
    return partial(getattr(ops, op), x, -1), partial(getattr(torch, op), x, -1)


def _attention(causal: bool, torch: Any) -> Calls:
    q, k, v = torch.randn(3, 1, *ATTENTION_SHAPE)
    peer = torch.nn.functional.scaled_dot_product_attention
    return partial(ops.attention, q, k, v, causal=causal), partial(peer, q, k, v, is_causal=causal)


def attention_gradients(attend: Callable[..., Any], operands: Any, grad: Any, torch: Any) -> Any:
    """A forward and a backward pass."""
    return torch.autograd.grad(attend(*operands), operands, grad)


def _training(causal: bool, torch: Any) -> Calls:
    from rooftile.torch import attention

    *operands, grad = (torch.randn(1, *ATTENTION_SHAPE, requires_grad=n < 3) for n in range(4))
    peer = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    given = operands, grad, torch
    return (
        partial(attention_gradients, partial(attention, causal=causal), *given),
        partial(attention_gradients, peer, *given),
    )


def _decoding(torch: Any) -> Calls:
    q, k, v = torch.randn(3, 1, *ATTENTION_SHAPE)
    given = q[:, :, -1:], k, v
    peer = torch.nn.functional.scaled_dot_product_attention
    return partial(ops.attention, *given), partial(peer, *given)


def _conv(layer: Layer, batch: int, last: bool, torch: Any) -> Calls:
    layout = torch.channels_last if last else torch.contiguous_format
    x = torch.randn(batch, layer.channels, layer.side, layer.side)
    weight = torch.randn(layer.outputs, layer.channels, layer.taps, layer.taps)
    operands = [a.to(memory_format=layout) for a in (x, weight)]
    options: dict[str, Any] = {"stride": layer.stride, "padding": layer.taps // 2}
    return partial(ops.conv, *operands, **options), partial(torch.conv2d, *operands, **options)


def all_cases() -> Iterator[OpCase]:
    for op in ("sum", "layer_norm", "softmax", "rms_norm", "argmax"):
        for shape in ROW_SHAPES:
            yield OpCase(f"{op} {shape[0]}x{shape[1]}", partial(_rows, op, shape))
    sizes = "x".join(map(str, ATTENTION_SHAPE))
    for kind in ("full", "causal"):
        yield OpCase(f"attention {sizes}, {kind}", partial(_attention, kind == "causal"))
        name = f"attention {sizes}, {kind}, forward and backward"
        yield OpCase(name, partial(_training, kind == "causal"))
    yield OpCase(f"attention {sizes}, one query", _decoding)
    for group, batch, last in (("conv batch 1", 1, False), ("conv batch 8 channels-last", 8, True)):
        for layer in RESNET_18:
            name = "{0}x{1}x{1} to {2}, {3}x{3}/{4}".format(*layer)
            yield OpCase(f"{group}: {name}", partial(_conv, layer, batch, last), group)
