"""Generates the function that launches one kernel: it has the kernel's own parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from rooftile.errors import CompileError
from rooftile.language.annotations import role_of
from rooftile.language.arguments import MISSING, describer_for
from rooftile.runtime.observe import observing
from rooftile.runtime.settings import current

_TEMPLATE = """\
def bind({parameters}):
    {describe}
    return _rt_key, _rt_values

def launch({parameters}):
    {describe}
    try:
        _rt_found = _rt_table[_rt_key]
        _rt_fresh = _rt_found.fresh()
    except Exception:  # a new signature, or something that tracing read is gone
        _rt_fresh = False
    if not _rt_fresh or _rt_found.narrow:
        _rt_found = _rt_self._specialise(_rt_key, _rt_values)
    if 0 < _rt_self._size <= _rt_found.plain_size and not (_rt_owners or _rt_observing.observers):
        _rt_found.run(_rt_self._grid, *_rt_values)
    else:
        _rt_found.launch(_rt_self._grid, _rt_values, _rt_owners)
"""
_DESCRIBE = """\
if _rt_extra or _rt_unknown:
        _rt_self._refuse(_rt_extra, _rt_unknown)
    _rt_values, _rt_owners = [], []
    _rt_key = (_rt_self._shape, _rt_current.device, {signatures})"""


def generate(function: FunctionType, table: dict[Any, Any]) -> list[Callable[..., Any]]:
    """The methods `bind`, which gives a launch's key and run-time values, and `launch`."""
    names: dict[str, Any] = {"_rt_table": table, "_rt_current": current, "_rt_observing": observing}
    groups: dict[Any, list[str]] = {kind: [] for kind in range(5)}  # by Parameter.kind
    signatures = []
    for i, p in enumerate(inspect.signature(function, follow_wrapped=False).parameters.values()):
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise CompileError(f"kernel {function.__name__} cannot take {p}. Pass a tuple instead")
        names[f"_rt_default{i}"] = MISSING if p.default is p.empty else p.default
        names[f"_rt_describe{i}"] = describer_for(role_of(p.annotation))
        groups[p.kind].append(f"{p.name}=_rt_default{i}")
        signatures.append(f"_rt_describe{i}({p.name}, {p.name!r}, _rt_values, _rt_owners)")
    by_position, by_either, _, by_keyword, _ = groups.values()
    parameters = ["_rt_self", *by_position, "/", *by_either, "*_rt_extra", *by_keyword]
    text = _TEMPLATE.format(
        parameters=", ".join([*parameters, "**_rt_unknown"]),
        describe=_DESCRIBE.format(signatures=", ".join(signatures)),
    )
    exec(compile(text, f"{__file__}:{function.__name__}", "exec"), names)
    return [names["bind"], names["launch"]]
