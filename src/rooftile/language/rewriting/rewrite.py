"""Rewrites a function so that its control flow calls the tracer, and CPython runs the rest.

Every body stays in its own frame, at its own lines. With `a` as the only assigned name:

    if test:           _rt_1 = Branch(_rt_f, test, (a,), uses)
        then           if _rt_1.then: then; a, = _rt_1.switch((a,))
    else:              if _rt_1.otherwise: otherwise; a, = _rt_1.merge((a,))
        otherwise

    for a in items:    _rt_2 = Loop(_rt_f, items, lambda: (a,), uses)
        body           for a in _rt_2: body; _rt_2.end_body()
    else:              if _rt_f.alive: otherwise
        otherwise      _rt_2.close()

An exit becomes a call, and the statements after it run only `if _rt_f.alive`.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, TypeVar

from rooftile.language.core.trace import MAX_NESTED_ARMS
from rooftile.language.rewriting import scopes
from rooftile.language.rewriting.compiling import as_function, compiled
from rooftile.language.rewriting.rewrite_expressions import (
    HOOKS,
    ExpressionRewriter,
    hook,
    method,
    thunk,
)
from rooftile.language.rewriting.source import Definition
from rooftile.language.rewriting.trees import placed, walk

_FRAME = "_rt_f"
_Node = TypeVar("_Node", bound=ast.AST)


def _load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _tuple(names: Sequence[str], context: type[ast.expr_context] = ast.Load) -> ast.Tuple:
    return ast.Tuple([ast.Name(name, context()) for name in names], context())


def _assign(names: str | Sequence[str], value: ast.expr) -> ast.stmt:
    target = ast.Name(names, ast.Store()) if isinstance(names, str) else _tuple(names, ast.Store)
    return ast.Assign([target], value)


def _attribute(owner: str, name: str) -> ast.expr:
    return ast.Attribute(_load(owner), name, ast.Load())


def _if_alive(body: list[ast.stmt]) -> list[ast.stmt]:
    return [ast.If(_attribute(_FRAME, "alive"), body, [])] if body else []


def _at(place: ast.AST, nodes: list[_Node]) -> list[_Node]:
    """Give generated statements the position of `place`."""
    return [placed(node, place) for node in nodes]


def _keyword(node: ast.stmt, word: str) -> ast.AST:
    """The position of a statement's first word."""
    place = placed(ast.Pass(), node)
    place.end_lineno, place.end_col_offset = node.lineno, node.col_offset + len(word)
    return place


@dataclass
class _Scope:
    variables: set[str]  # what may be merged: its own, and those of the rewritten code around it
    outer: set[str]  # other names that it assigns
    loops: list[str] = field(default_factory=list)


class _EndOfArm(ast.Break):
    """Leaves a flat `elif` chain."""

    chain: str


