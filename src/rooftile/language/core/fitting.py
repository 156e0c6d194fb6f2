"""The checks that a Python number fits the int type that it meets, where NumPy would raise."""

from __future__ import annotations

from rooftile.errors import KernelError
from rooftile.ir.analyses.intervals import Range
from rooftile.ir.analyses.spans import within
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, bool_, f32
from rooftile.language.core.trace import active


class KernelOverflowError(KernelError, OverflowError):
    """A Python int that is too large for where it is used."""


def require_fit(op: Op, dtype: DType, bounds: Range | None = None, only: Op | None = None) -> None:
    """Check an int, whose `bounds` may be known, where the condition `only` holds."""
    trace = active()
    b = trace.builder
    if not (trace.checked and dtype.is_int and op.dtype.is_int) or op.dtype is dtype:
        return
    bounds = bounds or b.spans.of(op)
    if within(bounds, dtype.bounds):
        return
    (least, greatest), fits = dtype.bounds, b.const(True, op.type.of(bool_))
    if bounds[0] < least:
        fits = b.apply("le", b.const(least, op.type), op)
    if bounds[1] > greatest:
        fits = b.apply("and", fits, b.apply("le", op, b.const(greatest, op.type)))
    if op.type.width:
        fits = b.pure("reduce", bool_.scalar, fits, attr="and")
    trace.check(
        b.apply("or", b.apply("not", only), fits) if only else fits,
        *(["an int of this vector"] if op.type.width else ["the int ", op]),
        f" does not fit the {dtype} that it meets. Widen that, as with int(...) for a number, or "
        f"wrap this int around with rt.{dtype}(...)",
        error=KernelOverflowError,
    )


def require_whole_part_fits(op: Op, dtype: DType, what: str) -> None:
    """Check that a float is a number, and that `dtype` holds its whole part."""
    trace = active()
    b = trace.builder
    if not trace.checked:
        return
    x = b.cast(op, f32) if op.dtype.is_narrow_float else op
    least, greatest = dtype.bounds
    limit = b.const(float(greatest + 1), x.type)
    if dtype is trace.weak_int:  # one test serves, at the price of the least int
        fits = b.apply("lt", b.apply("abs", x), limit)
    else:
        above = b.apply("le", b.const(float(least), x.type), b.apply("trunc", x))
        fits = b.apply("and", above, b.apply("lt", x, limit))
    trace.check(
        fits,
        *("the float ", x, f" cannot become {what}. Test it first, or cast it with "),
        f"rt.{dtype}(...), which clamps it and makes 0 of NaN",
        error=KernelOverflowError,
    )
