"""Matrix instructions, on the hardware's layouts, and the registers that plane groups trade."""

from __future__ import annotations

import numpy as np

from rooftile.backends.sim.batch import ELEMENT, LANE, PLANE, along, quote
from rooftile.backends.sim.flight import acting_as, contested, queue, require_aligned
from rooftile.backends.sim.groups import Group, Wait
from rooftile.errors import KernelError
from rooftile.ir import matrix
from rooftile.ir.nodes import Op
from rooftile.ir.numerics import Values

_LANES = np.arange(32)[:, None]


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


def mma(op: Op, group: Group) -> None:
    require_together(op, group)
    given, sides = matrix.KINDS[op.attr][0], []
    for args, place in ((op.args[:4], matrix.lhs_place), (op.args[4:6], matrix.rhs_place)):
        held = _exact(np.ascontiguousarray(_registers(group, args)).view(given.dtype), op.attr)
        rows, steps = place(_LANES, np.arange(held.shape[ELEMENT]), given.itemsize)
        whole = np.empty((*held.shape[:LANE], 4 * len(args), matrix.DEPTH // given.itemsize))
        whole[..., rows, steps] = held
        sides.append(whole)
    rows, columns = matrix.sum_place(_LANES, np.arange(4))
    products = (sides[0] @ sides[1].swapaxes(-1, -2))[..., rows, columns]
    group.values[op] = _added(_registers(group, op.args[6:]), products)


def described(descriptor: int, transposed: bool, size: int, row: Values, step: Values) -> Values:
    """The bytes from an operand's start to an element, before the swizzle, as hardware sees it."""
    leading, stride = ((descriptor >> shift & 0x3FFF) * matrix.CHUNK for shift in (16, 32))
    if not transposed:
        return np.asarray(row // 8 * stride + row % 8 * matrix.ROW + step * size)
    panel, along_row = divmod(row * size, matrix.ROW)
    return np.asarray(panel * leading + along_row + step // 8 * stride + step % 8 * matrix.ROW)


def group_mma(op: Op, group: Group) -> None:
    batch, (held, *stages, kind, lhs, rhs) = group.batch, op.attr
    size, count, pending = matrix.KINDS[kind][0].itemsize, held.shape[0], queue(group, "group")
    depth, sides = matrix.DEPTH // size, []
    own_rows = along(PLANE, np.arange(batch.planes) % matrix.GROUP * 16)
    shares = zip(stages, op.args, (lhs, rhs), (own_rows, 0), (16, 2 * count), strict=True)
    for stage, arg, operand, first_row, rows in shares:
        memory, start = contested(group, stage), group.values[arg].astype(np.int64) * size
        _require_start(op, group, start, operand, stage.name)
        row, step = divmod(np.arange(rows * depth).reshape(1, 1, 32, -1), depth)  # over the lanes
        where = described(operand.descriptor, operand.transposed, size, first_row + row, step)
        offsets = matrix.swizzle(start + where) // size
        values, flight = memory.start_read(op, offsets, group.active)
        remedy = "Call fence_shared() in the writing unit, before the barrier."
        memory.require_fenced(op, offsets, group.active, remedy)
        pending.add(flight)
        sides.append(_exact(values, kind).reshape(*values.shape[:LANE], rows, depth))
    rows, columns = matrix.sum_place(_LANES, np.arange(count))
    products = (sides[0] @ sides[1].swapaxes(-1, -2))[..., rows, columns]

    sums, offsets = contested(group, held), along(ELEMENT, np.arange(count))
    sums.require_fenced(op, offsets, group.active, "Call group_fence() between the two.")
    pending.add(sums.accumulate(op, offsets, group.active, lambda old: _added(old, products)))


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
