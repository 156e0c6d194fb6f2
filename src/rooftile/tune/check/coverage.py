"""What the checks of a config have shown, and whether that covers another call.

On zeros, wrong code agrees with right code. At 1024 elements, so does code that drops a tail.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from numbers import Integral
from typing import Any

import numpy as np

from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import as_strided
from rooftile.tune.check import compare
from rooftile.tune.check.compare import Values
from rooftile.tune.check.regions import kernels, read, stays_on_device
from rooftile.tune.keys.arguments import is_number
from rooftile.tune.keys.naming import digest
from rooftile.tune.keys.reach import Step, arrays_in, readable_operand

# How much an input can show. BLANK holds only zeros, infinities and NaN, and SPARSE mostly zeros.
BLANK, CONSTANT, SPARSE, VARIED = range(4)

_MOST_CHECKS = 64  # of one config: this many cover every call
_MOST_INCONCLUSIVE = 4  # a function may rightly give zero for anything
_WHOLE_BYTES = 1 << 14  # the sample of so small an array is all of it
_SAMPLE = 61
_FIRST_LOOKS = 16  # at an array that is seldom looked at. Then the gaps double
_LONGEST_GAP = 1024

# Whether a warm call must go the slow way, given its values.
Watch = Callable[[tuple[Any, ...]], bool]


def variety(operand: Operand) -> int:
    if not operand.size or not compare.can_poison(operand.dtype):
        return VARIED
    if stays_on_device(operand) and operand.size > 1 and operand.dtype.kind != "c":
        counted = kernels().census(operand)
        if not (counted.finite_and_not_zero and counted.unlike_the_first):
            return CONSTANT if counted.finite_and_not_zero else BLANK
        return SPARSE if 4 * counted.not_zero <= operand.size else VARIED
    values = read(operand)
    first, level, previous = values[(slice(1),) * values.ndim], BLANK, b""
    with np.errstate(all="ignore"):
        for at in compare.chunks(values.shape):
            part = values[at]
            if (bits := part.tobytes()) == previous:
                continue
            previous = bits
            if ((part != 0) & np.isfinite(part)).any():
                level = CONSTANT
            if level and not compare.identical(part, first).all():
                return SPARSE if _is_sparse(values) else VARIED
    if level and values.size == 1:
        return CONSTANT if first.item() == 1 else VARIED
    return level


def _is_sparse(values: Values) -> bool:
    counts = (np.count_nonzero(values[at] != 0) for at in compare.chunks(values.shape))
    return all(4 * total <= values.size for total in accumulate(counts))


def _operand(value: Any) -> Operand:
    operand = None if is_number(value) or type(value) is list else readable_operand(value)
    return np.asarray(value) if operand is None else operand


def _sample(value: Any) -> bytes:
    operand = value if type(value) is np.ndarray else _operand(value)
    if isinstance(operand, DeviceView):
        corner = [min(n, _SAMPLE) for n in operand.shape[-1:]]
        return read(as_strided(operand, corner, operand.strides[-1:])).tobytes()
    if operand.nbytes <= _WHOLE_BYTES:
        return operand.tobytes()
    return operand.flat[:: operand.size // _SAMPLE | 1].tobytes()


@dataclass(frozen=True)
class Check:
    """One that a config passed. Inputs go by the digests of their places."""

    sizes: dict[str, list[int]]  # the shapes, and the ints. Empty if the function gave nothing
    plain: dict[str, int]  # the variety of the inputs that are not VARIED
    inconclusive: str  # if the outputs were blank and no input was: a digest of the inputs
    real: bool  # whether an input and an output were both arrays of varied data


@dataclass(frozen=True)
class _Input:
    position: int
    steps: tuple[Step, ...]
    value: Any
    operand: Operand

    @cached_property
    def variety(self) -> int:
        return variety(self.operand)


class Inputs:
    """The arrays and numbers of one call."""

    def __init__(self, values: tuple[Any, ...], constants: Sequence[bool]) -> None:
        self._data: dict[str, _Input] = {}
        self._ints: dict[str, int] = {}  # their positions
        self._sizes: dict[str, list[int]] = {}
        for n, value in enumerate(values):
            place = _place(n, "")
            if constants[n] and is_number(value):
                continue
            if is_number(value) and isinstance(value, Integral):
                self._ints[place], self._sizes[place] = n, [int(value)]
            elif is_number(value) or (type(value) is list and all(map(is_number, value))):
                self._data[place] = _Input(n, (), value, np.asarray(value))
            else:
                for part, operand in arrays_in(value):
                    self._data[_place(n, part.path)] = _Input(n, part.steps, part.value, operand)
        self._sizes |= {place: list(each.operand.shape) for place, each in self._data.items()}

    def check(self, ignored: Callable[[Operand], bool], outputs: Collection[Operand]) -> Check:
        """This call, as checked. `ignored` tells the arrays whose old contents did not matter."""
        inputs = {place: each for place, each in self._data.items() if not ignored(each.operand)}
        plain = {place: each.variety for place, each in inputs.items() if each.variety < VARIED}
        shown = max(map(variety, outputs), default=None)
        inconclusive = self._digest if shown == BLANK and BLANK not in plain.values() else ""
        real = (shown or BLANK) >= SPARSE and any(
            math.prod(each.operand.shape) > 1 for p, each in inputs.items() if p not in plain
        )
        return Check(self._sizes if outputs else {}, plain, inconclusive, real)

    @cached_property
    def _digest(self) -> str:
        return digest(*(_sample(each.value).hex() for each in self._data.values()))

    def _levels(self, checks: Sequence[Check]) -> dict[str, int]:
        places = {place for check in checks for place in check.plain}
        return {place: each.variety for place, each in self._data.items() if place in places}

    def _divisors(
        self, checks: Sequence[Check], levels: dict[str, int]
    ) -> dict[str, list[int]] | None:
        """Those of all sizes that were checked on data like this. None: they don't cover ours."""
        if sum(bool(check.inconclusive) for check in checks) < _MOST_INCONCLUSIVE:
            checks = [c for c in checks if not c.inconclusive or c.inconclusive == self._digest]
        telling = [
            check
            for check in checks
            if all(levels.get(p, VARIED) <= n for p, n in check.plain.items() if p in self._data)
        ]
        divisors = {}
        for place, sizes in self._sizes.items():
            # Blocks of an odd size are rare, so for those a check on any data will do.
            pairs = zip(_common(telling, place), _common(checks, place), strict=False)
            divisors[place] = [on_any if on_like % 2 else on_like for on_like, on_any in pairs]
            if not all(map(_divides, divisors[place], sizes)):
                return None
        return divisors if telling else None

    def covered_by(self, checks: Sequence[Check]) -> bool:
        many = len(checks) >= _MOST_CHECKS
        return many or self._divisors(checks, self._levels(checks)) is not None

    def watch(self, checks: Sequence[Check]) -> Watch | None:
        """For later calls with these shapes. None if the checks cover them, whatever they hold."""
        if len(checks) >= _MOST_CHECKS:
            return None
        now = self._levels(checks)
        widest = sorted((check.plain for check in checks), key=len)
        for levels in (*widest, now):
            reaches = all(level <= levels.get(place, VARIED) for place, level in now.items())
            if reaches and (divisors := self._divisors(checks, levels)) is not None:
                break
        else:
            return None
        ints = [(n, d) for place, n in self._ints.items() for d in divisors[place] if d != 1]
        limits = {place: level for place, level in levels.items() if level < VARIED}
        if all(check.inconclusive for check in checks) and len(checks) < _MOST_INCONCLUSIVE:
            limits = dict.fromkeys(self._data, -1)  # any other data may show more
        # As with a norm's weights of one, or a histogram's empty bins, which stay so for good.
        beside_real = any(check.real for check in checks)
        guards = [
            _Guard(self._data[p], n, seldom=beside_real)
            for p, n in limits.items()
            if p in self._data
        ]

        def watch(values: tuple[Any, ...]) -> bool:
            for guard in guards:
                if guard.is_exceeded(values):
                    return True
            return bool(ints) and not all(_divides(d, values[n]) for n, d in ints)

        return watch if guards or ints else None


