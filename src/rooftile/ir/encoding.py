"""A finished program as bytes, and back. Its body is decoded only if something asks for it.

The bytes are plain data, which `marshal` writes. The objects of the IR stand in a table, each as
its class and its fields, and a list of one int refers to a row of that table.
"""

from __future__ import annotations

import dataclasses
import marshal
import os
from collections.abc import Sequence
from functools import partial
from types import CodeType
from typing import Any

from rooftile import _lazy, errors
from rooftile.ir.messages import Site
from rooftile.ir.nodes import VOID, Block, FinishedProgram, Label, Op, Outline
from rooftile.ir.types import DType, Type, find_dtype

_PLAIN = frozenset((type(None), bool, int, float, str, bytes))
_COLLECTIONS = {"list": list, "set": set, "frozenset": frozenset, "dict": dict}
_PACKAGE = os.path.dirname(errors.__file__) + os.sep
_NO_CODE = compile("", "", "exec")

Row = tuple[Any, ...]


class Unencodable(Exception):
    """The program holds an object that is not Rooftile's, or is too deep."""


def encode(program: FinishedProgram, files: Sequence[str]) -> bytes:
    """Sites name `files`, and Rooftile's own, by their place only: so those may move."""
    encoder = _Encoder(files)
    head = encoder.value((program.settings(), program.outline))
    shared = len(encoder.rows)
    ops = encoder.block(program.body)
    try:
        body = marshal.dumps((encoder.rows[shared:], encoder.leaves, ops))
    except ValueError:
        raise Unencodable("nested too deeply") from None
    return marshal.dumps((encoder.rows[:shared], head, body))


def decode(data: bytes, files: Sequence[str]) -> FinishedProgram:
    rows, head, body = marshal.loads(data)
    decoder = _Decoder(files, [], rows)
    outline: Outline
    settings, outline = decoder.value(head)
    return FinishedProgram(settings, outline, partial(_decode_body, files, decoder.objects, body))


def _decode_body(files: Sequence[str], shared: list[Any], data: bytes) -> Block:
    rows, leaves, ops = marshal.loads(data)
    decoder = _Decoder(files, list(shared), rows)
    value = decoder.value
    decoder.leaves = [Op(kind, value(type), attr=value(attr)) for kind, type, attr in leaves]
    return decoder.block(ops)


class _Encoder:
    def __init__(self, files: Sequence[str]) -> None:
        self.files = files
        self.rows: list[Row] = []
        self.leaves: list[Row] = []
        self.references: dict[object, tuple[list[int], Any]] = {}  # each keeps its id taken
        self.numbers: dict[Op, int] = {}  # from 0 up for ops, and from -1 down for leaves
        self.count = 0

    def value(self, x: Any) -> Any:
        if type(x) in _PLAIN:
            return x
        if type(x) is tuple:
            return tuple(map(self.value, x))
        key = (x.dtype.name, x.width) if type(x) is Type else id(x)
        if (known := self.references.get(key)) is None:
            self.rows.append(self.row(x))
            known = self.references[key] = [len(self.rows) - 1], x
        return known[0]

    def row(self, x: Any) -> Row:
        cls = type(x)
        if cls is Site:
            return "site", *[n for code, offset in x.frames for n in (*self.value(code), offset)]
        if cls is CodeType:
            return "code", self.file(x.co_filename), x.co_name, x.co_firstlineno, x.co_linetable
        if cls is DType:
            return "dtype", x.name
        if cls is Type:
            return "type", x.dtype.name, x.width
        if cls in _COLLECTIONS.values():
            return cls.__name__, *map(self.value, x.items() if cls is dict else x)
        if isinstance(x, type) and issubclass(x, errors.Error):
            return "class", _name(x)
        if dataclasses.is_dataclass(cls):
            x = [getattr(x, field.name) for field in dataclasses.fields(cls)]
        elif cls is not Label and not hasattr(cls, "_fields"):
            raise Unencodable(cls.__name__)
        return "object", _name(cls), *map(self.value, () if cls is Label else x)

    def file(self, path: str) -> int | str | tuple[str]:
        if path in self.files:
            return self.files.index(path)
        return (path.removeprefix(_PACKAGE),) if path.startswith(_PACKAGE) else path

    def leaf(self, op: Op) -> int:
        self.leaves.append((op.kind, self.value(op.type), self.value(op.attr)))
        self.numbers[op] = -len(self.leaves)
        return self.numbers[op]

    def block(self, block: Block) -> list[Row]:
        rows, numbers, value = [], self.numbers, self.value
        for op in block.ops:
            args = [numbers[arg] if arg in numbers else self.leaf(arg) for arg in op.args]
            numbers[op] = self.count
            self.count += 1
            blocks = tuple(map(self.block, op.blocks)) if op.blocks else ()
            rows.append((op.kind, value(op.type), args, value(op.attr), value(op.site), blocks))
        return rows


def _name(cls: type) -> tuple[str, str]:
    if not cls.__module__.startswith("rooftile.") or "." in cls.__qualname__:
        raise Unencodable(cls.__name__)
    return cls.__module__.removeprefix("rooftile"), cls.__name__


class _Decoder:
    def __init__(self, files: Sequence[str], objects: list[Any], rows: list[Row]) -> None:
        self.files, self.objects = files, objects
        self.ops: list[Op] = []
        self.leaves: list[Op] = []
        for row in rows:
            objects.append(self.object(*row))

    def value(self, x: Any) -> Any:
        if type(x) is list:
            return self.objects[x[0]]
        return tuple(map(self.value, x)) if type(x) is tuple else x

    def object(self, form: str, *parts: Any) -> Any:
        if form == "site":
            codes = map(self.objects.__getitem__, parts[::2])
            return Site(tuple(zip(codes, parts[1::2], strict=True)))
        if form == "code":
            return self.code(*parts)
        if form == "dtype":
            return find_dtype(parts[0])
        if form == "type":
            dtype = find_dtype(parts[0])
            return VOID if dtype is None else Type(dtype, parts[1]) if parts[1] else dtype.scalar
        if form in _COLLECTIONS:
            return _COLLECTIONS[form](map(self.value, parts))
        (module, name), *fields = parts
        cls = getattr(_lazy.import_part(f"rooftile{module}"), name)
        return cls if form == "class" else cls(*map(self.value, fields))

    def code(self, file: int | str | tuple[str], name: str, line: int, table: bytes) -> CodeType:
        """Only its places are left. Its one constant keeps it from being equal to another."""
        if not isinstance(file, str):
            file = self.files[file] if isinstance(file, int) else _PACKAGE + file[0]
        return _NO_CODE.replace(
            co_filename=file,
            co_name=name,
            co_firstlineno=line,
            co_linetable=table,
            co_consts=(len(self.objects),),
        )

    def block(self, rows: list[Row]) -> Block:
        block, ops, leaves, value = Block(), self.ops, self.leaves, self.value
        for kind, type, numbers, attr, site, blocks in rows:
            args = tuple([ops[n] if n >= 0 else leaves[~n] for n in numbers])
            op = Op(kind, value(type), args, value(attr), site=value(site))
            op.block = block
            ops.append(op)
            block.ops.append(op)
            op.blocks = tuple(map(self.block, blocks))
        return block
