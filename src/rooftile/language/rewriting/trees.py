"""Walks over syntax trees. Those of `ast` take most of the time of a first launch."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cache

_HOLD_NO_TREE = ("ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment")


@cache
def _fields(kind: type[ast.AST]) -> tuple[str, ...]:
    return tuple(f for f in kind._fields if f not in _HOLD_NO_TREE and kind is not ast.Constant)


def children(node: ast.AST) -> list[ast.AST]:
    """Without operators and contexts, which hold nothing."""
    found: list[ast.AST] = []
    for name in _fields(type(node)):  # type: ignore[arg-type]
        part = getattr(node, name, None)
        if type(part) is list:
            found += [item for item in part if isinstance(item, ast.AST)]
        elif isinstance(part, ast.AST):
            found.append(part)
    return found


def walk(*roots: ast.AST) -> list[ast.AST]:
    """Breadth first."""
    nodes = list(roots)
    for node in nodes:
        nodes += children(node)
    return nodes


def fill_locations(roots: Iterable[ast.AST]) -> None:
    """Give each node that has no position that of the nearest one above it."""
    pending = [(root, root) for root in roots]
    for node, place in pending:
        if hasattr(node, "lineno"):
            place = node
        elif node._attributes:
            for name in node._attributes:
                setattr(node, name, getattr(place, name))
        pending += [(child, place) for child in children(node)]
