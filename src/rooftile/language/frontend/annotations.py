"""What the annotations of a kernel's parameters and a struct's fields ask for."""

from __future__ import annotations

import ast
import builtins
import dataclasses
import inspect
import re
import sys
from collections import abc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FrameType, FunctionType, UnionType
from typing import (
    Annotated,
    Any,
    Final,
    ForwardRef,
    Literal,
    Optional,
    TypeVar,
    Union,
    get_args,
    get_origin,
)

import numpy as np

from rooftile.errors import CompileError
from rooftile.ir.types import DType, find_dtype
from rooftile.language.rewriting.source import nested_code
from rooftile.language.rewriting.trees import parsed

_MARK = "rooftile.Const"
_T = TypeVar("_T")

Const = Annotated[_T, _MARK]
"""`n: Const`, or `n: Const[int]`: a compile-time argument. Each value gets its own code."""


@dataclass(frozen=True)
class ParameterRole:
    """How an argument is taken.

    "unclear" is for an annotation that may mean a dtype but does not say which, so that it suits
    anything but a Python number. "refused" suits nothing.
    """

    kind: Literal["any", "const", "tensor", "number", "tuple", "unclear", "refused"]
    dtype: DType | None = None  # of the number, or of the tensor's elements
    parts: tuple[ParameterRole, ...] = ()  # of a tuple
    repeats: bool = False  # whether a tuple's one part stands for any number of them
    alone: bool = True  # False in a union: values of other kinds are then taken as "any"
    problem: str = ""


ANY = ParameterRole("any")


def is_const(annotation: Any) -> bool:
    if isinstance(annotation, str):
        return re.search(r"\bConst\b", annotation) is not None
    parts = get_args(annotation)
    return any(part is _MARK or (not isinstance(part, str) and is_const(part)) for part in parts)


class _Variables:
    """A running call's. They are read only for a name that is among them, since until Python 3.13
    the frame keeps a copy of them all, and `del` would then no longer free an array."""

    def __init__(self, frame: FrameType, hidden: set[str]) -> None:
        self._frame, code = frame, frame.f_code
        is_function = code.co_flags & inspect.CO_OPTIMIZED
        names = code.co_varnames + code.co_cellvars + code.co_freevars
        self._names = set(names if is_function else frame.f_locals) - hidden

    def __contains__(self, name: str) -> bool:
        return name in self._names and name in self._frame.f_locals

    def __getitem__(self, name: str) -> Any:
        return self._frame.f_locals[name]


class _Scope(dict[str, Any]):
    """The names that Python would have seen, had it evaluated an annotation where it stands."""

    def __init__(self, owner: Any, fields: Sequence[str]) -> None:
        self.qualname: str = owner.__qualname__
        self.spaces: list[dict[str, Any] | _Variables] = []
        if isinstance(owner, FunctionType):
            self.globals, self.qualname = owner.__globals__, owner.__code__.co_qualname
            self.spaces.append(_closure_of(owner))
        else:
            self.globals = getattr(sys.modules.get(owner.__module__), "__dict__", {})
            self.spaces.append({k: v for k, v in vars(owner).items() if k not in fields})
        self.lost: set[str] = set()
        *outer, _ = self.qualname.split(".")
        for depth in range(len(outer), 0, -1):
            is_function = outer[depth : depth + 1] == ["<locals>"]
            if is_function or (depth == len(outer) and outer[-1] != "<locals>"):
                self._enter(".".join(outer[:depth]))

    def _enter(self, qualname: str) -> None:
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame.f_code.co_qualname != qualname:
            frame = frame.f_back
        if frame is not None:
            self.spaces.append(_Variables(frame, self.lost))
            self.globals = self.globals or frame.f_globals
            return
        # That call has ended. Its variables are gone, but still hide the globals of their names.
        first, *rest = qualname.partition(".<locals>")[0].split(".")
        outermost = self.globals.get(first)
        for name in rest:
            outermost = getattr(outermost, name, None)
        if code := getattr(inspect.unwrap(outermost), "__code__", None):  # type: ignore[arg-type]
            for each in (code, *nested_code(code)):
                if each.co_qualname == qualname:
                    self.lost.update(each.co_varnames, each.co_cellvars)

    def __missing__(self, name: str) -> Any:
        for space in self.spaces:
            if name in space:
                return space[name]
        if name not in self.lost:
            for space in (self.globals, vars(builtins)):
                if name in space:
                    return space[name]
            # Our own names mean themselves, even if only a type checker imports them.
            ours = {"Const": Const, "Tensor": type("Tensor", (), {}), "bool_": find_dtype("bool")}
            if found := ours.get(name) or find_dtype(name):
                return found
        raise NameError(f"{name} is not defined there")


