"""What a shader declares outside its code: the uniform block and the arrays, and their uses."""

from __future__ import annotations

from dataclasses import dataclass

from rooftile.backends.wgpu import reports
from rooftile.backends.wgpu.abilities import Abilities
from rooftile.backends.wgpu.cells import Cells
from rooftile.backends.wgpu.expressions import type_name
from rooftile.backends.wgpu.lowering import Lowered
from rooftile.backends.wgpu.shader import Argument, Shader
from rooftile.backends.wgpu.strict_floats import ZERO
from rooftile.errors import CompileError
from rooftile.ir.nodes import Buffer, ConstantTable, Op
from rooftile.ir.types import Type, bool_, f16


@dataclass(frozen=True)
class _Array:
    name: str
    cells: Cells
    width: int  # of the vectors that it is declared to hold, or 0

    @property
    def type(self) -> str:
        buffer = self.cells.buffer
        item = "f16" if buffer.dtype is f16 else type_name(Type(buffer.dtype, self.width))
        item = f"atomic<{item}>" if self.cells.atomic else item
        length = f", {buffer.shape[0] // max(1, self.width)}" if buffer.shape else ""
        return f"array<{item}{length}>"


def _vector_width(cells: Cells, accesses: list[Op]) -> int:
    """A store to part of a vector may write all of it, so each store must be of the full width."""
    buffer = cells.buffer
    stores = {op.args[2].type.width for op in accesses if op.kind == "store"}
    width = max(stores | {op.type.width for op in accesses}, default=0)
    whole = width and stores <= {width} and not (buffer.shape and buffer.shape[0] % width)
    return width if whole and not cells.atomic and buffer.dtype is not f16 else 0


