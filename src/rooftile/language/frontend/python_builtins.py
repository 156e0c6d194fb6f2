"""Stand-ins for Python's own functions, which rewritten code calls with run-time values."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from types import BuiltinMethodType, FunctionType, MethodType
from typing import Any

import numpy as np

from rooftile.errors import CompileError
from rooftile.language.arrays import functions as numpy_functions
from rooftile.language.builtins import complex_math, python_math
from rooftile.language.builtins.conditions import all_of, any_of, chain
from rooftile.language.builtins.reporting import print_
from rooftile.language.builtins.run_time_text import call_with_plain, only_carries, require_plain
from rooftile.language.builtins.stand_ins import StandIn, has_attribute, is_instance, stood_for
from rooftile.language.builtins.tensor import Tensor
from rooftile.language.builtins.vectors import choice
from rooftile.language.core.arithmetic import truth
from rooftile.language.core.loose_floats import is_loose
from rooftile.language.core.python_ints import to_int
from rooftile.language.core.trace import active
from rooftile.language.core.values import (
    Value,
    convert,
    has_values,
    is_number,
    known,
    loaded,
)
from rooftile.language.flow.control import choose
from rooftile.language.flow.loops import Range
from rooftile.language.frontend.monitor import Impure
from rooftile.language.rewriting.origins import Origin, origin_of
from rooftile.language.rewriting.twins import is_decorated, is_rewritten


def _range(*bounds: Any) -> Any:
    if all(known(bound) is not None for bound in bounds) or not 1 <= len(bounds) <= 3:
        return range(*bounds)
    return Range(0, bounds[0]) if len(bounds) == 1 else Range(*bounds)


def _len(x: Any) -> Any:
    if isinstance(x, str | set | frozenset | dict):
        require_plain(x)
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _float(x: Any) -> Value:
    return x if is_loose(x) else Value(convert(x, active().weak_float), True)


def _extreme(builtin: Callable[..., Any]) -> Callable[..., Any]:
    """Python's `min` or `max`: a later item wins only by a true comparison, so NaN rarely does."""

    def extreme(*args: Any, **options: Any) -> Any:
        items = list(map(loaded, args[0] if len(args) == 1 else args))
        key = callee(options["key"]) if options.get("key") else lambda item: item
        keys = [key(item) for item in items]
        require_plain(keys)
        if not has_values(keys) and not any(isinstance(k, tuple) and has_values(k) for k in keys):
            return items[keys.index(builtin(keys))] if items else builtin(items, **options)
        best, best_key = items[0], keys[0]
        for item, item_key in zip(items[1:], keys[1:], strict=True):
            wins = chain(item_key, "Lt" if builtin is min else "Gt", best_key)
            best, best_key = _either(wins, item, best), _either(wins, item_key, best_key)
        return best

    return extreme


def _either(condition: Any, yes: Any, no: Any) -> Any:
    if not (is_number(yes) and is_number(no)):
        return choose(condition, lambda: yes, lambda: no)
    return choice(truth(condition), yes, no)


def _isinstance(x: Any, classes: Any) -> bool:
    if isinstance(x, StandIn):
        return is_instance(x, classes)
    return isinstance(x, classes) or (isinstance(x, Range) and issubclass(range, classes))


def _type(*args: Any, **options: Any) -> Any:
    if len(args) != 1:
        return type(*args, **options)
    return range if isinstance(args[0], Range) else stood_for(args[0])


def _getattr(x: Any, name: str, *default: Any) -> Any:
    if not isinstance(x, StandIn):
        return getattr(x, name, *default)
    return default[0] if default and not has_attribute(x, name) else getattr(x, name)


def _with_values(original: Callable[..., Any], stand_in: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **options: (stand_in if has_values(args) else original)(*args, **options)


def _applying(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `map(int, ...)` and its like, which call their first argument."""
    return lambda function, /, *args, **options: original(callee(function), *args, **options)


_STAND_INS: dict[Any, Callable[..., Any]] = {
    **python_math.STAND_INS,
    **complex_math.STAND_INS,
    **numpy_functions.STAND_INS,
    range: _range,
    len: _len,
    int: _with_values(int, to_int),
    float: _with_values(float, _float),
    complex: _with_values(complex, complex_math.python_complex),
    bool: _with_values(bool, truth),
    type: _type,
    hasattr: has_attribute,
    getattr: _getattr,
    min: _extreme(min),
    max: _extreme(max),
    any: any_of,
    all: all_of,
    isinstance: _isinstance,
    print: print_,
    map: _applying(map),
    functools.reduce: _applying(functools.reduce),
    operator.is_: lambda x, y: chain(x, "Is", y),
    operator.is_not: lambda x, y: chain(x, "IsNot", y),
    np.isscalar: _with_values(np.isscalar, lambda x: not x.shape),
}
_BY_IDENTITY = {id(original): stand_in for original, stand_in in _STAND_INS.items()}


_BY_NAME = {id(f) for f in (eval, exec, globals, locals)}
_READ_TEXT = {id(f) for f in (hasattr, getattr, int, float, complex, *numpy_functions.STAND_INS)}
_READ_THEIR_CALLER = {id(f) for f in (vars, dir, breakpoint)}


def _random_state(seed: Any = None) -> Any:
    """`np.random.RandomState` asks the system for a seed even when it is given one."""
    if seed is None:
        raise Impure.of("a generator's seeding from the system")
    with active().monitor.ignoring():
        return np.random.RandomState(seed)


def callee(function: Any) -> Any:
    """What a call of `function` in rewritten code calls."""
    inner = function.__func__ if type(function) is MethodType else function
    if stand_in := _BY_IDENTITY.get(id(function)):
        reads_text = id(function) in _READ_TEXT
        return functools.partial(call_with_plain, stand_in) if reads_text else stand_in
    if type(inner) is FunctionType:
        module = inner.__globals__.get("__name__")
        if origin_of(module) is Origin.OURS or is_rewritten(inner.__code__) or is_decorated(inner):
            return function
    elif type(function) is BuiltinMethodType and type(function.__self__) is np.ndarray:
        return functools.partial(call_with_plain, numpy_functions.method_of_constant, function)
    elif type(function) is np.ufunc and getattr(np, function.__name__, None) is function:
        return functools.partial(call_with_plain, numpy_functions.call_ufunc, function)
    elif origin_of(getattr(function, "__module__", None)) is Origin.OURS:
        return function
    if id(function) in _BY_NAME:
        raise CompileError(f"{function.__name__}() cannot run in a kernel. Name the variables")
    trace = active()
    if trace.monitor:
        if getattr(function, "__self__", None) in trace.monitor.draws:
            raise Impure.of(f"{function.__name__}()")
        if function is getattr(sys.modules.get("numpy.random"), "RandomState", _random_state):
            return _random_state
    if type(function) is functools.partial:
        return functools.partial(callee(function.func), *function.args, **function.keywords)
    version = trace.helpers.version_of(function)
    as_it_is = only_carries(function) or id(function) in _READ_THEIR_CALLER
    if version is not function or as_it_is or _is_struct(function):
        return version
    return functools.partial(call_with_plain, function)


def _is_struct(function: Any) -> bool:
    return isinstance(function, type) and hasattr(function, "_rooftile_struct")