def _closure_of(function: FunctionType) -> dict[str, Any]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    found = {}
    for name, cell in cells:
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    return found


def _role(annotation: Any, scope: _Scope, inside: tuple[Any, ...] = ()) -> ParameterRole:
    if isinstance(annotation, ForwardRef):
        annotation = annotation.__forward_arg__
    if any(annotation is outer for outer in inside) or len(inside) > 32:  # a recursive alias
        return ANY
    inside = (*inside, annotation)
    if isinstance(annotation, str):
        return _role_of_text(annotation, scope, inside)
    if type(annotation).__name__ in ("TypeAliasType", "NewType"):
        meant = getattr(annotation, "__supertype__", None) or annotation.__value__
        return _role(meant, scope, inside)
    origin, given = get_origin(annotation), get_args(annotation)
    if origin is None:
        return _role_of_type(annotation)
    if origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray":
        element = (get_args(given[-1]) or given[-1:])[0] if given else None
        typed = _role(element, scope, inside)
        return ParameterRole("tensor", typed.dtype) if typed.kind == "number" else ANY
    if origin is Annotated:
        roles = [_role(given[0], scope, inside), *map(_role_of_type, given[1:])]
        inner = next((role for role in roles if role != ANY), ANY)
        is_marked = any(isinstance(mark, str) and mark == _MARK for mark in given[1:])
        return _constant(inner) if is_marked else inner
    if origin not in (Final, Union, UnionType, tuple, abc.Sequence, abc.Iterable, abc.Collection):
        return ParameterRole("const") if is_const(annotation) else ANY
    roles = [_role(part, scope, inside) for part in given if part not in (..., type(None))]
    if origin in (Final, Union, UnionType):
        hints = any(part is int or part is float for part in given)
        return _union(roles, hints) if len(given) > 1 else roles[0]
    if any(role.kind == "const" for role in roles):
        return ParameterRole("const")
    repeats = origin is not tuple or any(part is ... for part in given)
    return (
        ANY if set(roles) <= {ANY} else ParameterRole("tuple", parts=tuple(roles), repeats=repeats)
    )


def _constant(inner: ParameterRole) -> ParameterRole:
    if inner.kind == "refused":
        return inner
    return ParameterRole("const", inner.dtype if inner.kind == "number" else None)


def _role_of_type(annotation: Any) -> ParameterRole:
    if getattr(annotation, "__name__", None) == "Tensor":
        return ParameterRole("tensor")
    is_class = isinstance(annotation, type)
    of_numpy = isinstance(annotation, np.dtype) or (is_class and issubclass(annotation, np.generic))
    of_torch = (type(annotation).__module__, type(annotation).__name__) == ("torch", "dtype")
    if not (of_numpy or of_torch or isinstance(annotation, DType)):
        return ANY
    try:
        name = np.dtype(annotation).name if of_numpy else ""
    except TypeError:  # a family, such as np.floating
        return ANY
    if is_class and annotation.__subclasses__() and np.dtype(annotation).type is not annotation:
        return ANY  # a family too, which older NumPys take for its default member
    if dtype := find_dtype(name or annotation):
        return ParameterRole("number", dtype)
    problem = f"Rooftile has no type {name or annotation}. Use one such as rt.f32"
    return ParameterRole("refused", problem=problem)


def _union(roles: list[ParameterRole], allows_python_numbers: bool) -> ParameterRole:
    """The role of `A | B`, where None has been left out."""
    for kind in ("refused", "const"):
        if found := [role for role in roles if role.kind == kind]:
            return found[0]
    chosen = [role for role in dict.fromkeys(roles) if role.kind != "any"]
    if len(roles) == 1 and roles[0].kind == "tensor":
        return roles[0]
    typed = [role for role in chosen if role.kind != "tensor"]
    if not typed or (allows_python_numbers and all(role.kind != "tuple" for role in typed)):
        return ANY
    if len(typed) == 1:
        return replace(typed[0], alone=False)
    return ParameterRole(
        "unclear", problem="it names several types. Pass a typed number, as rt.f32(x) is"
    )


