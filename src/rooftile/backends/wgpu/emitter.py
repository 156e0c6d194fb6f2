"""Prints a lowered program as WGSL. No name in it comes from the user.

A unit whose check fails reports it and is marked `failed`: it writes nothing more, and skips the
loops that are its own. Its loads go on, since WebGPU makes any load harmless. At the next barrier
the whole cube is `stopped`, and skips all loops. Neither is a `return`, since each of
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
from rooftile.backends.wgpu.uniform_flow import doubted_values, follows_a_check
from rooftile.ir.analyses import uniformity
from rooftile.ir.analyses.uniformity import Agreement
from rooftile.ir.nodes import Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import bool_, i32, i64


def emit(program: Program, abilities: Abilities, variant: Variant) -> Shader:
    lowered = lower(program, abilities, variant)
    declarations = Declarations(lowered, len(program.params), variant.large)
    writer = _Writer(lowered, declarations)
    function = writer.function()
    return declarations.shader(function, writer.reports, writer.shared_words, abilities)


class _Writer(ControlWriter):
    def __init__(self, lowered: Lowered, declarations: Declarations) -> None:
        super().__init__()
        self.program = lowered.program
        self.waits = lowered.waits
        self.storage_barriers = lowered.storage_barriers
        self.declarations = declarations
        self.names: dict[Op, str] = {}
        kinds = {op.kind for op in self.program.body.walk()}
        self.uses_planes = not kinds.isdisjoint(PLANE_OPS)
        self.checks = "check" in kinds
        self.reports = self.checks or self.uses_planes or "print" in kinds
        self.meets = "sync_cube" in kinds
        self.must_stay = self.checks and self.meets
        self.levels = uniformity.analyze(self.program) if self.meets else None
        self.doubted = doubted_values(lowered, self.levels) if self.levels else {}
        self.after_checks = follows_a_check(lowered) if self.must_stay else set()
        self.shared_words: dict[str, str] = {}

    def function(self) -> str:
        inputs = {"workgroup_id": "cube: vec3<u32>", "local_invocation_index": "unit: u32"}
        if self.uses_planes:
            inputs |= {"subgroup_size": "lanes: u32", "subgroup_invocation_id": "lane: u32"}
            self.check_planes()
        if self.checks:
            self.line("var failed = false;")
        if self.must_stay:
            self.line("var stopped = false;")
            self.shared_words["stop"] = "atomic<u32>"
            # wgpu leaves in shared memory whatever the last cube did, whatever the standard says.
            self.line("if unit == 0u { atomicStore(&stop, 0u); }")
            self.line("workgroupBarrier();")
        self.block(self.program.body, True)
        parameters = ", ".join(f"@builtin({kind}) {name}" for kind, name in inputs.items())
        return "\n".join(
            [
                f"@compute @workgroup_size({self.program.units})",
                f"fn main({parameters}) {{",
                *(f"  var {name}: {type_name(slot.type)};" for slot, name in self.slots.items()),
                *self.lines,
                "}\n",
            ]
        )

    def check_planes(self) -> None:
        size = f"{self.program.plane_dim}u"  # a driver may choose it anew for each shader
        report = f"_ = begin_fault({reports.WRONG_PLANES}u);"
        self.line(f"if lanes != {size} {{ {report} return; }}")
        # WGSL lets no barrier follow a `return` that only some units may take.
        self.line(f"if lane != unit % {size} {{ {report}{' return;' * (not self.meets)} }}")

    def steering(self, op: Op) -> list[str]:
        doubted = self.doubted.get(op, ())
        return [self.relay(arg) if arg in doubted else self.name(arg) for arg in op.args]

    def relay(self, value: Op) -> str:
        """The first unit's `value`, in a form that WGSL knows to be the same for all."""
        self.shared_words["relay"] = "u32"
        parts = []
        for word in words(value, self.name(value)):
            parts.append(self.fresh("r"))
            self.line(f"if unit == 0u {{ relay = {word}; }}")
            self.line(f"let {parts[-1]} = workgroupUniformLoad(&relay);")
        if value.dtype is bool_:
            return f"({parts[0]} != 0u)"
        bits = parts[0] if len(parts) == 1 else f"u64({parts[0]}) | (u64({parts[1]}) << 32u)"
        return f"bitcast<{type_name(value.type)}>({bits})"

    def name(self, op: Op) -> str:
        if op.kind == "const":
            return literal(op.attr, op.dtype)
        if OPS[op.kind].effect is Effect.LEAF:
            return self.declarations.leaf(op)
        if _widens_index(op):
            return f"i64({self.name(op.args[0])})"
        return self.names.setdefault(op, f"v{len(self.names)}")

    def statement(self, op: Op) -> None:
        args = [self.name(arg) for arg in op.args]
        match op.kind:
            case "get":
                self.line(f"let {self.name(op)} = {self.slot(op.attr)};")
            case "set":
                self.line(f"{self.slot(op.attr)} = {args[0]};")
            case "load":
                self.line(f"let {self.name(op)} = {self.declarations.load(op, args[0])};")
            case "lookup":
                self.line(f"let {self.name(op)} = {self.declarations.lookup(op.attr, args[0])};")
            case "store":  # one to local memory is harmless, and may be of a uniform value
                with nullcontext() if op.attr.space == "local" else self.unless_failed():
                    for line in self.declarations.store(op, args[0], args[2]):
                        self.line(line)
            case "atomic":
                self.atomic(op, args)
            case "sync_cube":
                self.barrier(op)
            case "sync_plane":
                self.line("subgroupBarrier();")
            case "check":
                self.check(op, self.steering(op)[0])
            case "print":
                self.print(op)
            case _ if not _widens_index(op):
                self.line(f"let {self.name(op)} = {expression(op, args)};")

    @contextmanager
    def unless_failed(self) -> Iterator[None]:
        with self.braces("if !failed") if self.checks else nullcontext():
            yield

    def atomic(self, op: Op, args: list[str]) -> None:
        (buffer, how), old = op.attr, self.name(op)
        operands = ", ".join([f"&{self.declarations.cell(buffer, op.args[0], args[0])}", *args[1:]])
        self.line(f"var {old}: {type_name(op.type)};")
        with self.unless_failed():
            if how != "cas":
                self.line(f"{old} = atomic{how.title()}({operands});")
                return
            with self.braces("loop"):  # WGSL's may fail for no reason
                self.line(f"let attempt = atomicCompareExchangeWeak({operands});")
                self.line(f"{old} = attempt.old_value;")
                self.line(f"if attempt.exchanged || {old} != {args[1]} {{ break; }}")

    def barrier(self, op: Op) -> None:
        if op in self.storage_barriers:
            self.line("storageBarrier();")
        if op not in self.after_checks:
            self.line("workgroupBarrier();")
            return
        self.line("if failed { atomicStore(&stop, 1u); }")
        self.line("stopped = workgroupUniformLoad(&stop) != 0u;")  # which is a barrier too
        self.line("failed |= stopped;")

    def fields(self, values: tuple[Op, ...]) -> list[str]:
        return [word for value in values for word in words(value, self.name(value))]

    def check(self, op: Op, condition: str) -> None:
        with self.braces(f"if !{condition}"):
            self.record(f"begin_fault({op.attr}u)", self.fields(op.args[1:]))
            levels = self.levels
            self.line("failed = true;")
            if levels and max(levels.control[op], levels.values[op.args[0]]) is Agreement.CUBE:
                self.line("stopped = true;")

    def print(self, op: Op) -> None:
        fields = self.fields(op.args)
        with self.unless_failed(), self.braces():
            self.record(f"begin_line({op.attr}u, {len(fields)}u)", fields)

    def record(self, begin: str, fields: list[str]) -> None:
        self.line(f"let at = {begin};")
        with self.braces("if at != 0u"):
            for offset, word in enumerate(fields):
                self.line(f"report.words[at + {offset}u] = {word};")

    def begin_pass(self, loop: Op) -> None:
        body = loop.blocks[0]
        ends_anyway = loop.kind == "for" and all(arg.constant is not None for arg in loop.args)
        if not self.checks or ends_anyway:
            return
        if loop in self.waits:  # the unit that it waits for may have failed
            self.line(f"if {reports.HAS_FAILED} {{ failed = true; }}")
        together = self.levels and (
            self.levels.blocks[body] is Agreement.CUBE
            or any(op.kind == "sync_cube" for op in body.walk())
        )
        self.line(f"if {'stopped' if together else 'failed'} {{ break; }}")


def _widens_index(op: Op) -> bool:
    """Written where it is used, which is mostly in the report of a fault."""
    return op.kind == "cast" and op.type == i64.scalar and op.args[0].dtype is i32
