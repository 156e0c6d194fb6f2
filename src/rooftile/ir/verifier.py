"""The rules of legal IR."""

from __future__ import annotations

from rooftile.errors import InternalError
from rooftile.ir.nodes import TOUCHES, Block, Buffer, Label, Op, Program
from rooftile.ir.ops import ATOMICS, OPS, REDUCTIONS, Effect
from rooftile.ir.types import Type, bool_, i32, u32, u64


def verify(program: Program) -> None:
    """Raise an InternalError at the first op that breaks a rule."""
    _verify_block(program, program.body, set(), set())


def _verify_block(program: Program, block: Block, visible: set[Op], labels: set[Label]) -> None:
    for op in block.ops:
        if problem := _misplaced(op, block, visible, labels) or _mistyped(program, op):
            raise InternalError(f"{program.name}: {op} of {list(op.args)} {problem}")
        if op.kind == "for":
            visible.add(op)
        for inner in op.blocks:
            _verify_block(
                program, inner, visible, labels | {op.attr} if op.kind == "scope" else labels
            )
        if op.blocks:
            visible.discard(op)
        else:
            visible.add(op)
    visible.difference_update(block.ops)


def _misplaced(op: Op, block: Block, visible: set[Op], labels: set[Label]) -> str | None:
    spec = OPS.get(op.kind)
    if spec is None or spec.effect is Effect.LEAF:
        return "is no op that a block can hold"
    if op.block is not block:
        return "does not know its block"
    if spec.arity not in (None, len(op.args)):
        return f"needs {spec.arity} operands"
    if any(arg not in visible and OPS[arg.kind].effect is not Effect.LEAF for arg in op.args):
        return "uses a value that is not visible"
    if op.kind == "break" and (op.attr not in labels or op is not block.ops[-1]):
        return "must end a block inside its scope"
    return None


def _mistyped(program: Program, op: Op) -> str | None:
    return None if _well_typed(program, op, [arg.type for arg in op.args]) else "has wrong types"


def _well_typed(program: Program, op: Op, types: list[Type]) -> bool:
    spec, index, mask = OPS[op.kind], program.index.scalar, op.type.of(bool_)
    if spec.kinds:
        dtype = types[0].dtype
        result = types[0].of(bool_) if spec.gives_bool else types[0]
        computable = dtype.kind in spec.kinds and not dtype.is_narrow_float
        return computable and len(set(types)) == 1 and op.type == result
    match op.kind:
        case "select":
            return types == [mask, op.type, op.type]
        case "cast":
            return types[0].width == op.type.width
        case "bitcast":
            same_size = types[0].dtype.bits == op.dtype.bits and types[0].width == op.type.width
            return same_size and bool_ not in (op.dtype, types[0].dtype)
        case "splat" | "pack":
            count = op.type.width if op.kind == "pack" else 1
            return op.type.width > 0 and types == [op.dtype.scalar] * count
        case "extract":
            return op.type == types[0].dtype.scalar and 0 <= op.attr < types[0].width
        case "permute":
            inside = all(0 <= i < 2 * types[0].width for i in op.attr)
            return inside and types[0] == types[1] and op.type == (types[0].dtype, len(op.attr))
        case "regroup":
            sizes = {t.dtype.bits * t.width for t in (op.type, types[0])}
            return (
                len(sizes) == 1 and 0 not in sizes and op.dtype.kind == types[0].dtype.kind == "u"
            )
        case "reduce" | "plane_reduce":
            shaped = (types[0].width > 0) == (op.kind == "reduce")
            known = op.attr in REDUCTIONS and op.dtype.kind in OPS[op.attr].kinds
            return shaped and known and op.type == types[0].dtype.scalar
        case "get":
            return bool(op.type == op.attr.type)
        case "set":
            return types == [op.attr.type]
        case "load":
            fits = _declared(program, op.attr) and op.dtype is op.attr.dtype
            return fits and types in ([index, index], [index, index, mask])
        case "store":
            fits = _declared(program, op.attr) and types[2].dtype is op.attr.dtype
            return fits and types[:2] == [index, index] and types[3:] in ([], [types[2].of(bool_)])
        case "prefetch":
            return _declared(program, op.attr) and types == [index]
        case "atomic":
            buffer, how = op.attr
            fits = _declared(program, buffer) and op.type == buffer.dtype.scalar and how in ATOMICS
            operand = op.type if how in ("exchange", "replace", "cas") else types[-1].dtype.scalar
            return fits and types == [index] + [operand] * (1 + (how == "cas"))
        case "lookup":
            return types == [op.type.of(i32)] and op.dtype is u32
        case "plane_scan":
            return types == [op.dtype.scalar]
        case "plane_ballot":
            return types == [bool_.scalar] and op.type == u64.scalar
        case "plane_shuffle":
            return types == [op.dtype.scalar, index]
        case "check" | "print":
            # A pass may retype a field, as long as it keeps the bits.
            condition = [bool_.scalar] * (op.kind == "check")
            fields = [(field.dtype.bits, 0) for field in program.messages[op.attr].fields]
            given = [(t.dtype.bits, t.width) for t in types[len(condition) :]]
            return types[: len(condition)] == condition and given == fields
        case "if":
            return types == [bool_.scalar] and len(op.blocks) == 2
        case "for":
            return op.dtype.kind == "i" and types == [op.dtype.scalar] * 3
        case "mma":
            return types == [u32.scalar] * 6 + [op.dtype.scalar] * 4
        case kind if kind in TOUCHES:
            buffers = op.attr[: len(TOUCHES[kind])]
            return all(_declared(program, b) for b in buffers) and {*types} == {index}
    return True


def _declared(program: Program, buffer: Buffer) -> bool:
    return buffer.space != "global" or buffer in program.params
