"""Gives a launch's arguments to a kernel's parameters."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from rooftile.errors import CompileError, LaunchError
from rooftile.language.frontend.annotations import Annotations
from rooftile.language.launch.arguments import Owners, Signature, describer_for
from rooftile.language.watching.constants import MISSING
from rooftile.runtime.settings import current


def parameter_names(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


class KernelParameters:
    """Those of the function as it is now. It may be given other code, or other defaults."""

    def __init__(self, function: FunctionType, annotations: Annotations) -> None:
        self._function, self._code = function, (code := function.__code__)
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise CompileError(
                f"kernel {function.__name__} cannot take *args or **kwargs. Pass a tuple instead, "
                "and put any decorator that adds them around the launch"
            )
        self.names = parameter_names(code)
        self._describers = [describer_for(annotations.role(name)) for name in self.names]
        positional, by_name = function.__defaults__, dict(function.__kwdefaults__ or {})
        last = self.names[: code.co_argcount][::-1]
        self._defaults = dict(zip(last, (positional or ())[::-1], strict=False)) | by_name

        self.replaced = False  # whether the kernel has been given another function

        def same_code() -> bool:
            same = function.__code__ is code and function.__defaults__ is positional
            return same and not self.replaced

        def same_keywords() -> bool:  # this dict can change in place
            now = function.__kwdefaults__ or {}
            alike = len(now) == len(by_name) and all(
                now.get(k, MISSING) is by_name[k] for k in by_name
            )
            return alike and same_code()

        self.unchanged: Callable[[], bool] = same_keywords if code.co_kwonlyargcount else same_code

    def describe(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Signature, ...], list[Any], Owners]:
        """The signature of each argument, and then their run-time values."""
        values: list[Any] = []
        owners: Owners = []
        triples = zip(self._describers, self._in_order(args, kwargs), self.names, strict=True)
        return tuple([each(x, name, values, owners) for each, x, name in triples]), values, owners

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        names, code = self.names, self._code
        if len(args) > code.co_argcount:
            raise self._refusal(f"{len(args) - code.co_argcount} too many")
        for name in kwargs:
            if name not in names[code.co_posonlyargcount :]:
                raise self._refusal(f"no argument {name}")
            if name in names[: len(args)]:
                raise self._refusal(f"{name} twice")
        rest = [kwargs[n] if n in kwargs else self._default(n) for n in names[len(args) :]]
        return [*args, *rest]

    def _default(self, name: str) -> Any:
        default = self._defaults.get(name, MISSING)
        if current.recorder and default is not MISSING and type(default) not in (int, float, str):
            return current.recorder.adopt(default)  # it may be an array or a list, and change
        return default

    def _refusal(self, given: str) -> LaunchError:
        return LaunchError(f"{self._function.__name__} takes ({', '.join(self.names)}): {given}")
