"""One element of a tensor, as an expression. Its leaves are constants and strided views."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import rooftile as rt
from rooftile.ops._arguments import DType
from rooftile.torch.compiler.kernels.formulas import ElementFormula, Operation
from rooftile.torch.compiler.memory import StridedView
from rooftile.torch.compiler.sizes import Unsupported

Number: TypeAlias = bool | int | float
_Operand: TypeAlias = "ElementTerm | Number"

_TESTS = ("lt", "le", "gt", "ge", "eq", "ne", "isnan", "isinf")
_CHEAP = frozenset(
    (*_TESTS, *"constant input cast add sub mul neg abs and_ or_ xor invert".split())
) | {"where", "minimum", "maximum"}


def _operator(
    name: str, *, reflected: bool = False
) -> Callable[[ElementTerm, _Operand], ElementTerm]:
    return lambda a, b: apply(name, b, a) if reflected else apply(name, a, b)


class ElementTerm:
    """A Python number takes the type of the term that it meets. Two terms must have one type."""

    __slots__ = ("dtype", "name", "number", "operands", "view")

    def __init__(
        self,
        name: str,
        dtype: DType,
        operands: tuple[ElementTerm, ...] = (),
        view: StridedView | None = None,
        number: Number = 0,
    ) -> None:
        self.name, self.dtype, self.operands = name, dtype, operands
        self.view, self.number = view, number

    __add__, __sub__, __mul__, __truediv__ = map(_operator, ("add", "sub", "mul", "truediv"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (
        _operator(name, reflected=True) for name in ("add", "sub", "mul", "truediv")
    )
    __and__, __or__, __xor__ = map(_operator, ("and_", "or_", "xor"))
    __lt__, __le__, __gt__, __ge__, equals, differs = map(_operator, _TESTS[:6])

    def __neg__(self) -> ElementTerm:
        return apply("neg", self)

    def __invert__(self) -> ElementTerm:
        return apply("invert", self)

    def __bool__(self) -> bool:
        raise TypeError("a term has no value until its kernel runs")

    def to(self, dtype: DType) -> ElementTerm:
        """As torch converts."""
        if dtype is self.dtype:
            return self
        if dtype is rt.bool_:
            return self.widened().differs(0)
        if dtype.is_narrow_float and self.dtype is not rt.f32:
            return self.to(rt.f32).to(dtype)
        if self.dtype.is_float and dtype.is_int and dtype is not rt.i64:  # it wraps
            return self.to(rt.i64).to(dtype)
        return ElementTerm("cast", dtype, (self,))

    def widened(self) -> ElementTerm:
        return self.to(rt.f32) if self.dtype.is_narrow_float else self

    def parts(self) -> list[ElementTerm]:
        """Each term in it once, operands first."""
        found: dict[ElementTerm, None] = {}

        def visit(term: ElementTerm) -> None:
            if term not in found:
                for operand in term.operands:
                    visit(operand)
                found[term] = None

        visit(self)
        return list(found)

    def views(self) -> list[StridedView]:
        return list(dict.fromkeys(part.view for part in self.parts() if part.view is not None))

    def is_cheap(self) -> bool:
        """Whether computing it again costs about what loading it would."""
        parts = self.parts()
        loaded = {part.view for part in parts if part.view and part.view.storage}
        return len(loaded) <= 1 and len(parts) <= 8 and all(part.name in _CHEAP for part in parts)

    def viewed(self, change: Callable[[StridedView], StridedView | None]) -> ElementTerm | None:
        """With each view changed. None if one cannot be."""
        new: dict[ElementTerm, ElementTerm] = {}
        for part in self.parts():
            view = part.view and change(part.view)
            if part.view and not view:
                return None
            operands = tuple(new[operand] for operand in part.operands)
            new[part] = ElementTerm(part.name, part.dtype, operands, view, part.number)
        return new[self]

    def formula(self, inputs: list[StridedView]) -> ElementFormula:
        """`inputs` are its views, in the order in which the formula is to take them."""
        operations: dict[Operation, int] = {}
        places: dict[ElementTerm, int] = {}
        for part in self.parts():
            detail: int | str | None = None
            if part.view is not None:
                detail = inputs.index(part.view)
            elif part.name == "constant":
                detail = part.number.hex() if isinstance(part.number, float) else part.number
            operands = tuple(places[operand] for operand in part.operands)
            operation = Operation(part.name, part.dtype, operands, detail)
            places[part] = operations.setdefault(operation, len(operations))
        return ElementFormula(tuple(operations))


_GREATEST = {rt.f16: 65504.0, rt.bf16: 3.3895313892515355e38, rt.f32: 3.4028234663852886e38}


def constant(number: Number, dtype: DType) -> ElementTerm:
    """Where a number does not fit, some ops wrap it, some compare it exactly and some raise."""
    if not isinstance(number, Number):
        raise Unsupported(f"a {type(number).__name__} is no real number")
    if dtype is rt.bool_:
        return ElementTerm("constant", dtype, number=bool(number))
    if dtype.is_float:
        fits = not _GREATEST.get(dtype, math.inf) < abs(number) < math.inf
    else:
        fits = dtype.bounds[0] <= number <= dtype.bounds[1]
    if not fits:
        raise Unsupported(f"{number} does not fit {dtype}")
    if dtype.is_narrow_float:
        return ElementTerm("constant", rt.f32, number=float(number)).to(dtype)
    return ElementTerm("constant", dtype, number=float(number) if dtype.is_float else int(number))


def element_of(view: StridedView, *indices: ElementTerm) -> ElementTerm:
    dtype = view.storage.dtype if view.storage else rt.i64
    return ElementTerm("gather" if indices else "input", dtype, indices, view)


def _alike(operands: tuple[_Operand, ...]) -> tuple[ElementTerm, ...]:
    (dtype,) = {x.dtype for x in operands if isinstance(x, ElementTerm)}
    return tuple(x if isinstance(x, ElementTerm) else constant(x, dtype) for x in operands)


def apply(name: str, *operands: _Operand) -> ElementTerm:
    """One of the operations of `kernels.formulas`."""
    terms = _alike(operands)
    return ElementTerm(name, rt.bool_ if name in _TESTS else terms[0].dtype, terms)


def where(condition: ElementTerm, a: _Operand, b: _Operand) -> ElementTerm:
    terms = _alike((a, b))
    return ElementTerm("where", terms[0].dtype, (condition, *terms))


def requiring(condition: ElementTerm, term: ElementTerm) -> ElementTerm:
    """Where the condition fails, the launch does, and torch gets to raise its own error."""
    return ElementTerm("require", term.dtype, (term, condition))
