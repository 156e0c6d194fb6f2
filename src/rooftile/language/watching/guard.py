"""Makes the test that each launch runs: whether anything that tracing read has changed."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from rooftile.language.watching.constants import MISSING, is_generated, same_constant
from rooftile.language.watching.reach import ObjectWalk, Path


def unchanged_test(walk: ObjectWalk, kernel: FunctionType) -> Callable[[], bool] | None:
    """A quick test that nothing in the walk has changed, if any can. It may raise if it has."""
    scope: dict[str, Any] = {"same": same_constant, "missing": MISSING}
    names: dict[int, str] = {}

    def name(x: Any) -> str:
        scope[names.setdefault(id(x), f"v{len(names)}")] = x
        return names[id(x)]

    tests = [_path_test(path, name) for path in walk.paths]
    for f in walk.functions:
        if f is not kernel:  # its launcher looks at the kernel's own
            tests += _function_tests(f, name)
    tests += [f"{name(test)}()" for test in walk.held]
    text = " and ".join(dict.fromkeys(filter(None, tests)))
    return eval(f"lambda: {text}", scope) if text else None


def _path_test(path: Path, name: Callable[[Any], str]) -> str:
    home, read, value = path
    if value is MISSING:
        return "" if read.source == "cell" else f"{read.name!r} not in {name(home)}"
    text = (
        f"{name(home)}.cell_contents" if read.source == "cell" else f"{name(home)}[{read.name!r}]"
    )
    for how, key in read.steps:
        text = {"attribute": f"{text}.{key}", "item": f"{text}[{key!r}]"}.get(how, f"len({text})")
    if callable(value) or type(value) is type(np):
        return f"{text} is {name(value)}"
    return f"((now := {text}) is {name(value)} or same(now, {name(value)}))"


def _function_tests(f: FunctionType, name: Callable[[Any], str]) -> list[str]:
    """A function can be changed in place, as `%autoreload` does."""
    if is_generated(f):
        return []  # a reload changes the class too
    parts = ["__code__", *(p for p in ("__defaults__", "__closure__") if getattr(f, p))]
    tests = [f"{name(f)}.{part} is {name(getattr(f, part))}" for part in parts]
    for key, default in (f.__kwdefaults__ or {}).items():
        tests.append(f"{name(f)}.__kwdefaults__[{key!r}] is {name(default)}")
    return tests
