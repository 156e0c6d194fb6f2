"""The ops that a file of problems may name: their columns, and the call that a row stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rooftile import ops
from rooftile.ir.types import DType, bf16, f16, f32, f64, i8
from rooftile.runtime import registry
from rooftile.runtime.array import asarray

Shape = tuple[int, ...]

_FLOATS = (f32, f64, f16, bf16)


@dataclass(frozen=True)
class ProblemArrays:
    """Makes arrays that are random, so that a wrong candidate shows, and laid out as the user's."""

    dtype: DType
    batch: int | None

    def shared(self, *shape: int) -> Any:
        values = np.random.default_rng(shape).standard_normal(shape, np.float32)
        if not self.dtype.is_float:
            values *= 16
        array = values.astype(self.dtype.dtype, copy=False)
        return array if registry.device().on_host else asarray(array)

    def batched(self, *shape: int, first_axis_last: bool = False) -> Any:
        outer = [self.batch] if self.batch else []
        if not first_axis_last:
            return self.shared(*outer, *shape)
        axes = list(range(len(outer) + len(shape)))
        axes.insert(len(outer), axes.pop())
        return self.shared(*outer, *shape[1:], shape[0]).transpose(*axes)


@dataclass(frozen=True)
class CatalogueEntry:
    run: Callable[..., object]  # takes Operands, the sizes, and by keyword the other columns
    sizes: tuple[str, ...]  # columns of whole numbers
    shapes: Callable[..., Sequence[Shape]]  # at most those of one batch, given sizes and options
    flags: tuple[str, ...] = ()  # optional yes-or-no columns
    options: Mapping[str, int] = field(default_factory=dict)  # optional numbers, and their least
    dtypes: tuple[DType, ...] = _FLOATS
    divides: tuple[tuple[str, str], ...] = ()  # pairs of columns
    at_most: tuple[tuple[str, str], ...] = ()

    @property
    def columns(self) -> set[str]:
        return {*self.sizes, *self.flags, *self.options}


def _matmul(
    make: ProblemArrays,
    m: int,
    n: int,
    k: int,
    transpose_a: bool = False,
    transpose_b: bool = False,
    bias: bool = False,
) -> object:
    a = make.batched(m, k, first_axis_last=transpose_a)
    b = make.batched(k, n, first_axis_last=transpose_b)
    return ops.matmul(a, b, bias=make.shared(n) if bias else None)


def _attention(
    make: ProblemArrays,
    heads: int,
    queries: int,
    keys: int,
    features: int,
    kv_heads: int | None = None,
    causal: bool = False,
) -> object:
    k, v = (make.batched(kv_heads or heads, keys, features) for _ in range(2))
    return ops.attention(make.batched(heads, queries, features), k, v, causal=causal)


def _conv(
    make: ProblemArrays,
    channels: int,
    height: int,
    width: int,
    outputs: int,
    taps: int,
    groups: int = 1,
    bias: bool = False,
    channels_last: bool = False,
    **window: Any,
) -> object:
    x = make.batched(channels, height, width, first_axis_last=channels_last)
    weight = make.shared(outputs, channels // groups, taps, taps)
    return ops.conv(x, weight, make.shared(outputs) if bias else None, groups=groups, **window)


def _gelu(make: ProblemArrays, m: int, n: int, tanh: bool = False) -> object:
    return ops.gelu(make.batched(m, n), "tanh" if tanh else "none")


def _along_rows(name: str, vectors: int = 0) -> CatalogueEntry:
    """`vectors`: how many arrays of one number for each column it takes, in place of an axis."""

    def run(make: ProblemArrays, m: int, n: int) -> object:
        rest = [make.shared(n)] * vectors or [-1]
        return getattr(ops, name)(make.batched(m, n), *rest)

    return CatalogueEntry(
        run, ("m", "n"), lambda m, n: [(m, n), (m, 1 if name in _REDUCTIONS else n)]
    )


def _conv_shapes(
    channels: int, height: int, width: int, outputs: int, taps: int, padding: int = 0, **_: int
) -> list[Shape]:
    result = outputs, height + 2 * padding, width + 2 * padding
    return [(channels, height, width), (outputs, channels, taps, taps), result]


_REDUCTIONS = "sum prod mean var max min argmax argmin logsumexp".split()

OPS: Mapping[str, CatalogueEntry] = {
    "matmul": CatalogueEntry(
        _matmul,
        ("m", "n", "k"),
        lambda m, n, k: [(m, k), (k, n), (m, n)],
        flags=("transpose_a", "transpose_b", "bias"),
        dtypes=(*_FLOATS, i8),
    ),
    "attention": CatalogueEntry(
        _attention,
        ("heads", "queries", "keys", "features"),
        lambda heads, queries, keys, features, **_: [(2, heads, queries + keys, features)],
        flags=("causal",),
        options={"kv_heads": 1},
        divides=(("kv_heads", "heads"),),
    ),
    "conv": CatalogueEntry(
        _conv,
        ("channels", "height", "width", "outputs", "taps"),
        _conv_shapes,
        flags=("bias", "channels_last"),
        options={"stride": 1, "padding": 0, "dilation": 1, "groups": 1},
        divides=(("groups", "channels"), ("groups", "outputs")),
    ),
    "layer_norm": _along_rows("layer_norm", 2),
    "rms_norm": _along_rows("rms_norm", 1),
    "gelu": CatalogueEntry(_gelu, ("m", "n"), lambda m, n: [(2, m, n)], flags=("tanh",)),
    "topk": CatalogueEntry(
        lambda make, m, n, k: ops.topk(make.batched(m, n), k),
        ("m", "n", "k"),
        lambda m, n, k: [(m, n), (2, m, k)],
        at_most=(("k", "n"),),
    ),
    **{name: _along_rows(name) for name in ("softmax", "log_softmax", *_REDUCTIONS, "cumsum")},
}
