"""The ops that run on matrix instructions, beside the vendor's libraries through torch."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import rooftile as rt
from rooftile import ops
from rooftile.bench.gpu import measuring
from rooftile.bench.gpu.measuring import Call, Cases, Row, normal, torch_for_cuda

MATMUL_SIZES = (4096, 8192)
NARROW_SIZE = 4096
ATTENTION = (1, 16, 8192, 128)  # batches, heads, tokens, and the depth of a head
IMAGES = 64
_SCALE_BLOCK = 128
_FEW_ROWS = 16
# Channels in and out, the image's side, the window's and the stride. The first five span the rest.
_RESNET_50 = (
    *((3, 64, 224, 7, 2), (64, 64, 56, 3, 1), (128, 512, 28, 1, 1), (256, 256, 28, 3, 2)),
    *((512, 512, 7, 3, 1), (64, 64, 56, 1, 1), (64, 256, 56, 1, 1), (256, 64, 56, 1, 1)),
    *((256, 128, 56, 1, 1), (128, 128, 56, 3, 2), (256, 512, 56, 1, 2), (512, 128, 28, 1, 1)),
    *((128, 128, 28, 3, 1), (512, 256, 28, 1, 1), (256, 1024, 14, 1, 1), (512, 1024, 28, 1, 2)),
    *((1024, 256, 14, 1, 1), (256, 256, 14, 3, 1), (1024, 512, 14, 1, 1), (512, 512, 14, 3, 2)),
    *((512, 2048, 7, 1, 1), (1024, 2048, 14, 1, 2), (2048, 512, 7, 1, 1)),
)


def _fastest(calls: Mapping[str, Call]) -> str:
    """Of those that can run."""
    seconds = {}
    for name, call in calls.items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
            call()
            seconds[name] = measuring.device_seconds(call)
    return min(seconds, key=seconds.__getitem__)


def _matmul(size: int) -> Row:
    a, b, out = (normal(size, size) for _ in range(3))
    calls: dict[str, Call] = {
        "rooftile": partial(ops.matmul, a, b, out=out),
        "torch": partial(torch_for_cuda().matmul, a, b, out=out),
    }
    row: Row = {"peer": "cuBLAS"}
    if triton := measuring.triton_kernels():
        configs = triton.matmuls(a, b, out)
        row["triton_config"] = _fastest(configs)
        calls["triton"] = configs[row["triton_config"]]
    exact = a.double() @ b.double()
    for name, call in calls.items():
        measuring.check(name, call, out, exact)
    return row | measuring.rates(calls, 2 * size**3)


def _narrow(scheme: str, rows: int) -> Row:
    """Weights as [outputs, inputs]. For fp8 the other operand is quantised too."""
    torch, size = torch_for_cuda(), NARROW_SIZE
    x, weights, out = normal(rows, size), normal(size, size), normal(rows, size)
    narrow = ops.quantize(weights, scheme, _SCALE_BLOCK)
    left = ops.quantize(x, scheme, _SCALE_BLOCK) if scheme == "fp8" else x
    ours = partial(ops.matmul, left, narrow.T, out=out)

    def widened(x: Any) -> Any:
        return x if torch.is_tensor(x) else ops.dequantize(replace(x, dtype=rt.f32))

    measuring.check("rooftile", ours, out, widened(left).double() @ widened(narrow).double().T)
    peers: dict[str, Call] = {"cuBLAS in bf16": partial(torch.matmul, x, weights.T, out=out)}
    if scheme == "fp8":
        a, b = (each.to(torch.float8_e4m3fn) for each in (x, weights))
        one = torch.ones((), device=out.device)
        scaled = partial(torch._scaled_mm, a, b.T, one, one, out_dtype=out.dtype)
        peers["cuBLAS in fp8, one scale"] = scaled
    peer = _fastest(peers)
    calls: dict[str, Call] = {"rooftile": ours, "torch": peers[peer]}
    return {"peer": peer} | measuring.rates(calls, 2 * rows * size**2)


def _attention(causal: bool, backward: bool) -> Row:
    torch, kinds = torch_for_cuda(), importlib.import_module("torch.nn.attention")
    *operands, grad = (normal(*ATTENTION) for _ in range(4))
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal)
    ours = importlib.import_module("rooftile.torch").attention if backward else ops.attention

    def step(attend: Callable[..., Any], given: list[Any], grad: Any) -> list[Any]:
        """With `backward`, both passes."""
        out = attend(*given)
        return [out, *torch.autograd.grad(out, given, grad)] if backward else [out]

    def with_back_end(kind: Any) -> list[Any]:
        with kinds.sdpa_kernel(kind):
            return step(theirs, operands, grad)

    last_head = [x[:, -1:].float().requires_grad_(backward) for x in operands]
    operands = [x.requires_grad_(backward) for x in operands]
    call = partial(step, partial(ours, causal=causal), operands, grad)
    for got, exact in zip(call(), step(theirs, last_head, grad[:, -1:].float()), strict=True):
        # Weights and their gradients are rounded to bf16 on the way.
        measuring.require_close("rooftile", got.detach()[:, -1:], exact.detach(), 32)
    names = "FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"
    peers = {name: partial(with_back_end, getattr(kinds.SDPBackend, name)) for name in names}
    peer, (batches, heads, tokens, depth) = _fastest(peers), ATTENTION
    operations = (14 if backward else 4) * batches * heads * tokens**2 * depth / (1 + causal)
    calls: dict[str, Call] = {"rooftile": call, "torch": peers[peer]}
    return {"peer": peer.lower()} | measuring.rates(calls, operations)


def _conv(inputs: int, outputs: int, side: int, window: int, stride: int) -> Row:
    torch = torch_for_cuda()
    made = (side - 1) // stride + 1
    shapes = (IMAGES, side, side, inputs), (outputs, window, window, inputs)
    x, weight, out = (
        normal(*s).permute(0, 3, 1, 2) for s in (*shapes, (IMAGES, made, made, outputs))
    )
    options: dict[str, Any] = {"stride": stride, "padding": window // 2}
    theirs = partial(torch.nn.functional.conv2d, **options)
    calls: dict[str, Call] = {
        "rooftile": partial(ops.conv, x, weight, out=out, **options),
        "torch": partial(theirs, x, weight),
    }
    measuring.check("rooftile", calls["rooftile"], out, theirs(x.float(), weight.float()))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        return {"peer": "cuDNN"} | measuring.rates(calls, 2 * out.numel() * inputs * window**2)


def cases(more: bool) -> Cases:
    found: Cases = {f"matmul: bf16 {n}^3": partial(_matmul, n) for n in MATMUL_SIZES}
    narrow = [("fp8", NARROW_SIZE), ("int8", NARROW_SIZE), ("int4", _FEW_ROWS)]
    for scheme, rows in narrow:
        found[f"narrow: {scheme}, {rows} rows"] = partial(_narrow, scheme, rows)
    for name, causal, backward in [
        ("whole", False, False),
        ("causal", True, False),
        ("causal, with gradients", True, True),
    ]:
        found[f"attention: {name}"] = partial(_attention, causal, backward)
    for layer in _RESNET_50 if more else _RESNET_50[:5]:
        found["conv: {} to {} on {}², {}² by {}".format(*layer)] = partial(_conv, *layer)
    return found
