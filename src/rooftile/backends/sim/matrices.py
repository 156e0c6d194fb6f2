"""Matrix instructions, on the hardware's layouts, and the registers that plane groups trade."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rooftile.backends.sim.batch import ELEMENT, LANE, PLANE, along, quote
from rooftile.backends.sim.flight import acting_as, contested, queue, require_aligned
from rooftile.backends.sim.groups import Group, Wait
from rooftile.errors import KernelError
from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer, Op
from rooftile.ir.numerics import Values, cast

_LANES = np.arange(32)[:, None]
_FENCE_FIRST = "Call group_fence() between the two."


def require_together(op: Op, group: Group, planes: int = 1) -> None:
    """Refuse an instruction that only a part of a plane, or of a plane group, reaches."""
    batch = group.batch

    def by_team(units: Values) -> Values:
        spread = np.broadcast_to(units, batch.shape)
        padded = np.pad(spread, [(0, 0), (0, -batch.planes % planes), (0, 0), (0, 0)])
        return padded.reshape(len(padded), -1, planes * batch.lanes)

    if group.active.all() and not batch.planes % planes:
        return
    here = by_team(group.active)
    if (partial := here.any(axis=2) & ~here.all(axis=2)).any():
        cube = batch.cubes.start + int(np.argwhere(partial)[0, 0])
        team = "plane" if planes == 1 else f"group of {planes} planes, from a multiple of {planes},"
        raise KernelError(
            f"divergent `{op.kind}` in {batch.name_cube(cube)}: it is reached by "
            f"{batch.name_units(group.active, cube)}\n{quote(op)}\n"
            f"Every unit of a {team} must reach it together."
        )


def _by_lane(x: Values) -> Values:
    return np.broadcast_to(x, (*x.shape[:LANE], 32, x.shape[ELEMENT]))


def load_matrices(op: Op, group: Group) -> None:
    require_together(op, group)
    (stage, transposed), start = op.attr, group.values[op.args[0]].astype(np.int64)
    size = stage.dtype.itemsize
    require_aligned(op, group, start * size, matrix.CHUNK, stage.name)
    offsets = start + along(ELEMENT, np.arange(matrix.CHUNK // size))
    rows = group.memories[stage].load(acting_as(op, "load", stage), offsets, group.active)
    lead = rows.shape[:LANE]
    halves = np.ascontiguousarray(_by_lane(rows)).view(np.uint16).reshape(*lead, 4, 8, 8)
    halves = np.ascontiguousarray(halves.swapaxes(-1, -2)) if transposed else halves
    group.values[op] = halves.view(np.uint32).reshape(*lead, 4, 32).swapaxes(-1, -2)


def round_pair(op: Op, group: Group) -> None:
    low, high = (cast(group.values[x], op.attr).view(np.uint16).astype(np.uint32) for x in op.args)
    group.values[op] = low | high << 16


def _exact(values: Values, kind: str) -> Values:
    """As f64, which holds every product and every sum of ints."""
    if kind == "tf32":
        values = (values.view(np.uint32) & 0xFFFFE000).view(np.float32)
    return values.astype(np.float64)


def _added(sums: Values, products: Values) -> Values:
    total = sums + products
    wrapping = total.astype(np.int64) if sums.dtype.kind == "i" else total
    return np.asarray(wrapping.astype(sums.dtype))


def _registers(group: Group, args: tuple[Op, ...]) -> Values:
    return np.concatenate(np.broadcast_arrays(*(_by_lane(group.values[a]) for a in args)), ELEMENT)


def _whole(words: Values, kind: str, place: Callable[..., tuple[Values, Values]]) -> Values:
    """The matrix of which each lane of a plane has these registers."""
    given = matrix.KINDS[kind][0]
    held = _exact(np.ascontiguousarray(words).view(given.dtype), kind)
    rows, steps = place(_LANES, np.arange(held.shape[ELEMENT]), given.itemsize)
    whole = np.empty((*held.shape[:LANE], 4 * words.shape[ELEMENT], matrix.DEPTH // given.itemsize))
    whole[..., rows, steps] = held
    return whole


def mma(op: Op, group: Group) -> None:
    require_together(op, group)
    lhs = _whole(_registers(group, op.args[:4]), op.attr, matrix.lhs_place)
    rhs = _whole(_registers(group, op.args[4:6]), op.attr, matrix.rhs_place)
    rows, columns = matrix.sum_place(_LANES, np.arange(4))
    products = (lhs @ rhs.swapaxes(-1, -2))[..., rows, columns]
    group.values[op] = _added(_registers(group, op.args[6:]), products)


def described(descriptor: int, transposed: bool, size: int, row: Values, step: Values) -> Values:
    """The bytes from an operand's start to an element, before the swizzle, as hardware sees it."""
    leading, stride = ((descriptor >> shift & 0x3FFF) * matrix.CHUNK for shift in (16, 32))
    if not transposed:
        return np.asarray(row // 8 * stride + row % 8 * matrix.ROW + step * size)
    panel, along_row = divmod(row * size, matrix.ROW)
    return np.asarray(panel * leading + along_row + step // 8 * stride + step % 8 * matrix.ROW)


def _start_read(op: Op, group: Group, buffer: Buffer, offsets: Values, remedy: str) -> Values:
    memory = contested(group, buffer)
    values, flight = memory.start_read(op, offsets, group.active)
    memory.require_fenced(op, offsets, group.active, remedy)
    queue(group, "group").add(flight)
    return values


def _operand(op: Op, group: Group, side: int, first_row: Values | int, rows: int) -> Values:
    """The rows of one operand of a `group_mma` that each plane needs."""
    how: matrix.GroupProduct = op.attr
    buffer, operand = (how.lhs, how.rhs)[side], how.operands[side]
    start = group.values[op.args[side]].astype(np.int64)
    if operand is None:
        words = _start_read(op, group, buffer, start + along(ELEMENT, np.arange(4)), _FENCE_FIRST)
        return _whole(_by_lane(words), how.kind, matrix.lhs_place)
    size = buffer.dtype.itemsize
    _require_start(op, group, start * size, operand, buffer.name)
    depth = matrix.DEPTH // size
    row, step = divmod(np.arange(rows * depth).reshape(1, 1, 32, -1), depth)  # over the lanes
    where = described(operand.descriptor, operand.transposed, size, first_row + row, step)
    remedy = "Call fence_shared() in the writing unit, before the barrier."
    values = _start_read(op, group, buffer, matrix.swizzle(start * size + where) // size, remedy)
    return _exact(values, how.kind).reshape(*values.shape[:LANE], rows, depth)


def group_mma(op: Op, group: Group) -> None:
    how: matrix.GroupProduct = op.attr
    count, own_rows = how.sums.shape[0], np.arange(group.batch.planes) % matrix.GROUP * 16
    lhs, rhs = (
        _operand(op, group, 0, along(PLANE, own_rows), 16),
        _operand(op, group, 1, 0, 2 * count),
    )
    rows, columns = matrix.sum_place(_LANES, np.arange(count))
    products = (lhs @ rhs.swapaxes(-1, -2))[..., rows, columns]

    sums, offsets = contested(group, how.sums), along(ELEMENT, np.arange(count))
    sums.require_fenced(op, offsets, group.active, _FENCE_FIRST)
    if not how.adds:
        sums.clear(op, offsets, group.active)
    flight = sums.accumulate(op, offsets, group.active, lambda old: _added(old, products))
    queue(group, "group").add(flight)


def _require_start(
    op: Op, group: Group, start: Values, operand: matrix.MatrixOperand, name: str
) -> None:
    """An operand starts in the first row of a period, and is the same for its plane group."""
    within = 0 if operand.transposed else start % matrix.ROW // matrix.DEPTH * matrix.DEPTH
    require_aligned(op, group, start - within, matrix.PERIOD, name)
    spread = np.broadcast_to(start, group.batch.shape)
    leaders = np.arange(group.batch.planes) // matrix.GROUP * matrix.GROUP
    if (group.active & (spread != spread[:, leaders, :1])).any():
        raise KernelError(f"the units of a plane group name different parts of {name}\n{quote(op)}")


def set_registers(op: Op, group: Group) -> Wait | None:
    batch = group.batch
    entry = matrix.entry_registers(batch.program.units)
    held = batch.state.get("registers", np.full((*batch.shape[:LANE], 1, 1), entry))
    if (group.active & (held != entry)).any():
        raise KernelError(f"a plane group can set its registers only once\n{quote(op)}")
    wanted = np.where(group.active.any(axis=LANE, keepdims=True), op.attr, held)
    if (short := wanted.sum(axis=PLANE, keepdims=True) > entry * batch.planes).any():
        reason = f"waiting for {op.attr} registers each, which no plane group gives up"
        return Wait(group.active & short, f"{reason}\n{quote(op)}")
    batch.state["registers"] = wanted
    batch.signals += 1
    return None
