"""Names for values and code that are the same in every process: no ids, hashes or paths."""

from __future__ import annotations

import dataclasses
import dis
import os
import sys
from collections.abc import Callable, Collection, Iterator
from enum import Enum
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from rooftile.ir.types import find_dtype
from rooftile.language.rewriting.twins import is_decorated, source_behind
from rooftile.runtime.device import DeviceView
from rooftile.runtime.store.keys import digest as digest
from rooftile.tile import Levels

_LITERALS = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_MUTATORS = frozenset(("append", "extend", "insert", "add", "update", "setdefault", "pop", "clear"))


def describe(value: Any, inside: tuple[int, ...] = ()) -> str:
    """What `value` is. For a function, that is its name and what it captured, not its code."""
    kind = type(value)
    if kind in _LITERALS:
        return repr(value)
    if isinstance(value, Levels):
        return _describe_levels(value)
    if id(value) in inside:
        return "..."
    part = partial(describe, inside=(*inside, id(value)))
    if isinstance(value, Enum):
        return f"{kind.__qualname__}.{value.name}"
    if isinstance(value, np.generic):
        return f"{value.dtype}({value.item()!r})"
    if isinstance(value, type):
        return _full_name(value)
    if isinstance(value, np.dtype) or find_dtype(value):
        return str(find_dtype(value) or value)
    if isinstance(value, np.ndarray | DeviceView):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, tuple) or kind is list:
        items = ", ".join(map(part, value))
        return f"({items})" if kind is tuple else f"{kind.__name__}({items})"
    if kind in (set, frozenset):
        return f"{{{', '.join(sorted(map(part, value)))}}}"
    if kind is dict:
        return f"{{{', '.join(sorted(f'{part(k)}: {part(v)}' for k, v in value.items()))}}}"
    if is_decorated(value):
        inner = source_behind(value).function
        # Stored keys spell an `rt.function` so, whatever its wrapper has come to hold.
        return f"{_full_name(value)} python_function={part(inner)} source=Source"
    if isinstance(value, FunctionType) and (value.__closure__ or not _wrapped(value)):
        held = "".join(f" {name}={part(x)}" for name, x in captured(value))
        body = _code_digest(value.__code__) if value.__name__ == "<lambda>" else ""
        return f"{_full_name(value)}{body}{held}"
    if isinstance(value, MethodType):
        return f"{part(value.__func__)} of {part(value.__self__)}"
    if isinstance(value, partial):
        return part((value.func, value.args, value.keywords))
    if wrapped := _wrapped(value):
        return part(wrapped)
    if dataclasses.is_dataclass(value):
        return _describe_fields(value, part)
    if isinstance(value, ModuleType) or (callable(value) and hasattr(value, "__name__")):
        return str(value.__name__)
    is_value = getattr(kind, "__hash__", None) not in (None, object.__hash__) and not isinstance(
        value, os.PathLike
    )
    return text if is_value and " at 0x" not in (text := repr(value)) else kind.__qualname__


def _full_name(value: Any) -> str:
    """A spawned process knows the main script by another name."""
    module = "__main__" if value.__module__ == "__mp_main__" else value.__module__
    if _package(module) == "rooftile":  # stored keys name our layer and file, and no folder between
        parts = module.split(".")
        module = ".".join(parts[:2] + parts[2:][-1:])
    return f"{module}.{value.__qualname__}"


def _describe_fields(value: Any, part: Callable[[Any], str]) -> str:
    fields = (field.name for field in dataclasses.fields(value) if field.compare)
    held = ", ".join(f"{name}={part(getattr(value, name, None))}" for name in fields)
    return f"{type(value).__qualname__}({held})"


@lru_cache(maxsize=4096)
def _describe_levels(levels: Levels) -> str:
    """Each new shape names a whole list of these, which have a hundred parts apiece."""
    return _describe_fields(levels, describe)


def _wrapped(value: Any) -> Any:
    """The function inside a kernel, or another decorator's object."""
    return getattr(value, "__wrapped__", None) if callable(value) else None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


@lru_cache(maxsize=1024)
def _changed_by(code: CodeType) -> frozenset[str]:
    """Variables that `code` plainly changes, such as a count or a log: state, not identity."""
    names = set()
    for each in _codes(code):
        steps = list(dis.get_instructions(each))
        for n, step in enumerate(steps):
            if step.opname in ("STORE_DEREF", "STORE_GLOBAL"):
                names.add(step.argval)
            elif step.opname == "LOAD_DEREF" and len(after := steps[n + 1 : n + 3]) == 2:
                calls = isinstance(after[0].argval, str) and after[0].argval in _MUTATORS
                if calls or after[1].opname in ("STORE_SUBSCR", "COPY"):  # x[i] = ..., x[i] += ...
                    names.add(step.argval)
    return frozenset(names)


