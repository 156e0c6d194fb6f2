"""Hands a call that no launch list serves to whatever records it for a backward pass."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from importlib import import_module
from typing import Any, Protocol

from rooftile.runtime.settings import current

_DEEPEST = 24


class GradientRecorder(Protocol):
    """A tape's recording, or torch's autograd. Both are in `rooftile.gradients`."""

    def launch(self, launcher: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Run and record a call of a kernel's `Launcher`."""

    def op(self, op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call and record a function of `rooftile.ops`."""


def recorder_for(args: tuple[Any, ...], kwargs: dict[str, Any]) -> GradientRecorder | None:
    if current.recorder is not None:
        return None
    if (tape := current.tape) is not None:
        return tape  # type: ignore[no-any-return]
    tensor = getattr(torch := sys.modules.get("torch"), "Tensor", None)
    if torch and tensor and torch.is_grad_enabled():
        if _needs_gradient(args, tensor, 0) or _needs_gradient(kwargs.values(), tensor, 0):
            return _autograd()
    return None


@cache
def _autograd() -> GradientRecorder:
    return import_module("rooftile.gradients.autograd").Autograd()  # type: ignore[no-any-return]


def _needs_gradient(items: Iterable[Any], tensor: type[Any], depth: int) -> bool:
    for x in items:
        if isinstance(x, tensor):
            if x.requires_grad:
                return True
        elif depth < _DEEPEST and (parts := parts_of(x)):
            if _needs_gradient(parts, tensor, depth + 1):
                return True
    return False


def parts_of(x: Any) -> tuple[Any, ...] | list[Any] | None:
    """The items of a tuple or a list, or the fields of a struct."""
    if isinstance(x, tuple | list):
        return x
    if hasattr(type(x), "_rooftile_struct"):
        return [getattr(x, field.name, None) for field in dataclasses.fields(x)]
    return None


@contextmanager
def unrecorded() -> Iterator[None]:
    """Within it, neither a tape nor torch's autograd sees this thread's launches."""
    tape, no_grad = current.tape, getattr(sys.modules.get("torch"), "no_grad", nullcontext)
    current.change("tape", None)
    try:
        with no_grad():
            yield
    finally:
        current.change("tape", tape)
