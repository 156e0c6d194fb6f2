"""Where paths merge: finds one form for a variable's values, and passes them through slots."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import reduce
from types import FunctionType
from typing import Any, ClassVar

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Op, Slot
from rooftile.ir.types import bool_
from rooftile.language.core import mixed, promotion, python_ints, rows
from rooftile.language.core.complexes import ComplexValue, is_complex, parts_of
from rooftile.language.core.promotion import Kind
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    InMemory,
    InSlots,
    Value,
    cast_op,
    convert,
    fits,
    has_values,
    holds_one_number,
    is_number,
    kind_of,
)
from rooftile.language.watching.constants import is_frozen_dataclass, same_constant, undeclared


@dataclass(frozen=True)
class Unset:
    """Stands in a variable that has no usable value. Only reading it is an error."""

    problem: str = field(compare=False)

    def error(self, subject: str) -> CompileError:
        return CompileError(f"{subject} {self.problem}")


UNSET = Unset("has no value yet. Assign it first")
_PARTLY_SET = Unset("is set on only some run-time paths. Give it a value before the branch or loop")


class MergedList(list[Any]):
    """A list that run-time control flow chose. It is a copy, so neither side may change."""

    sources: list[tuple[list[Any], list[Any]]]

    def verify(self) -> None:
        if any(list(map(id, source)) != list(map(id, items)) for source, items in self.sources):
            self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise CompileError(
            "run-time control flow chose this list, so neither it nor the lists that it was "
            "chosen from can be changed in place. Build a new list, or use rt.local"
        )

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = extend = insert = pop = remove = clear = sort = reverse = _refuse


@dataclass(frozen=True, eq=False)
class _Kept:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Kept) and same_constant(self.value, other.value)


@dataclass(frozen=True)
class _Cell:
    kind: Kind
    slot: Slot = field(compare=False)
    number: python_ints.Unbounded | None = field(default=None, compare=False)


@dataclass(frozen=True)
class _Mixed:
    """The form of a `mixed.Mixed` number."""

    cell: _Cell
    python: Form | str  # or the text of `constants`, which compares even where one is NaN
    constants: mixed.Constants = field(compare=False)
    is_python: Slot = field(compare=False)


@dataclass(frozen=True)
class _Group:
    parts: tuple[Form, ...]
    sources: Sequence[Any] = field(compare=False)


class ArrayForm(ABC):
    """The form of small arrays and views that differ between paths."""

    # Set by `arrays`. It gives None for values that are not all small arrays.
    of: ClassVar[Callable[[Sequence[Any]], ArrayForm | Unset | None]]

    @abstractmethod
    def store(self, value: Any) -> None: ...

    @abstractmethod
    def load(self) -> Any: ...


class Carried(ABC):
    """A value that has a say in what a pass of a loop leaves in its variable."""

    @abstractmethod
    def _after_a_pass(self, entering: Any) -> Any:
        """`entering` is what the variable held as the pass began."""


Form = Unset | _Kept | _Cell | _Mixed | _Group | ArrayForm


def _split(x: Any) -> tuple[Any, Sequence[Any]] | None:
    """For a container: what must agree between paths, and its parts."""
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else type(x), len(x)), x
    if is_complex(x):
        return ComplexValue, parts_of(x)
    if is_frozen_dataclass(x) and not undeclared(x):
        return type(x), [getattr(x, f.name) for f in dataclasses.fields(x)]
    return None


def with_parts(like: Any, parts: Sequence[Any]) -> Any:
    """A tuple or dataclass of the class `like`, made without its constructor; or a complex."""
    if issubclass(like, ComplexValue | complex | np.complexfloating):
        return ComplexValue(*parts)
    if issubclass(like, tuple):
        return tuple.__new__(like, parts)
    result = object.__new__(like)
    for declared, part in zip(dataclasses.fields(like), parts, strict=True):
        object.__setattr__(result, declared.name, part)
    return result


def unify(values: Sequence[Any], carried: bool = False, eager: bool = False) -> Form:
    """The form that holds any of `values`.

    For a loop (`carried`), the first is the start. `eager` gives even unchanged numbers a slot,
    so that the first trace of a loop's body does not take a start value for a constant.
    """
    first = values[0]
    if unset := [v for v in values if isinstance(v, Unset)]:
        specific = next((v for v in unset if v is not UNSET), None)
        return specific or (UNSET if len(unset) == len(values) else _PARTLY_SET)
    if all(map(is_number, values)):
        same = all(same_constant(first, v) for v in values)
        if same and not eager and (not isinstance(first, Value) or first.visible):
            return _Kept(first)
        return _unify_numbers(values, carried, eager)
    if any(map(is_complex, values)) and all(_is_any_number(v) for v in values):
        return _unify_complex(values, carried, eager)
    if any(type(v) is rows.Uncut for v in values):
        values = rows.agreed(values)
        first = values[0]
    elif any(issubclass(type(v), (InSlots, InMemory, np.ndarray)) for v in values):
        if form := ArrayForm.of(values):
            return form
    numeric = all(is_number(v) or holds_one_number(v) for v in values)
    if numeric and len({getattr(v, "_buffer", None) for v in values}) > 1:
        return _unify_numbers(values, carried, eager)
    splits = [split for v in values if (split := _split(v))]
    if len(splits) == len(values) and len({key for key, _ in splits}) == 1:
        eager = eager and isinstance(first, tuple | list)
        columns = zip(*(parts for _, parts in splits), strict=True)
        forms = tuple(unify(column, carried, eager) for column in columns)
        if problem := next((form for form in forms if isinstance(form, Unset)), None):
            return problem
        one_object = not isinstance(first, list) or all(v is first for v in values)
        if one_object and all(isinstance(form, _Kept) for form in forms):
            return _Kept(first)
        return _Group(forms, values)
    if all(same_constant(first, v) for v in values):
        return _Kept(first)
    other = next(v for v in values if not same_constant(first, v))
    return Unset(
        f"is {_describe(first)} on one run-time path and {_describe(other)} on another. Only "
        "numbers, and tuples, structs and views of them, can differ: use it inside each branch"
    )


def _is_any_number(x: Any) -> bool:
    return is_number(x) or is_complex(x)


def _unify_complex(values: Sequence[Any], carried: bool, eager: bool) -> Form:
    """A Python int or float, as the 0 that starts a sum is, may stand for a complex number."""
    columns = zip(*map(parts_of, values), strict=True)
    forms = tuple(unify(column, carried, eager) for column in columns)
    if any(isinstance(f, Unset) for f in forms) or any(
        not (is_complex(v) or kind_of(v).weak) or getattr(v, "shape", ()) for v in values
    ):
        names = list(dict.fromkeys(map(_describe, values)))
        return Unset(f"is {names[0]} on one run-time path and {names[-1]} on another. Cast them")
    if all(isinstance(form, _Kept) for form in forms) and is_complex(values[0]):
        return _Kept(values[0])
    return _Group(forms, [0j])


def _describe(x: Any) -> str:
    if is_complex(x):
        is_weak = type(x) is complex or getattr(x, "weak", False)
        return "Python complex" if is_weak else x.dtype.name
    if isinstance(x, InSlots | np.ndarray):
        return f"an array of shape {x.shape}"
    if isinstance(x, FunctionType):
        return f"the function {x.__name__}"
    return str(kind_of(x)) if is_number(x) else f"{x!r:.60}"


def _unify_numbers(values: Sequence[Any], carried: bool, eager: bool) -> Form:
    kinds = list(dict.fromkeys(map(kind_of, values)))
    ordered: list[Kind | None] = [*sorted(kinds, key=lambda kind: kind.weak)]
    kind = reduce(lambda a, b: a and b and promotion.merged(a, b), ordered)
    if kind is None:
        return Unset(
            f"is {' on one run-time path and '.join(map(str, kinds[:2]))} on another"
            f"{''.join(f', or {k}' for k in kinds[2:])}. Cast them to one type"
        )
    if carried and kinds[0].weak and kind.dtype.bits < 32 and kind.dtype.kind != "b":
        return Unset(
            f"starts as a {kinds[0]}, and the loop would carry it as {kind.dtype}. "
            f"Start it with the type that you mean, such as rt.f32(0) or rt.{kind.dtype}(0)"
        )
    for value in values:
        if not (fits(value, kind.dtype) or (not kind.width and fits(value, active().weak_int))):
            return Unset(f"is {kind}, which cannot hold {value}. Cast it to a wider type")
    cell = _Cell(kind, Slot(kind.type))
    if kind.width or kind.dtype is bool_:
        return cell
    if kind.weak:
        if kind.dtype.is_float or not active().checked:
            return cell
        return _Cell(kind, cell.slot, python_ints.variable(None if carried or eager else values))
    pythons = [v for v in values if _is_python_somewhere(v)]
    parts = [part for v in pythons for part in mixed.constants_of(v) or [mixed.python_number(v)]]
    if not parts:
        return cell
    if not has_values(parts) and (constants := mixed.gathered(parts, kind.dtype)):
        return _Mixed(cell, repr(constants), constants, Slot(bool_.scalar))
    python = unify(parts, carried, eager or not has_values(parts))
    return python if isinstance(python, Unset) else _Mixed(cell, python, (), Slot(bool_.scalar))


def _is_python_somewhere(x: Any) -> bool:
    return mixed.may_be_python(x) and kind_of(x).dtype is not bool_


def store(form: Form, value: Any) -> None:
    b = active().builder
    if isinstance(form, _Cell) and form.number:
        b.set(form.slot, python_ints.assign(form.number, value))
    elif isinstance(form, _Cell):
        b.set(form.slot, convert(value, form.kind.dtype, form.kind.width))
    elif isinstance(form, _Mixed):
        python = _is_python_somewhere(value)
        b.set(form.cell.slot, cast_op(value, form.cell.kind.dtype))
        b.set(form.is_python, mixed.flag_of(value) if python else b.const(False, bool_))
        if not isinstance(form.python, str):
            store(form.python, mixed.python_number(value) if python else 0)
    elif isinstance(form, ArrayForm):
        form.store(value)
    elif isinstance(form, _Group):
        _, parts = _split(value) or (None, parts_of(value))
        for part_form, part in zip(form.parts, parts, strict=True):
            store(part_form, part)


def load(form: Form) -> Any:
    if isinstance(form, _Cell):
        return Value(active().builder.get(form.slot), form.kind.weak, form.number)
    if isinstance(form, _Mixed):
        b = active().builder
        python = form.constants if isinstance(form.python, str) else load(form.python)
        return Value(b.get(form.cell.slot), False, mixed.Mixed(b.get(form.is_python), python))
    if isinstance(form, ArrayForm):
        chosen = form.load()
        return active().chosen.setdefault(id(chosen), chosen)
    if not isinstance(form, _Group):
        return form.value if isinstance(form, _Kept) else form
    parts = [load(part) for part in form.parts]
    if not isinstance(form.sources[0], list):
        chosen = with_parts(type(form.sources[0]), parts)
    else:
        chosen = MergedList(parts)
        chosen.sources = [(source, list(source)) for source in form.sources]
    active().chosen[id(chosen)] = chosen
    return chosen


Edge = tuple[Block, Sequence[Any]]  # where a path ends, and its variables there


def store_at(edge: Edge, forms: Sequence[Form]) -> None:
    """Set the slots at the end of a path that is already closed."""
    b, (block, values) = active().builder, edge
    with b.inside(block):
        b.merging = True
        for form, value in zip(forms, values, strict=True):
            store(form, value)
        b.merging = False


def join(edges: Sequence[Edge]) -> list[Any]:
    """The variables after these paths have merged. The builder stands at that point."""
    forms = [unify(column) for column in zip(*(values for _, values in edges), strict=True)]
    for edge in edges:
        store_at(edge, forms)
    return [load(form) for form in forms]


def either(condition: Op, yes: Callable[[], Any], no: Callable[[], Any], rare: bool = False) -> Any:
    """A choice between two pieces of arithmetic, which change nothing and never leave."""
    if condition.constant is not None:
        return yes() if condition.constant else no()
    b = active().builder
    edges: list[Edge] = []
    branch = b.control("if", condition, attr="rare" if rare else None)
    for block, arm in zip(branch.blocks, (yes, no), strict=True):
        with b.inside(block):
            edges.append((block, [arm()]))
    [result] = join(edges)
    if isinstance(result, Unset):
        raise result.error("this expression")
    return result


def _parts(*values: Any) -> Iterator[tuple[Any, ...]] | None:
    """The parts of some containers side by side, if those are alike."""
    splits = [split for value in values if (split := _split(value))]
    alike = len(splits) == len(values) and len({key for key, _ in splits}) == 1
    return zip(*(parts for _, parts in splits), strict=True) if alike else None


def carried_on(entering: Any, end: Any) -> Any:
    """What the next pass of a loop gets. The builder stands at the end of the body."""
    if end is entering:
        return end
    if isinstance(end, Carried):
        return end._after_a_pass(entering)
    pairs = list(_parts(entering, end) or ())
    parts = [carried_on(*pair) for pair in pairs]
    if all(new is old for new, (_, old) in zip(parts, pairs, strict=True)):
        return end
    return parts if isinstance(end, list) else with_parts(type(end), parts)


def as_started(start: Any, entering: Any, end: Any) -> Any:
    """A loop's `end`, where a Python number that the body only passed on is known by its start."""
    if (number := mixed.mixed_of(end)) and number.python is entering:
        return Value(
            end.op, False, mixed.Mixed(number.is_python, mixed.constants_of(start) or start)
        )
    if isinstance(end, tuple | ComplexValue) and (parts := _parts(start, entering, end)):
        return with_parts(type(end), [as_started(*part) for part in parts])
    return end


def refitted(form: Form, start: Any, end: Any, outermost: bool = True) -> Form:
    """A first guess for a loop that was traced before, and then settled on `form` and `end`."""
    guess: Form | None = None
    if isinstance(form, _Cell | _Mixed | ArrayForm) or is_complex(end):
        guess = unify([start, end], carried=True, eager=True)
    elif isinstance(form, _Group) and (parts := _parts(start, end)):
        forms = (refitted(f, x, y, False) for f, (x, y) in zip(form.parts, parts, strict=False))
        guess = _Group(tuple(forms), [start])
        guess = guess if len(guess.parts) == len(list(_parts(start) or ())) else None
    return unify([start], eager=outermost) if guess is None or isinstance(guess, Unset) else guess


def after_a_pass(form: Form, end: Any) -> Form:
    """The form of a variable after a loop that has surely run."""
    if isinstance(form, _Mixed) and not mixed.may_be_python(end):
        return form.cell
    return unify([end]) if isinstance(form, Unset) else form
