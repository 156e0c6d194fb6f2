"""Rewrites the expressions that Python's operator overloading cannot reach, into `hooks` calls."""

from __future__ import annotations

import ast

from rooftile.language.core.trace import MAX_NESTED_ARMS
from rooftile.language.rewriting import scopes
from rooftile.language.rewriting.trees import placed

HOOKS = "_rt_"

_Collecting = ast.ListComp | ast.SetComp | ast.DictComp
_EXHAUSTING = ("sum", "min", "max", "tuple", "list")
_GUARDED = {ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow"}


def method(owner: str, name: str, *args: ast.expr) -> ast.expr:
    return ast.Call(ast.Attribute(ast.Name(owner, ast.Load()), name, ast.Load()), list(args), [])


def hook(name: str, *args: ast.expr) -> ast.expr:
    return method(HOOKS, name, *args)


def thunk(body: ast.expr) -> ast.expr:
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), body)


def _runs_to_the_end(parts: list[ast.comprehension]) -> None:
    for part in parts:
        assert isinstance(part.iter, ast.Call)
        part.iter.args = [placed(hook("to_the_end", *part.iter.args), part.iter)]


class ExpressionRewriter(ast.NodeTransformer):
    locals: frozenset[str] = frozenset()  # the names of this and the enclosing rewritten scopes

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def expression(self, node: ast.expr) -> ast.expr:
        result: ast.expr = self.visit(node)
        return result

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so its operands may differ in type."""
        if isinstance(node, ast.BoolOp):
            return self.visit_BoolOp(node, as_test=True)
        if isinstance(node, ast.IfExp):
            return self.visit_IfExp(node, as_test=True)
        return placed(hook("truth", self.expression(node)), node)

    def visit_BoolOp(self, node: ast.BoolOp, as_test: bool = False) -> ast.expr:
        deferrable = all(map(scopes.can_defer, node.values[1:]))
        node.values = [self.test(v) if as_test else self.expression(v) for v in node.values]
        if not deferrable:
            return node
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        return placed(hook(name, node.values[0], *map(thunk, node.values[1:])), node)

    def visit_IfExp(self, node: ast.IfExp, as_test: bool = False) -> ast.expr:
        deferrable = scopes.can_defer(node.body) and scopes.can_defer(node.orelse)
        arm = self.test if as_test else self.expression
        chain = [node]
        while isinstance(chain[-1].orelse, ast.IfExp):
            chain.append(chain[-1].orelse)
        if len(chain) > MAX_NESTED_ARMS and scopes.can_defer(node):
            parts = [part for link in chain for part in (self.test(link.test), arm(link.body))]
            parts.append(arm(chain[-1].orelse))
            return placed(hook("choose_among", *map(thunk, parts)), node)
        node.test, node.body, node.orelse = self.test(node.test), arm(node.body), arm(node.orelse)
        if not deferrable:
            return node
        chosen = hook("choose", node.test, thunk(node.body), thunk(node.orelse))
        return placed(chosen, node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return placed(hook("not_", self.test(node.operand)), node)
        return self.generic_visit(node)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        deferrable = all(map(scopes.can_defer, node.comparators[1:]))
        self.generic_visit(node)
        if not deferrable:
            return node
        first, *later = (ast.Constant(type(op).__name__) for op in node.ops)
        pairs = zip(later, map(thunk, node.comparators[1:]), strict=True)
        links = [part for pair in pairs for part in pair]
        return placed(hook("chain", node.left, first, node.comparators[0], *links), node)

    def guarded(
        self, op: ast.operator, x: ast.expr, y: ast.expr, prefix: str = ""
    ) -> ast.expr | None:
        """For an operator that can raise on Python numbers, the call that does not."""
        name = _GUARDED.get(type(op))
        return hook("divide", ast.Constant(prefix + name), x, y) if name else None

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        return placed(self.guarded(node.op, node.left, node.right) or node, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "super":
            return node
        exhausts = isinstance(node.func, ast.Name) and node.func.id in _EXHAUSTING
        self.generic_visit(node)
        if exhausts and node.args and isinstance(node.args[0], ast.GeneratorExp):
            _runs_to_the_end(node.args[0].generators)
        node.func = placed(hook("callee", node.func), node.func)
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not isinstance(node.ctx, ast.Load):
            return node
        name = "read" if node.id in self.locals else "read_outer"
        return placed(hook(name, node, ast.Constant(node.id)), node)

    def visit_Attribute(self, node: ast.Attribute | ast.Subscript) -> ast.AST:
        root = scopes.root_name(node)
        outer = root is not None and root.id not in self.locals
        text = ast.unparse(node) if outer else ""
        self.generic_visit(node)
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            node.value = placed(hook("assignable", node.value), node.value)
        if not isinstance(node.ctx, ast.Load):
            return node
        if isinstance(node, ast.Subscript):
            node.value = placed(hook("indexable", node.value), node.value)
        return placed(hook("read_outer", node, ast.Constant(text)), node) if outer else node

    visit_Subscript = visit_Attribute

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = placed(hook("counted", node.iter), node.iter)
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp | _Collecting) -> ast.AST:
        before = self.locals
        self.locals = before | {*scopes.assigned(part.target for part in node.generators)}
        self.generic_visit(node)
        self.locals = before
        return node

    def visit_ListComp(self, node: _Collecting) -> ast.AST:
        self.visit_GeneratorExp(node)
        _runs_to_the_end(node.generators)
        return node

    visit_SetComp = visit_DictComp = visit_ListComp

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        before = self.locals
        self.locals = before | {*scopes.parameters(node.args)}
        self.generic_visit(node)
        self.locals = before
        return node
