"""What a product or a convolution does to each sum before it stores it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import rooftile as rt
from rooftile.ops._arguments import NUMBERS, ArrayView, Call, shown


@rt.struct
class WithOperands:
    """An epilogue that also takes an element of each array. They have the result's shape."""

    function: rt.Const[Callable[..., Any]]
    arrays: tuple[Any, ...]


def checked_operands(
    call: Call, epilogue: Any, operands: Any, shape: tuple[int, ...]
) -> list[ArrayView]:
    if epilogue is not None and not callable(epilogue):
        raise call.error(f"epilogue must be an @rt.function of one element, not {shown(epilogue)}")
    if not isinstance(operands, tuple | list):
        raise call.error(f"operands must be a tuple of arrays, not {type(operands).__name__}")
    if operands and epilogue is None:
        raise call.error("operands are for an epilogue, and there is none")
    views = [call.input(f"operands[{at}]", x, NUMBERS) for at, x in enumerate(operands)]
    for at, view in enumerate(views):
        require_broadcast(call, f"operands[{at}]", view, shape)
    return views


def require_broadcast(call: Call, name: str, x: ArrayView, shape: tuple[int, ...]) -> None:
    pairs = zip(x.shape[::-1], shape[::-1], strict=False)
    if len(x.shape) > len(shape) or any(n not in (1, full) for n, full in pairs):
        raise call.error(f"{name} does not broadcast to the result's shape, {shape}")


def joined(epilogue: Any, arrays: Sequence[Any]) -> Any:
    """As one argument of a tuned function."""
    return WithOperands(epilogue, tuple(arrays)) if arrays else epilogue


def parted(epilogue: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function or None, and its operands."""
    if isinstance(epilogue, WithOperands):
        return epilogue.function, epilogue.arrays
    return epilogue, ()