def _role_of_text(text: str, scope: _Scope, inside: tuple[Any, ...]) -> ParameterRole:
    try:
        match parsed(text.strip()).body:
            case [ast.Expr(expression)]:
                return _role_of_syntax(expression, scope, inside)
    except SyntaxError:
        pass
    return ANY  # a remark


def _role_of_syntax(node: ast.expr, scope: _Scope, inside: tuple[Any, ...]) -> ParameterRole:
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):  # a dtype has no `|`
        sides = [side for side in (node.left, node.right) if ast.unparse(side) != "None"]
        hints = re.search(r"(^|\| )(int|float)( \||$)", ast.unparse(node)) is not None
        return _union([_role_of_syntax(side, scope, inside) for side in sides], hints)
    try:
        meant = eval(compile(ast.Expression(node), "<annotation>", "eval"), scope.globals, scope)
    except Exception as error:
        if isinstance(node, ast.Subscript):
            outer = _role_of_syntax(node.value, scope, inside)
            if outer.kind == "const":
                return outer
            if outer.kind == "tensor":
                return ParameterRole(
                    "refused", problem="a Tensor takes no parameters. Write rt.Tensor"
                )
            if ast.unparse(node.value).endswith(Optional.__name__):  # type: ignore[attr-defined]
                return _union([_role_of_syntax(node.slice, scope, inside)], False)
        problem = (
            f"`{ast.unparse(node)}` cannot be evaluated ({error}). Name a type that the module "
            "defines at run time, such as rt.f32, or drop the annotation"
        )
        return ParameterRole("unclear", problem=problem)
    return _role(meant, scope, inside)


def _raw_annotations(owner: Any) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        import annotationlib

        return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
    return inspect.get_annotations(owner)


def dtype_of(annotation: FunctionType) -> DType | None:
    """The type that a variable's annotation names. `annotation` evaluates it."""
    try:
        role = _role(annotation(), _Scope(annotation, ()))
    except NameError as error:
        raise CompileError(
            f"this annotation cannot be evaluated ({error}). Drop it, and cast the value"
        ) from None
    except (TypeError, AttributeError):  # a hint that only a type checker can read
        return None
    if role.problem:
        raise CompileError(f"this annotation is refused: {role.problem}")
    return role.dtype if role.kind == "number" else None


class Annotations:
    """The roles of a function's parameters or a class's fields.

    Make it in the decorator, while the variables that postponed annotations name still exist.
    """

    def __init__(self, owner: Any) -> None:
        given = _raw_annotations(owner)
        self.names = tuple(given)
        self._owner = owner
        scope = _Scope(owner, self.names)
        self._roles = {name: _role(annotation, scope) for name, annotation in given.items()}

    def role(self, name: str) -> ParameterRole:
        role = self._roles.get(name, ANY)
        if role.kind == "unclear":  # it may name something that was defined further down
            annotation = _raw_annotations(self._owner).get(name)
            later = _role(annotation, _Scope(self._owner, self.names))
            role = role if later.kind == "unclear" or annotation is None else later
        if role.kind == "refused":
            where = self._owner.__name__
            raise CompileError(f"the annotation of {name} in {where} is refused: {role.problem}")
        return role

    def may_type_numbers(self) -> bool:
        return any(role.kind in ("number", "unclear", "refused") for role in self._roles.values())

    def has_dtype(self, name: str) -> bool:
        return self._roles.get(name, ANY).dtype is not None


class Fields:
    """The roles of the fields of a struct or a named tuple, inherited ones included."""

    def __init__(self, cls: Any) -> None:
        self._declared = getattr(cls, "__dataclass_fields__", None)
        names = cls._fields if self._declared is None else [f.name for f in dataclasses.fields(cls)]
        bases = [vars(b).get("_rooftile_annotations") or Annotations(b) for b in cls.__mro__[:-1]]
        self._homes = {n: next((b for b in bases if n in b.names), bases[0]) for n in names}
        self._roles: dict[str, ParameterRole] | None = None
        self.describers: Any = None  # kept here by `arguments.py`

    @property
    def roles(self) -> dict[str, ParameterRole]:
        if self._roles is None:
            self._roles = {name: home.role(name) for name, home in self._homes.items()}
        return self._roles

    def are_of(self, cls: Any) -> bool:
        return self._declared is getattr(cls, "__dataclass_fields__", None)

    def have_dtypes(self) -> bool:
        return any(home.has_dtype(name) for name, home in self._homes.items())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "describers": None}
