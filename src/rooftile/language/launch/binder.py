"""Generates the function that launches one kernel: it has the kernel's own parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.frontend.annotations import Annotations
from rooftile.language.launch.arguments import describer_for, layouts
from rooftile.language.rewriting.origins import in_library
from rooftile.language.watching.constants import MISSING
from rooftile.runtime.observe import observing
from rooftile.runtime.operands import note_written
from rooftile.runtime.settings import current

_TEMPLATE = """\
def bind({parameters}):
    {describe}
    return _rt_key, _rt_values

def launch({parameters}):
    if {redefined}:
        return _rt_self._launch_redefined({{{given}}}, _rt_extra, _rt_unknown)
    {describe}
    try:
        _rt_found = _rt_table[_rt_key]
        _rt_fresh = _rt_found.fresh()
    except _rt_Exception:  # a new signature, or something that tracing read is gone
        _rt_fresh = False
    if not _rt_fresh or _rt_found.narrow:
        _rt_found = _rt_self._specialise(_rt_key, _rt_values)
    if 0 < _rt_self._size <= _rt_found.plain_size and not _rt_observing.observers:
        for _rt_place, _rt_owner in _rt_owners:
            if _rt_place in _rt_found.writes:
                _rt_note_written(_rt_owner)
        _rt_found.run(_rt_self._grid, *_rt_values)
    else:
        _rt_found.launch(_rt_self._grid, _rt_values, _rt_owners)
"""
_DESCRIBE = """\
if _rt_extra or _rt_unknown:
        _rt_self._refuse(_rt_extra, _rt_unknown){defaults}
    _rt_values, _rt_owners = [], []{arguments}
    _rt_key = (_rt_self._shape, _rt_current.device, {signatures})"""
_ARGUMENT = """
    _rt_{i} = _rt_describe{i}({x}, {x!r}, _rt_values, _rt_owners)"""
_ARRAY = """
    if {x}.__class__ is _rt_ndarray and (
        _rt_{i} := _rt_layouts.get(({x}.dtype, {x}.strides, {x}.flags.num))
    ):
        _rt_values.append({x})
    else:
        _rt_{i} = _rt_describe{i}({x}, {x!r}, _rt_values, _rt_owners)"""
_REDEFINED = (
    "_rt_function.__code__ is not _rt_code or _rt_function.__defaults__ is not _rt_defaults"
)


def parameter_names(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def generate(
    function: FunctionType, annotations: Annotations, table: dict[Any, Any]
) -> list[Callable[..., Any]]:
    """The methods `bind`, which gives a launch's key and run-time values, and `launch`."""
    code, defaults = function.__code__, function.__defaults__
    if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
        raise CompileError(
            f"kernel {function.__name__} cannot take *args or **kwargs. Pass a tuple instead, and "
            "put any decorator that adds them around the launch"
        )
    scope = {
        "table": table,
        "ndarray": np.ndarray,
        "layouts": layouts,
        "current": current,
        "note_written": note_written,
        "observing": observing,
        "missing": MISSING,
        "Exception": Exception,
        "function": function,
        "code": code,
        "defaults": defaults,
    }
    names, filling, arguments = parameter_names(code), [], []
    for i, name in enumerate(names):
        role = annotations.role(name)
        scope[f"describe{i}"] = describer_for(role)
        takes_arrays = role.kind in ("any", "tensor") and role.dtype is None
        arguments.append((_ARRAY if takes_arrays else _ARGUMENT).format(i=i, x=name))
        if i >= code.co_argcount:  # this dict can change in place
            default = f"(_rt_function.__kwdefaults__ or {{}}).get({name!r}, _rt_missing)"
        elif code.co_argcount - i <= len(defaults or ()):
            default = f"_rt_defaults[{i - code.co_argcount}]"
        else:
            continue
        filling.append(f"\n    if {name} is _rt_missing: {name} = {default}")
    parameters = [f"{name}=_rt_missing" for name in names]
    parameters.insert(code.co_argcount, "*_rt_extra")
    parameters.insert(code.co_posonlyargcount, "/")
    text = _TEMPLATE.format(
        parameters=", ".join(["_rt_self", *parameters, "**_rt_unknown"]),
        redefined=not in_library(function.__globals__.get("__name__")) and _REDEFINED,
        given=", ".join(f"{name!r}: {name}" for name in names),
        describe=_DESCRIBE.format(
            defaults="".join(filling),
            arguments="".join(arguments),
            signatures=", ".join(f"_rt_{i}" for i in range(len(names))),
        ),
    )
    scope = {f"_rt_{name}": value for name, value in scope.items()}
    exec(compile(text, f"{__file__}:{function.__name__}", "exec"), scope)
    return [scope["bind"], scope["launch"]]  # type: ignore[list-item]
