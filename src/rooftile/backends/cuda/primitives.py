"""Handlers for the primitives, as inline PTX."""

from __future__ import annotations

from collections.abc import Sequence

from rooftile.backends.cuda.writer import Handler, Writer
from rooftile.errors import LaunchError
from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer, Op, Program
from rooftile.ir.types import DType

_FENCE = "fence.proxy.async.shared::cta;"


def _asm(w: Writer, text: str, outputs: Sequence[str] = (), inputs: Sequence[str] = ()) -> None:
    w.line(f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)} : "memory");')


def _list(first: int, count: int) -> str:
    return "{" + ", ".join(f"%{i}" for i in range(first, first + count)) + "}"


def _shared(w: Writer, buffer: Buffer, offset: Op) -> str:
    base = f"(u32)__cvta_generic_to_shared({w.pointer(buffer)})"
    return f"{base} + (u32){w.name(offset)} * {buffer.step}"


def _word(w: Writer, op: Op) -> str:
    return f'"r"((u32){w.name(op)})'


def _constraint(dtype: DType) -> str:
    return "f" if dtype.is_float else "r"


def _shape_and_types(kind: str) -> str:
    given, sums = matrix.KINDS[kind]
    name = "s8" if kind == "i8" else kind.removeprefix("f8")
    return (
        f"k{matrix.DEPTH // given.itemsize}{{}}.{'f32' if sums.is_float else 's32'}.{name}.{name}"
    )


def require_aligned(program: Program) -> None:
    """A misaligned copy is a fault that ends the context. Only a launch knows the alignments."""
    for source in (op.attr[1] for op in program.body.walk() if op.kind == "async_copy"):
        if source.alignment < matrix.CHUNK:
            raise LaunchError(
                f"{program.name} makes async copies from {source.name}, whose address and strides "
                f"must be multiples of {matrix.CHUNK} bytes. Align it, or use plain loads"
            )


def _async_copy(w: Writer, op: Op) -> None:
    (stage, source), (to, start, count) = op.attr, op.args
    inputs = [
        f'"r"({_shared(w, stage, to)})',
        f'"l"({w.address(source, start, reads=matrix.CHUNK)})',
    ]
    text = f"cp.async.cg.shared.global [%0], [%1], {matrix.CHUNK}"
    if count.constant != matrix.CHUNK // source.dtype.itemsize:
        text += ", %2"
        inputs.append(f'"r"((u32){w.name(count)} * {source.dtype.itemsize})')
    _asm(w, f"{text};", inputs=inputs)


def _load_matrices(w: Writer, op: Op) -> list[str]:
    (stage, transposed), names = op.attr, [w.fresh() for _ in range(4)]
    w.line(f"u32 {', '.join(names)};")
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {_list(0, 4)}, [%4];"
    _asm(w, text, [f'"=r"({name})' for name in names], [f'"r"({_shared(w, stage, op.args[0])})'])
    return names


def _mma(w: Writer, op: Op) -> list[str]:
    names, sums = [w.fresh() for _ in range(4)], _list(0, 4)
    starts = (f"{name} = {w.name(arg)}" for name, arg in zip(names, op.args[6:], strict=True))
    w.line(f"{op.dtype.name} {', '.join(starts)};")
    form = _shape_and_types(op.attr).format(".row.col") + (".f32" if op.dtype.is_float else ".s32")
    text = f"mma.sync.aligned.m16n8{form} {sums}, {_list(4, 4)}, {_list(8, 2)}, {sums};"
    outputs = [f'"+{_constraint(op.dtype)}"({name})' for name in names]
    _asm(w, text, outputs, [_word(w, arg) for arg in op.args[:6]])
    return names


def _round_pair(w: Writer, op: Op) -> str:
    name, (low, high) = w.fresh(), map(w.name, op.args)
    w.line(f"u32 {name};")
    w.line(
        f'asm("cvt.rn.{op.attr.name}x2.f32 %0, %1, %2;" : "=r"({name}) : "f"({high}), "f"({low}));'
    )
    return name


def _barrier(w: Writer, op: Op) -> str:
    return f'"r"({_shared(w, op.attr[0], op.args[0])})'


def _barrier_init(w: Writer, op: Op) -> None:
    _asm(w, f"mbarrier.init.shared.b64 [%0], {op.attr[1]};", inputs=[_barrier(w, op)])
    if w.architecture.capability >= 90:  # so that the copy engine sees it
        _asm(w, _FENCE)


def _barrier_arrive(w: Writer, op: Op) -> None:
    expected = op.attr[1]
    if expected:
        text = f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], {expected};"
    else:
        text = "{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }"
    _asm(w, text, inputs=[_barrier(w, op)])


def _barrier_wait(w: Writer, op: Op) -> None:
    done, how = w.fresh("done"), "try_wait" if w.architecture.capability >= 90 else "test_wait"
    test = f"mbarrier.{how}.parity.shared.b64 p, [%1], %2"
    with w.braces("for (;;)"):
        w.line(f"u32 {done};")
        text = f"{{ .reg .pred p; {test}; selp.u32 %0, 1, 0, p; }}"
        _asm(w, text, [f'"=r"({done})'], [_barrier(w, op), _word(w, op.args[1])])
        w.line(f"if ({done}) break;")
        w.wait_or_give_up()


