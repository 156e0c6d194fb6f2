"""Cuts a long function into pieces that LLVM compiles one at a time.

Many of LLVM's passes take quadratic time, and nothing can interrupt them. So each span that `Code`
has marked becomes a function in a module of its own. A piece returns 0, or the number of the label
outside it that it jumps to. Values and variables that cross a cut are kept in scratch memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from rooftile.backends.cpu.codegen.text import Code, Reg, function_text

_VALUE = re.compile(r"%v\d+\b")
_TARGET = re.compile(r"label %([\w.]+)")
_SEQUENCE = re.compile(r"[<\[](\d+) x (\w+)")
_KEPT = "%kept"


@dataclass(eq=False)
class _Piece:
    name: str
    items: list[str | _Piece] = field(default_factory=list)  # its lines, and the pieces it calls
    exits: list[str] = field(default_factory=list)

    def walk(self) -> Iterator[_Piece]:
        """Every piece in here, each after those that it calls."""
        for item in self.items:
            if isinstance(item, _Piece):
                yield from item.walk()
        yield self

    @property
    def lines(self) -> list[str]:
        return [item for item in self.items if isinstance(item, str)]


def cut(code: Code, name: str, parameters: str, kept: str) -> tuple[list[str], int]:
    """The function `i32 name(parameters)` and then its pieces, and the bytes that they keep.

    `kept` is an instruction that gives the address of those bytes, aligned to a page.
    """
    whole = _nest(name, code.lines, code.spans)
    cutter = _Cutter(code, whole, parameters)
    functions = [cutter.function(piece, kept if piece is whole else "") for piece in whole.walk()]
    return functions[::-1], cutter.kept_bytes


def _nest(name: str, lines: list[str], spans: list[range]) -> _Piece:
    waiting = sorted(spans, key=lambda span: (span.start, -span.stop), reverse=True)
    opened = [(_Piece(name), len(lines))]
    for index, line in enumerate(lines):
        while opened[-1][1] == index:
            opened.pop()
        while waiting and waiting[-1].start == index:
            piece = _Piece(f"{name}.{len(spans) - len(waiting)}")
            opened[-1][0].items.append(piece)
            opened.append((piece, waiting.pop().stop))
        opened[-1][0].items.append(line)
    return opened[0][0]


class _Cutter:
    def __init__(self, code: Code, whole: _Piece, parameters: str) -> None:
        self._parameters = parameters
        self._arguments = parameters.replace(" noalias", "") + f", ptr {_KEPT}"
        # What the prologue computes, each piece computes again.
        self._prologue = {_defined(line): line for line in code.prologue_lines}
        self._types = code.types
        self._crossing: dict[str, int] = {}  # where each value that crosses a cut is kept
        self._reads = 0
        self.kept_bytes = 0
        users: dict[str, _Piece] = {}
        shared = dict.fromkeys(code.lasting)
        for piece in whole.walk():
            for name in _VALUE.findall("\n".join(piece.lines)):
                if users.setdefault(name, piece) is not piece:
                    shared[name] = None
        for name in shared:
            if name not in self._prologue:
                self._crossing[name] = self._keep(self._types[name].type)
            elif held := self._prologue[name].partition(" = alloca ")[2]:
                self._prologue[name] = _kept_address(name, self._keep(held))

    def _keep(self, type: str) -> int:
        sequence = _SEQUENCE.match(type)
        count, element = (int(sequence[1]), sequence[2]) if sequence else (1, type)
        size = count * (8 if element == "ptr" else -(-Reg("", element).bits // 8))
        alignment = max(1 << (size - 1).bit_length(), 64 if sequence else 8)
        offset = -(-self.kept_bytes // alignment) * alignment
        self.kept_bytes = offset + alignment
        return offset

    def function(self, piece: _Piece, kept: str) -> str:
        """The pieces that it calls must come first. Only the whole function is given `kept`."""
        lines, declarations = list(self._body(piece)), []
        for callee in (item for item in piece.items if isinstance(item, _Piece)):
            declarations.append(f"declare i32 @{callee.name}({self._arguments}) nounwind\n")
        if kept:
            prologue, parameters = [f"{_KEPT} = {kept}"], self._parameters
        else:
            labels = {line[:-1] for line in lines if line.endswith(":")}
            targets = dict.fromkeys(_TARGET.findall("\n".join(lines)))
            piece.exits = [label for label in targets if label not in labels]
            lines.append("ret i32 0")
            for number, label in enumerate(piece.exits, 1):
                lines += [f"{label}:", f"ret i32 {number}"]
            prologue, parameters = [], f"{self._parameters}, ptr noalias align 4096 {_KEPT}"
        prologue += self._prologue_for(lines, set())
        signature = f"i32 @{piece.name}({parameters})"
        return "".join(declarations) + function_text(signature, prologue, lines)

    def _body(self, piece: _Piece) -> Iterator[str]:
        own = set(map(_defined, piece.lines))
        for item in piece.items:
            if isinstance(item, _Piece):
                cases = (f"i32 {n}, label %{label}" for n, label in enumerate(item.exits, 1))
                yield f"%{item.name}.exit = call i32 @{item.name}({self._arguments})"
                yield f"switch i32 %{item.name}.exit, label %{item.name}.end [{' '.join(cases)}]"
                yield f"{item.name}.end:"
                continue
            copies = {}
            for name in _VALUE.findall(item):
                if name in self._crossing and name not in own and name not in copies:
                    self._reads += 1
                    copy = copies[name] = f"%read{self._reads}"
                    yield _kept_address(f"{copy}.at", self._crossing[name])
                    yield f"{copy} = load {self._types[name].type}, ptr {copy}.at"
            yield _renamed(item, copies) if copies else item
            if (name := _defined(item)) in self._crossing:
                at = f"%write{name[2:]}"
                yield _kept_address(at, self._crossing[name])
                yield f"store {self._types[name]}, ptr {at}"

    def _prologue_for(self, lines: Iterable[str], done: set[str]) -> Iterator[str]:
        for name in _VALUE.findall("\n".join(lines)):
            if name in self._prologue and name not in done:
                done.add(name)
                yield from self._prologue_for([self._prologue[name]], done)
                yield self._prologue[name]


def _defined(line: str) -> str:
    return line.partition(" = ")[0]


def _renamed(line: str, names: dict[str, str]) -> str:
    return _VALUE.sub(lambda found: names.get(found[0], found[0]), line)


def _kept_address(name: str, offset: int) -> str:
    return f"{name} = getelementptr i8, ptr {_KEPT}, i64 {offset}"
