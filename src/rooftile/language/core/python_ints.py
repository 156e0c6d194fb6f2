"""Arithmetic on run-time Python ints, which gives what CPython gives or fails a check.

They are held in the program's index type, where a result may wrap around. Its low bits are right
even so, and they are all that a hash needs. So each operation that may wrap leaves a check that is
switched off, and a use that needs more than the low bits switches on the checks behind it.
Behind a run-time mask, they are on only where that is negative.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rooftile.errors import CompileError, KernelError
from rooftile.ir.analyses.intervals import INTERVALS, Range, hull
from rooftile.ir.analyses.spans import within
from rooftile.ir.nodes import Op
from rooftile.ir.types import UNSIGNED, DType, bool_
from rooftile.language.core.dormant_checks import DormantCheck, is_known_from_the_start
from rooftile.language.core.fitting import require_fit, require_whole_part_fits
from rooftile.language.core.mixed import mixed_of, unrounded
from rooftile.language.core.trace import active
from rooftile.language.core.values import Beyond, Value, bits_of, convert, known, loaded, to_op

_WHOLE = 65  # as a count of low bits that are needed: more than any type has
_ANY = (-(1 << 130), 1 << 130)
# A counter that starts within the first range, and moves by steps within the second, would need
# months to wrap around in 64 bits.
_COUNTER_START, _COUNTER_STEP = (-(1 << 61), 1 << 61), (-256, 256)
_MAX_MASKS = 4  # each adds a test to every operation behind it
_LOW_BITS_SUFFICE = ("add", "sub", "mul", "and", "or", "xor", "shl")


class KernelZeroDivisionError(KernelError, ZeroDivisionError):
    """A Python int that is divided by zero."""


class _Address(Beyond):
    """A stride, or an offset made from one. The checks on its indices keep it in range."""


ADDRESS = _Address()


class Unbounded(Beyond):
    """A Python int whose op may hold only its low bits. `bounds` are those of the int itself."""

    def __init__(self, bounds: Range) -> None:
        self.bounds = max(bounds[0], _ANY[0]), min(bounds[1], _ANY[1])
        self.dtype = active().weak_int
        self.needed = 0  # how many of its low bits
        self.sources: list[tuple[Unbounded, int]] = []  # with how many more bits each must give
        self.counts = False  # whether it is a counter, as far as is known yet
        self.counting_on: list[Unbounded] = []  # the counters that are made from this one
        self.masked: tuple[Unbounded, Op] | None = None  # a source, and the mask that cuts it
        self.masks: list[Op] = []  # all of it is needed where one of these is negative
        self.dormant: DormantCheck | None = None
        self.refusal = ""  # for a literal, if all of it is needed
        self.wraps_far = False  # whether it is past any array's ends if it has wrapped around

    def check(self, fits: Op) -> None:
        trace = active()
        if not trace.checked or within(self.bounds, self.dtype.bounds):
            return
        problem = (
            f"this Python int passes {self.dtype.bits} bits. Reduce it sooner with % or &, or "
            f"compute in floats, or in rt.{UNSIGNED[self.dtype.bits]}, which wraps around"
        )
        self.dormant = DormantCheck(fits, problem)

    def follow(self, x: Any, shift: int = 0) -> None:
        """Take `x` as an operand. It must have `shift` more bits right than this has."""
        if source := _unbounded(x):
            self.sources.append((source, shift))
            source.need(self.needed and self.needed + shift)
            for mask in self.masks:
                source._need_if_negative(mask)

    def count_from(self, x: Any) -> None:
        """Stay a counter only for as long as `x` is one, or is fit to start one."""
        source = _unbounded(x)
        if within(bounds_of(x), _COUNTER_START):
            return
        if source and source.counts:
            source.counting_on.append(self)
            return
        pending = [self]
        while pending:
            if (counter := pending.pop()).counts:
                counter.counts = False
                counter._update(counter.masks)
                pending += counter.counting_on

    def need(self, bits: int) -> None:
        pending = [(self, bits)]
        while pending:
            number, bits = pending.pop()
            width = number.dtype.bits
            if bits > width:
                bits = width if within(number.bounds, number.dtype.bounds) else _WHOLE
            if bits > number.needed:
                number.needed = bits
                number._update()
                pending += [(source, bits + shift) for source, shift in number.sources]
                if number.masked:
                    source, mask = number.masked
                    pending.append((source, min(bits, width)))
                    if bits == _WHOLE:
                        source._need_if_negative(mask)

    def _need_if_negative(self, mask: Op) -> None:
        pending = [self]
        while pending:
            number = pending.pop()
            if mask in number.masks or within(number.bounds, number.dtype.bounds):
                continue
            if len(number.masks) == _MAX_MASKS:
                number.need(_WHOLE)
            else:
                number.masks.append(mask)
                number._update([mask])
                pending += [source for source, _ in number.sources]
                pending += number.masked[:1] if number.masked else ()

    def _update(self, masks: Sequence[Op] = ()) -> None:
        if self.needed == _WHOLE and self.refusal:
            raise CompileError(self.refusal)
        if self.counts or not self.dormant:
            return
        if self.needed == _WHOLE:
            self.dormant.switch_on()
            return
        for mask in masks:
            self.dormant.switch_on_if_negative(mask)

    @property
    def unsigned(self) -> bool:
        """Whether only the unsigned type holds it, as it does what a mask of 64 bits leaves."""
        holds = within(self.bounds, UNSIGNED[self.dtype.bits].bounds)
        return holds and not within(self.bounds, self.dtype.bounds)

    def use(self, x: Value) -> None:
        self.need(_WHOLE)

    def known(self, x: Value) -> int | None:
        low, high = self.bounds
        if within(self.bounds, self.dtype.bounds):
            return int(x.op.attr)
        return low if _ANY[0] < low == high < _ANY[1] else None

    def as_typed(self, x: Value) -> Value:
        """The same number, in a type that holds it."""
        self.need(self.dtype.bits if self.unsigned else _WHOLE)
        dtype = UNSIGNED[self.dtype.bits] if self.unsigned else self.dtype
        return Value(active().builder.cast(bits_of(x), dtype))

    def convert(self, x: Value, dtype: DType) -> Op:
        op = self.as_typed(x).op
        (low, high), (least, greatest) = self.bounds, op.dtype.bounds
        require_fit(op, dtype, (max(low, least), min(high, greatest)))
        return active().builder.cast(op, dtype)

    def cast(self, x: Value, dtype: DType) -> Op:
        if not dtype.is_int or dtype.bits > self.dtype.bits:
            return active().builder.cast(self.as_typed(x).op, dtype)
        self.need(dtype.bits)
        return active().builder.cast(bits_of(x), dtype)


def _unbounded(x: Any) -> Unbounded | None:
    return x.beyond if isinstance(x, Value) and isinstance(x.beyond, Unbounded) else None


def bounds_of(x: Any) -> Range:
    if not isinstance(x, Value):
        return int(x), int(x)
    number = _unbounded(x)
    return number.bounds if number else active().builder.spans.of(x.op)


def comparable(x: Any) -> Any:
    """An int in a type that holds it, on every path."""
    if (mixed := mixed_of(x)) and isinstance(mixed.python, Value):
        return mixed.shown(x)
    number = _unbounded(x)
    return number.as_typed(x) if number and number.unsigned else x


def as_index(x: Any) -> Any:
    """`x`, for a bounds check. That also fails where a sum with a small term has wrapped around."""
    if not ((number := _unbounded(x)) and number.wraps_far):
        return x
    for source, _ in number.sources:
        source.need(_WHOLE)
    return Value(bits_of(x), True)


def variable(values: Sequence[Any] | None) -> Unbounded:
    """For a variable where paths merge. In a loop, its `values` are not known yet."""
    number = Unbounded(hull(*map(bounds_of, values)) if values else _ANY)
    number.counts = number.dtype.bits == 64
    return number


def assign(number: Unbounded, x: Any) -> Op:
    """Note that a `variable` is set to `x`, and give the bits to keep in it."""
    number.follow(x)
    number.count_from(x)
    return _low_bits(x)


def _low_bits(x: Any) -> Op:
    b = active().builder
    return b.cast(bits_of(x), b.program.index) if isinstance(x, Value) else b.index(x)


def _large_literal(x: Any) -> Any:
    """A constant that the type cannot hold may still give its low bits."""
    dtype = active().weak_int
    if isinstance(x, Value) or dtype.holds(x):
        return x
    number = Unbounded((x, x))
    number.check(active().builder.const(False, bool_))
    number.refusal = (
        f"{x} does not fit {dtype}, which holds Python ints here. Mask what is made from it, "
        f"as with & 0xFFFFFFFF, or make it a float or an rt.{UNSIGNED[dtype.bits]}"
    )
    return Value(active().builder.index(x), True, number)


def _as_unsigned(op: Op, bounds: Range) -> Value:
    """The int whose bits, read without a sign, are those of `op`."""
    b, number = active().builder, Unbounded(bounds)
    op = b.cast(op, number.dtype)
    number.check(b.apply("le", b.index(0), op))
    return Value(op, True, number)


def to_int(number: Any) -> Value:
    """`int(x)`."""
    trace = active()
    dtype = trace.weak_int
    x: Value = loaded(number)
    if x.weak and x.dtype.is_int:
        return x
    if x.dtype.is_float:
        op = to_op(unrounded(x))
        require_whole_part_fits(op, dtype, f"a Python int of {dtype.bits} bits")
        greatest = dtype.bounds[1] - 127  # no float lies between that and the next power of two
        room = Unbounded((-greatest, greatest)) if trace.checked else None
        return Value(trace.builder.cast(op, dtype), True, room)
    if x.dtype is UNSIGNED[dtype.bits] and not x.beyond:
        op = convert(x, x.dtype)
        return _as_unsigned(op, trace.builder.spans.of(op))
    return Value(convert(x, dtype), True)


def require_divisor(y: Any) -> None:
    trace, (low, high) = active(), bounds_of(y)
    if trace.checked and low <= 0 <= high:
        trace.check(
            convert(y, bool_),
            "a Python int is divided by zero. Test the divisor first",
            error=KernelZeroDivisionError,
        )


def binary(name: str, x: Any, y: Any) -> Value:
    """An operator that gives an int, on Python ints and bools."""
    trace = active()
    x, y = _large_literal(x), _large_literal(y)
    beyond = [number.beyond for number in (x, y) if isinstance(number, Value)]
    addresses = ADDRESS in beyond and name in ("add", "sub", "mul")
    if addresses or not (trace.checked or _unbounded(x) or _unbounded(y)):
        op = trace.builder.apply(name, convert(x, trace.weak_int), convert(y, trace.weak_int))
        return Value(op, True, ADDRESS if addresses else None)
    xs, ys = bounds_of(x), bounds_of(y)
    if name in ("shl", "shr"):
        y = Value(convert(y, trace.weak_int), True)
        if trace.checked and ys[0] < 0:
            positive = trace.builder.apply("le", trace.builder.index(0), y.op)
            trace.check(positive, "an int cannot be shifted by the negative count ", y.op)
        ys = max(ys[0], 0), max(ys[1], 0)
    elif name in ("floordiv", "mod"):
        require_divisor(y)
    unsigned = UNSIGNED[trace.weak_int.bits].bounds
    if name == "and" and (
        masks := [high for low, high in (xs, ys) if within((low, high), unsigned)]
    ):
        return _masked(name, x, y, min(masks))
    if name == "mod" and ys[0] == ys[1] and 0 < ys[0] <= unsigned[1] + 1 and ys[0].bit_count() == 1:
        if trace.weak_int.holds(ys[0]):
            return _masked(name, x, y, ys[0] - 1)
        return binary("and", x, ys[0] - 1)
    if name in _LOW_BITS_SUFFICE:
        return _wrapping(name, x, y, xs, ys)
    return _on_whole_ints(name, x, y, xs, ys)


def _masked(name: str, x: Any, y: Any, greatest: int) -> Value:
    for operand in (x, y):
        if number := _unbounded(operand):
            number.need(greatest.bit_length())
    op = active().builder.apply(name, _low_bits(x), _low_bits(y))
    return _as_unsigned(op, (0, greatest))


def _wrapping(name: str, x: Any, y: Any, xs: Range, ys: Range) -> Value:
    b = active().builder
    held, operands = b.program.index.bounds, (_low_bits(x), _low_bits(y))
    bitwise = name in ("and", "or", "xor")
    bounds = INTERVALS[name](xs, ys) or (held if bitwise and within(hull(xs, ys), held) else _ANY)
    if within(bounds, held) and not (_unbounded(x) or _unbounded(y)):
        return Value(b.apply(name, *operands), True)
    number = Unbounded(bounds)
    if name == "and" and (parts := _source_and_mask(x, y)):
        number.masked = parts[0], bits_of(parts[1])
        number.follow(parts[1])
    else:
        number.follow(x)
        number.follow(y)
    if not bitwise and not within(bounds, held):
        number.check(b.apply(f"{name}_fits", *operands))
    if name in ("add", "sub") and number.dtype.bits == 64:
        number.wraps_far = within(xs, _COUNTER_START) or within(ys, _COUNTER_START)
        for counter, step in ((x, ys), (y, xs)):
            if within(step, _COUNTER_STEP):
                number.counts = True
                number.count_from(counter)
                break
    return Value(b.apply(name, *operands), True, number)


def _source_and_mask(x: Any, y: Any) -> tuple[Unbounded, Value] | None:
    """For `x & y`, as in `h & (len(table) - 1)`."""
    for source, mask in ((_unbounded(x), y), (_unbounded(y), x)):
        run_time = isinstance(mask, Value) and mask.op.constant is None and mask.dtype.is_int
        if source and run_time and is_known_from_the_start(mask.op):
            return source, mask
    return None


def _on_whole_ints(name: str, x: Any, y: Any, xs: Range, ys: Range) -> Value:
    b = active().builder
    dtype, unsigned = b.program.index, UNSIGNED[b.program.index.bits]
    if within(hull(xs, ys), unsigned.bounds) and not within(hull(xs, ys), dtype.bounds):
        op = b.apply(name, convert(x, unsigned), convert(y, unsigned))
        return _as_unsigned(op, INTERVALS[name](xs, ys) or unsigned.bounds)
    if name == "shr" and _unbounded(x) and (count := known(y)) is not None:
        number = Unbounded(INTERVALS[name](xs, ys) or _ANY)
        number.follow(x, max(count, 0))
        return Value(b.apply(name, _low_bits(x), y.op), True, number)
    left, right = convert(x, dtype), convert(y, dtype)
    if name != "floordiv" or xs[0] > dtype.bounds[0] or not ys[0] <= -1 <= ys[1]:
        return Value(b.apply(name, left, right), True)
    number = Unbounded((dtype.bounds[0], -dtype.bounds[0]))
    least, minus_one = b.index(dtype.bounds[0]), b.index(-1)
    number.check(b.apply("or", b.apply("ne", left, least), b.apply("ne", right, minus_one)))
    return Value(b.apply(name, left, right), True, number)


def unary(name: str, x: Value) -> Value:
    """`neg`, `abs` or `not`, which is `~`."""
    b = active().builder
    if name == "not":
        return binary("xor", x, -1)
    if name == "neg":
        return binary("sub", 0, x)
    op, (low, high) = convert(x, b.program.index), bounds_of(x)
    number = Unbounded((0, min(max(-low, high), -op.dtype.bounds[0])))
    number.check(b.apply("sub_fits", b.index(0), op))
    return Value(b.apply("abs", op), True, number)


def power(x: Any, exponent: int) -> Value:
    result = Value(active().builder.index(1), True)
    for bit in f"{exponent:b}":
        result = binary("mul", result, result)
        result = binary("mul", result, x) if bit == "1" else result
    return result


def wrapped(op: Op, fits: Op) -> Value:
    """An int of which `op` has the low bits, and all of them where `fits` holds."""
    number = Unbounded(_ANY)
    number.check(fits)
    return Value(op, True, number)