def _bulk_copy(w: Writer, op: Op) -> None:
    stage, source, barriers, order, rows = op.attr
    to, barrier, *corner = op.args
    box = matrix.ROW // source.dtype.itemsize, rows, *[1] * (len(order) - 2)
    name = w.tensor_map(source, order, box)
    text = (  # to `.shared::cluster`, sm_120a would copy through a system call
        f"cp.async.bulk.tensor.{len(order)}d.shared::cta.global.mbarrier::complete_tx::bytes "
        f"[%0], [%1, {_list(3, len(order))}], [%2];"
    )
    inputs = [f'"r"({_shared(w, stage, to)})', f'"l"(&{name})']
    inputs += [f'"r"({_shared(w, barriers, barrier)})', *(_word(w, at) for at in corner)]
    _asm(w, text, inputs=inputs)


def _registers(w: Writer, held: Buffer, access: str = "+") -> list[str]:
    array = f"(({held.dtype.name}*){w.pointer(held)})"
    return [f'"{access}{_constraint(held.dtype)}"({array}[{i}])' for i in range(held.shape[0])]


def _descriptor(w: Writer, stage: Buffer, start: Op, operand: matrix.MatrixOperand) -> str:
    """A constant step is added last, so that the descriptors of one stage share the rest."""
    fixed = operand.descriptor % 2**32
    if start.kind == "add" and (start.args[1].constant or 0) > 0:
        start, fixed = start.args[0], fixed + start.args[1].constant * stage.step // matrix.CHUNK
    # Shared addresses are under 2**18, so the sum stays in its field.
    low = f"(({_shared(w, stage, start)}) >> 4 & 0x3fff) + {fixed:#x}u"
    return f'"l"({operand.descriptor >> 32:#x}ull << 32 | ({low}))'


def _group_mma(w: Writer, op: Op) -> None:
    how: matrix.GroupProduct = op.attr
    count, given, (lhs, rhs) = how.sums.shape[0], matrix.KINDS[how.kind][0], how.operands
    if lhs:
        inputs, left = [_descriptor(w, how.lhs, op.args[0], lhs)], f"%{count}"
    else:
        inputs, left = _registers(w, how.lhs, "")[op.args[0].constant :][:4], _list(count, 4)
    options = ", 1, 1" * given.is_float  # neither operand is negated
    if given.bits == 16:
        options += "".join(f", {side.transposed:d}" for side in (lhs, rhs) if side)
    form = f"m64n{2 * count}{_shape_and_types(how.kind).format('')}"
    text = (
        f"{{ .reg .pred add; setp.ne.b32 add, {how.adds:d}, 0; wgmma.mma_async.sync.aligned.{form} "
        f"{_list(0, count)}, {left}, %{count + len(inputs)}, add{options}; }}"
    )
    inputs.append(_descriptor(w, how.rhs, op.args[1], rhs))
    _asm(w, text, _registers(w, how.sums, "+" if how.adds else "="), inputs)


def _pin_sums(w: Writer) -> None:
    """Keep the C++ compiler from moving an access to any group's registers past this point."""
    products = (op.attr for op in w.program.body.walk() if op.kind == "group_mma")
    for held in dict.fromkeys(x for how in products for x in (how.sums, how.lhs)):
        if held.space == "local":
            _asm(w, "", _registers(w, held))


def _group_fence(w: Writer, op: Op) -> None:
    _pin_sums(w)
    _asm(w, "wgmma.fence.sync.aligned;")


def _group_wait(w: Writer, op: Op) -> None:
    _asm(w, f"wgmma.wait_group.sync.aligned {op.attr};")
    _pin_sums(w)


def _set_registers(w: Writer, op: Op) -> None:
    way = "inc" if op.attr > matrix.entry_registers(w.program.units) else "dec"
    _asm(w, f"setmaxnreg.{way}.sync.aligned.u32 {op.attr};")


HANDLERS: dict[str, Handler] = {
    "async_copy": _async_copy,
    "async_commit": lambda w, op: _asm(w, "cp.async.commit_group;"),
    "async_wait": lambda w, op: _asm(w, f"cp.async.wait_group {op.attr};"),
    "load_matrices": _load_matrices,
    "mma": _mma,
    "round_pair": _round_pair,
    "barrier_init": _barrier_init,
    "barrier_arrive": _barrier_arrive,
    "barrier_wait": _barrier_wait,
    "bulk_copy": _bulk_copy,
    "fence_shared": lambda w, op: _asm(w, _FENCE),
    "sync_planes": lambda w, op: _asm(w, f"bar.sync 1, {32 * len(op.attr)};"),
    "group_fence": _group_fence,
    "group_mma": _group_mma,
    "group_commit": lambda w, op: _asm(w, "wgmma.commit_group.sync.aligned;"),
    "group_wait": _group_wait,
    "set_registers": _set_registers,
}
