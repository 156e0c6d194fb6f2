"""Questions about the names in a syntax tree."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from rooftile.language.rewriting.trees import children, walk

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_NOT_ENTERED = frozenset((*SCOPES, ast.Name, ast.Constant))
_PARTS = (ast.Attribute, ast.Subscript)
_NAMED = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.MatchAs, ast.MatchStar)


def own_nodes(nodes: Iterable[ast.AST]) -> list[ast.AST]:
    """The nodes of one scope: nested functions are listed but not entered."""
    found, pending = [], list(nodes)[::-1]
    while pending:
        found.append(node := pending.pop())
        if type(node) is ast.comprehension:  # its target is the comprehension's own
            pending += [node.iter, *node.ifs]
        elif type(node) not in _NOT_ENTERED:
            pending += children(node)[::-1]
    return found


def assigned(nodes: Iterable[ast.AST]) -> list[str]:
    """The names that these statements bind, with those that nested functions rebind."""
    names: list[str] = []
    for node in own_nodes(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.append(node.id)
        elif isinstance(node, ast.alias):
            names.append(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.MatchMapping) and node.rest:
            names.append(node.rest)
        elif isinstance(node, _NAMED) and node.name:
            names.append(node.name)
            names += [n for o in walk(node) if isinstance(o, ast.Nonlocal) for n in o.names]
    return list(dict.fromkeys(names))


def parameters(arguments: ast.arguments) -> list[str]:
    return [node.arg for node in ast.iter_child_nodes(arguments) if isinstance(node, ast.arg)]


def declared(nodes: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in nodes if isinstance(node, kind) for name in node.names}


def root_name(node: ast.AST) -> ast.Name | None:
    """The `a` of `a.b[c].d`."""
    while isinstance(node, _PARTS):
        node = node.value
    return node if isinstance(node, ast.Name) else None


def uses(nodes: Iterable[ast.AST]) -> list[ast.Name]:
    """One use of each name that is read: the one most likely to change its object."""
    best: dict[str, tuple[int, ast.Name]] = {}

    def offer(rank: int, node: ast.AST) -> None:
        if (name := root_name(node)) and rank > best.get(name.id, (-1, name))[0]:
            best[name.id] = rank, name

    for node in (inner for outer in nodes for inner in walk(outer)):
        if isinstance(node, _PARTS) and not isinstance(node.ctx, ast.Load):
            offer(4, node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            offer(3, node.value.func)
        elif isinstance(node, ast.Call):
            offer(2, node.func)
            for argument in node.args:
                offer(1, argument)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            offer(0, node)
    return [name for _, name in best.values()]


def may_exit(statement: ast.AST) -> bool:
    """Whether the code after this statement may be unreachable. A `while` may never end."""
    exits = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom, ast.While)
    return any(isinstance(node, exits) for node in own_nodes([statement]))


def can_defer(node: ast.AST) -> bool:
    """Whether an expression means the same inside a lambda."""
    binding = (ast.NamedExpr, ast.Yield, ast.YieldFrom)
    return not any(isinstance(inner, binding) for inner in own_nodes([node]))
