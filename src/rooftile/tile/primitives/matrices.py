"""Matrix instructions: of a plane, on its registers, and of a plane group, on stages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir import matrix
from rooftile.ir.types import DType, Type
from rooftile.language import api as rt
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.core.values import Value, convert, kind_of, known
from rooftile.tile.partition.boxes import Int
from rooftile.tile.primitives.offer import bounded, emit, having
from rooftile.tile.primitives.swizzling import Swizzled, require_stage


def types_of(kind: Any) -> tuple[DType, DType]:
    if not isinstance(kind, str) or kind not in matrix.KINDS:
        raise CompileError(f"a matrix instruction's kind is one of {[*matrix.KINDS]}, not {kind!r}")
    return matrix.KINDS[kind]


def load_matrices(stage: Swizzled, at: Any, transposed: bool = False) -> Any:
    """Four 8 x 8 matrices of 16-bit halves, as a vector of four u32s in each lane.

    Lane `8 * i + r` names the 16 bytes that are row `r` of matrix `i`. Lane `4 * r + c` gets halves
    `2 * c` and `2 * c + 1` of each matrix's row `r`, or with `transposed` of its column `r`.
    """
    return load_at(stage, require_stage(stage, "load_matrices")._chunk(at), transposed)


def load_at(stage: Swizzled, offset: Int, transposed: bool) -> Any:
    attr = stage._buffer, bool(transposed)
    return Value(emit("ldmatrix", "load_matrices", offset, attr=attr, type=Type(rt.u32, 4)))


def mma(kind: str, lhs: Sequence[Any], rhs: Sequence[Any], sums: Any) -> Any:
    """A plane's 16 x 8 `sums`, plus a product over 32 bytes. Operands are 4 and 2 u32s a lane."""
    wide = types_of(kind)[1]
    having(f"mma.{kind}")
    parts = [list(lhs), list(rhs), list(sums)]
    given = [[kind_of(x).dtype for x in part] for part in parts]
    if given != [[rt.u32] * 4, [rt.u32] * 2, [wide] * 4]:
        raise CompileError(f"mma of {kind} takes 4 u32s, 2 u32s and 4 sums of {wide}, not {given}")
    operands = [convert(x, kind_of(x).dtype) for part in parts for x in part]
    return Value(emit(f"mma.{kind}", "mma", *operands, attr=kind, type=Type(wide, 4)))


def _is_whole_local(given: Any, dtype: DType) -> bool:
    local = isinstance(given, Tensor) and given._buffer.space == "local" and given.dtype is dtype
    return local and given.shape == given._buffer.shape and given._steps == (1,)


def _in_a_stage(
    kind: str, stage: Any, at: Any, size: int, turned: bool
) -> tuple[Int, matrix.MatrixOperand]:
    """Where an operand of `group_mma` starts, and how it lies."""
    given = types_of(kind)[0]
    if require_stage(stage, "group_mma").dtype is not given:
        raise CompileError(f"group_mma of {kind} takes stages of {given}, not {stage.dtype}")
    if turned and given.bits != 16:
        raise CompileError(
            f"group_mma cannot transpose {given}: both stages must be contiguous along the "
            "sum. Lay the operands out so, or use planes in place of plane groups"
        )
    depth = matrix.DEPTH // given.itemsize
    row, column = stage._place(at, *((depth, size) if turned else (size, depth)))
    grains = ((row, 8), (column, stage._width if turned else depth))
    if any((known(place) or 0) % grain for place, grain in grains):
        raise CompileError(
            f"an operand of group_mma starts at a multiple of {tuple(g for _, g in grains)}"
        )
    panel = stage.shape[0] * stage._width
    within = row * stage._width + column // stage._width * panel + column % stage._width
    operand = matrix.MatrixOperand(bool(turned), panel * given.itemsize)
    return stage._tensor._offset + within, operand


def group_mma(
    kind: str,
    sums: Tensor,
    lhs: Swizzled | Tensor,
    lhs_at: Any,
    rhs: Swizzled,
    rhs_at: Any,
    transposed: tuple[bool, bool] = (False, False),
) -> None:
    """Start to add a product over 32 bytes to a plane group's 64 x n sums.

    `sums` is an `rt.local` of n / 2. A stage's rows are those of the sums (`lhs`) or their columns
    (`rhs`), and the sum runs along them, or with `transposed` down them. `lhs` may also be an
    `rt.local` of u32s: the four from the constant `lhs_at` on are those that `mma` would take.
    """
    wide = types_of(kind)[1]
    having(f"wgmma.{kind}")
    if not _is_whole_local(sums, wide):
        raise CompileError(f"group_mma of {kind} adds to a whole rt.local(n // 2, rt.{wide})")
    step = 8 if wide.is_float else 16
    columns = bounded(2 * len(sums), "the columns of a group_mma", step, matrix.MOST_ROWS, step)
    left: tuple[Int, matrix.MatrixOperand | None]
    if not isinstance(lhs, Tensor):
        left = _in_a_stage(kind, lhs, lhs_at, 16 * matrix.GROUP, transposed[0])
    elif _is_whole_local(lhs, rt.u32) and not transposed[0]:
        left = bounded(lhs_at, "the first of four registers", 0, len(lhs) - 4), None
    else:
        raise CompileError(
            "group_mma takes a stage as lhs, or a whole rt.local of u32s that is not transposed"
        )
    right = _in_a_stage(kind, rhs, rhs_at, columns, transposed[1])
    how = matrix.GroupProduct(sums._buffer, lhs._buffer, rhs._buffer, kind, (left[1], right[1]))
    emit(f"wgmma.{kind}", "group_mma", left[0], right[0], attr=how)


def group_fence() -> None:
    """Let later `group_mma`s follow this plane group's own reads and writes of their sums."""
    emit("wgmma", "group_fence")


def group_commit() -> None:
    """Close a batch: this plane group's `group_mma`s since its last commit."""
    emit("wgmma", "group_commit")


def group_wait(pending: int = 0) -> None:
    """Wait for all of this plane group's batches but the last `pending`."""
    emit("wgmma", "group_wait", attr=bounded(pending, "pending", 0, 7))


def set_registers(count: int) -> None:
    """Set the registers of this plane group's units. To gain some, others must shed them."""
    emit("setmaxnreg", "set_registers", attr=bounded(count, "a unit's registers", 24, 256, 8))