def _cells(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            held = cell.cell_contents
        except ValueError:  # not assigned yet
            continue
        yield name, held


def captured(function: FunctionType) -> list[tuple[str, Any]]:
    changed = _changed_by(function.__code__) if function.__closure__ else ()
    return [(name, held) for name, held in _cells(function) if name not in changed]


@lru_cache(maxsize=1024)
def _code_digest(code: CodeType) -> str:
    """Of what the code does, so that comments, layout and the file's place do not count."""
    parts = []
    for each in _codes(code):
        constants = [describe(c) for c in each.co_consts if not isinstance(c, CodeType)]
        parts += [each.co_code.hex(), *each.co_names, *constants]
    return digest(*parts)


def source_digest(*roots: Any) -> str:
    """Of the functions among `roots`, and of the helpers and kernels that they name."""
    parts: list[str] = []
    seen: dict[int, Any] = {}
    root_ids = set(map(id, roots))
    # A program's own package is its own even when it is installed.
    home = _package(getattr(roots[0], "__module__", None))

    def visit(value: Any, in_kernel: bool) -> None:
        if type(value) in _LITERALS or id(value) in seen:
            return
        seen[id(value)] = value
        inner: list[Any] = []
        if wrapped := _wrapped(value):
            visit(wrapped, in_kernel or type(value).__module__.startswith("rooftile.language"))
        elif isinstance(value, partial):
            inner = [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, MethodType):
            inner = [value.__func__]
        elif isinstance(value, tuple):
            inner = list(value)
        if isinstance(value, FunctionType) and (
            id(value) in root_ids or _is_own(value.__globals__, home)
        ):
            parts.append(_code_digest(value.__code__))
            parts.append(describe((value.__defaults__, value.__kwdefaults__)))
            held = (x for _, x in captured(value))
            for named in (*_named_globals(value, home), *held):
                # A kernel's constants shape its IR. A host function's are only its state.
                if in_kernel and type(named) in _LITERALS:
                    parts.append(repr(named))
                inner.append(named)
        for each in inner:
            visit(each, in_kernel)

    visit(roots, False)
    return digest(*parts)


def named_values(function: Any, classes: Collection[type]) -> list[Any]:
    """What a host function, its helpers and `classes` name or hold, but functions and modules."""
    home = _package(getattr(function, "__module__", None))
    waiting, found = [function, *classes], []
    seen = set(map(id, waiting))
    while waiting:
        value, inner = waiting.pop(), []
        if isinstance(value, FunctionType) and not is_decorated(value):
            inner = [_wrapped(value)]
            if value is function or _is_own(value.__globals__, home):
                inner += [*_named_globals(value, home), *(x for _, x in _cells(value))]
                inner += value.__defaults__ or ()
        elif isinstance(value, type):
            module = sys.modules.get(value.__module__)
            if module and _is_own(vars(module), home):
                inner = [*vars(value).values(), *value.__bases__]
        elif isinstance(value, staticmethod | classmethod):
            inner = [value.__func__]
        elif type(value) not in _LITERALS:
            found.append(value)
            inner = [type(value), getattr(value, "__func__", None)] if callable(value) else []
        for each in inner:
            if id(each) not in seen:
                seen.add(id(each))
                waiting.append(each)
    return found


def is_own_namespace(value: Any, function: Any) -> bool:
    """Whether it is a module or a class of the program that `function` belongs to."""
    module = sys.modules.get(value.__module__) if isinstance(value, type) else value
    home = _package(getattr(function, "__module__", None))
    own = isinstance(module, ModuleType) and _is_own(vars(module), home)
    return own and _package(getattr(module, "__name__", None)) != "rooftile"


def _package(module: str | None) -> str:
    return (module or "").partition(".")[0]


def _is_own(namespace: dict[str, Any], home: str) -> bool:
    """Whether a module is the program's own, or our kernel library, and not another package's."""
    module = namespace.get("__name__") or ""
    package = _package(module)
    if package == "rooftile":
        return module.startswith("rooftile.ops")
    installed = "site-packages" in (namespace.get("__file__") or "")
    return (not installed or package == home) and package not in sys.stdlib_module_names


def _named_globals(function: FunctionType, home: str) -> Iterator[Any]:
    names = dict.fromkeys(name for code in _codes(function.__code__) for name in code.co_names)
    for name in names:
        if name in function.__globals__:
            value = function.__globals__[name]
            if not isinstance(value, ModuleType):
                yield value
            elif _is_own(vars(value), home):
                # `dir` has those that the module loads lazily, whether or not it has yet.
                known = {*vars(value), *dir(value)}
                yield from (getattr(value, each, None) for each in names if each in known)
