"""Finds a function's syntax tree."""

from __future__ import annotations

import ast
import inspect
import linecache
import os
import sys
import time
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

from rooftile.errors import CompileError

_IMPORTED_AT = time.time()
_VARIADIC = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS


def source_lines(function: FunctionType) -> list[str]:
    """The lines of the function's file or notebook cell, as they are now."""
    filename = function.__code__.co_filename
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)].splitlines(keepends=True)
    linecache.checkcache(filename)
    return linecache.getlines(filename, function.__globals__)


@lru_cache(maxsize=32)
def _definitions(text: str) -> list[ast.FunctionDef | ast.Lambda]:
    try:
        tree = ast.parse(text)
    except SyntaxError:
        return []
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _defines(node: ast.FunctionDef | ast.Lambda, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(part.lineno for part in node.decorator_list)])
        return node.name == code.co_name and first_line == code.co_firstlineno
    body = node.body
    begin, end = (body.lineno, body.col_offset), (body.end_lineno or 0, body.end_col_offset or 0)
    return (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno) and all(
        begin <= (line, left) and (last, right) <= end
        for line, last, left, right in code.co_positions()
        if line and last and left and right
    )


def _may_differ(code: CodeType) -> bool:
    """Whether the text may not be what Python compiled."""
    try:
        return os.stat(code.co_filename).st_mtime > _IMPORTED_AT
    except OSError:
        return code.co_filename == "<string>"


def _compiles_to(text: str, code: CodeType) -> bool:
    fresh = nested_code(compile(text, code.co_filename, "exec", dont_inherit=True))
    # A notebook may compile with `__future__` flags that the cell's text does not show.
    alike = (other for other in fresh if not (other.co_flags ^ code.co_flags) & _VARIADIC)
    return any(other.replace(co_flags=code.co_flags) == code for other in alike)


def _copied(tree: ast.FunctionDef | ast.Lambda) -> ast.FunctionDef | ast.Lambda:
    """A deep copy, made without recursion since an `elif` chain is as deep as it is long."""
    twins: dict[ast.AST, Any] = {node: type(node).__new__(type(node)) for node in ast.walk(tree)}

    def twin(x: Any) -> Any:
        if isinstance(x, list):
            return list(map(twin, x))
        return twins[x] if isinstance(x, ast.AST) else x

    for node, copy in twins.items():
        vars(copy).update({name: twin(value) for name, value in vars(node).items()})
    result: ast.FunctionDef | ast.Lambda = twins[tree]
    return result


def syntax_tree(code: CodeType, lines: list[str]) -> ast.FunctionDef | ast.Lambda:
    text = "".join(lines)
    found = [node for node in _definitions(text) if _defines(node, code)]
    if found and not (_may_differ(code) and not _compiles_to(text, code)):
        return _copied(found[-1])  # of nested lambdas, the innermost that fits
    raise CompileError(
        f"the source of {code.co_name}, a plain `def` in {code.co_filename}, is missing or has "
        "changed since Python read it. Define it in a file or a notebook cell; for generated "
        "code, write a file and import it"
    )