class Declarations:
    def __init__(self, lowered: Lowered, given: int, large: bool) -> None:
        """The first `given` parameters are the launch's own. Passes added the rest."""
        self._program = program = lowered.program
        self._starts = lowered.layout.starts
        self._given = given
        self._large = large
        self._members: dict[Argument, str] = {Argument("launch", 0, 0, "u32"): "launch"}
        self._tables: dict[ConstantTable, int] = {}  # where each starts among `_words`
        self._words: list[int] = []
        accesses = [op for op in program.body.walk() if op.kind in ("load", "store")]
        self._arrays: dict[Buffer, _Array] = {}
        for i, cells in enumerate(lowered.layout.arrays):
            width = _vector_width(cells, [op for op in accesses if op.attr is cells.buffer])
            self._arrays[cells.buffer] = _Array(f"m{i}", cells, width)

    def _member(self, what: str, position: int = 0, axis: int = 0, type: str = "i32") -> str:
        name = f"{what}{position}_{axis}"
        return "args." + self._members.setdefault(Argument(what, position, axis, type), name)

    def leaf(self, op: Op) -> str:
        program = self._program
        match op.kind:
            case "extent" | "stride":
                return self._member(op.kind, program.params.index(op.attr[0]), op.attr[1])
            case "grid":
                return self._member("cubes", axis=op.attr)
            case "cube":
                cube = f"i32(cube.{'xyz'[op.attr]})"
                return f"({cube} + {self._member('origin', axis=op.attr)})" if self._large else cube
            case "plane" | "lane":
                return f"i32(unit {'/' if op.kind == 'plane' else '%'} {program.plane_dim}u)"
        if op.attr is ZERO:
            return self._member("zero", type="u32")
        if op.attr in self._starts:
            return self._member("start", self._starts[op.attr])
        position = program.params.index(op.attr)
        if position >= self._given:
            return self._member("over", axis=position - self._given)
        if op.dtype is bool_:
            return f"({self._member('value', position, type='u32')} != 0u)"
        return self._member("value", position, type=type_name(op.dtype))

    def cell(self, buffer: Buffer, offset: Op, at: str, step: int = 0, whole: bool = False) -> str:
        """The cell `step` past an offset whose name is `at`, or the `whole` vector there."""
        array = self._arrays[buffer]
        if offset.constant is None:
            at = f"({at} + {step})" if step else at
        else:  # WGSL refuses a constant that is out of range, even where it is never reached
            greatest = buffer.shape[0] - 1 if buffer.shape else 2**31 - 1
            at = f"{max(0, min(offset.constant + step, greatest))}i"
        if not array.width:
            return f"{array.name}[{at}]"
        vector = f"{array.name}[{at} >> {array.width.bit_length() - 1}u]"
        return vector if whole else f"{vector}[{at} & {array.width - 1}]"

    def load(self, op: Op, at: str) -> str:
        array, width = self._arrays[op.attr], op.type.width
        if width == array.width > 0:
            return self.cell(op.attr, op.args[0], at, whole=True)
        items = [self.cell(op.attr, op.args[0], at, step) for step in range(width or 1)]
        if array.cells.atomic:
            items = [f"atomicLoad(&{item})" for item in items]
        elif op.dtype is f16:
            items = [f"pack2x16float(vec2<f32>(f32({item}), 0.0))" for item in items]
        return f"{type_name(op.type)}({', '.join(items)})" if width else items[0]

    def store(self, op: Op, at: str, value: str) -> list[str]:
        array, width = self._arrays[op.attr], op.args[2].type.width
        if array.width:
            return [f"{self.cell(op.attr, op.args[0], at, whole=True)} = {value};"]
        items = [f"{value}[{step}]" for step in range(width)] or [value]
        if op.attr.dtype is f16:
            items = [f"f16(unpack2x16float({item}).x)" for item in items]
        form = "atomicStore(&{}, {});" if array.cells.atomic else "{} = {};"
        cells = (self.cell(op.attr, op.args[0], at, step) for step in range(len(items)))
        return list(map(form.format, cells, items))

    def lookup(self, table: ConstantTable, at: str) -> str:
        """Tables are in a buffer, since drivers copy a constant array for each unit."""
        if table not in self._tables:
            self._tables[table] = len(self._words)
            self._words += table.words.tolist()
        return f"tables[{self._tables[table]}u + min(u32({at}), {len(table.words) - 1}u)]"

    def _in(self, space: str) -> list[_Array]:
        return [array for buffer, array in self._arrays.items() if buffer.space == space]

    def shader(
        self, function: str, reporting: bool, words: dict[str, str], abilities: Abilities
    ) -> Shader:
        """`words` are the types, by name, of the emitter's own words of shared memory."""
        bound = self._in("global")
        self._check_shared_size(len(words), abilities)
        # The widest come first, so that none is padded.
        arguments = sorted(self._members, key=lambda member: not member.type.endswith("64"))
        lines = ["enable f16;"] * any(buffer.dtype is f16 for buffer in self._arrays)
        lines += ["struct Args {", *(f"  {self._members[a]}: {a.type}," for a in arguments), "}"]
        bindings = ["var<uniform> args: Args;"]
        for array in bound:
            access = "read_write" if array.cells.writable else "read"
            bindings.append(f"var<storage, {access}> {array.name}: {array.type};")
        bindings += ["var<storage, read> tables: array<u32>;"] * bool(self._words)
        bindings += ["var<storage, read_write> report: Report;"] * reporting
        lines += [f"@group(0) @binding({i}) {text}" for i, text in enumerate(bindings)]
        lines += [f"var<workgroup> {array.name}: {array.type};" for array in self._in("shared")]
        lines += [f"var<workgroup> {name}: {type};" for name, type in words.items()]
        # Not in the function, whose variables have a limit of their own to keep.
        lines += [f"var<private> {array.name}: {array.type};" for array in self._in("local")]
        source = "\n".join([*lines, "", *[reports.WGSL] * reporting, function])
        arrays = [(a.cells.home, a.cells.writable) for a in bound if a.cells.home is not None]
        return Shader(source, arguments, arrays, self._words, reporting)

    def _check_shared_size(self, words: int, abilities: Abilities) -> None:
        name = self._program.name
        buffers = [array.cells.buffer for array in self._in("shared")]
        size = sum(buffer.shape[0] * buffer.dtype.itemsize for buffer in buffers) + 4 * words
        if size > abilities.shared_bytes:
            raise CompileError(
                f"kernel {name} needs {size:,} bytes of shared memory for each cube, but this "
                f"adapter has {abilities.shared_bytes:,}. Use smaller arrays"
            )