class _Guard:
    """Notices when an input holds more varied data than any check has seen."""

    def __init__(self, watched: _Input, limit: int, *, seldom: bool) -> None:
        """`seldom`: after the first calls, a GPU, which a look waits for, is mostly left alone."""
        self._position, self._steps, self._limit = watched.position, watched.steps, limit
        self._seen, self._calls = _sample(watched.value), 0
        whole = isinstance(watched.operand, np.ndarray) and watched.operand.nbytes <= _WHOLE_BYTES
        # One element ends a constant, but sparse data must change widely, as a sample shows.
        self._sample_tells = whole or limit not in (BLANK, CONSTANT)
        self._small, self._dtype = whole and not watched.steps, watched.operand.dtype
        self._device = watched.operand.device if isinstance(watched.operand, DeviceView) else None
        self._seldom = seldom and self._device is not None

    def is_exceeded(self, values: tuple[Any, ...]) -> bool:
        value = values[self._position]
        if self._small and type(value) is np.ndarray and value.tobytes() == self._seen:
            return False  # the usual case, on the path of every warm call
        calls = self._calls = self._calls + 1
        due = calls < _FIRST_LOOKS or not calls & (calls - 1) or not calls % _LONGEST_GAP
        if self._seldom and not due:
            return False
        if getattr(self._device, "_capturing", False):  # memory can't be read
            return False
        try:
            for step, key in self._steps:
                value = step(value, key)
        except (AttributeError, LookupError, TypeError, ValueError):  # an object of another build
            return False
        sample = _sample(value)
        if sample == self._seen and self._sample_tells:
            return False
        operand = _operand(value)
        if self._limit == SPARSE and operand.dtype == self._dtype:
            drawn = np.frombuffer(sample, self._dtype)
            if 4 * np.count_nonzero(drawn) <= drawn.size:
                return False
        if variety(operand) > self._limit:
            return True
        self._seen = sample
        return False


def _common(checks: Sequence[Check], place: str) -> list[int]:
    seen = [check.sizes[place] for check in checks if place in check.sizes]
    return [math.gcd(*axis) for axis in zip(*seen, strict=False)]


def _divides(divisor: int, size: int) -> bool:
    return size % divisor == 0 if divisor else size == 0


def _place(position: int, path: str) -> str:
    return digest(f"#{position}{path}")[:8]
