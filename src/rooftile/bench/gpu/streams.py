"""Element-wise kernels and row ops over large arrays, beside a copy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rooftile import ops
from rooftile.bench.gpu import measuring, with_rooftile
from rooftile.bench.gpu.measuring import Call, Cases, Row

_ROW = 4096
_BYTES = {"float32": 4, "bfloat16": 2}


def _element_wise(kernel: Any, exact: Callable[..., Any], dtype: str, shape: Any, skip: int) -> Row:
    size = measuring.STREAM_BYTES
    count = size // _BYTES[dtype]
    whole = [measuring.normal(count + skip, dtype=dtype) for _ in range(3)]
    x, y, out = (array[skip:].view(shape) for array in whole)
    calls: dict[str, Call] = {
        "rooftile": partial(kernel.over(tuple(x.shape)), x, y, out),
        "copy": partial(whole[2][:count].copy_, whole[0][:count]),
    }
    measuring.check("rooftile", calls["rooftile"], out, exact(x.float(), y.float()))
    return measuring.bandwidths(calls, {"rooftile": 3 * size, "copy": 2 * size})


def _rows(name: str, length: int) -> Row:
    size, functional = measuring.STREAM_BYTES, measuring.torch_for_cuda().nn.functional
    x, out = (measuring.normal(max(size // 2 // length, 1), length) for _ in range(2))
    theirs = {
        "softmax": partial(functional.softmax, dim=-1),
        "rms_norm": partial(functional.rms_norm, normalized_shape=(length,), eps=1e-6),
        "layer_norm": partial(functional.layer_norm, normalized_shape=(length,)),
    }[name]
    calls: dict[str, Call] = {
        "rooftile": partial(getattr(ops, name), x, out=out),
        "copy": partial(out.copy_, x),
        "torch": partial(theirs, x),
    }
    measuring.check("rooftile", calls["rooftile"], out, theirs(x.float()))
    return measuring.bandwidths(calls, dict.fromkeys(calls, 2 * x.nbytes))


def cases() -> Cases:
    add = partial(_element_wise, with_rooftile.add, lambda x, y: x + y)
    swiglu = partial(_element_wise, with_rooftile.swiglu, lambda x, y: x * x.sigmoid() * y)
    found: Cases = {}
    for dtype, label in (("float32", "f32"), ("bfloat16", "bf16")):
        found[f"element-wise: add, {label}"] = partial(add, dtype, (-1,), 0)
        found[f"element-wise: add, {label} in 2-D"] = partial(add, dtype, (-1, _ROW), 0)
        found[f"element-wise: add, {label} misaligned"] = partial(add, dtype, (-1,), 1)
        found[f"element-wise: swiglu, {label}"] = partial(swiglu, dtype, (-1,), 0)
    rows = ("softmax", _ROW), ("softmax", 32768), ("rms_norm", _ROW), ("layer_norm", _ROW)
    return found | {f"rows: {name}, bf16 of {n}": partial(_rows, name, n) for name, n in rows}
