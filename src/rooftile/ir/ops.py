"""The table of ops: what each takes and gives, what it affects, and how it folds.

Element-wise ops take operands of one type, all scalars or all vectors of one width, and mean what
their NumPy function means: ints wrap, and nothing traps. None computes on a narrow float: those are
only moved, selected and cast. A float multiply and add fuse only under fast math.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np

from rooftile.ir import numerics


class Effect(Enum):
    LEAF = "stands in no block; the same wherever one unit reads it"
    PURE = "depends on its operands alone"
    READ = "depends on memory, a slot or other units; may be dropped if unused"
    WRITE = "changes something, or may stop the unit"
    CONTROL = "holds or leaves blocks"


@dataclass(frozen=True)
class Spec:
    effect: Effect
    arity: int | None = None  # None: it varies
    kinds: str = ""  # element-wise ops: the kinds of dtype taken
    evaluate: Callable[..., Any] | None = None  # element-wise ops: the meaning, on NumPy arrays
    gives_bool: bool = False


def _elementwise(arity: int, kinds: str, **meanings: Callable[..., Any]) -> dict[str, Spec]:
    return {name.rstrip("_"): Spec(Effect.PURE, arity, kinds, f) for name, f in meanings.items()}


def _comparison(kinds: str, **meanings: Callable[..., Any]) -> dict[str, Spec]:
    return {name: Spec(Effect.PURE, 2, kinds, f, gives_bool=True) for name, f in meanings.items()}


OPS: dict[str, Spec] = {
    # Leaves. All but `const`, `arg` and `address` have the program's index type.
    "const": Spec(Effect.LEAF, 0),  # attr: a Python number that the scalar type holds exactly
    "arg": Spec(Effect.LEAF, 0),  # attr: a Scalar parameter
    "extent": Spec(Effect.LEAF, 0),  # attr: (global Buffer, axis). Never negative
    "stride": Spec(Effect.LEAF, 0),  # attr: (global Buffer, axis). In the buffer's steps
    "address": Spec(Effect.LEAF, 0),  # attr: a global Buffer. An i64, and only on a CPU
    "grid": Spec(Effect.LEAF, 0),  # attr: axis. A cube count, or under `over` an extent. At least 1
    "position": Spec(Effect.LEAF, 0),  # attr: axis. Under `over` only; the last axis is fastest
    "cube": Spec(Effect.LEAF, 0),  # attr: axis. This cube's place in the grid
    "plane": Spec(Effect.LEAF, 0),  # this plane's place in the cube
    "lane": Spec(Effect.LEAF, 0),  # this unit's place in the plane
    # Arithmetic. `min` and `max` give NaN if either side is NaN, and either zero for 0.0 and -0.0.
    # Int `floordiv` and `mod` by 0 give 0. A shift count outside [0, bits) shifts every bit out.
    **_elementwise(2, "iuf", add=np.add, sub=np.subtract, mul=np.multiply),
    **_elementwise(2, "iuf", min=np.minimum, max=np.maximum, floordiv=np.floor_divide, mod=np.mod),
    **_elementwise(1, "iuf", neg=np.negative, abs=np.abs),
    **_elementwise(2, "biu", and_=np.bitwise_and, or_=np.bitwise_or, xor=np.bitwise_xor),
    **_elementwise(1, "biu", not_=np.invert),
    **_elementwise(2, "iu", shl=np.left_shift, shr=np.right_shift, mul_hi=numerics.mul_hi),
    **_elementwise(1, "iu", popcount=numerics.popcount, clz=numerics.clz),
    **_elementwise(2, "f", div=np.divide, copysign=np.copysign),
    **_elementwise(1, "f", sqrt=np.sqrt, floor=np.floor, ceil=np.ceil, trunc=np.trunc),
    **_elementwise(1, "f", rint=np.rint),
    **_elementwise(3, "f", fma=numerics.fma),
    # What hardware has. Only passes make these, and only where the divisor is not 0 (nor -1 under
    # the least int), and the count is in [0, bits).
    **_elementwise(2, "iu", div_trunc=numerics.div_trunc, rem_trunc=np.fmod),
    **_elementwise(2, "iu", shl_raw=np.left_shift, shr_raw=np.right_shift),
    # For the CPU, on i32: each operand holds two signed halves. lo * lo + hi * hi, wrapping.
    **_elementwise(2, "i", dot2=numerics.dot2),
    # On i32: (a, b, c) -> c plus the products of the four bytes of a and of b, wrapping. The
    # letters say whether those of a, and those of b, are signed or unsigned.
    **_elementwise(3, "i", dot4_ss=numerics.dot4("i1", "i1"), dot4_us=numerics.dot4("u1", "i1")),
    **_elementwise(3, "i", dot4_uu=numerics.dot4("u1", "u1")),
    # Math functions, each within a documented bound.
    **_elementwise(1, "f", exp=np.exp, exp2=np.exp2, expm1=np.expm1, rsqrt=numerics.rsqrt),
    **_elementwise(1, "f", log=np.log, log2=np.log2, log1p=np.log1p, erf=numerics.erf),
    **_elementwise(1, "f", sin=np.sin, cos=np.cos, tan=np.tan, tanh=np.tanh),
    **_elementwise(1, "f", erfc=numerics.erfc, lgamma=numerics.lgamma),
    **_elementwise(2, "f", atan2=np.arctan2, pow=np.power, fmod=np.fmod),
    **_comparison("biuf", eq=np.equal, ne=np.not_equal),
    **_comparison("iuf", lt=np.less, le=np.less_equal),
    **_comparison("i", in_range=numerics.in_range),  # (i, n) with n >= 0: whether 0 <= i < n
    # Whether the type holds the exact result. A shift count is not negative.
    **_comparison("i", add_fits=numerics.add_fits, sub_fits=numerics.sub_fits),
    **_comparison("i", mul_fits=numerics.mul_fits, shl_fits=numerics.shl_fits),
    "select": Spec(Effect.PURE, 3),  # (bool of the result's width, if true, if false)
    "cast": Spec(Effect.PURE, 1),  # as `numerics.cast`
    "bitcast": Spec(Effect.PURE, 1),  # between types of one size, neither of them bool
    "lookup": Spec(Effect.PURE, 1),  # attr: a Table. (an i32) -> u32: any word, if out of range
    # Vectors.
    "splat": Spec(Effect.PURE, 1),
    "pack": Spec(Effect.PURE),  # one scalar per element
    "extract": Spec(Effect.PURE, 1),  # attr: the element's index
    "permute": Spec(Effect.PURE, 2),  # attr: indices into two vectors of one type, end to end
    "regroup": Spec(Effect.PURE, 1),  # unsigned ints as vectors of another size, low bits first
    "reduce": Spec(Effect.PURE, 1),  # attr: add, mul, min, max, and or or. In any order
    # Slots and memory. attr: the Slot or Buffer. Element j of a vector is at offset + j * stride;
    # a scalar ignores the stride. An optional last operand is a mask of the value's width: an
    # element that it turns off is not touched, and loads as 0. No access checks its own bounds.
    "get": Spec(Effect.READ, 0),
    "set": Spec(Effect.WRITE, 1),
    "load": Spec(Effect.READ),  # (offset, stride[, mask])
    "store": Spec(Effect.WRITE),  # (offset, stride, value[, mask])
    "prefetch": Spec(Effect.WRITE, 1),  # (offset): a hint, harmless at any offset
    # attr: (Buffer, one of ATOMICS). (offset, value), or for cas (offset, expected, value), which
    # compares bits. Relaxed, on a scalar; gives the old value. `min` and `max` are as above.
    # A value of another type than the buffer's is combined in its own type, and cast back.
    # "replace" is a load and a store, which only the units of one plane are sure to make in turn.
    "atomic": Spec(Effect.WRITE),
    # Cooperation, on scalars, among the units of the plane that reach the op together.
    "plane_reduce": Spec(Effect.READ, 1),  # attr: as for `reduce`
    "plane_scan": Spec(Effect.READ, 1),  # a running sum by lane. attr: whether it is inclusive
    "plane_ballot": Spec(Effect.READ, 1),  # gives u64: bit i is lane i's operand, or 0 if absent
    "plane_shuffle": Spec(Effect.READ, 2),  # (value, lane in [0, plane_dim)); any value if absent
    "sync_plane": Spec(Effect.WRITE, 0),  # both order shared and global accesses among
    "sync_cube": Spec(Effect.WRITE, 0),  # their units, all of which must arrive
    # Primitives, which only some devices have. `matrix.py` has their layouts. Each commit closes a
    # batch of the unit's instructions, and a wait ends all batches but the last `attr`.
    # attr: (shared, global Buffer). (offset in each, count): that many elements, then zeros.
    "async_copy": Spec(Effect.WRITE, 3),
    "async_commit": Spec(Effect.WRITE, 0),
    "async_wait": Spec(Effect.WRITE, 0),
    "load_matrices": Spec(Effect.READ, 1),  # attr: (Buffer, transposed). (a row's offset) -> u32x4
    "mma": Spec(Effect.READ, 10),  # attr: one of KINDS. (4 u32s, 2 u32s, 4 sums) -> the new sums
    "round_pair": Spec(Effect.PURE, 2),  # attr: f16 or bf16. Two f32s -> a u32, the first one low
    "barrier_init": Spec(Effect.WRITE, 1),  # attr: (Buffer, arrivals in a phase). (offset)
    "barrier_arrive": Spec(Effect.WRITE, 1),  # attr: (Buffer, bytes to await as well). (offset)
    "barrier_wait": Spec(Effect.WRITE, 2),  # attr: (Buffer,). (offset, an ended phase's parity)
    # attr: (shared, global and barriers' Buffers, the axes from the dense one outward, rows).
    # (shared offset, barrier's offset, a coordinate on each axis): one swizzled panel.
    "bulk_copy": Spec(Effect.WRITE),
    "fence_shared": Spec(Effect.WRITE, 0),
    "sync_planes": Spec(Effect.WRITE, 0),  # attr: a range. `sync_cube` among those planes alone
    # attr: a GroupProduct. (an offset in each operand's Buffer)
    "group_mma": Spec(Effect.WRITE, 2),
    "group_fence": Spec(Effect.WRITE, 0),
    "group_commit": Spec(Effect.WRITE, 0),
    "group_wait": Spec(Effect.WRITE, 0),
    "set_registers": Spec(Effect.WRITE, 0),  # attr: how many each unit of the plane group keeps
    # Tiles, which `passes/tiles` lowers as tracing ends. `tiles.py` has their types and attrs.
    # The element-wise ops, `splat`, `get` and `set` take them as they take vectors. A limit is an
    # i32: the elements from there on along its axis are padding.
    "tile_iota": Spec(Effect.PURE, 0),  # i32s that count along the tile's one axis
    "tile_broadcast": Spec(Effect.PURE, 1),  # repeats its operand along the axes that it lacks
    "tile_slice": Spec(Effect.PURE, 1),  # attr: (axis, an index or a range) for each axis
    "tile_pack": Spec(Effect.PURE),  # attr: the axes. Vectors along the last, a row at a time
    "tile_piece": Spec(Effect.PURE, 1),  # attr: ((axis, index)s, axis). An element, or a vector
    "tile_turn": Spec(Effect.READ, 1),  # the same tile, held in vectors along another axis
    "tile_load": Spec(Effect.READ),  # attr: a Transfer. See `Addressing`
    "tile_store": Spec(Effect.WRITE),
    "tile_apply": Spec(Effect.WRITE),  # attr: an Application. (mask, *operands); 0 if masked off
    # attr: a Fold. (limit, *identities, *tiles, *what its body uses). In any order.
    "tile_reduce": Spec(Effect.READ),
    "tile_result": Spec(Effect.READ, 1),  # attr: which result of a `tile_reduce`
    "tile_scan": Spec(Effect.PURE, 1),  # attr: the axis of an inclusive running sum
    # attr: a Contraction. (a, b, a limit for each of its axes). Padding gets no particular value.
    "tile_dot": Spec(Effect.PURE),
    # Derivatives, which only a trace for `gradient` has. These three give their first operand.
    "sloped": Spec(Effect.PURE),  # (value, then pairs of a number and the slope along it)
    "from_bits": Spec(Effect.PURE, 1),  # attr: the Site where an int's bits were taken for it
    "result": Spec(
        Effect.READ, 1
    ),  # attr: (Label, k). Its gradient goes to the `seed` of that attr
    "by_hand": Spec(Effect.CONTROL, 0),  # attr: a Label. Its block runs only on the way back
    "seed": Spec(Effect.READ, 0),
    "pass_back": Spec(Effect.WRITE, 2),  # (an argument, its gradient), at the end of that block
    # Reporting. attr: an index into the program's messages, whose fields are the last operands.
    # A unit whose check is false touches no more memory, and the launch fails with the message.
    "check": Spec(Effect.WRITE),  # (condition, *fields)
    "print": Spec(Effect.WRITE),  # (*fields)
    # Control.
    "if": Spec(Effect.CONTROL, 1),  # blocks: then, otherwise. attr: "rare" if the first one is
    # (start, stop, step), as `range`; the step is not 0. The op's value is the counter, visible in
    # the body alone. attr: None, or how many times the back end should unroll the body.
    "for": Spec(Effect.CONTROL, 3),
    "loop": Spec(Effect.CONTROL, 0),  # repeats its block until a `break` leaves a scope around it
    "scope": Spec(Effect.CONTROL, 0),  # runs its block once. attr: a Label
    "break": Spec(Effect.CONTROL, 0),  # attr: the Label of any enclosing scope, to go on after it
}

FITS = {f"{kind}_fits": kind for kind in ("add", "sub", "mul", "shl")}
FRAGMENTS = ("load_matrices", "mma")  # they give a vector, which no pass may split
ATOMICS = ("add", "mul", "min", "max", "and", "or", "xor", "exchange", "replace", "cas")
REDUCTIONS = ("add", "mul", "min", "max", "and", "or")
