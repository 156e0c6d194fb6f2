"""Copies to shared memory that go on in the background, and the ways to wait for them."""

from __future__ import annotations

from typing import Any

from rooftile.errors import CompileError, KernelIndexError
from rooftile.ir import matrix
from rooftile.ir.nodes import Op
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor, allocate
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value, known, to_index
from rooftile.language.flow.control import choose
from rooftile.tile.partition.boxes import Int
from rooftile.tile.primitives.offer import bounded, emit, having
from rooftile.tile.primitives.swizzling import Swizzled, check_aligned, require_stage

_MOST_COUNTED = (1 << 20) - 1  # arrivals, or bytes, in one phase of a barrier
_MOST_PENDING = 63


def require_copyable(stage: Swizzled, source: Any) -> None:
    if not isinstance(source, Tensor) or source._buffer.space != "global":
        raise CompileError(f"an async or bulk copy reads an array argument, not {source!r}")
    if source.dtype is not stage.dtype:
        raise CompileError(f"a copy cannot convert the {source.dtype} of {source} to {stage.dtype}")
    if not source.ndim or known(source._steps[-1]) != 1:
        raise CompileError(
            f"{source} is not contiguous and aligned along the axis that is copied. "
            "Pass a dense copy, or use plain loads, as Reader.SWIZZLED does"
        )


def check_run(source: Tensor, index: Any, count: Any) -> None:
    """That so many elements from this index on lie inside the tensor, and start a chunk."""
    *leading, last = index if isinstance(index, tuple) else (index,)

    def check() -> None:
        for place in (last, last + (count - 1)):
            source._element((*leading, place))
        check_aligned(source, Value(source._unchecked()._element(index)))

    if active().checked:
        choose(count > 0, check, lambda: None)


def async_copy(stage: Swizzled, at: Any, source: Tensor, index: Any, count: Any = None) -> None:
    """Start to copy 16 bytes, from `source[index]` on, to `stage[at]`. Both must be aligned.

    With `count`, only that many elements are read, and the rest become zeros.
    """
    having("cp.async")
    require_copyable(require_stage(stage, "async_copy"), source)
    whole = matrix.CHUNK // stage.dtype.itemsize
    count = whole if count is None else rt.minimum(rt.maximum(count, 0), whole)
    check_run(source, index, count)
    buffers, start = (stage._buffer, source._buffer), source._unchecked()._element(index)
    emit("cp.async", "async_copy", stage._chunk(at), start, count, attr=buffers)


def async_commit() -> None:
    """Close a batch: this unit's async copies since its last commit."""
    emit("cp.async", "async_commit")


def async_wait(pending: int = 0) -> None:
    """Wait for all of this unit's batches but the last `pending`. Others then need a barrier."""
    emit("cp.async", "async_wait", attr=bounded(pending, "pending", 0, _MOST_PENDING))


def fence_shared() -> None:
    """Order this unit's shared accesses before later `group_mma`s and bulk copies."""
    emit("tma", "fence_shared")


class Barriers:
    """Barriers with phases. A phase ends once all of its arrivals and expected bytes are in."""

    def __init__(self, count: int) -> None:
        having("mbarrier")
        self._words = allocate("shared", count, rt.u64, "the barriers")

    def init(self, index: Int, arrivals: int) -> None:
        """Start phase 0. One unit does this, and `sync_cube` must follow before any use."""
        arrivals = bounded(arrivals, "a barrier's arrivals", 1, _MOST_COUNTED)
        self._emit("barrier_init", self._words._element(index), arrivals)

    def arrive(self, index: Int, expect_bytes: int = 0) -> None:
        """Count this unit, and make the phase also wait for so many bytes of bulk copies."""
        if expected := bounded(expect_bytes, "expect_bytes", 0, _MOST_COUNTED):
            having("tma")
        self._emit("barrier_arrive", self._words._element(index), expected)

    def wait(self, index: Int, phase: Int) -> None:
        """Wait for this phase to end. Only its parity counts, and phase -1 has ended."""
        at = self._words._element(index)
        emit("mbarrier", "barrier_wait", at, phase & 1, attr=(self._words._buffer,))

    def _unchecked(self) -> Barriers:
        self._words = self._words._unchecked()
        return self

    def _emit(self, kind: str, at: Op, number: int) -> None:
        emit("mbarrier", kind, at, attr=(self._words._buffer, number))


def bulk_copy(stage: Swizzled, source: Tensor, at: Any, barriers: Barriers, index: Int) -> None:
    """Start to fill the stage from the block of `source` at `(row, column)`, zeros past its edge.

    One unit calls this, and the stage's bytes count towards a phase of the barrier `index`.
    """
    trace = having("tma")
    require_copyable(require_stage(stage, "bulk_copy"), source)
    if not isinstance(barriers, Barriers) or not isinstance(at, tuple) or len(at) != 2:
        raise CompileError(
            "bulk_copy takes a stage, a tensor, (row, column), Barriers and an index"
        )
    rows = bounded(stage.shape[0], "the rows of a bulk copy", 8, matrix.MOST_ROWS)
    order, fixed = _whole_axes(source)
    for place in at if trace.checked and source._checked else ():
        op = to_index(place, "a bulk copy's corner")
        inside = trace.builder.apply("in_range", op, trace.builder.index(rt.i32.bounds[1]))
        trace.check(inside, "a bulk copy cannot start at ", op, error=KernelIndexError)
    check_aligned(source, at[1])
    attr = stage._buffer, source._buffer, barriers._words._buffer, order, rows
    for across in range(0, stage.shape[1], stage._width):
        to, barrier = stage._offset((0, 0), across=across), barriers._words._element(index)
        emit("tma", "bulk_copy", to, barrier, at[1] + across, at[0], *fixed, attr=attr)


def _whole_axes(source: Tensor) -> tuple[tuple[int, ...], list[Any]]:
    """The argument's axes, with the view's own first, and the indices that fix the others.

    The hardware knows only the whole argument, so the view's offset is taken apart again.
    """
    buffer = source._buffer
    refusal = CompileError(
        f"a bulk copy reads two whole axes of an argument of at most {matrix.MOST_AXES}, and "
        f"{source} is no such view. Index only its other axes, and slice it on the host"
    )
    order: list[int] = []
    for extent, step in zip(source.shape[::-1], source._steps[::-1], strict=True):
        size, stride = to_index(extent, "an extent"), to_index(step, "a stride")
        if size.kind != "extent" or size.attr[0] is not buffer:
            raise refusal
        if not (stride.kind == "stride" if order else buffer.unit_strides[size.attr[1]]):
            raise refusal
        order.append(size.attr[1])
    fixed: dict[int, Any] = {axis: 0 for axis in reversed(range(buffer.ndim)) if axis not in order}
    terms = [to_index(source._offset, "an offset")]
    while terms:
        term = terms.pop()
        factors = sorted(term.args if term.kind == "mul" else [term], key=_is_stride)
        if term.kind == "add":
            terms += term.args
        elif _is_stride(factors[-1]) and fixed.get(factors[-1].attr[1]) == 0:
            fixed[factors[-1].attr[1]] = factors[0] if term.kind == "mul" else 1
        elif term.constant != 0:
            raise refusal
    if len(order) != 2 or buffer.ndim > matrix.MOST_AXES:
        raise refusal
    return (*order, *fixed), list(fixed.values())


def _is_stride(op: Op) -> bool:
    return op.kind == "stride"
