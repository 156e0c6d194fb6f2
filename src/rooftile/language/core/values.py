"""Run-time numbers and vectors, and how they and compile-time numbers become IR."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.builder import cast_number
from rooftile.ir.nodes import Op
from rooftile.ir.types import DType, bool_, find_dtype
from rooftile.language.core.fitting import require_fit, require_whole_part_fits
from rooftile.language.core.promotion import Kind
from rooftile.language.core.trace import Trace, active, apparent_class, tracing

FIELD_MARK = "\0"  # around a run-time value's number and description, in a string made from it


class Beyond:
    """What a number is beyond the bits of its op, where it is a Python number or may be one."""

    def use(self, x: Value) -> None:
        """The op of `x` is about to be taken for the number itself."""

    def cast(self, x: Value, dtype: DType) -> Op:
        return active().builder.cast(op_of(x), dtype)

    def convert(self, x: Value, dtype: DType) -> Op:
        return self.cast(x, dtype)

    def known(self, x: Value) -> Any:
        """The number, if that is known now. The op of `x` is a constant."""
        return x.op.attr

    def shown(self, x: Value) -> Value:
        """What to print for `x`."""
        return x


class InMemory:
    """A tensor. One with no axes is loaded wherever a number is needed."""

    shape: tuple[Any, ...]


class Paired:
    """A run-time complex number. `complexes.py` has the class."""

    __slots__ = ()
    _elementwise: ClassVar[Callable[..., Any]]


class InSlots:
    """A small array that is a value. `arrays/small.py` has the class."""

    __slots__ = ()
    _elementwise: ClassVar[Callable[..., Any]]

    @property
    def shape(self) -> tuple[int, ...]:
        raise NotImplementedError


class Value:
    """A number or a vector that is only known at run time. `operators.py` adds its operators."""

    __slots__ = ("beyond", "in_place", "op", "trace", "weak")
    __class__ = apparent_class

    def __init__(self, op: Op, weak: bool = False, beyond: Beyond | None = None) -> None:
        self.op = op
        self.weak = weak
        self.beyond = beyond
        self.in_place = False  # whether `+=` or its like gave it
        self.trace: Trace = active()

    @property
    def dtype(self) -> DType:
        return self.op.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.op.type.width,) if self.op.type.width else ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def visible(self) -> bool:
        block = self.op.blocks[0] if self.op.kind == "for" else self.op.block  # a loop's counter
        return block is None or block.open

    def astype(self, dtype: Any) -> Any:
        return as_dtype(dtype)(self)

    def _known(self, need: str) -> Any:
        if (number := known(self)) is None:
            self.trace.refuse(f"this value is only known at run time, but {need}")
        return number

    def __hash__(self) -> int:
        return hash(
            self._known(
                "a dict or a set needs it now. Index a tuple with it, or make it an rt.Const"
            )
        )

    def __bool__(self) -> bool:
        return bool(
            self._known(
                "plain Python needs its truth now. Decorate the function with @rt.function, "
                "and branch with `if`, not in a comprehension's filter or a library call"
            )
        )

    def __index__(self) -> int:
        value = self._known(
            "a compile-time int is needed here. Annotate the argument as rt.Const, "
            "or use a run-time loop: `for` over a plain `range`"
        )
        if not isinstance(value, int):
            raise CompileError(f"an int is needed here, not {kind_of(self)}")
        return int(value)

    def __float__(self) -> float:
        return float(
            self._known(
                "plain Python needs the number now. Use Rooftile's math (rt.exp and its like), "
                "or decorate the function with @rt.function"
            )
        )

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no elements, so it cannot be indexed or unpacked")
        return self.shape[0]

    def __iter__(self) -> Iterator[Value]:
        b = active().builder
        return iter([Value(b.extract(op_of(self), i), self.weak) for i in range(len(self))])

    def __format__(self, spec: str) -> str:
        text = f"<run-time {kind_of(self)}>"
        if tracing.trace is not self.trace:
            return text
        self.trace.formatted.append((self.beyond.shown(self) if self.beyond else self, spec))
        return f"{FIELD_MARK}{len(self.trace.formatted) - 1}{text}{FIELD_MARK}"

    def __repr__(self) -> str:
        return format(self)


REAL_CLASSES = frozenset({Value, int, float, bool})  # the commonest operands' classes


def plain_text(x: Any) -> Any:
    """`x`, unless it is a string whose characters are only known at run time."""
    if isinstance(x, str) and FIELD_MARK in x and active().formatted:
        raise CompileError(
            "text made from a run-time value can only go to `print` or `assert`. Use the number"
        )
    return x


def as_dtype(given: Any) -> DType:
    dtype = find_dtype(given)
    if dtype is None:
        raise CompileError(f"{given!r} is not a dtype that Rooftile has. Use one such as rt.f32")
    return dtype


def is_number(x: Any) -> bool:
    if isinstance(x, Value | int | float):
        return True
    return isinstance(x, np.generic) and find_dtype(x.dtype) is not None and x.dtype.kind != "c"


def holds_one_number(x: Any) -> bool:
    # `isinstance` would ask each stand-in for its `__class__`, which takes a call.
    return issubclass(type(x), (InMemory, InSlots)) and not x.shape


def loaded(x: Any) -> Any:
    """`x`, or its element if it is a view with no axes."""
    return x[()] if holds_one_number(x) else x


def has_values(items: Iterable[Any]) -> bool:
    return any(isinstance(item, Value | Paired) or holds_one_number(item) for item in items)


def known(x: Any) -> Any:
    """The Python number that the scalar `x` is at compile time, or None."""
    if isinstance(x, Value):
        if x.op.kind != "const":
            return None
        return x.beyond.known(x) if x.beyond else x.op.attr
    if issubclass(type(x), (InMemory, InSlots, Paired)):
        return None
    return x.item() if isinstance(x, np.generic) else x


def kind_of(x: Any) -> Kind:
    if isinstance(x, Value):
        return Kind(x.op.type.dtype, x.weak, x.op.type.width)
    if type(x) in (int, float):
        return Kind(active().weak_int if type(x) is int else active().weak_float, True)
    if isinstance(x, Paired | complex | np.complexfloating) or (
        holds_one_number(x) and x.dtype.is_complex
    ):
        raise CompileError("a real number is needed here, not a complex one. Take .real or abs()")
    if isinstance(x, np.generic):  # first, since np.float64 is a float too
        return Kind(as_dtype(x.dtype))
    if isinstance(x, bool):
        return Kind(bool_, True)
    if isinstance(x, int | float):
        return Kind(active().weak_int if isinstance(x, int) else active().weak_float, True)
    if holds_one_number(x):
        return Kind(x.dtype)
    hint = ". Index it to get an element" if hasattr(x, "ndim") else ""
    what = "an array" if isinstance(x, InSlots) else f"a {type(x).__name__}"
    raise CompileError(f"a number is needed here, not {what}{hint}")


def bits_of(x: Value) -> Op:
    """The op of `x`, which may hold less than the whole number."""
    if x.trace is not tracing.trace:
        raise CompileError("this value belongs to another kernel. Pass data through a tensor")
    if not (x.visible or x.trace.builder.merging):
        raise CompileError(
            "this value was made under run-time control flow that has ended. "
            "Carry it out in a plain variable, a tuple or an rt.struct"
        )
    return x.op


def op_of(x: Value) -> Op:
    op = bits_of(x)
    if x.beyond:
        x.beyond.use(x)
    return op


def fits(x: Any, dtype: DType) -> bool:
    """False for a Python int that this int type cannot hold."""
    return not (isinstance(x, int) and dtype.is_int) or dtype.holds(x)


def convert(x: Any, dtype: DType, width: int = 0) -> Op:
    """`x` as IR of this type, which a Python int must fit. A scalar fills a vector."""
    b = active().having(dtype).builder
    if isinstance(x, Value):
        if x.weak and not x.beyond and x.op.dtype is not dtype:
            require_fit(bits_of(x), dtype)
        op = x.beyond.convert(x, dtype) if x.beyond else b.cast(bits_of(x), dtype)
    elif holds_one_number(x):
        return convert(x[()], dtype, width)
    elif not fits(x, dtype):
        raise CompileError(
            f"{x} does not fit {dtype}. Use a wider type, or wrap it with rt.{dtype}({x})"
        )
    else:
        kind_of(x)
        op = b.const(x, dtype)
    if op.type.width not in (0, width):
        wanted = f"one of {width}" if width else "a scalar"
        raise CompileError(f"this is a vector of {op.type.width} elements, but {wanted} is needed")
    return b.splat(op, width) if width and not op.type.width else op


def to_op(x: Any) -> Op:
    kind = kind_of(x)
    return convert(x, kind.dtype, kind.width)


def to_index(x: Any, what: str) -> Op:
    """An int scalar, in the program's index type."""
    kind = kind_of(x)
    if not kind.dtype.is_int:
        raise CompileError(f"{what} must be an int, not {kind}. Convert it with int(...)")
    return convert(x, active().weak_int)


