"""`rt.Tape`: gradients without torch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np

from rooftile.gradients.calls import (
    GradientError,
    assign,
    in_parts,
    is_float_array,
    leaves_of,
    mapped,
    needs_dense_copy,
)
from rooftile.gradients.recording import TapeRecording
from rooftile.gradients.reverse import ReversePass
from rooftile.ir.types import find_dtype
from rooftile.language.core.trace import tracing
from rooftile.runtime.array import Array
from rooftile.runtime.device import Operand
from rooftile.runtime.differentiating import unrecorded
from rooftile.runtime.operands import Pinned, is_array, to_operand
from rooftile.runtime.outputs import empty_like_kind
from rooftile.runtime.settings import current

_Sources = TypeVar("_Sources")


class Tape:
    """Records this thread's launches, ops and copies within a `with` block, for `gradient`."""

    def __init__(self) -> None:
        self._recording: TapeRecording | None = None
        self._is_open = False
        self._going_back = threading.Lock()

    def __enter__(self) -> Tape:
        if self._recording is not None:
            raise GradientError("a tape records once: make a new rt.Tape()")
        if current.tape is not None:
            raise GradientError("this thread is recording a tape already, and tapes do not nest")
        if current.recorder is not None or tracing.trace is not None:
            raise GradientError("a tape cannot start in a graph or a kernel: start it outside")
        self._recording, self._is_open = TapeRecording(), True
        current.change("tape", self._recording)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_open = False
        current.change("tape", None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Within it nothing is differentiated, so what launches and ops write is a constant."""
        recording = self._own()
        before, recording.is_paused = recording.is_paused, True
        try:
            yield
        finally:
            recording.is_paused = before

    def gradient(self, loss: Any, sources: _Sources) -> _Sources:
        """The gradient of a one-element array with respect to each of `sources`.

        Those are arrays, alone or in lists, tuples, dicts or structs. The result has the same form,
        with a new array like each. It is for a source's contents when the tape first read it.
        """
        recording, given = self._own(), leaves_of(sources)
        names = [f"source {at}" for at in range(len(given))] if len(given) > 1 else ["the source"]
        with self._going_back, unrecorded():
            view = _float_array(loss, "the loss")
            if view.size != 1 or view.dtype.kind == "c":
                raise GradientError(
                    f"the loss must be one real number, but is {find_dtype(view.dtype)} of shape "
                    f"{view.shape}. Sum it with a kernel or with ops.sum, on the tape"
                )
            views = [in_parts(_float_array(*named)) for named in zip(given, names, strict=False)]
            for each, name in zip(views, names, strict=False):
                if needs_dense_copy(each):
                    raise GradientError(
                        f"{name} is a broadcast or is misaligned. Pass the array that it views"
                    )
            regions = [recording.regions.of(each) for each in views]
            going = ReversePass(recording, recording.regions.of(view), regions)
            found = iter(going.gradients(names, [partial(_like, x) for x in given]))
        return mapped(sources, lambda _: next(found))  # type: ignore[no-any-return]

    def _own(self) -> TapeRecording:
        if self._recording is None:
            raise GradientError("this tape has recorded nothing: use `with rt.Tape() as tape:`")
        if self._is_open and current.tape is not self._recording:
            raise GradientError("another thread is still recording this tape")
        return self._recording


def _float_array(x: Any, name: str) -> Operand:
    if not is_array(x):
        remedy = "Pass the array that the launches were given: a number has no place on a tape"
        raise GradientError(f"{name} is a {type(x).__name__}, and not an array. {remedy}")
    view = to_operand(x, name)
    if not is_float_array(in_parts(view)):
        raise GradientError(f"{name} is {find_dtype(view.dtype)}, but only floats have gradients")
    return view


def _like(source: Any, gradient: Operand, may_keep: bool) -> Any:
    """A gradient as an array of the kind and the type of its source."""
    view = to_operand(source, "a source")
    if may_keep and gradient.dtype == view.dtype and min(view.strides, default=0) >= 0:
        if isinstance(source, Pinned):
            return Array(gradient, source._device)
        if isinstance(source, np.ndarray):
            return gradient
    made = empty_like_kind(source, view.shape, view.dtype)
    target = in_parts(to_operand(made, "a gradient"))
    if isinstance(target, np.ndarray):
        target[...] = gradient
    else:
        assign.over(target.shape)(gradient, target)
    return made
