"""The state of one kernel's C++ while it is written, and all that an op's handler can ask for.

A handler is `handler(w, op)`, filed under the op's kind in its module's `HANDLERS`. It writes
statements with `w.line`, and returns the op's value: an expression, a list of expressions for a
vector, or None. `emitter.py` gathers the tables, that of `primitives.py` among them.

| A handler needs | It calls |
|---|---|
| an operand | `w.name(op)`, or `w.elements(op)` for a vector |
| a variable | `w.fresh()` for a name, `w.define(dtype, expression)` for a constant one |
| memory | `w.pointer(buffer)`, a `char*`; `w.address(buffer, offset)` adds an offset to it |
| a function or type before the kernel | `w.require(text)` |
| a statement at the kernel's start | `w.prologue.append(text)` |
| an array's descriptor for the copy engine | `w.tensor_map(...)` |
| the mask of the lanes that are here | nothing: it is the C++ variable `lanes` |
| to leave a wait that a failed unit would end | `w.wait_or_give_up()` in the waiting loop |
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from rooftile.backends.cuda import expressions, report_layout, tensor_maps
from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.dialect import Dialect
from rooftile.backends.text import FunctionText
from rooftile.errors import InternalError
from rooftile.ir.nodes import Block, Buffer, Op, Program
from rooftile.ir.ops import OPS, Effect
from rooftile.ir.types import DType

_CANNOT_WAIT = ("get", "set", "load", "store", "check", "print", "prefetch")

Handler: TypeAlias = Callable[["Writer", Op], "str | list[str] | None"]


@dataclass(frozen=True)
class Parameter:
    """A parameter of the C++ kernel, and where a launch finds its value."""

    declaration: str
    source: str  # address, extent, stride, arg, map, report, launch or turn
    argument: int = 0  # the place among the program's parameters
    axis: int = 0
    tiling: tensor_maps.MapTiling | None = None


def may_wait(op: Op) -> bool:
    """Whether a loop around `op` may go on until another unit does something."""
    return OPS[op.kind].effect in (Effect.READ, Effect.WRITE) and op.kind not in _CANNOT_WAIT


class Writer(FunctionText):
    def __init__(
        self,
        program: Program,
        architecture: Architecture,
        dialect: Dialect,
        handlers: Mapping[str, Handler],
    ) -> None:
        super().__init__()
        self.program = program
        self.architecture = architecture
        self.dialect = dialect
        self.required: dict[str, None] = {}
        self.prologue: list[str] = []
        self.parameters: dict[Hashable, Parameter] = {}
        self.allocations: dict[Buffer, str] = {}  # the shared and local buffers in use
        self.values: dict[Op, str | list[str]] = {}
        self._may_fail = any(op.kind == "check" for op in program.body.walk())
        self.handlers = handlers

    def block(self, block: Block) -> None:
        for op in block.ops:
            if op.kind not in self.handlers:
                raise InternalError(f"the C++ emitter has no handler for {op}")
            value = self.handlers[op.kind](self, op)
            if value is not None:
                self.values[op] = self.define(op.dtype, value) if isinstance(value, str) else value

    def define(self, dtype: DType, expression: str) -> str:
        name = self.fresh()
        self.line(f"const {expressions.c_type(dtype)} {name} = {expression};")
        return name

    def require(self, text: str) -> None:
        self.required[text] = None

    def name(self, op: Op) -> str:
        """A scalar's name or literal, which needs no brackets as an operand."""
        value = self.values[op] if op in self.values else self._leaf(op)
        assert isinstance(value, str)
        return value

    def elements(self, op: Op) -> list[str]:
        value = self.values[op] if op.type.width else [self.name(op)]
        assert isinstance(value, list)
        return value

    def pointer(self, buffer: Buffer) -> str:
        if buffer.space == "global":
            return self._argument("char*", "address", buffer)
        return self.allocations.setdefault(buffer, f"{buffer.space}{len(self.allocations)}")

    def address(self, buffer: Buffer, offset: Op, *, reads: int = 0) -> str:
        """An access that only reads says how many bytes."""
        width = "i64" if buffer.space == "global" else "i32"
        return f"({self.pointer(buffer)} + ({width}){self.name(offset)} * {buffer.step})"

    def tensor_map(self, source: Buffer, order: tuple[int, ...], box: tuple[int, ...]) -> str:
        """The name of a parameter. See `MapTiling`."""
        self.require(f"struct __align__(64) TensorMap {{ u8 opaque[{tensor_maps.BYTES}]; }};\n")
        place, tiling = self.program.params.index(source), tensor_maps.MapTiling(source, order, box)
        declaration = f"{self.dialect.by_value} TensorMap map{len(self.parameters)}"
        new = Parameter(declaration, "map", place, tiling=tiling)
        return self.parameters.setdefault(tiling, new).declaration.split()[-1]

    def use_report(self) -> None:
        """Give the kernel the parameters `report`, `launch` and `turn`."""
        self.parameters["report"] = Parameter("u64* report", "report")
        self.parameters["launch"] = Parameter("u64 launch", "launch")
        self.parameters["turn"] = Parameter("u32* turn", "turn")

    @property
    def has_failed(self) -> str:
        """An expression for whether any unit of this launch has failed a check."""
        self.use_report()
        place = f"{report_layout.FAILED} + (launch + *turn) % {report_layout.MAX_LAUNCHES}"
        return f"((volatile u64*)report)[{place}] == launch + *turn"

    def wait_or_give_up(self) -> None:
        """In a loop that waits for another unit, which may have failed."""
        if self._may_fail:
            self.line(f"if ({self.has_failed}) return;")

    def begin_pass(self, loop: Op) -> None:
        """At the start of the body of a `loop` or a `for`."""
        if loop.kind == "loop" and any(map(may_wait, loop.blocks[0].walk())):
            self.wait_or_give_up()

    def size(self, kind: str, buffer: Buffer, axis: int) -> str:
        """The name of an extent or a stride."""
        return self._argument(self.program.index.name, kind, buffer, axis)

    def _argument(self, c_type: str, source: str, param: Any, axis: int | None = None) -> str:
        place = self.program.params.index(param)
        name = f"{source}{place}" if axis is None else f"{source}{place}_{axis}"
        self.parameters[name] = Parameter(f"{c_type} {name}", source, place, axis or 0)
        return name

    def _leaf(self, op: Op) -> str:
        c_type = expressions.c_type(op.dtype)
        match op.kind:
            case "const":
                return expressions.literal(op.attr, op.dtype)
            case "arg":
                return self._argument(c_type, "arg", op.attr)
            case "extent" | "stride":
                return self.size(op.kind, *op.attr)
            case "grid" | "cube":
                return (
                    f"({c_type}){'gridDim' if op.kind == 'grid' else 'blockIdx'}.{'xyz'[op.attr]}"
                )
            case "plane" | "lane":
                return f"({c_type}){op.kind}"
        raise InternalError(f"{op} is used before it is defined")
