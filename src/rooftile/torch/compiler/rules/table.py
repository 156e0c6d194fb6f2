"""The table of the ops that are lowered, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from rooftile.torch.compiler.building import StepBuilder
from rooftile.torch.compiler.sizes import Unsupported
from rooftile.torch.compiler.traced import TensorForm

_F = TypeVar("_F", bound=Callable[..., Any])


class Lowerer(StepBuilder):
    """A rule gets this, and then its op's arguments, with a `Lazy` for each tensor."""

    node: torch.fx.Node
    results: list[TensorForm | None]  # None for one that nothing uses

    @property
    def result(self) -> TensorForm:
        if self.results[0] is None:
            raise Unsupported("only its other results are used")
        return self.results[0]

    def wants_only_first(self) -> bool:
        return not any(self.results[1:])


RULES: dict[str, Callable[..., Any]] = {}
VIEWS: set[str] = set()  # the ops among them whose results share their first argument's memory


def lowers(names: str, *, view: bool = False) -> Callable[[_F], _F]:
    """Each name is an overload. "aten." and ".default" may be left out."""

    def register(rule: _F) -> _F:
        for name in names.split():
            name = name if name.startswith(("prims.", "rooftile.")) else f"aten.{name}"
            name += ".default" * (name.count(".") == 1)
            RULES[name] = rule
            VIEWS.update([name] * view)
        return rule

    return register


def need(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unsupported(otherwise)


def axis_of(dim: int, rank: int) -> int:
    need(type(dim) is int and -rank <= dim < rank, "it names an axis that its tensor lacks")
    return dim % rank
