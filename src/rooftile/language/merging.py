"""Where paths merge: finds one form for a variable's values, and passes them through slots."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from types import FunctionType
from typing import Any

from rooftile.errors import CompileError
from rooftile.ir.nodes import Block, Slot
from rooftile.language import promotion
from rooftile.language.constants import is_frozen_dataclass, same_constant, undeclared
from rooftile.language.promotion import Kind
from rooftile.language.trace import active
from rooftile.language.values import Value, fits, is_number, kind_of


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


@dataclass(frozen=True)
class _Group:
    parts: tuple[Form, ...]
    sources: Sequence[Any] = field(compare=False)


Form = Unset | _Kept | _Cell | _Group


def _split(x: Any) -> tuple[Any, Sequence[Any]] | None:
    """For a container: what must agree between paths, and its parts."""
    if isinstance(x, tuple | list):
        return (list if isinstance(x, list) else type(x), len(x)), x
    if is_frozen_dataclass(x) and not undeclared(x):
        return type(x), [getattr(x, f.name) for f in dataclasses.fields(x)]
    return None


def with_parts(like: Any, parts: Sequence[Any]) -> Any:
    """A tuple or dataclass of the class `like`, made without running its constructor."""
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
        return _unify_numbers(values, carried)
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


def _describe(x: Any) -> str:
    if isinstance(x, FunctionType):
        return f"the function {x.__name__}"
    return str(kind_of(x)) if is_number(x) else f"{x!r:.60}"


def _unify_numbers(values: Sequence[Any], carried: bool) -> Form:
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
        if not fits(value, kind.dtype):
            return Unset(f"is {kind}, which cannot hold {value}. Cast it to a wider type")
    return _Cell(kind, Slot(kind.type))


def store(form: Form, value: Any) -> None:
    if isinstance(form, _Cell):
        b = active().builder
        if isinstance(value, Value):  # its block has closed, but it is visible where this path ends
            op = b.cast(value.op, form.kind.dtype)
        else:
            op = b.const(value, form.kind.dtype)
        b.set(form.slot, op if op.type == form.slot.type else b.splat(op, form.kind.width))
    elif isinstance(form, _Group) and (split := _split(value)):
        for part_form, part in zip(form.parts, split[1], strict=True):
            store(part_form, part)


def load(form: Form) -> Any:
    if isinstance(form, _Cell):
        return Value(active().builder.get(form.slot), form.kind.weak)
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
    trace = active()
    block, values = edge
    with trace.builder.inside(block):
        for form, value in zip(forms, values, strict=True):
            store(form, value)


def join(edges: Sequence[Edge]) -> list[Any]:
    """The variables after these paths have merged. The builder stands at that point."""
    forms = [unify(column) for column in zip(*(values for _, values in edges), strict=True)]
    for edge in edges:
        store_at(edge, forms)
    return [load(form) for form in forms]
