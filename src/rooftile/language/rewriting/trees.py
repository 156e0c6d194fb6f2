"""Walks over syntax trees. Those of `ast` take most of the time of a first launch."""

from __future__ import annotations

import ast
from functools import cache
from typing import TypeVar

from rooftile.runtime import forking

_Node = TypeVar("_Node", bound=ast.AST)
_POSITION = ("lineno", "col_offset", "end_lineno", "end_col_offset")
_HOLD_NO_TREE = ("ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment")
_parsing = forking.lock()  # some versions of CPython fail if two threads build trees at once


def parsed(text: str) -> ast.Module:
    with _parsing:
        return ast.parse(text)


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
        if type(node) is not ast.Name:
            nodes += children(node)
    return nodes


def placed(node: _Node, place: ast.AST) -> _Node:
    """Give `place`'s position to a new node, and to the new nodes that it holds.

    What a node with a position holds must have one too, so that no walk of the whole is needed.
    """
    position = {name: getattr(place, name) for name in _POSITION}
    pending: list[ast.AST] = [node]
    for each in pending:
        if "lineno" not in (own := each.__dict__):
            own.update(position)
            pending += children(each)
    return node
