"""A counter that hands out slots. Units queue up, and one atomic then serves the whole queue.

A plane appends its lanes' values with compressing stores. `slots.py` has what happens next.
"""

from __future__ import annotations

from rooftile.backends.cpu.codegen.frame import ARGS, CONTEXT, MemoryArea, TaskFrame
from rooftile.backends.cpu.codegen.ledger import SlotQueue
from rooftile.backends.cpu.codegen.plane import Linear, Plane, Value
from rooftile.backends.cpu.codegen.text import Reg, constant, element_of
from rooftile.ir.nodes import Buffer, Op

CAPACITY = 1024
_AVX2_LANES = 8


def layout(queue: SlotQueue) -> tuple[dict[Buffer, int], int]:
    """Where each of a queue's arrays starts in its memory, and the bytes of that."""
    starts, size = {}, 0
    for buffer in (queue.target, *queue.columns):
        starts[buffer] = size
        size += -(-buffer.shape[0] * buffer.dtype.itemsize // 64) * 64
    return starts, size


def symbol(frame: TaskFrame, queue: SlotQueue) -> str:
    return f"@serve{frame.ledger.queues.index(queue)}"


def _variables(frame: TaskFrame, queue: SlotQueue) -> tuple[Reg, Reg]:
    """The address of the queue's length, and that of its memory."""
    if queue.length not in frame.placed:
        starts, size = layout(queue)
        memory = frame.reserve(size)
        frame.placed[queue.length] = MemoryArea(frame.code.alloca("i64", lasting=True), "")
        for buffer, start in starts.items():
            with frame.code.prologue():
                address = frame.code.offset(memory.address, start)
            frame.placed[buffer] = MemoryArea(address, memory.tag)
    return frame.placed[queue.length].address, frame.placed[queue.target].address


def clear(frame: TaskFrame, queue: SlotQueue) -> None:
    frame.code.store(constant(0), _variables(frame, queue)[0])


def drain(frame: TaskFrame, queue: SlotQueue) -> None:
    code, (length, memory) = frame.code, _variables(frame, queue)
    arguments = f"{ARGS}, {code.load(length, 'i64')}, {memory}, {CONTEXT}"
    failed = code.value(f"call i32 {symbol(frame, queue)}({arguments})", "i32")
    code.require(code.compare("eq", failed, 0), frame.failed, likely=True)
    clear(frame, queue)


def join(plane: Plane, queue: SlotQueue) -> Value:
    """Make room for the lanes that are on. Every lane gives the place of the first."""
    code, (length, _), roomy = plane.code, _variables(plane.frame, queue), plane.code.label()
    full = code.compare("sgt", code.load(length, "i64"), CAPACITY - plane.lanes)
    code.require(full, roomy, likely=False)
    drain(plane.frame, queue)
    code.enter(roomy)
    place, active = code.load(length, "i64"), plane.active()
    count = _count(plane, code.bitmask(active)) if active else constant(plane.lanes)
    code.store(code.binary("add", place, count), length)
    return Linear(code.resize(place, element_of(queue.length.dtype)))


def _count(plane: Plane, bits: Reg) -> Reg:
    return plane.code.intrinsic("ctpop", plane.code.resize(bits, "i64"))


def append(plane: Plane, op: Op) -> bool:
    """If this store is to a queue, put the values of the lanes that are on side by side."""
    if not any(op.attr in queue.columns for queue in plane.frame.ledger.queues):
        return False
    code, features, region = plane.code, plane.frame.machine.features, plane.frame.placed[op.attr]
    values, active, tag = plane.vector(op.args[2]), plane.active(), f", align 1{region.tag}"
    values = code.resize(values, "i8") if values.element == "i1" else values
    at = code.offset(region.address, plane.lane_of(plane[op.args[0]], 0), values.element)
    plane.frame.ways.setdefault(op, "compressed")
    if not active:
        code.store(values, at, tag)
    elif "avx512f" in features and values.bits >= 32:
        name = f"experimental.vector.compress.{values.suffix}"
        code.store(code.call(name, values, values, active, values.like(0)), at, tag)
    elif "avx2" in features and values.bits >= 32 and values.width * values.bits >= 256:
        step, every = 256 // values.bits, code.resize(code.bitmask(active), "i64")
        for first in range(0, values.width, step):
            bits = code.binary("and", code.binary("lshr", every, first), (1 << step) - 1)
            part = code.shuffle(values, values, range(first, first + step))
            code.store(_permuted(plane, part, bits), at, tag)
            at = code.offset(at, _count(plane, bits), values.element)
    else:  # a lane that is off is overwritten by the next
        for lane in range(values.width):
            code.store(code.extract(values, lane), at, tag)
            at = code.offset(at, code.resize(code.extract(active, lane), "i64"), values.element)
    return True


def _permuted(plane: Plane, values: Reg, bits: Reg) -> Reg:
    """One AVX2 register, with the elements that `bits` names moved to its start."""
    code, words, name = plane.code, values.bits // 32, f"@compress{values.bits}"
    if name not in code.declarations.intrinsics:
        orders = []
        for pattern in range(1 << values.width):
            picks = [w for w in range(_AVX2_LANES) if pattern >> w // words & 1]
            orders.append(f"i64 {int.from_bytes(bytes(picks), 'little')}")
        table = f"{name} = private constant [{len(orders)} x i64] [{', '.join(orders)}]"
        code.declarations.intrinsics[name] = table
    order = code.load(code.offset(Reg(name, "ptr"), bits, "i64"), "i8", _AVX2_LANES)
    ints = code.value(f"bitcast {values} to <{_AVX2_LANES} x i32>", "i32", _AVX2_LANES)
    return code.call("x86.avx2.permd", ints, ints, code.resize(order, "i32"))