def static_int(x: Any, what: str) -> int:
    value = known(x)
    if not isinstance(value, int):
        raise CompileError(
            f"{what} must be an int known at compile time, not {x!r}. "
            "Use a literal, or annotate the argument as rt.Const"
        )
    return int(value)


def elementwise(*operands: Any) -> Callable[..., Any] | None:
    """For a tile, an array or a complex number among them: `each(function, *operands)`."""
    found = None
    for x in operands:
        if type(x) in REAL_CLASSES:
            continue
        if isinstance(x, InSlots | InMemory | np.ndarray):
            if tracing.trace and (x.shape or x.dtype.kind == "c"):  # type: ignore[union-attr]
                found = InSlots._elementwise
        elif isinstance(x, Paired | complex | np.complexfloating):
            found = found or (Paired._elementwise if tracing.trace else None)
        elif each := getattr(type(x), "_elementwise", None):
            return each  # type: ignore[no-any-return]
    return found


def cast_op(x: Any, dtype: DType) -> Op:
    """`x` as IR of this type: an int wraps around, and a float is clamped to an int's range."""
    b, x = active().having(dtype).builder, loaded(x)
    if not isinstance(x, Value):
        kind_of(x)
        return b.const(x, dtype)
    return x.beyond.cast(x, dtype) if x.beyond else b.cast(bits_of(x), dtype)


def assigned(x: Any, dtype: DType, width: int = 0) -> Op:
    """`x` as an element of an array. NumPy casts its own numbers, but a Python number must fit."""
    kind = kind_of(x)
    if kind.weak and kind.dtype.is_float and dtype.is_int and not kind.width:
        require_whole_part_fits(to_op(x), dtype, f"an element of {dtype}")
    return convert(x, dtype, width)


def cast(x: Any, dtype: DType) -> Any:
    """What calling a dtype does. On the host it gives a NumPy scalar or array."""
    if each := elementwise(x):
        return each(dtype, x)
    if tracing.trace is None:
        return (np.asarray(x, dtype.dtype) if dtype.is_complex else cast_number(x, dtype))[()]
    return Paired._elementwise(dtype, x) if dtype.is_complex else Value(cast_op(x, dtype))


DType.cast = cast