class _Rewriter(ExpressionRewriter):
    scope = _Scope(set(), set())
    serial = 0

    def fresh(self) -> str:
        self.serial += 1
        return f"_rt_{self.serial}"

    def block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        result: list[ast.stmt] = []
        target = result
        for statement in statements:
            exits = scopes.may_exit(statement)
            rebinds = self.scope.outer and self.scope.outer & {*scopes.assigned([statement])}
            simple = not hasattr(statement, "body")
            serial = self.serial
            new = self.visit(statement)
            self.serial = serial  # CPython's compile time grows with names times lambdas
            new = new if isinstance(new, list) else [new]
            if rebinds and simple:
                new.append(ast.Expr(hook("rebind_outer")))
            target += _at(statement, new)
            if exits and statement is not statements[-1]:
                target = []
                result += _at(statement, [ast.If(_attribute(_FRAME, "alive"), target, [])])
        return result

    def variables(self, nodes: list[Any]) -> tuple[list[str], ast.expr]:
        """The names that `nodes` assign, and a lambda that lists the others that they use."""
        names = [name for name in scopes.assigned(nodes) if name in self.scope.variables]
        others = [use for use in scopes.uses(nodes) if use.id not in names]
        listed: list[ast.expr] = [placed(_load(use.id), use) for use in others]
        return names, thunk(ast.Tuple(listed, ast.Load()))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        given = scopes.parameters(node.args)
        inside = scopes.own_nodes(node.body)
        outer, enclosing = (scopes.declared(inside, kind) for kind in (ast.Global, ast.Nonlocal))
        nested = walk(*(n for n in inside if isinstance(n, scopes.SCOPES)))
        rebound = enclosing | scopes.declared(nested, ast.Nonlocal)
        bound = {n.id for n in inside if type(n) is ast.Name and type(n.ctx) is not ast.Load}
        own = [n for n in scopes.assigned(node.body) if n in bound or n not in rebound]
        fresh = [name for name in own if name not in {*given, *outer, *enclosing}]
        generator = any(type(n) in (ast.Yield, ast.YieldFrom) for n in inside)
        before = self.scope, self.locals
        shared = sorted(enclosing & self.locals)
        self.scope = _Scope({*given, *fresh, *shared}, outer | (enclosing - self.locals))
        self.locals = self.locals | self.scope.variables
        _, uses = self.variables(node.body)
        declarations: list[ast.stmt] = [
            kind(sorted(names)) for kind, names in ((ast.Global, outer), (ast.Nonlocal, enclosing))
            if names
        ]  # fmt: skip
        frame = hook("Frame", uses, _tuple(given), thunk(_tuple(shared)), ast.Constant(generator))
        start = [*(_assign(n, _attribute(HOOKS, "UNSET")) for n in fresh), _assign(_FRAME, frame)]
        end: list[ast.stmt] = [ast.Return(method(_FRAME, "close"))]
        heading, last = _keyword(node, "def"), node.body[-1]
        node.body = [*_at(heading, declarations + start), *self.block(node.body), *_at(last, end)]
        self.scope, self.locals = before
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        node.body = [self.visit(s) if isinstance(s, ast.FunctionDef) else s for s in node.body]
        return node

    def visit_Global(self, node: ast.AST) -> ast.AST:
        return ast.Pass()  # declared at the top instead, before any generated use

    visit_Nonlocal = visit_Global

    def visit_If(self, node: ast.If) -> list[ast.stmt]:
        chain = [node]
        while len(rest := chain[-1].orelse) == 1 and isinstance(rest[0], ast.If):
            chain.append(rest[0])
        if len(chain) > MAX_NESTED_ARMS:
            return self.flat_chain(chain)
        names, uses = self.variables(node.body + node.orelse)
        name, place = self.fresh(), node.test
        start = hook("Branch", _load(_FRAME), self.test(node.test), _tuple(names), uses)

        def arm(which: str, body: list[ast.stmt], end: str) -> ast.stmt:
            closing = _assign(names, method(name, end, _tuple(names)))
            return ast.If(_attribute(name, which), [*self.block(body), closing], [])

        arms = [arm("then", node.body, "switch"), arm("otherwise", node.orelse, "merge")]
        return _at(place, [_assign(name, start), *arms])

    def flat_chain(self, chain: list[ast.If]) -> list[ast.stmt]:
        """As a loop that runs once, whose `if`s each end in a `break`."""
        names, uses = self.variables(chain[:1])
        name, body = self.fresh(), []
        for arm in chain:
            end = placed(_EndOfArm(), arm.test)
            end.chain = name
            body.append(placed(ast.If(arm.test, [*arm.body, end], []), arm))
        start = hook("Loop", _load(_FRAME), ast.Constant(None), thunk(_tuple(names)), uses)
        arms = self.block([*body, *chain[-1].orelse])
        return _at(chain[0].test, [_assign(name, start), *arms, ast.Expr(method(name, "close"))])

    def visit__EndOfArm(self, node: _EndOfArm) -> ast.stmt:
        return ast.Expr(method(node.chain, "break_"))

    def visit_For(self, node: ast.For | ast.While) -> list[ast.stmt]:
        head = node.target if isinstance(node, ast.For) else node.test
        place = node.iter if isinstance(node, ast.For) else node.test
        names, uses = self.variables([head, *node.body, *node.orelse])
        name = self.fresh()
        self.scope.loops.append(name)
        source: ast.expr = _load(name)
        if isinstance(node, ast.For):
            exits = any(map(scopes.may_exit, node.body))
            iterable, target, body = self.visit(node.iter), self.visit(head), self.block(node.body)
            iterable = iterable if exits else hook("looped_to_the_end", iterable)
        else:
            iterable, target = ast.Constant(None), ast.Name(self.fresh(), ast.Store())
            source = method(name, "forever")
            body = [ast.If(method(name, "test", self.test(head)), self.block(node.body), [])]
        self.scope.loops.pop()
        statements = [
            _assign(name, hook("Loop", _load(_FRAME), iterable, thunk(_tuple(names)), uses)),
            ast.For(target, source, [*body, ast.Expr(method(name, "end_body"))], []),
            *_if_alive(self.block(node.orelse)),
            ast.Expr(method(name, "close")),
        ]
        return _at(place, statements)

    visit_While = visit_For

    def visit_Break(self, node: ast.Break | ast.Continue) -> ast.stmt:
        how = "break_" if isinstance(node, ast.Break) else "continue_"
        return ast.Expr(method(self.scope.loops[-1], how))

    visit_Continue = visit_Break

    def visit_Return(self, node: ast.Return) -> ast.stmt:
        return ast.Expr(method(_FRAME, "return_", self.visit(node.value or ast.Constant(None))))

    def visit_Yield(self, node: ast.Yield) -> ast.expr:
        value = method(_FRAME, "yielding", self.visit(node.value or ast.Constant(None)))
        return placed(method(_FRAME, "resumed", ast.Yield(value)), node)

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.expr:
        problem = "`yield from` gives no value in a kernel. Make it a statement of its own"
        return placed(hook("refuse", ast.Constant(problem)), node)

    def visit_Expr(self, node: ast.Expr) -> ast.AST | list[ast.stmt]:
        if isinstance(node.value, ast.YieldFrom):
            item = self.fresh()
            each = placed(ast.Expr(ast.Yield(_load(item))), node)
            loop = ast.For(ast.Name(item, ast.Store()), node.value.value, [each], [])
            return self.visit_For(placed(loop, node))
        unused = isinstance(node.value, ast.BoolOp | ast.IfExp)  # so its arms need not merge
        return ast.Expr(self.test(node.value) if unused else self.visit(node.value))

    def visit_Assert(self, node: ast.Assert) -> ast.stmt:
        message = self.visit(node.msg) if node.msg else ast.Constant(ast.unparse(node.test))
        return ast.Expr(hook("assert_", self.test(node.test), thunk(message)))

    def visit_AugAssign(self, node: ast.AugAssign) -> list[ast.stmt]:
        if isinstance(node.target, ast.Name):
            current = self.visit(placed(_load(node.target.id), node.target))
            node.value = self.visit(node.value)
            if guarded := self.guarded(node.op, current, node.value, "i"):
                return [ast.Assign([node.target], guarded)]
            return [ast.Expr(hook("updated", current)), node]
        self.generic_visit(node)
        return [node]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.stmt:
        if not node.value:
            return ast.Pass()
        value = hook("annotated", self.visit(node.value), thunk(node.annotation))
        return ast.Assign([self.visit(node.target)], value)

    def visit_Delete(self, node: ast.Delete) -> list[ast.stmt]:
        return [
            _assign(target.id, _attribute(HOOKS, "UNSET"))
            if isinstance(target, ast.Name) and target.id in self.scope.variables
            else ast.Delete([self.visit(target)])
            for target in node.targets
        ]

    def visit_Match(self, node: ast.Match) -> ast.stmt:
        node.subject = placed(hook("subject", self.visit(node.subject)), node.subject)
        for case in node.cases:
            case.guard = case.guard and self.visit(case.guard)
            case.body = self.block(case.body)
        return node

    def visit_Try(self, node: ast.Try | ast.With) -> list[ast.stmt]:
        mark, keyword = self.fresh(), "try" if isinstance(node, ast.Try) else "with"
        node.body = self.block(node.body)
        if isinstance(node, ast.Try):
            if any(map(scopes.may_exit, node.finalbody)):
                problem = "`finally` cannot hold exits or `while` in a kernel. Move them after it"
                return [ast.Expr(hook("refuse", ast.Constant(problem)))]
            for handler in node.handlers:
                handler.body = self.block(handler.body)
            # `finally` stays plain Python.
            node.orelse = _at(node, _if_alive(self.block(node.orelse)))
        else:
            node.items = [self.visit(item) for item in node.items]
        leave = method(_FRAME, "leave_block", ast.Constant(keyword), _load(mark))
        steps = [_assign(mark, method(_FRAME, "mark")), node, ast.Expr(leave)]
        return _at(_keyword(node, keyword), steps)

    visit_With = visit_Try


def rewritten(tree: Definition, original: CodeType) -> CodeType:
    """The function's new code. Its free variables are the original's, and `HOOKS`."""
    return compiled(_Rewriter().visit(as_function(tree)), original, HOOKS)
