"""The custom ops of `rooftile.torch`. They join the launch list, and check their own arguments."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rooftile import ops
from rooftile.torch.compiler.building import Lazy
from rooftile.torch.compiler.rules.table import Lowerer, lowers, need


def _call(function: Callable[..., Any], name: str, b: Lowerer, *given: Any) -> Lazy:
    """The last argument is a number, which `function` takes under `name`."""
    *tensors, number = given
    need(isinstance(number, int | float), f"its {name} varies from call to call")
    target = b.allocate(b.result.shape, b.result.dtype)
    return b.call(function, [*map(b.stored_if_given, tensors)], target, None, **{name: number})


for _op, _name in {
    "softmax": "axis",
    "log_softmax": "axis",
    "layer_norm": "eps",
    "rms_norm": "eps",
}.items():
    lowers(f"rooftile.{_op}")(partial(_call, getattr(ops, _op), _name))


@lowers("rooftile.matmul")
def _matmul(b: Lowerer, x: Lazy, y: Lazy) -> Lazy:
    return b.call(
        ops.matmul, [b.stored(x), b.stored(y)], b.allocate(b.result.shape, b.result.dtype)
    )
