"""Compares arrays a chunk at a time, so that it stays in cache and needs no large temporary."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from rooftile.ir.types import find_dtype

Values: TypeAlias = "np.ndarray[Any, Any]"
Tolerance: TypeAlias = "float | tuple[float, float] | None"

_finfo: Any = ml_dtypes.finfo  # NumPy's knows no bf16

_CHUNK = 1 << 14
_SCALE_SAMPLES = 4096
# Relative: above what reordering a sum of 10**5 terms costs, and below the error of tf32.
_WIDE_TOLERANCES = {32: 1e-4, 64: 1e-10}


def chunks(shape: tuple[int, ...]) -> Iterator[tuple[Any, ...]]:
    """Indices that cover an array of at least one axis, in order."""
    inner = math.prod(shape[1:])
    if inner > _CHUNK:
        for row in range(shape[0]):
            yield from ((slice(row, row + 1), *rest) for rest in chunks(shape[1:]))
    elif inner:
        step = _CHUNK // inner
        yield from ((slice(row, row + step),) for row in range(0, shape[0], step))


def same_bits(a: Values, b: Values) -> bool:
    return all(a[at].tobytes() == b[at].tobytes() for at in chunks(a.shape))


def is_inexact(dtype: np.dtype[Any]) -> bool:
    known = find_dtype(dtype)
    return known.part.is_float if known else dtype.kind in "fc"


def identical(a: Values, b: Values) -> Values:
    """Element by element, with NaN equal to NaN."""
    with np.errstate(all="ignore"):
        same: Values = (a == b) | ((a != a) & (b != b))
    return same


def _epsilon(dtype: np.dtype[Any]) -> float:
    return float(_finfo(dtype).eps)


def default_tolerance(dtype: np.dtype[Any]) -> float:
    if not is_inexact(dtype):
        return 0.0
    bits = min(_finfo(dtype).bits, 64)
    return _WIDE_TOLERANCES.get(bits) or (4 if bits == 16 else 1) * _epsilon(dtype)


def sampling_step(size: int) -> int:
    """The elements so far apart are all that a `Comparison` takes its allowance from."""
    return max(size // _SCALE_SAMPLES, 1) | 1


def _typical_size(values: Values) -> float:
    """A sum that cancels to almost nothing still has the rounding error of its neighbours."""
    sizes = np.abs(_widened(values.flat[:: sampling_step(values.size)])).astype(np.float64)
    sizes = np.sort(sizes[np.isfinite(sizes) & (sizes > 0)])
    if not sizes.size:
        return 0.0
    root_mean_square = sizes[-1] * np.sqrt(np.mean((sizes / sizes[-1]) ** 2))
    # A few huge values, such as a mask's -1e30, must not excuse every other element.
    return float(min(root_mean_square, 1000 * sizes[sizes.size // 4]))


def _widened(values: Values) -> Values:
    if not is_inexact(values.dtype):
        return values.astype(np.float64)
    return values.astype(np.float32) if values.dtype.itemsize < 4 else values


class Allowance(NamedTuple):
    """An error may be `relative * max(|expected|, floor) + absolute`."""

    relative: float
    floor: float
    absolute: float
    rounding: float  # relative: all that is allowed of an element that an update left alone


class Comparison:
    """Against one expected array."""

    def __init__(self, expected: Values, dtype: np.dtype[Any], tolerance: Tolerance) -> None:
        self._expected = expected
        self._relative = self._absolute = self._floor = 0.0
        inexact = is_inexact(dtype) or is_inexact(expected.dtype)
        if isinstance(tolerance, tuple) and (inexact or dtype.kind in "iu"):
            self._relative, self._absolute = tolerance
        elif inexact and not isinstance(tolerance, tuple):
            default = max(default_tolerance(dtype), default_tolerance(expected.dtype))
            self._relative = default if tolerance is None else tolerance
            with np.errstate(all="ignore"):
                self._floor = _typical_size(expected)
            if tolerance is None and is_inexact(dtype):
                self._absolute = float(_finfo(dtype).smallest_subnormal)
        self._guards_updates = tolerance is None and is_inexact(dtype)

    def allowance(self, dtype: np.dtype[Any]) -> Allowance:
        rounding = 2 * _epsilon(dtype) if self._guards_updates else math.inf
        return Allowance(self._relative, self._floor, self._absolute, rounding)

    def close(self, actual: Values, at: tuple[Any, ...]) -> Values:
        """Which elements of the chunk `actual[at]` pass."""
        got, want = actual[at], self._expected[at]
        if not (self._relative or self._absolute):
            return identical(got, want)
        with np.errstate(all="ignore"):
            got, want = _widened(got), _widened(want)
            allowed = self._relative * np.maximum(np.abs(want), self._floor) + self._absolute
            close: Values = (np.abs(got - want) <= allowed) & np.isfinite(want)
            return close if close.all() else close | identical(got, want)

    def _skipped(self, got: Values, want: Values, start: Values) -> Values:
        """Elements that an update left alone, though it moved them by more than rounding does.

        `x += 1` moves a million by less than any tolerance.
        """
        alone: Values = got == start
        if not alone.any():
            return alone
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.abs(_widened(got) - _widened(want)), posinf=0)
            rounding = 16 * error[~alone].max(initial=0)
            least = np.maximum(rounding, 2 * _epsilon(got.dtype) * np.abs(_widened(want)))
        return np.asarray(alone & (error > least) & ~alone.all())

    def difference(self, actual: Values, start: Values | None = None) -> str:
        """The first element that differs, or "". `start` is what an in-place update began with."""
        alike = actual.dtype == self._expected.dtype
        for at in chunks(actual.shape):
            got, want = actual[at], self._expected[at]
            if alike and got.tobytes() == want.tobytes():
                continue
            bad = ~self.close(actual, at)
            if start is not None and self._guards_updates:
                bad |= self._skipped(got, want, start[at])
            if bad.any():
                inside = np.unravel_index(bad.argmax(), bad.shape)
                index = [int(n) for n in inside]
                for axis, part in enumerate(at):
                    index[axis] += part.start
                return f"{index} is {got[inside]}, not {want[inside]}"
        return ""


def poison_for(expected: Values) -> Values:
    """Values that no tolerance takes for `expected`. Nearly all are the same."""
    if expected.dtype.kind == "b":
        return ~expected
    inexact = is_inexact(expected.dtype)
    usual = np.nan if inexact else int.from_bytes(b"\x55" * expected.dtype.itemsize)
    poison = np.full(expected.shape, usual, expected.dtype)
    with np.errstate(all="ignore"):
        poison[expected != expected if inexact else expected == poison] = 1
    return poison


def sorted_flat(values: Values) -> Values:
    narrow = is_inexact(values.dtype) and values.dtype.itemsize < 4
    return np.sort(values.astype(np.float32) if narrow else values, axis=None).astype(values.dtype)


def can_poison(dtype: np.dtype[Any]) -> bool:
    return is_inexact(dtype) or dtype.kind in "biu"
