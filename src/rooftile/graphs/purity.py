"""Sorts the functions that a graph's body may call: ours, pure ones, and those that it follows."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from rooftile.language.rewriting.origins import Origin, origin_of
from rooftile.language.watching.constants import is_generated

# Their functions give the same for the same arguments, and do nothing else.
_PURE = frozenset(
    "abc bisect builtins cmath collections contextlib copy dataclasses decimal enum fractions "
    "functools heapq itertools math ml_dtypes numbers numpy operator re statistics string struct "
    "types typing".split()
)
_NOT_PURE = frozenset(
    "breakpoint compile eval exec fromfile genfromtxt globals hash id input load loadtxt locals "
    "memmap open save savetxt savez tofile vars __import__".split()
)
_OF_TORCH = frozenset(
    "Size arange device enable_grad eye finfo iinfo inference_mode linspace no_grad promote_types "
    "tensor is_compiling _get_tracing_state".split()
)
_GRAD_MODES = ("torch.utils._contextlib", "torch.autograd.grad_mode")
_REPORTING = ("logging", "warnings")


def module_of(f: Any) -> str:
    if isinstance(f, FunctionType):
        return str(f.__globals__.get("__name__"))
    owner = getattr(f, "__self__", None)
    if owner is not None and getattr(f, "__module__", None) is None:  # a native method
        f = owner if isinstance(owner, type) else type(owner)
    found = getattr(getattr(f, "__objclass__", f), "__module__", None)
    return found if isinstance(found, str) else type(f).__module__


def is_ours(f: Any) -> bool:
    return origin_of(module_of(f)) is Origin.OURS


def only_reports(f: Any) -> bool:
    """Whether it prints or logs, which need not happen on every call."""
    return f is print or module_of(f).lstrip("_").partition(".")[0] in _REPORTING


def is_pure(f: Any) -> bool:
    module, name = module_of(f).lstrip("_"), getattr(f, "__name__", "")
    if module.partition(".")[0] == "torch":
        if name == "clone" and module in _GRAD_MODES:
            return True
        return name in _OF_TORCH or type(getattr(f, "__self__", None)).__name__ == "Size"
    is_random = module.startswith("numpy.random")
    return module.partition(".")[0] in _PURE and name not in _NOT_PURE and not is_random


def is_followed_module(module: Any) -> bool:
    """Of the libraries, only torch's layers are followed, since they call the user's code."""
    if origin_of(module) is Origin.LIBRARY:
        return bool(module.startswith("torch.nn.modules"))
    return origin_of(module) is not Origin.OURS


def is_followed(f: Any) -> bool:
    """Whether it is Python code that is rewritten, and so may read and call what the body may."""
    if not isinstance(f, FunctionType):
        return False
    if (module := module_of(f)) in _GRAD_MODES:
        return f.__code__.co_name == "decorate_context"  # what `@torch.no_grad()` makes
    return is_followed_module(module) and not is_generated(f)
