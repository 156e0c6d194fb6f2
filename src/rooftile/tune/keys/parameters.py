"""Splits a tuned function's parameters into the caller's arguments and those that a config sets."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from keyword import iskeyword
from typing import Any

from rooftile.errors import TuneError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def _parameters_of(function: Any, role: str) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        raise TuneError(f"{role} is {function!r}, but must be a Python function") from None


def _is_required(parameter: Parameter) -> bool:
    return parameter.default is Parameter.empty and parameter.kind not in _VARIADIC


def _has(parameters: Collection[Parameter], kind: Any) -> bool:
    return any(parameter.kind is kind for parameter in parameters)


class Parameters:
    """The values of one call are a tuple, with an item for each of `arguments`."""

    def __init__(self, function: Any, tunable: Collection[str] | Callable[..., Any]) -> None:
        """`tunable` is the names that configs set, or else the function that gives the configs."""
        self.all = _parameters_of(function, "what `autotune` wraps")
        self.function_name: str = getattr(function, "__name__", type(function).__name__)
        self.rest = next((p for p in self.all if p.kind is Parameter.VAR_KEYWORD), None)
        names = self._left_over_by(tunable) if callable(tunable) else list(tunable)
        # With no named parameter for it, a config goes to `**rest`.
        self.open_ended = callable(tunable) and not names
        if self.open_ended and not self.rest:
            reason = "no parameter is left for a config to set: make those keyword-only"
            raise TuneError(f"`configs` takes every parameter of {self.function_name}, so {reason}")
        self._declare(names)
        self.tunable = [p for p in self.all if p.name in names]
        self.arguments = [p for p in self.all if p.name not in names]
        if self.open_ended:
            self.arguments.pop()
        self._check_order()

    def _left_over_by(self, configs: Callable[..., Any]) -> list[str]:
        taken = _parameters_of(configs, "`configs`")
        left = [p for p in self.all if p.kind not in _VARIADIC]
        if _has(left, Parameter.KEYWORD_ONLY):
            left = [p for p in left if p.kind is Parameter.KEYWORD_ONLY]
        elif self.rest or _has(taken, Parameter.VAR_POSITIONAL):
            left = []
        else:
            left = left[sum(p.kind in _POSITIONAL for p in taken) :]
        left = [p for p in left if p.name not in {each.name for each in taken}]
        if _has(taken, Parameter.VAR_KEYWORD):
            left = list(filter(_is_required, left)) or left
        return [p.name for p in left]

    def _declare(self, names: list[str]) -> None:
        by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        for name in names:
            found = next((p for p in self.all if p.name == name), None)
            if found and found.kind in by_keyword:
                continue
            if found or not self.rest or not name.isidentifier() or iskeyword(name):
                known = ", ".join(p.name for p in self.all if p.kind in by_keyword)
                raise TuneError(
                    f"a config sets {name!r}, which {self.function_name} does not take by keyword: "
                    f"it takes {known or 'nothing'}"
                )
            self.all.insert(-1, Parameter(name, Parameter.KEYWORD_ONLY, default=None))

    def _check_order(self) -> None:
        first = next((p for p in self.tunable if p.kind in _POSITIONAL), None)
        for later in self.all[self.all.index(first) :] if first else ():
            required = later.kind in _POSITIONAL and _is_required(later)
            if later not in self.tunable and (required or later.kind is Parameter.VAR_POSITIONAL):
                raise TuneError(
                    f"{self.function_name}'s parameter {later.name!r} follows one that configs "
                    "set: put those last, after a `*`"
                )

    def check_config(self, config: Mapping[str, Any]) -> None:
        allowed = [p.name for p in self.tunable]
        taken = {p.name for p in self.arguments}
        for name in config:
            if name in taken or not (name in allowed or self.open_ended):
                raise TuneError(
                    f"the config {dict(config)} sets {name!r}, but the parameters of "
                    f"{self.function_name} that a config can set are: {', '.join(allowed)}"
                )
        if missing := self.missing(config):
            raise TuneError(
                f"the config {dict(config)} lacks {missing}, which {self.function_name} requires"
            )

    def missing(self, config: Mapping[str, Any]) -> str:
        lacking = (p.name for p in self.tunable if _is_required(p) and p.name not in config)
        return ", ".join(map(repr, lacking))

    def forwarding(self) -> list[str]:
        """The source that passes each argument on to the function."""
        passed, by_position = [], True
        for parameter in self.all:
            by_position &= parameter not in self.tunable
            if parameter in self.arguments:
                passed.append(_passing(parameter, by_position))
        return passed

    def forwarding_to(self, callback: Any, role: str) -> list[str]:
        """The same for a function of the arguments, which gets only those that it takes."""
        taken = _parameters_of(callback, role)
        ours = {p.name: p for p in self.arguments if p.kind not in _VARIADIC}
        required = list(filter(_is_required, taken))
        named = {p.name for p in taken if p.kind not in _VARIADIC}
        any_keyword = _has(taken, Parameter.VAR_KEYWORD)
        slots = sum(p.kind in _POSITIONAL for p in taken)
        if _has(taken, Parameter.VAR_POSITIONAL):
            slots = len(self.arguments)
        elif all(p.name in ours and p.kind is not Parameter.POSITIONAL_ONLY for p in required):
            slots = 0  # matched by name
        leading = [p for p in self.arguments if p.kind in (*_POSITIONAL, Parameter.VAR_POSITIONAL)]
        leading = leading[:slots]
        keywords = [
            p
            for p in self.arguments
            if p not in leading
            and p.kind is not Parameter.VAR_POSITIONAL
            and (any_keyword or p.name in named)
        ]
        if not _has(leading, Parameter.VAR_POSITIONAL):
            try:
                given = dict.fromkeys(p.name for p in keywords if p is not self.rest)
                inspect.Signature(taken).bind(*leading, **given)
            except TypeError as error:
                arguments = ", ".join(p.name for p in self.arguments)
                reason = f"must take the arguments of {self.function_name}({arguments})"
                raise TuneError(f"{role} {reason}: {error}") from None
        return [_passing(p, True) for p in leading] + [_passing(p, False) for p in keywords]

    def adapt(self, callback: Any, role: str) -> Callable[..., Any]:
        """`callback` as a function of one call's values."""
        return self._compile(callback, "", self.forwarding_to(callback, role))

    def invoker(self, function: Any) -> Callable[..., Any]:
        """`function` as a function of a config and one call's values."""
        return self._compile(function, "_rt_config, ", [*self.forwarding(), "**_rt_config"])

    def _compile(self, target: Any, first: str, passed: list[str]) -> Callable[..., Any]:
        names = ", ".join(p.name for p in self.arguments)
        source = f"lambda {first}{names}: _rt_target({', '.join(passed)})"
        adapter: Callable[..., Any] = eval(source, {"_rt_target": target})
        return adapter


def _passing(parameter: Parameter, by_position: bool) -> str:
    name = parameter.name
    if parameter.kind in _VARIADIC:
        return f"*{name}" if parameter.kind is Parameter.VAR_POSITIONAL else f"**{name}"
    return name if by_position and parameter.kind in _POSITIONAL else f"{name}={name}"
