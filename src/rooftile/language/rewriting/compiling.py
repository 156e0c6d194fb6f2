"""Compiles a changed definition, so that its code can take the place of the original's."""

from __future__ import annotations
import __future__

import ast
from types import CodeType

from rooftile.language.rewriting.source import Definition, nested_code
from rooftile.language.rewriting.trees import placed


def as_function(tree: Definition) -> ast.FunctionDef:
    if isinstance(tree, ast.Lambda):
        body: list[ast.stmt] = [placed(ast.Return(tree.body), tree.body)]
        tree = placed(ast.FunctionDef("_rt_lambda", tree.args, body, []), tree)
    tree.decorator_list, tree.name = [], "_rt_function"  # its own name must not become a cell
    return tree


def class_around(code: CodeType) -> str | None:
    """The class whose name Python has put before the private names in this code."""
    *outer, _ = code.co_qualname.split(".")
    classes = [n for n, after in zip(outer, [*outer[1:], ""], strict=False) if "<" not in n + after]
    return classes[-1] if classes else None


def compiled(tree: ast.FunctionDef, original: CodeType, hooks: str) -> CodeType:
    """Every node must have a position. The free variables are the original's, and `hooks`."""
    body: list[ast.stmt] = [tree]
    if owner := class_around(original):
        body = [ast.ClassDef(owner, [], [], body, [])]
        if owner not in original.co_freevars:
            body.insert(0, ast.Global([owner]))
    free = [ast.arg(name) for name in (hooks, *original.co_freevars)]
    factory = ast.FunctionDef(
        "_rt_factory", ast.arguments([], free, None, [], [], None, []), body, []
    )
    module = ast.Module([placed(factory, tree)], [])
    flags = original.co_flags & __future__.annotations.compiler_flag
    whole = compile(module, original.co_filename, "exec", flags, dont_inherit=True)
    code = next(code for code in nested_code(whole) if code.co_name == tree.name)
    return code.replace(co_name=original.co_name, co_qualname=original.co_qualname)
