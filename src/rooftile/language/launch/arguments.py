"""Splits each argument into its signature, which specialises the kernel, and its run-time values.

Signatures are interned, so a launch hashes and compares them by identity.
"""

from __future__ import annotations

import dataclasses
import operator
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cache, lru_cache
from types import FunctionType
from typing import Any, NoReturn

import numpy as np

from rooftile.errors import CompileError, LaunchError
from rooftile.ir.nodes import Scalar
from rooftile.ir.types import DType, bool_, f64, find_dtype, i64
from rooftile.language.builtins import tensor
from rooftile.language.core.trace import active
from rooftile.language.core.values import Value
from rooftile.language.flow.merging import with_parts
from rooftile.language.frontend.annotations import ANY, ParameterRole
from rooftile.language.frontend.functions import fields_of
from rooftile.language.watching.constants import (
    MISSING,
    constant_key,
    inline_key,
    is_frozen_dataclass,
    is_immutable,
    is_inline,
    snapshot,
    undeclared,
)
from rooftile.runtime.device import Device
from rooftile.runtime.operands import (
    Pinned,
    as_parts,
    device_of,
    is_array,
    is_writeable,
    pinned_device,
    to_operand,
    to_view,
)
from rooftile.runtime.settings import current
from rooftile.runtime.symbolic.arrays import Disguised, StandIn
from rooftile.runtime.symbolic.numbers import Size, typed, value_of, whole
from rooftile.runtime.symbolic.worksheet import Symbol
from rooftile.runtime.tensors import PLAIN

_WIDEST_ACCESS = 16  # bytes; a greater alignment helps no device
_TABLE_LIMIT = 4096
_DEEPEST = 24


@dataclass(frozen=True, eq=False)
class ArraySignature:
    dtype: DType
    unit_strides: tuple[bool, ...]
    alignment: int
    writeable: bool
    device: Device | None  # None: host memory


@dataclass(frozen=True, eq=False)
class Number:
    dtype: DType
    weak: bool


class Constant:
    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value


class Inline(Constant):
    """A constant with a lambda or its like in it. It is a new object each time, so not interned."""

    __slots__ = ("key",)

    def __init__(self, value: Any, key: Hashable) -> None:
        self.value, self.key = value, key

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return type(other) is Inline and self.key == other.key


# One of the above; (class, *parts) for a tuple, a struct or a complex number; or (Launched, class,
# static part, count).
Signature = Any
Owners = list[tuple[int, Any]]  # arrays that are not NumPy's, by their place among the values

_layout = cache(ArraySignature)
_number = cache(Number)
_INT, _FLOAT, _BOOL = (_number(dtype, True) for dtype in (i64, f64, bool_))
_constants: dict[Hashable, Constant] = {}
_constants_by_id: dict[int, tuple[Any, Constant]] = {}


