"""LLVM IR as text: typed operands, and a function's instructions in order."""

from __future__ import annotations

import re
import struct
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rooftile.backends.cpu.machine import VECTOR_LOOP
from rooftile.ir.types import DType

T = TypeVar("T")

VECTORIZED = -1  # in place of a count to unroll by: LLVM may run passes side by side

_FLOAT_BITS = {"half": 16, "float": 32, "double": 64}
_MAX_INLINE = 32  # copies of one division of a vector of 64-bit ints by a constant
# In units of `Code.effort`.
_BRANCH_EFFORT = 20
_PIECE_EFFORT = 3000
_SYMBOL = re.compile(r'@"[^"]*"|@[\w.]+')
_NODE = re.compile(r"!(\d+)")


class Reg(NamedTuple):
    """A register or a constant. It prints with its type, as an operand does."""

    name: str
    element: str
    width: int = 0  # 0 for a scalar

    @property
    def type(self) -> str:
        return type_name(self.element, self.width)

    @property
    def is_float(self) -> bool:
        return self.element in _FLOAT_BITS

    @property
    def bits(self) -> int:
        return _FLOAT_BITS.get(self.element) or int(self.element[1:])

    @property
    def suffix(self) -> str:
        """The type as an intrinsic's name spells it."""
        element = f"f{self.bits}" if self.is_float else self.element.replace("ptr", "p0")
        return f"v{self.width}{element}" if self.width else element

    def like(self, number: float) -> Reg:
        return constant(number, self.element, self.width)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_name(element: str, width: int) -> str:
    return f"<{width} x {element}>" if width else element


def element_of(dtype: DType) -> str:
    """Narrow floats are held as ints of their size."""
    if dtype.is_float and dtype.bits >= 32:
        return "float" if dtype.bits == 32 else "double"
    return "i1" if dtype.kind == "b" else f"i{dtype.bits}"


def constant(number: float, element: str = "i64", width: int = 0) -> Reg:
    if element in _FLOAT_BITS:
        name = "0x" + struct.pack(">d", number).hex()
    elif element == "i1":
        name = "true" if number else "false"
    else:
        name = str(wrap(int(number), int(element[1:])))
    return Reg(f"splat ({element} {name})" if width else name, element, width)


def literal(number: Any, dtype: DType, width: int = 0) -> Reg:
    if dtype.is_narrow_float:
        number = np.array(number, dtype.dtype).view(f"i{dtype.itemsize}").item()
    return constant(number, element_of(dtype), width)


def sequence(numbers: Sequence[int], element: str) -> Reg:
    items = ", ".join(str(constant(number, element)) for number in numbers)
    return Reg(f"<{items}>", element, len(numbers))


def wrap(number: int, bits: int) -> int:
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


class LlvmDeclarations:
    """What the functions of a module refer to."""

    def __init__(self) -> None:
        self.intrinsics: dict[str, str] = {}
        self.metadata: list[str] = []
        self._alias_root = self.node('!{!"rooftile"}')
        self.odds = [  # tags for a branch that is seldom taken, and for one that mostly is
            ", !prof " + self.node(f'!{{!"branch_weights", !"expected", {weights}}}')
            for weights in ("i32 1, i32 2000", "i32 2000, i32 1")
        ]

    def node(self, text: str) -> str:
        name = f"!{len(self.metadata)}"
        self.metadata.append(f"{name} = {text.replace('!self', name)}")
        return name

    def region(self) -> str:
        """A tag for accesses that alias none with another tag."""
        kind = self.node(f'!{{!"region{len(self.metadata)}", {self._alias_root}, i64 0}}')
        return ", !tbaa " + self.node(f"!{{{kind}, {kind}, i64 0}}")

    def loop(self, unroll: int = 1) -> str:
        """A tag for a back edge."""
        if unroll == VECTORIZED:
            return ", !llvm.loop " + self.node(f'distinct !{{!self, !{{!"{VECTOR_LOOP}"}}}}')
        hint = f'count", i32 {unroll}' if unroll > 1 else 'disable"'
        hints = f'!{{!"llvm.loop.unroll.{hint}}}, !{{!"llvm.loop.isvectorized", i32 1}}'
        return ", !llvm.loop " + self.node(f"distinct !{{!self, {hints}}}")

    def modules(self, functions: Iterable[str]) -> Iterator[str]:
        """Each text, followed by what it refers to."""
        by_symbol = {
            symbol[0]: text for text in self.intrinsics.values() if (symbol := _SYMBOL.search(text))
        }
        for text in functions:
            parts, pending = {text: None}, [text]
            while pending:
                part = pending.pop()
                symbols = map(by_symbol.get, _SYMBOL.findall(part))
                for needed in (*symbols, *(self.metadata[int(n)] for n in _NODE.findall(part))):
                    if needed and needed not in parts:
                        parts[needed] = None
                        pending.append(needed)
            yield "\n".join([*parts, ""])


