"""Finds a function's syntax tree, in a text that is shown to compile to the function's code."""

from __future__ import annotations
import __future__

import ast
import inspect
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import Any

from rooftile.language.rewriting.texts import Text
from rooftile.language.rewriting.trees import parsed, walk

Definition = ast.FunctionDef | ast.Lambda

_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


@lru_cache(maxsize=32)
def _definitions(text: str) -> list[Definition]:
    try:
        tree = parsed(text)
    except (SyntaxError, ValueError):
        return []
    return [node for node in walk(tree) if isinstance(node, Definition)]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _heading(node: Definition) -> tuple[str, int]:
    """The name and the first line of the code that a definition compiles to."""
    if isinstance(node, ast.Lambda):
        return "<lambda>", node.lineno
    return node.name, min([node.lineno, *(part.lineno for part in node.decorator_list)])


def _stands_at(node: Definition, code: CodeType) -> bool:
    if _heading(node) != (code.co_name, code.co_firstlineno):
        return False
    if isinstance(node, ast.FunctionDef):
        return True
    body = node.body
    begin, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return all(
        begin <= (line, left) and (last, right) <= end
        for line, last, left, right in code.co_positions()
        if line and last and left and right
    )


def _meaning(code: CodeType) -> tuple[Any, ...]:
    """All of a function's code but its name and its place."""
    constants = [
        _meaning(c) if isinstance(c, CodeType) else (type(c), c, repr(c) if c == 0 else None)
        for c in code.co_consts
    ]
    counts = code.co_argcount, code.co_kwonlyargcount, code.co_flags & _VARIADIC
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, counts, names, constants


def _compiled(source: str | ast.Module, like: CodeType) -> Iterator[CodeType]:
    # A notebook may compile with `__future__` flags that the cell's text does not show.
    flags = like.co_flags & __future__.annotations.compiler_flag | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    try:
        return nested_code(compile(source, like.co_filename, "exec", flags, dont_inherit=True))
    except SyntaxError:
        return iter(())


def _compiled_alone(node: Definition, like: CodeType) -> Iterator[CodeType]:
    """As IPython compiles a statement, with no sight of the imports around it."""
    module = parsed(f"def _rt_outer({', '.join(like.co_freevars)}): pass")
    if isinstance(node, ast.FunctionDef):
        node.name, node.decorator_list = "_rt_inner", []
    statement = node if isinstance(node, ast.FunctionDef) else ast.Expr(node)
    module.body[0].body = [ast.copy_location(statement, node)]  # type: ignore[attr-defined]
    for source in (lambda: module, lambda: ast.unparse(module)):  # `%autoreload` prints it anew
        inner = [c for c in _compiled(source(), like) if c.co_name in ("_rt_inner", "<lambda>")]
        yield from [c for c in inner if c.co_name == "_rt_inner"] or inner[:1]


def _compiles_to(node: Definition, text: str, code: CodeType) -> bool:
    meaning = _meaning(code)
    if isinstance(node, ast.FunctionDef) or _stands_at(node, code):
        place = _heading(node)
        there = (c for c in _compiled(text, code) if (c.co_name, c.co_firstlineno) == place)
        if meaning in map(_meaning, there):
            return True
    return meaning in map(_meaning, _compiled_alone(_copied(node), code))


def _copied(tree: Definition) -> Definition:
    """A deep copy, made without recursion since an `elif` chain is as deep as it is long.

    It takes only the syntax, since tools such as IPython's tracebacks hang more on nodes.
    """
    twins: dict[ast.AST, Any] = {node: type(node).__new__(type(node)) for node in walk(tree)}

    def twin(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(twin, x))
        return twins.get(x, x) if isinstance(x, ast.AST) else x

    for node, copy in twins.items():
        syntax = (*node._fields, *node._attributes)
        vars(copy).update({name: twin(v) for name, v in vars(node).items() if name in syntax})
    result: Definition = twins[tree]
    return result


def _parsed_alone(code: CodeType, lines: list[str]) -> ast.FunctionDef | None:
    """The `def` that is known to be among `lines`, if its own lines parse without the others."""
    start = code.co_firstlineno - 1
    if code.co_name == "<lambda>" or start >= len(lines):
        return None
    margin = lines[start][: len(lines[start]) - len(lines[start].lstrip(" \t"))]
    inside = f"{margin} ", f"{margin}\t"
    end = max(start + 1, *(last or 0 for _, last, _, _ in code.co_positions()))
    while end < len(lines):  # what gave no bytecode, such as a closing bracket
        if lines[end].strip()[:1] not in ("", "#", ")", "]", "}"):
            if not lines[end].startswith(inside):
                break
        end += 1
    heading = "\n" * (start - 1) + "if 1:\n" if margin else "\n" * start
    try:
        node = parsed(heading + "".join(lines[start:end])).body[0]
    except (SyntaxError, ValueError, IndexError):
        return None
    node = node.body[0] if isinstance(node, ast.If) and margin else node
    return node if isinstance(node, ast.FunctionDef) and _stands_at(node, code) else None


def find_definition(code: CodeType, texts: Iterable[Text]) -> tuple[Definition, Text] | None:
    """A copy of the tree that `code` was compiled from, and the text that holds it."""
    for found in texts:
        if found.certain and (alone := _parsed_alone(code, found.lines)):
            return alone, found
        text = "".join(found.lines)
        named = [node for node in _definitions(text) if _heading(node)[0] == code.co_name]
        # Of nested lambdas, the innermost that fits.
        placed = [node for node in named if _stands_at(node, code)][-1:]
        if placed and found.certain:
            return _copied(placed[0]), found
        for node in dict.fromkeys([*placed, *named]):
            if _compiles_to(node, text, code):
                return _copied(node), found
    return None