def _remember(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(table) >= _TABLE_LIMIT:
        table.clear()
    table[key] = value


def _classify(view: Any, device: Device | None) -> ArraySignature:
    dtype = find_dtype(view.dtype)
    assert dtype is not None
    units = tuple([stride == dtype.itemsize for stride in view.strides])
    block = view.block if type(view) is StandIn else None
    if isinstance(view.operand if block else view, np.ndarray):
        alignment = dtype.part.itemsize if (block or view.flags).aligned else 1
    else:
        others = [s for s in view.strides if dtype.is_complex or s != dtype.itemsize]
        alignment, offset = _WIDEST_ACCESS, view.offset + (block.misalignment if block else 0)
        while any(size % alignment for size in (offset, *others)):
            alignment //= 2
    return _layout(dtype, units, alignment, is_writeable(view), device)


def _pinned(x: Any, depth: int = 0) -> Any:
    """A compile-time value, with plain numbers in place of any symbolic ones."""
    if isinstance(x, Symbol):
        return x.pin()
    if isinstance(x, Split):
        _pinned(x.parts)
        return x.whole
    parts: list[Any]
    if isinstance(x, tuple) or type(x) in (list, dict):
        parts = list(x.values() if type(x) is dict else x)
    elif hasattr(type(x), "_rooftile_struct"):
        parts = [getattr(x, field.name) for field in dataclasses.fields(x)]
    else:
        return x
    plain = [_pinned(part, depth + 1) for part in parts] if depth < _DEEPEST else parts
    if all(map(operator.is_, plain, parts)):
        return x
    if type(x) in (list, dict):
        return dict(zip(x, plain, strict=True)) if type(x) is dict else plain
    return with_parts(type(x), plain)


def describe_constant(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
    if known := _constants_by_id.get(id(x)):
        return known[1]
    if current.recorder is not None:
        x = _pinned(x)
    if is_inline(x):
        return Inline(x, inline_key(x, []))
    if x is MISSING:
        _fail(name, "is missing")
    if not isinstance(x, bytes | np.generic) and is_array(x):
        _fail(name, "is a Const, so it cannot be an array. Annotate it as rt.Tensor")
    inline: list[Any] = []
    try:
        key = constant_key(x, inline)
    except TypeError as reason:
        raise LaunchError(
            f"argument {name} is a compile-time value, so it must be hashable ({reason}). "
            "Pass arrays as tensors, or in an @rt.struct, and make other objects frozen dataclasses"
        ) from None
    if inline:
        return Inline(snapshot(x), key)
    if (constant := _constants.get(key)) is None:
        constant = Constant(snapshot(x))
        _remember(_constants, key, constant)
    if is_immutable(x):
        _remember(_constants_by_id, id(x), (x, constant))
    return constant


def _fail(name: str, problem: str) -> NoReturn:
    raise LaunchError(f"argument {name} {problem}")


def describe_tensor(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
    if x is None:
        return describe_constant(x, name, values, owners)
    if x is MISSING:
        _fail(name, "is missing")
    view = to_view(x, name)
    if type(view) is not StandIn and x is not view:
        owners.append((len(values), x))
    layout = _classify(view, pinned_device(x) or pinned_device(view))
    values.append(as_parts(view) if layout.dtype.is_complex else view)
    return layout


def describe(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
    cls = x.__class__
    if isinstance(x, Symbol):
        if cls is Size and not -(2**63) <= whole(x) < 2**63:
            x = x.pin()
        cls = type(x.value if isinstance(x, Symbol) else x)
    if cls is float:
        values.append(x)
        return _FLOAT
    if cls is int:
        if not -(2**63) <= x < 2**63:
            cast = "rt.u64" if 0 < x < 2**64 else "float"
            _fail(name, f"is an int that does not fit 64 bits. Pass {cast}(...), or use rt.Const")
        values.append(x)
        return _INT
    if cls in (StandIn, np.ndarray) or cls in PLAIN or x is MISSING or issubclass(cls, Pinned):
        return describe_tensor(x, name, values, owners)
    if cls is FunctionType:
        return describe_constant(x, name, values, owners)
    if cls is Split or hasattr(cls, "_launch"):
        static, numbers = x.parts if cls is Split else x._launch()
        values += numbers
        return Launched, type(x.whole if cls is Split else x), static, len(numbers)
    if cls is bool:
        values.append(x)
        return _BOOL
    if cls in (complex, np.complex64, np.complex128):
        return cls, describe(x.real, name, values, owners), describe(x.imag, name, values, owners)
    if issubclass(cls, np.generic) and (dtype := find_dtype(x.dtype)):
        values.append(x)
        return _number(dtype, False)
    if isinstance(x, tuple):
        if cls is not tuple and (describers := _named_tuple_describers(cls)):
            return _describe_tuple(x, describers, name, values, owners)
        return cls, *[describe(item, f"{name}[{i}]", values, owners) for i, item in enumerate(x)]
    if hasattr(cls, "_rooftile_struct"):
        declared = _struct_fields(cls)
        if len(getattr(x, "__dict__", ())) > len(declared) and (extra := undeclared(x)):
            _fail(name, f"holds {', '.join(extra)}, which is not a field. Declare it as one")
        return cls, *[
            describer(getattr(x, field), f"{name}.{field}", values, owners)
            for field, describer in declared
        ]
    plain = x is None or isinstance(x, str | Enum | np.dtype) or is_frozen_dataclass(x)
    if plain or (not is_array(x) and (callable(x) or find_dtype(x) or hasattr(x, "cube_dim"))):
        return describe_constant(x, name, values, owners)
    return describe_tensor(x, name, values, owners)


class Launched:
    """Marks the signature of an object that splits itself, as a Partitioning does.

    Its `_launch()` gives a hashable part and a tuple of ints. In the kernel it is
    `cls._in_kernel(that part, those ints as run-time values)`.
    """


class Split:
    """In a recording, such an object, and its parts with stand-ins for the ints."""

    def __init__(self, whole: Any, parts: tuple[Hashable, tuple[Any, ...]]) -> None:
        self.whole, self.parts = whole, parts


Describer = Callable[[Any, str, list[Any], Owners], Signature]


def _is_number(x: Any) -> bool:
    x = value_of(x)
    return (
        bool(find_dtype(x.dtype))
        if isinstance(x, np.generic)
        else isinstance(x, int | float | complex)
    )


def _is_one_float(x: Any) -> bool:
    """Whether it is a 0-d array of floats, which the host can read."""
    if getattr(x, "shape", None) != () or not is_array(x) or isinstance(x, StandIn | Disguised):
        return False
    dtype = find_dtype(getattr(x, "dtype", None))
    return dtype is not None and dtype.is_float


def _typed(x: Any, dtype: DType, name: str) -> Any:
    if x is MISSING:
        _fail(name, "is missing")
    if not _is_number(x):
        one = ". Pass its .item()" if getattr(x, "shape", None) == () else ""
        _fail(name, f"must be a number, for {dtype}{one}")
    now = value_of(x)
    past_floats = isinstance(now, int) and abs(now) > sys.float_info.max
    loses_part = isinstance(now, complex | np.complexfloating) and not dtype.is_complex
    is_whole = isinstance(now, int | np.integer | np.bool_)
    fits = not dtype.is_int or (is_whole and dtype.holds(whole(x) if x is not now else int(x)))
    if past_floats or loses_part or not fits:
        _fail(name, f"is a number that {dtype} cannot hold. Annotate it with a type that can")
    return typed(x, dtype)


def _describe_tuple(
    x: Any, describers: Sequence[Describer], name: str, values: list[Any], owners: Owners
) -> Signature:
    if len(x) != len(describers):
        _fail(name, f"has {len(x)} items, but its annotation lists {len(describers)}")
    pairs = enumerate(zip(describers, x, strict=True))
    return type(x), *[each(item, f"{name}[{i}]", values, owners) for i, (each, item) in pairs]


def _holds_python_numbers(x: Any) -> bool:
    return type(value_of(x)) in (int, float) or (
        type(x) is tuple and any(map(_holds_python_numbers, x))
    )


def describer_for(role: ParameterRole) -> Describer:
    plain = {"any": describe, "const": describe_constant, "tensor": describe_tensor}
    dtype, parts = role.dtype, [describer_for(part) for part in role.parts]
    if role.kind in plain and dtype is None:
        return plain[role.kind]

    def number(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
        assert dtype is not None
        if not role.alone and not _is_number(x):
            return describe(x, name, values, owners)
        if dtype.is_float and _is_one_float(x):
            owners.append((len(values), x))  # for its gradient
            view = to_operand(x, name)
            x = float(device_of(view)._read(view))
        if dtype.is_complex:
            return describe(_typed(x, dtype, name), name, values, owners)
        values.append(_typed(x, dtype, name))
        return _number(dtype, False)

    def constant(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
        cast = _typed(x, dtype, name) if dtype and _is_number(x) else x
        return describe_constant(cast, name, values, owners)

    def array(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
        found = describe_tensor(x, name, values, owners)
        if isinstance(found, ArraySignature) and found.dtype is not dtype:
            _fail(name, f"is {found.dtype}, but is annotated as {dtype}. Convert it")
        return found

    def items(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
        if not isinstance(x, tuple):
            if role.alone and not role.repeats and x is not MISSING:
                _fail(name, "must be a tuple, as it is annotated")
            return describe(x, name, values, owners)
        return _describe_tuple(x, parts * len(x) if role.repeats else parts, name, values, owners)

    def unclear(x: Any, name: str, values: list[Any], owners: Owners) -> Signature:
        if role.kind == "refused" or _holds_python_numbers(x):
            raise CompileError(f"the annotation of {name} cannot be applied: {role.problem}")
        return describe(x, name, values, owners)

    annotated = {"number": number, "const": constant, "tensor": array, "tuple": items}
    return annotated.get(role.kind, unclear)


def _struct_fields(cls: Any) -> list[tuple[str, Describer]]:
    fields = fields_of(cls)
    if fields.describers is None:
        fields.describers = [(name, describer_for(role)) for name, role in fields.roles.items()]
    found: list[tuple[str, Describer]] = fields.describers
    return found


@lru_cache(maxsize=256)
def _named_tuple_describers(cls: Any) -> list[Describer]:
    """Empty unless a field's annotation asks for something."""
    roles = fields_of(cls).roles.values() if hasattr(cls, "_fields") else ()
    return [] if set(roles) <= {ANY} else [describer_for(role) for role in roles]


def as_it_is_now(signature: Signature) -> Signature:
    """The signature, had it been taken after a trace that changed what its functions hold."""
    if isinstance(signature, Inline):
        return Inline(signature.value, constant_key(signature.value, []))
    return tuple(map(as_it_is_now, signature)) if type(signature) is tuple else signature


def _named_parts(signature: Signature, name: str) -> list[tuple[Signature, str]]:
    cls, *parts = signature
    if cls is Launched:
        return [(_INT, name)] * parts[2]
    if issubclass(cls, complex | np.complexfloating):
        return [(parts[0], f"{name}.real"), (parts[1], f"{name}.imag")]
    if issubclass(cls, tuple):
        return [(part, f"{name}[{i}]") for i, part in enumerate(parts)]
    return [(p, f"{name}.{f}") for p, (f, _) in zip(parts, _struct_fields(cls), strict=True)]


def leaves(signature: Signature, name: str) -> Iterator[tuple[Any, str]]:
    """The Layouts, Numbers and Constants in a signature, in order, with their names."""
    if not isinstance(signature, tuple):
        yield signature, name
        return
    if signature[0] is not Launched:
        yield Constant(signature[0]), name
    for part, label in _named_parts(signature, name):
        yield from leaves(part, label)


def in_kernel(signature: Signature, name: str) -> Any:
    """What the kernel's function is given. It declares the program's parameters."""
    trace = active()
    if isinstance(signature, Constant):
        return snapshot(signature.value)
    if isinstance(signature, ArraySignature | Number) and signature not in (_INT, _FLOAT):
        if signature.dtype.part.name in trace.lacking:
            _fail(name, f"is {signature.dtype}, which {trace.properties.model} lacks. Convert it")
    if isinstance(signature, ArraySignature):
        return tensor.argument(name, signature.dtype, signature.unit_strides, signature.alignment)
    if isinstance(signature, Number):
        weak = {_INT: trace.weak_int, _FLOAT: trace.weak_float}
        scalar = Scalar(name, weak.get(signature, signature.dtype))
        trace.program.params.append(scalar)
        return Value(trace.builder.leaf("arg", scalar, scalar.dtype), signature.weak)
    parts = [in_kernel(part, label) for part, label in _named_parts(signature, name)]
    if signature[0] is Launched:
        return signature[1]._in_kernel(signature[2], tuple(parts))
    return with_parts(signature[0], parts)