def function_text(signature: str, prologue: Iterable[str], lines: Iterable[str]) -> str:
    body = ["entry:", *prologue, "br label %body", "body:", *lines]
    return "\n".join([f'define {signature} nounwind "no-builtins" {{', *body, "}", ""])


class Code:
    """The body of one function. It has no `phi`, so that it can be cut between any two lines."""

    def __init__(self, declarations: LlvmDeclarations) -> None:
        self.declarations = declarations
        self.prologue_lines: list[str] = []
        self.lines: list[str] = []
        self.types: dict[str, Reg] = {}  # each value, by its name
        self.lasting: list[str] = []  # the variables that may be read in a later pass of a loop
        self.spans: list[range] = []  # of the lines that can be a function of their own
        self.effort = 0  # roughly, LLVM's work on the function
        self._effort_in_spans = 0
        self._count = 0
        self._divisions: Counter[tuple[str, str, str]] = Counter()
        self.unbranched = 0  # roughly, the machine instructions since the last branch

    def function(self, signature: str) -> str:
        return function_text(signature, self.prologue_lines, self.lines)

    @contextmanager
    def prologue(self) -> Iterator[None]:
        """Add values to the start of the function. They must have no effect."""
        lines, self.lines = self.lines, self.prologue_lines
        yield
        self.lines = lines

    def in_spans(self, items: Iterable[T]) -> Iterator[T]:
        """The items, with their code marked off in spans. No jump may enter an item's code."""
        start, before = len(self.lines), self.effort - self._effort_in_spans
        for item in items:
            yield item
            if (unmarked := self.effort - self._effort_in_spans - before) > _PIECE_EFFORT:
                self.spans.append(range(start, start := len(self.lines)))
                self._effort_in_spans += unmarked

    def do(self, instruction: str) -> None:
        self.effort += 1
        self.lines.append(instruction)

    def value(self, instruction: str, element: str, width: int = 0) -> Reg:
        self._count += 1
        self.unbranched += 1 + width // 8
        name = f"%v{self._count}"
        self.effort += 1 + width // 8
        self.lines.append(f"{name} = {instruction}")
        made = self.types[name] = Reg(name, element, width)
        return made

    # Values.

    def binary(self, opcode: str, a: Reg, b: Reg | int) -> Reg:
        other = b if isinstance(b, Reg) else a.like(b)
        if opcode in ("sdiv", "udiv", "srem", "urem"):  # LLVM may expand these lane by lane
            self._divisions[key := (opcode, a.type, other.name)] += 1
            bulky = a.width and a.bits == 64 and not other.name.startswith("%")
            if bulky and self._divisions[key] > _MAX_INLINE:
                return self._shared(opcode, a, other)
            self.unbranched += a.width * a.bits // 4
            self.effort += a.width * a.bits // 16
        return self.value(f"{opcode} {a}, {other.name}", a.element, a.width)

    def _shared(self, opcode: str, a: Reg, fixed: Reg) -> Reg:
        """Call the module's one copy of an operation with a constant."""
        head = f'{a.type} @"{opcode} {fixed}"'
        body = f"%result = {opcode} {a.type} %a, {fixed.name}\nret {a.type} %result"
        definition = f"define internal {head}({a.type} %a) noinline nounwind {{\n{body}\n}}"
        self.declarations.intrinsics[head] = definition
        self.unbranched += a.width
        return self.value(f"call {head}({a})", a.element, a.width)

    def invert(self, a: Reg) -> Reg:
        return self.binary("xor", a, -1)

    def compare(self, predicate: str, a: Reg, b: Reg | float) -> Reg:
        other = b if isinstance(b, Reg) else a.like(b)
        opcode = "fcmp" if a.is_float else "icmp"
        return self.value(f"{opcode} {predicate} {a}, {other.name}", "i1", a.width)

    def select(self, condition: Reg, yes: Reg, no: Reg) -> Reg:
        return self.value(f"select {condition}, {yes}, {no}", yes.element, yes.width)

    def convert(self, opcode: str, a: Reg, element: str) -> Reg:
        if a.element == element:
            return a
        return self.value(f"{opcode} {a} to {type_name(element, a.width)}", element, a.width)

    def regrouped(self, a: Reg, element: str, width: int) -> Reg:
        """The same bits, cut into elements of another size."""
        wanted = type_name(element, width)
        return a if a.type == wanted else self.value(f"bitcast {a} to {wanted}", element, width)

    def resize(self, a: Reg, element: str, signed: bool = False) -> Reg:
        wider = "sext" if signed else "zext"
        return self.convert("trunc" if int(element[1:]) < a.bits else wider, a, element)

    def as_int(self, a: Reg) -> Reg:
        return self.convert("bitcast", a, f"i{a.bits}")

    def digits(self, number: Reg, bases: Sequence[Reg]) -> list[Reg]:
        """A flat index as one place for each of `bases`, the fastest first."""
        places = []
        for base in bases[:-1]:
            places.append(self.binary("urem", number, base))
            number = self.binary("udiv", number, base)
        return [*places, number]

    def call(self, name: str, result: Reg | None, *args: Reg, tag: str = "") -> Reg:
        """Call `llvm.name`, which gives a value of `result`'s type."""
        head = f"{result.type if result else 'void'} @llvm.{name}"
        if name not in self.declarations.intrinsics:
            types = ", ".join(arg.type for arg in args)
            self.declarations.intrinsics[name] = f"declare {head}({types})"
        instruction = f"call {head}({', '.join(map(str, args))}){tag}"
        if result:
            return self.value(instruction, result.element, result.width)
        self.do(instruction)
        return Reg("", "void")

    def intrinsic(self, name: str, a: Reg, *others: Reg) -> Reg:
        """Call an intrinsic that gives the type of its first operand."""
        return self.call(f"{name}.{a.suffix}", a, a, *others)

    def opaque(self, a: Reg) -> Reg:
        """The same 32 or 64 bits, at no cost, with their origin hidden from LLVM."""
        floats = self.convert("bitcast", a, "float" if a.bits == 32 else "double")
        return self.convert("bitcast", self.intrinsic("arithmetic.fence", floats), a.element)

    # Vectors.

    def splat(self, a: Reg, width: int) -> Reg:
        if not a.name.startswith("%"):
            return Reg(f"splat ({a})", a.element, width)
        first = self.insert(Reg("poison", a.element, width), a, 0)
        picks = f"<{width} x i32> zeroinitializer"
        return self.value(f"shufflevector {first}, {first.type} poison, {picks}", a.element, width)

    def pack(self, items: Sequence[Reg]) -> Reg:
        vector = Reg("poison", items[0].element, len(items))
        for index, item in enumerate(items):
            vector = self.insert(vector, item, index)
        return vector

    def extract(self, vector: Reg, index: Reg | int) -> Reg:
        at = index if isinstance(index, Reg) else f"i32 {index}"
        return self.value(f"extractelement {vector}, {at}", vector.element)

    def insert(self, vector: Reg, item: Reg, index: Reg | int) -> Reg:
        at = index if isinstance(index, Reg) else f"i32 {index}"
        return self.value(f"insertelement {vector}, {item}, {at}", vector.element, vector.width)

    def shuffle(self, a: Reg, b: Reg, picks: Sequence[int]) -> Reg:
        instruction = f"shufflevector {a}, {b}, {sequence(picks, 'i32')}"
        return self.value(instruction, a.element, len(picks))

    def join(self, vectors: Sequence[Reg]) -> Reg:
        """Vectors of one type, end to end. There must be a power of two of them."""
        while len(vectors) > 1:
            pairs = zip(vectors[::2], vectors[1::2], strict=True)
            vectors = [self.shuffle(a, b, range(2 * a.width)) for a, b in pairs]
        return vectors[0]

    def transposed(self, vectors: Sequence[Reg]) -> list[Reg]:
        """With n vectors, each square of n elements of them all, by rounds of perfect shuffles."""
        side, half, width = len(vectors), len(vectors) // 2, vectors[0].width
        low = [at - at % side + at % side // 2 + at % 2 * width for at in range(width)]
        picks = low, [at + half for at in low]
        for _ in range(half.bit_length()):
            pairs = zip(vectors[:half], vectors[half:], strict=True)
            vectors = [self.shuffle(a, b, part) for a, b in pairs for part in picks]
        return list(vectors)

    def halves(self, vector: Reg) -> list[Reg]:
        """An odd element at the end is left out."""
        half = vector.width // 2
        return [self.shuffle(vector, vector, range(at, at + half)) for at in (0, half)]

    def bitmask(self, bools: Reg) -> Reg:
        return self.value(f"bitcast {bools} to i{bools.width}", f"i{bools.width}")

    def any(self, bools: Reg) -> Reg:
        return self.compare("ne", self.bitmask(bools), 0)

    def all(self, bools: Reg) -> Reg:
        return self.compare("eq", self.bitmask(bools), -1)

    # Memory.

    def alloca(self, type: str, lasting: bool = False) -> Reg:
        """Unless it is `lasting`, the op that asks for it must write it before it is read."""
        with self.prologue():
            address = self.value(f"alloca {type}", "ptr")
        if lasting:
            self.lasting.append(address.name)
        return address

    def variable(self, start: Reg) -> Reg:
        address = self.alloca(start.type)
        self.store(start, address)
        return address

    def offset(self, address: Reg, index: Reg | int, element: str = "i8") -> Reg:
        at = index if isinstance(index, Reg) else constant(index)
        return self.value(f"getelementptr {element}, {address}, {at}", "ptr", at.width)

    def load(self, address: Reg, element: str, width: int = 0, tag: str = "") -> Reg:
        return self.value(f"load {type_name(element, width)}, {address}{tag}", element, width)

    def masked_load(self, at: Reg, mask: Reg, zero: Reg, tag: str) -> Reg:
        """Frozen, or LLVM 22 moves it down to a `select` on the same mask, even past a store."""
        loaded = self.call(f"masked.load.{zero.suffix}.p0", zero, at, mask, zero, tag=tag)
        return self.value(f"freeze {loaded}", loaded.element, loaded.width)

    def store(self, value: Reg, address: Reg, tag: str = "") -> None:
        self.do(f"store {value}, {address}{tag}")

    def clear(self, address: Reg, size: Reg) -> None:
        """Zero `size` bytes, rounded up to a cache line."""
        with self.count(constant(0), size, 64) as at:
            self.do(f"store <64 x i8> zeroinitializer, {self.offset(address, at)}")

    # Control.

    def label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def start(self, label: str) -> None:
        self.lines.append(f"{label}:")

    def jump(self, target: str, then: str | None = None, tag: str = "") -> None:
        """End this block, and start `then`, or one that nothing reaches."""
        self.do(f"br label %{target}{tag}")
        self.start(then or self.label())

    def enter(self, label: str) -> None:
        self.jump(label, label)

    def require(self, condition: Reg, otherwise: str, likely: bool | None = None) -> None:
        """Go on if `condition` holds, and jump if not."""
        onward, self.unbranched = self.label(), 0
        odds = "" if likely is None else self.declarations.odds[likely]
        self.effort += _BRANCH_EFFORT
        self.do(f"br {condition}, label %{onward}, label %{otherwise}{odds}")
        self.start(onward)

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        done = self.label()
        self.require(condition, done)
        yield
        self.enter(done)

    def choose(
        self, condition: Reg, usual: Callable[[], Reg | None], rare: Callable[[], Reg | None]
    ) -> Reg:
        """Run one of two pieces of code, and give its value if it has one."""
        other, done = self.label(), self.label()
        self.require(condition, other, likely=True)
        yes = usual()
        chosen = self.variable(yes) if yes and yes.name else None
        self.jump(done, other)
        no = rare()
        if chosen and no:
            self.store(no, chosen)
        self.enter(done)
        return self.load(chosen, no.element, no.width) if chosen and no else Reg("", "void")

    @contextmanager
    def count(self, begin: Reg, end: Reg, step: int = 1, unroll: int = 1) -> Iterator[Reg]:
        """Loop over `range(begin, end, step)`, where `end + step` cannot overflow."""
        head, done = self.label(), self.label()
        self.require(self.compare("slt", begin, end), done)
        address = self.variable(begin)
        self.enter(head)
        counter = self.load(address, begin.element)
        yield counter
        self.store(following := self.binary("add nsw", counter, step), address)
        more = self.compare("slt", following, end)
        self.do(f"br {more}, label %{head}, label %{done}{self.declarations.loop(unroll)}")
        self.start(done)
