"""Facts about NVIDIA's matrix instructions, for the tile library, the emitter and the simulator.

The functions take ints, NumPy arrays or a kernel's values alike.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from rooftile.ir.nodes import Buffer
from rooftile.ir.types import DType, bf16, f8e4m3, f8e5m2, f16, f32, i8, i32

GROUP = 4  # the planes that run a `group_mma` together
CHUNK = 16  # bytes: an async copy, a row of a loaded matrix, and what a swizzle keeps together
ROW = 128  # bytes in a row of a swizzled panel
PERIOD = 8 * ROW  # bytes after which the swizzle repeats
DEPTH = 32  # bytes of each operand that one instruction sums over
MOST_ROWS = 256  # of a bulk copy's box, and the most columns of a `group_mma`
MOST_AXES = 5  # of an array that is copied in bulk
REGISTERS = 1 << 16  # of one cube

# By the name in `Properties.matrix_instructions`: the operands' type, and that of the sums.
KINDS: dict[str, tuple[DType, DType]] = {
    "f16": (f16, f32),
    "bf16": (bf16, f32),
    "tf32": (f32, f32),
    "i8": (i8, i32),
    "f8e4m3": (f8e4m3, f32),
    "f8e5m2": (f8e5m2, f32),
}


class MatrixOperand(NamedTuple):
    """How a `group_mma` finds one of its operands in a swizzled stage."""

    transposed: bool  # whether the stage's rows are steps of the sum, which needs 16-bit elements
    panel_bytes: int

    @property
    def descriptor(self) -> int:
        """The hardware's word for it, less the start address, which is added in chunks."""
        leading = self.panel_bytes if self.transposed else CHUNK
        return 1 << 62 | PERIOD // CHUNK << 32 | leading // CHUNK << 16  # bit 62: rows of 128 bytes


class GroupProduct(NamedTuple):
    """Of a `group_mma`."""

    sums: Buffer  # local
    lhs: Buffer  # a stage, or local u32s, four of which are what `mma` would take
    rhs: Buffer
    kind: str  # one of KINDS
    operands: tuple[MatrixOperand | None, MatrixOperand]  # None for local memory
    adds: bool = True  # whether it reads the sums


def offered(capability: int, specific: bool) -> dict[str, Any]:
    """The fields of `Properties` that say which primitives an architecture has."""
    families = ["mma"] * (capability >= 80) + ["wgmma"] * (capability == 90 and specific)
    features = ["plane_ops", "ldmatrix"] + ["cp.async", "mbarrier"] * (capability >= 80)
    features += ["tma"] * (capability >= 90) + ["setmaxnreg"] * (capability >= 90 and specific)
    kinds = [kind for kind in KINDS if capability >= 89 or not kind.startswith("f8")]
    return {
        "matrix_instructions": tuple(f"{family}.{kind}" for family in families for kind in kinds),
        "features": frozenset(features),
    }


def swizzle(offset: Any, itemsize: int = 1) -> Any:
    """Where an offset from a multiple of `PERIOD` lies: its chunk, xor the number of its row."""
    return offset ^ offset // (ROW // itemsize) % 8 * (CHUNK // itemsize)


def lhs_place(lane: Any, element: Any, itemsize: int) -> tuple[Any, Any]:
    """The row, and the step of the sum, of an element of a lane's four registers."""
    register, each = element // (4 // itemsize), 4 // itemsize
    return lane // 4 + register % 2 * 8, (lane % 4 + register // 2 * 4) * each + element % each


def rhs_place(lane: Any, element: Any, itemsize: int) -> tuple[Any, Any]:
    """The column, and the step of the sum, of an element of a lane's two registers."""
    register, each = element // (4 // itemsize), 4 // itemsize
    return lane // 4, (lane % 4 + register * 4) * each + element % each


def sum_place(lane: Any, element: Any) -> tuple[Any, Any]:
    """The row and column of a lane's sum, among its plane's 16 rows. Each 4 cover 8 columns."""
    return lane // 4 + element // 2 % 2 * 8, lane % 4 * 2 + element // 4 * 8 + element % 2


def entry_registers(units: int) -> int:
    """What each unit starts with, in a kernel that reallocates registers.

    The planes are dealt to four register files, so a part of a group costs as much as a whole one.
    """
    charged = units + -units % (32 * GROUP)
    return min(REGISTERS // charged, 255) // 8 * 8


def bulk_refusal(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> str | None:
    """Why an array cannot be copied in bulk, if so. `strides` lacks that of the dense axis."""
    if address % CHUNK or any(stride % CHUNK or not 0 < stride < 1 << 40 for stride in strides):
        return f"its address and its strides must be positive multiples of {CHUNK} bytes"
    if len(shape) > MOST_AXES or not all(0 < extent < 1 << 31 for extent in shape):
        return f"it must have at most {MOST_AXES} axes, each of 1 to 2**31 - 1 elements"
    return None
