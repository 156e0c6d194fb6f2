"""What the trusted function gave, and the check of another run against it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np

from rooftile.ir.types import find_dtype
from rooftile.runtime.device import DeviceView, Operand
from rooftile.runtime.operands import is_array, pinned_device
from rooftile.runtime.overlap import overlap
from rooftile.tune.check import compare
from rooftile.tune.check.compare import Comparison, Tolerance, Values
from rooftile.tune.check.regions import (
    ArraySpan,
    copy_of,
    kernels,
    read,
    same_view,
    stays_on_device,
    surely_passes,
    write,
)
from rooftile.tune.check.rehearsal import Rehearsal
from rooftile.tune.check.variation import Variation
from rooftile.tune.keys.arguments import is_number, leaves, operand_of
from rooftile.tune.keys.naming import describe
from rooftile.tune.keys.reach import arrays_in

_RESULT = "the result"
_SMALL_BYTES = 1 << 16

Overwritten: TypeAlias = "list[Values] | Literal[True] | None"


class Output:
    """A region as the trusted function left it."""

    def __init__(self, region: ArraySpan, tolerance: Tolerance) -> None:
        self.region = region
        self.values = copy_of(region.operand) if region.changed() else region.before
        self._tolerance = tolerance
        self.variation = Variation()
        # Per chunk, a bit for each element that is overwritten without being read. True: all are.
        self.overwritten: Overwritten = None

    def difference(self) -> str:
        region = self.region
        if not region.written and not region.changed():
            return ""
        start = None if self.overwritten else region.before
        found = self.variation.difference(region.operand, self.values, self._tolerance, start)
        return found and region.name + found

    def poison(self) -> None:
        """Spoil what is overwritten. Before that is known, spoil everything."""
        region, on_device = self.region, isinstance(self.region.operand, DeviceView)
        region.written = True
        if not isinstance(self.overwritten, list):
            _spoil(region.operand, self.values)
            return
        target, values = (
            read(region.before).copy() if on_device else read(region.operand),
            read(self.values),
        )
        for bits, at in zip(self.overwritten, compare.chunks(target.shape), strict=True):
            part = target[at]
            mask = np.unpackbits(bits, count=part.size).reshape(part.shape).view(bool)
            np.copyto(part, compare.poison_for(values[at]), where=mask)
        if on_device:
            write(region.operand, target)

    def learn(self) -> bool:
        """After the trusted function ran again. Whether that excuses more than before."""
        if self.variation.unordered or not self.difference():
            return False
        self.variation.unordered = True
        return True

    def find_overwritten(self) -> Overwritten:
        """After the trusted function ran on poison. None if the old contents mattered."""
        if surely_passes(self.region.operand, self.values, self._tolerance):
            return True
        actual, values, before = map(read, (self.region.operand, self.values, self.region.before))
        comparison = Comparison(values, values.dtype, self._tolerance)
        masks, any_written, all_written = [], False, True
        for at in compare.chunks(actual.shape):
            written = comparison.close(actual, at)
            if not written.all():
                all_written = False
                spared = compare.identical(actual[at], compare.poison_for(values[at]))
                spared &= compare.identical(values[at], before[at])
                if not (written | spared).all():
                    return None
            any_written |= bool(written.any())
            masks.append(np.packbits(written))
        return (all_written or masks) if any_written else None


@dataclass(frozen=True)
class _Returned:
    """An array in the trusted function's result."""

    values: Operand
    shape: tuple[int, ...]
    blank: Callable[[], Any] | None  # allocates its like. None: it is an argument
    variation: Variation = field(default_factory=Variation)


