"""Tells when a trace can go without the monitor, which makes it several times slower."""

from __future__ import annotations

import builtins
import sys
from enum import Enum, EnumType
from functools import partial
from types import BuiltinFunctionType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from rooftile.language.rewriting.origins import Origin, in_library, origin_of
from rooftile.language.rewriting.twins import is_decorated, source_behind
from rooftile.language.watching.bytecode import only_computes
from rooftile.language.watching.constants import MISSING, is_generated
from rooftile.language.watching.reach import ObjectWalk

_DATA = (np.ufunc, np.dtype, np.generic, np.ndarray, tuple, frozenset, list, dict, set, Enum)
_PLUMBING = (int, float, bool, type, EnumType, partial, property, staticmethod, classmethod)
_ARITHMETIC = frozenset(
    "abs all any bool divmod enumerate float int len list max min pow range reversed round sum "
    "tuple zip".split()
)


def _is_harmless(x: Any) -> bool:
    """Of an object of the user's, only its functions matter, and a walk finds those too."""
    if x is sys.modules:  # which a walk does not enter
        return False
    cls = type(x)
    if cls is FunctionType:
        is_ours = origin_of(x.__globals__.get("__name__")) is Origin.OURS
        return is_ours or is_decorated(x) or is_generated(x)
    if cls is BuiltinFunctionType:
        return x.__module__ in ("math", "_operator", "_functools")
    if cls is ModuleType:
        return origin_of(x.__name__) is Origin.OURS or x.__name__ in ("math", "operator")
    if cls in (MethodType, MemberDescriptorType):
        return True
    cls = x if isinstance(x, type) else cls
    origin = origin_of(cls.__module__)
    if origin is Origin.LIBRARY:
        return issubclass(cls, _DATA) or cls in _PLUMBING or cls.__module__ == "itertools"
    return origin is not Origin.INSTALLED


def plain_functions(kernel: FunctionType, walk: ObjectWalk) -> list[FunctionType] | None:
    """The undecorated functions that a kernel reaches, if all that it reaches only computes."""
    found = list(walk.seen.values())
    rewritten = [kernel, *(source_behind(f).function for f in found if is_decorated(f))]
    entered = {id(f) for f in rewritten if walk.enters(f.__module__) or in_library(f.__module__)}
    others = [x for x in found if id(x) not in entered and not _is_harmless(x)]
    names = {path.read.name for path in walk.paths if path.value is MISSING} & vars(builtins).keys()
    imports = any(path.read.source == "module" for path in walk.paths)
    if walk.computes or imports or names & {"open", "input", "__import__"}:
        return None
    asks_type = any(path.value is type or path.value is builtins for path in walk.paths)
    if others and (walk.arrays or asks_type or names - _ARITHMETIC):
        return None
    followed = set(map(id, walk.functions))
    return others if all(id(f) in followed and only_computes(f.__code__) for f in others) else None
