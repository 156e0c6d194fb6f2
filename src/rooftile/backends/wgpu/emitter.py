"""Prints a lowered program as WGSL. No name in it comes from the user.

A unit whose check fails reports it and is marked `failed`: it writes nothing more, and skips the
loops that are its own. Its loads go on, since WebGPU makes any load harmless. At the next barrier
the whole cube is `stopped`, and skips all loops and barriers. Neither is a `return`, since each of
those would use up a level of `nesting`.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rooftile.backends.wgpu import reports
from rooftile.backends.wgpu.abilities import Abilities
from rooftile.backends.wgpu.control import ControlWriter
from rooftile.backends.wgpu.declarations import Declarations
from rooftile.backends.wgpu.expressions import expression, literal, type_name, words
from rooftile.backends.wgpu.lowering import PLANE_OPS, Lowered, lower
from rooftile.backends.wgpu.shader import Shader, Variant
from rooftile.ir import uniformity
from rooftile.ir.nodes import Op, Program, Slot
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import i32, i64
from rooftile.ir.uniformity import Level


def emit(program: Program, abilities: Abilities, variant: Variant) -> Shader:
    lowered = lower(program, abilities, variant)
    declarations = Declarations(lowered, len(program.params), variant.large)
    writer = _Writer(lowered, declarations)
    function = writer.function()
    return declarations.shader(function, writer.reports, writer.must_stay, abilities)


class _Writer(ControlWriter):
    def __init__(self, lowered: Lowered, declarations: Declarations) -> None:
        super().__init__()
        self.program = lowered.program
        self.waits = lowered.waits
        self.storage_barriers = lowered.storage_barriers
        self.declarations = declarations
        self.names: dict[Op, str] = {}
        self.slots: dict[Slot, str] = {}
        kinds = {op.kind for op in self.program.body.walk()}
        self.uses_planes = not kinds.isdisjoint(PLANE_OPS)
        self.checks = "check" in kinds
        self.reports = self.checks or self.uses_planes or "print" in kinds
        self.must_stay = self.checks and "sync_cube" in kinds
        self.levels = uniformity.analyze(self.program) if self.must_stay else None

    def function(self) -> str:
        inputs = {"workgroup_id": "cube: vec3<u32>", "local_invocation_index": "unit: u32"}
        if self.uses_planes:
            inputs |= {"subgroup_size": "lanes: u32", "subgroup_invocation_id": "lane: u32"}
            size = f"{self.program.plane_dim}u"  # a driver may choose it anew for each shader
            with self.braces(f"if lanes != {size} || lane != unit % {size}"):
                self.write(f"begin_fault({reports.WRONG_PLANES}u);")
                self.write("return;")
        if self.checks:
            self.write("var failed = false;")
        if self.must_stay:
            self.write("var stopped = false;")
            self.write("var turn = 1u;")
            # wgpu leaves in shared memory whatever the last cube did, whatever the standard says.
            self.write("if unit == 0u { atomicStore(&stop_turn, 0u); }")
            self.write("workgroupBarrier();")
        self.block(self.program.body, True)
        parameters = ", ".join(f"@builtin({kind}) {name}" for kind, name in inputs.items())
        return "\n".join(
            [
                f"@compute @workgroup_size({self.program.units})",
                f"fn main({parameters}) {{",
                *self.declarations.local_arrays(),
                *(f"  var {name}: {type_name(slot.type)};" for slot, name in self.slots.items()),
                *self.lines,
                "}\n",
            ]
        )

    def name(self, op: Op) -> str:
        if op.kind == "const":
            return literal(op.attr, op.dtype)
        if OPS[op.kind].effect is Effect.LEAF:
            return self.declarations.leaf(op)
        if _widens_index(op):
            return f"i64({self.name(op.args[0])})"
        return self.names.setdefault(op, f"v{len(self.names)}")

    def slot(self, slot: Slot) -> str:
        return self.slots.setdefault(slot, f"s{len(self.slots)}")

    def statement(self, op: Op) -> None:
        args = [self.name(arg) for arg in op.args]
        match op.kind:
            case "get":
                self.write(f"let {self.name(op)} = {self.slot(op.attr)};")
            case "set":
                self.write(f"{self.slot(op.attr)} = {args[0]};")
            case "load":
                self.write(f"let {self.name(op)} = {self.declarations.load(op, args[0])};")
            case "store":  # one to local memory is harmless, and may be of a uniform value
                with nullcontext() if op.attr.space == "local" else self.unless_failed():
                    for line in self.declarations.store(op, args[0], args[2]):
                        self.write(line)
            case "atomic":
                self.atomic(op, args)
            case "sync_cube":
                self.barrier(op)
            case "sync_plane":
                self.write("subgroupBarrier();")
            case "check":
                self.check(op, args[0])
            case "print":
                self.print(op)
            case _ if not _widens_index(op):
                self.write(f"let {self.name(op)} = {expression(op, args)};")

    @contextmanager
    def unless_failed(self) -> Iterator[None]:
        with self.braces("if !failed") if self.checks else nullcontext():
            yield

    def atomic(self, op: Op, args: list[str]) -> None:
        (buffer, how), old = op.attr, self.name(op)
        operands = ", ".join([f"&{self.declarations.cell(buffer, op.args[0], args[0])}", *args[1:]])
        self.write(f"var {old}: {type_name(op.type)};")
        with self.unless_failed():
            if how != "cas":
                self.write(f"{old} = atomic{how.title()}({operands});")
                return
            with self.braces("loop"):  # WGSL's may fail for no reason
                self.write(f"let attempt = atomicCompareExchangeWeak({operands});")
                self.write(f"{old} = attempt.old_value;")
                self.write(f"if attempt.exchanged || {old} != {args[1]} {{ break; }}")

    def barrier(self, op: Op) -> None:
        wait = "storageBarrier(); " * (op in self.storage_barriers) + "workgroupBarrier();"
        if not self.must_stay:
            self.write(wait)
            return
        with self.braces("if !stopped"):
            # Turns alternate, so that a unit which is already at the next barrier misleads no one.
            self.write("turn ^= 3u;")
            self.write("if failed { atomicStore(&stop_turn, turn); }")
            self.write(wait)
            self.write("stopped = atomicLoad(&stop_turn) == turn;")
            self.write("failed |= stopped;")

    def fields(self, values: tuple[Op, ...]) -> list[str]:
        return [word for value in values for word in words(value, self.name(value))]

    def check(self, op: Op, condition: str) -> None:
        with self.braces(f"if !{condition}"):
            with self.braces(f"if begin_fault({op.attr}u)"):
                for at, word in enumerate(self.fields(op.args[1:]), 2):
                    self.write(f"report.words[{at}] = {word};")
            levels = self.levels
            self.write("failed = true;")
            if levels and max(levels.control[op], levels.values[op.args[0]]) is Level.CUBE:
                self.write("stopped = true;")

    def print(self, op: Op) -> None:
        fields, at = self.fields(op.args), self.name(op)
        with self.unless_failed():
            self.write(f"let {at} = begin_line({op.attr}u, {len(fields)}u);")
            with self.braces(f"if {at} != 0u"):
                for offset, word in enumerate(fields):
                    self.write(f"report.words[{at} + {offset}u] = {word};")

    def begin_pass(self, loop: Op) -> None:
        body = loop.blocks[0]
        ends_anyway = loop.kind == "for" and all(arg.constant is not None for arg in loop.args)
        if not self.checks or ends_anyway:
            return
        if loop in self.waits:  # the unit that it waits for may have failed
            self.write("if atomicLoad(&report.faulted) != 0u { failed = true; }")
        together = self.levels and (
            self.levels.blocks[body] is Level.CUBE
            or any(op.kind == "sync_cube" for op in body.walk())
        )
        self.write(f"if {'stopped' if together else 'failed'} {{ break; }}")


def _widens_index(op: Op) -> bool:
    """Written where it is used, which is mostly in the report of a fault."""
    return op.kind == "cast" and op.type == i64.scalar and op.args[0].dtype is i32