def _detached(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def _parts(result: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for path, leaf, _ in leaves(result, _RESULT):
        held = {path + part.path: _detached(part.value) for part, _ in arrays_in(leaf)}
        parts |= held or {path: leaf}
    return parts


class Expected:
    def __init__(
        self, sandbox: Rehearsal, result: Any, tolerance: Tolerance, *, exact: bool
    ) -> None:
        """Just after the trusted run. `exact`: whether returned arrays must keep their dtypes."""
        self._tolerance, self._exact = tolerance, exact
        self.outputs = [Output(region, tolerance) for region in sandbox.regions]
        parts = _parts(result)
        self._result = {path: self._keep(leaf, path) for path, leaf in parts.items()}
        self._sandbox, left = sandbox, {p: _detached(a) for p, a in sandbox.new_arrays().items()}
        self._left = {path: self._keep(array, path) for path, array in left.items()}
        parts |= left
        returned = [operand_of(leaf, path) for path, leaf in parts.items() if is_array(leaf)]
        # A workspace may hold anything, and what is returned is compared as the result.
        self.outputs += [
            Output(region, tolerance)
            for region in sandbox.last.others
            if region not in sandbox.last.consumed
            and not any(overlap(region.operand, operand) for operand in returned)
        ]

    def _keep(self, leaf: Any, path: str) -> Any:
        if not is_array(leaf):
            return leaf
        operand = operand_of(leaf, path)
        for output in self.outputs:
            if same_view(output.region.operand, operand):
                return _Returned(output.values, operand.shape, None, output.variation)
        return _Returned(copy_of(operand), operand.shape, _allocator(leaf, operand))

    def forget_scratch(self, sandbox: Rehearsal) -> None:
        self.outputs = [output for output in self.outputs if output.region in sandbox.regions]

    def shows_nothing(self) -> bool:
        """Whether the run returned nothing, and left every array as it was."""
        wrote = any(output.region.written for output in self.outputs)
        return not wrote and self._result.get(_RESULT, ...) is None

    def only_returns(self) -> tuple[int, ...] | None:
        """The shape of the one new array that was returned, if nothing else came of the run."""
        kept = self._result.get(_RESULT)
        wrote = any(output.values is not output.region.before for output in self.outputs)
        return kept.shape if isinstance(kept, _Returned) and kept.blank and not wrote else None

    def poison(self) -> None:
        for output in self.outputs:
            if output.overwritten:
                output.poison()
        # A new output is likely to get the memory that the last run's output had, right answer and
        # all. So take that memory first, and spoil it.
        for kept in (*self._result.values(), *self._left.values()):
            if isinstance(kept, _Returned) and kept.blank and compare.can_poison(kept.values.dtype):
                count = 8 if kept.values.nbytes < _SMALL_BYTES else 1
                for blank in [kept.blank() for _ in range(count)]:
                    _spoil(operand_of(blank, _RESULT), kept.values)

    def difference(self, result: Any, *, ignoring: Output | None = None) -> str:
        """The first way in which the run that gave `result` differs, or ""."""
        found = [output.difference() for output in self.outputs if output is not ignoring]
        found += [self._leaf_difference(*each) for each in self._alike({}, self._left)]
        return next(filter(None, found), "") or self._result_difference(result)

    def _alike(self, parts: dict[str, Any], kept: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
        """The new arrays of this run that the trusted one made too. Others may be workspaces."""
        left = self._sandbox.new_arrays() if self._left else {}
        for path, got in (parts | left).items():
            if isinstance(want := kept.get(path), _Returned) and want.blank and is_array(got):
                operand = operand_of(got := _detached(got), path)
                if (operand.shape, operand.dtype) == (want.shape, want.values.dtype):
                    yield path, got, want

    def learn(self, result: Any) -> bool:
        """After the trusted function ran again. Whether that excuses more than before."""
        news = [output.learn() for output in self.outputs]
        for path, got, want in self._alike(_parts(result), self._result | self._left):
            news.append(want.variation.learn(operand_of(got, path), want.values, self._tolerance))
        return any(news)

    def answers(self) -> list[Operand]:
        """All that the trusted function gave."""
        found = [output.values for output in self.outputs if output.region.written]
        for kept in (*self._result.values(), *self._left.values()):
            if kept is not None:
                plain = kept if is_number(kept) or isinstance(kept, bool | np.bool_) else "other"
                found.append(kept.values if isinstance(kept, _Returned) else np.atleast_1d(plain))
        return found

    def _result_difference(self, result: Any) -> str:
        actual = _parts(result)
        # One function returns its output argument, as NumPy does, where another returns nothing.
        kept = self._result.get(_RESULT, ...)
        if result is None and isinstance(kept, _Returned) and not kept.blank:
            return ""
        if kept is None and is_array(result):
            operand = operand_of(result, _RESULT)
            if any(overlap(output.region.operand, operand) for output in self.outputs):
                return ""
        if actual.keys() != self._result.keys():
            return f"{_RESULT} has other parts: {list(actual)}, not {list(self._result)}"
        found = (self._leaf_difference(path, actual[path], self._result[path]) for path in actual)
        return next(filter(None, found), "")

    def _leaf_difference(self, path: str, got: Any, want: Any) -> str:
        if not all(is_array(v) or is_number(v) or isinstance(v, _Returned) for v in (got, want)):
            if not is_array(got) and not isinstance(want, _Returned):
                if describe(got) == describe(want):
                    return ""
                return f"{path} is {got!r}, not {want!r}"
            kinds = [
                "an array" if isinstance(v, _Returned) else type(v).__name__ for v in (got, want)
            ]
            return f"{path} is {kinds[0]}, not {kinds[1]}"
        tolerance = self._tolerance
        if tolerance is None and float in (type(got), type(want)):
            tolerance = compare.default_tolerance(np.dtype(np.float32))  # it may have been an f32
        if not isinstance(want, _Returned):
            want = _Returned(np.atleast_1d(want), (), None)
        operand = operand_of(got, path) if is_array(got) else np.asarray(got)
        if operand.shape != want.shape:
            return f"{path} has shape {operand.shape}, not {want.shape}"
        if self._exact and is_array(got) and operand.dtype != want.values.dtype:
            return f"{path} has dtype {operand.dtype}, not {want.values.dtype}"
        found: str = want.variation.difference(operand, want.values, tolerance)
        return found and path + (found if operand.shape else found.removeprefix("[0]"))


def _allocator(array: Any, operand: Operand) -> Callable[[], Any]:
    """Allocates from where `array` came from, and does not keep it alive."""
    shape, dtype = operand.shape, operand.dtype
    if hasattr(array, "new_empty"):  # a torch tensor
        like = array.new_empty(0)
        return lambda: like.new_empty(shape)
    if (device := pinned_device(array)) and (element := find_dtype(dtype)):
        return lambda: device._allocate(shape, element)
    return lambda: np.empty(shape, dtype)


def _spoil(blank: Operand, expected: Operand) -> None:
    if stays_on_device(blank, expected):
        kernels().spoil(blank, expected)
        return
    values = read(expected)
    target = np.empty_like(values) if isinstance(blank, DeviceView) else read(blank)
    for at in compare.chunks(target.shape):
        target[at] = compare.poison_for(values[at])
    if isinstance(blank, DeviceView):
        write(blank, target)
