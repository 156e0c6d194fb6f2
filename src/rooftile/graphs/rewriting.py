"""Rewrites a function so that all that it takes from outside passes through `hooks.Hooks`.

    y = ops.matmul(x, layer.wq)     y = H.call(H.attribute(H.variable("ops"), "matmul"), x,
                                               H.whole(H.attribute(H.variable("layer"), "wq")))
    self.cache[i] = y               H.places("item", H.attribute(self, "cache"))[i] = y

An expression that is only read on from, as `layer` is here, needs no `whole`. Nested functions are
left as they are: a kernel may be given one, and one that is called is rewritten then.
"""

from __future__ import annotations

import ast
from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

from rooftile.graphs.refusals import refuse
from rooftile.language.rewriting import scopes
from rooftile.language.rewriting.compiling import as_function, class_around, compiled
from rooftile.language.rewriting.trees import walk
from rooftile.language.rewriting.twins import PythonSource

HOOKS = "_rt_graph"
_OPERATORS = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.MatMult: "matmul"},
    **{ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.Pow: "pow"},
    **{ast.LShift: "lshift", ast.RShift: "rshift", ast.BitAnd: "and", ast.BitOr: "or"},
    ast.BitXor: "xor",
}
_UNARY = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}
# By the original code, and then by its file, which code does not compare.
_rewritten: WeakKeyDictionary[CodeType, dict[str, CodeType]] = WeakKeyDictionary()


def _hook(name: str, at: ast.AST, *arguments: Any) -> ast.Call:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    given = [x if isinstance(x, ast.AST) else ast.Constant(x) for x in arguments]
    return ast.copy_location(ast.Call(function, given, []), at)  # type: ignore[arg-type]


class _Rewriter(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef, original: CodeType) -> None:
        body = function.body
        inside = scopes.own_nodes(body)
        shared = scopes.declared(inside, ast.Global) | scopes.declared(inside, ast.Nonlocal)
        caught = [n.name for n in inside if isinstance(n, ast.ExceptHandler)]
        own = {*scopes.parameters(function.args), *scopes.assigned(body), *caught}
        self._class = (class_around(original) or "").lstrip("_")
        self._locals = {
            n for n in own - shared if n and self._mangled(n) not in original.co_freevars
        }

    def _mangled(self, name: str) -> str:
        is_private = self._class and name.startswith("__") and not name.endswith("__")
        return f"_{self._class}{name}" if is_private else name

    def _place(self, node: ast.expr) -> tuple[str, Any, Any] | None:
        """How it is reached, from what, and by which key. None if it is not a place outside."""
        if isinstance(node, ast.Attribute):
            return "attribute", self._base(node.value), self._mangled(node.attr)
        if isinstance(node, ast.Subscript):
            return "item", self._base(node.value), self.visit(node.slice)
        if isinstance(node, ast.Name) and node.id not in self._locals:
            return "variable", None, self._mangled(node.id)
        return None

    def _base(self, node: ast.expr) -> Any:
        if (place := self._place(node)) is None:
            return self.visit(node)
        access, owner, key = place
        return _hook(access, node, *([key] if owner is None else [owner, key]))

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.expr:
        if isinstance(node, ast.Name) and node.id in self._locals:
            return node
        if isinstance(node.ctx, ast.Load):
            return _hook("whole", node, self._base(node))
        access, owner, key = self._place(node) or ("", None, None)
        key = key if isinstance(key, ast.expr) else ast.Constant(key)
        return ast.copy_location(
            ast.Subscript(_hook("places", node, access, owner), key, node.ctx), node
        )

    visit_Attribute = visit_Subscript = visit_Name

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        one = isinstance(node.value, ast.Constant) and repr(node.value.value) == "1"
        if one and isinstance(node.op, ast.Add) and (place := self._place(node.target)):
            return ast.copy_location(ast.Expr(_hook("count", node, *place)), node)
        name, target, value = _OPERATORS[type(node.op)], node.target, self.visit(node.value)
        if isinstance(target, ast.Name) and target.id in self._locals:
            before = ast.copy_location(ast.Name(target.id, ast.Load()), target)
            after = _hook("update", node, name, before, value)
            return ast.copy_location(ast.Assign([target], after), node)
        change = ast.Tuple([ast.Constant(name), value], ast.Load())  # see `hooks._Updated`
        return ast.copy_location(ast.AugAssign(self.visit(target), ast.Add(), change), node)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return _hook("unary", node, _UNARY[type(node.op)], self.visit(node.operand))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        if node.value is None:
            return node
        return ast.copy_location(
            ast.Assign([self.visit(node.target)], self.visit(node.value)), node
        )

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.AST:
        if node.target.id not in self._locals:
            return _hook("refuse", node, "`:=` cannot assign a global or a nonlocal. Use `=`")
        node.value = self.visit(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            return node  # which looks at its caller's frame
        call = _hook("call", node, self._base(node.func), *map(self.visit, node.args))
        call.keywords = list(map(self.visit, node.keywords))
        return call

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        operands = self.visit(node.left), self.visit(node.right)
        return _hook("operate", node, _OPERATORS[type(node.op)], *operands)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        if isinstance(node.ops[0], ast.Eq | ast.NotEq):
            self.generic_visit(node)
            node.left, node.comparators[0] = (
                _hook("compared", x, x) for x in (node.left, node.comparators[0])
            )
            return node
        if len(node.ops) > 1 or not isinstance(
            node.ops[0], ast.Is | ast.IsNot | ast.In | ast.NotIn
        ):
            return self.generic_visit(node)
        if isinstance(node.ops[0], ast.Is | ast.IsNot):
            test = _hook("same", node, self._base(node.left), self._base(node.comparators[0]))
        else:
            test = _hook("within", node, self.visit(node.left), self._base(node.comparators[0]))
        negated = isinstance(node.ops[0], ast.IsNot | ast.NotIn)
        return ast.copy_location(ast.UnaryOp(ast.Not(), test), node) if negated else test

    def _iterated(self, node: ast.expr) -> ast.expr:
        return _hook("iterate", node, self.visit(node))

    def visit_For(self, node: ast.For) -> ast.AST:
        items, node.iter = node.iter, ast.Constant(None)
        self.generic_visit(node)
        node.iter = self._iterated(items)
        return node

    def visit_Starred(self, node: ast.Starred | ast.YieldFrom) -> ast.AST:
        is_target = isinstance(node, ast.Starred) and not isinstance(node.ctx, ast.Load)
        node.value = self.visit(node.value) if is_target else self._iterated(node.value)
        return node

    visit_YieldFrom = visit_Starred

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = _hook("iterate", node.value, node.value)
        return node

    def visit_ListComp(self, node: Any) -> ast.AST:
        before = self._locals
        for part in node.generators:
            part.iter = self._iterated(part.iter)
            self._locals = self._locals | {*scopes.assigned([part.target])}
            part.target, part.ifs = self.visit(part.target), list(map(self.visit, part.ifs))
        for field in ("key", "value") if isinstance(node, ast.DictComp) else ("elt",):
            setattr(node, field, self.visit(getattr(node, field)))
        self._locals = before
        return node  # type: ignore[no-any-return]

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp

    def visit_Lambda(self, node: ast.Lambda | ast.FunctionDef) -> ast.AST:
        given = node.args
        given.defaults = list(map(self.visit, given.defaults))
        given.kw_defaults = [x and self.visit(x) for x in given.kw_defaults]
        if isinstance(node, ast.FunctionDef):
            node.decorator_list = [_hook("caller", x, self._base(x)) for x in node.decorator_list]
        return node

    visit_FunctionDef = visit_Lambda

    def visit_ClassDef(self, node: ast.ClassDef | ast.AsyncFunctionDef) -> ast.AST:
        problem = f"{node.name} cannot be defined in a graph. Define it outside"
        return ast.copy_location(ast.Expr(_hook("refuse", node, problem)), node)

    visit_AsyncFunctionDef = visit_ClassDef

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        node.context_expr = _hook("unread", node.context_expr, node.context_expr, "with")
        return node

    def visit_Match(self, node: ast.Match) -> ast.AST:
        node.subject = _hook("unread", node.subject, self.visit(node.subject), "match")
        for case in node.cases:
            named = [part.value for part in walk(case.pattern) if isinstance(part, ast.MatchValue)]
            for value in named:  # Python reads it for itself, so this is only for the guard
                if isinstance(value, ast.Attribute):
                    node.subject = _hook("first", value, node.subject, self._base(value))
            case.guard = case.guard and self.visit(case.guard)
            case.body = self.statements(case.body)
        return node

    def visit_Import(self, node: ast.Import) -> list[ast.stmt]:
        loads = [ast.Expr(_hook("module", node, alias.name, 0)) for alias in node.names]
        return [*(ast.copy_location(load, node) for load in loads), node]

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for alias in node.names:
            module = _hook("module", node, node.module or "", node.level, alias.name)
            value = _hook("whole", node, _hook("attribute", node, module, alias.name))
            target = ast.copy_location(ast.Name(alias.asname or alias.name, ast.Store()), node)
            made.append(ast.copy_location(ast.Assign([self.visit(target)], value), node))
        return made

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        module: Any = self.generic_visit(ast.Module(body, []))
        return list(module.body)


def rewritten(function: Any) -> CodeType:
    """Its free variables are among those of the original, and `HOOKS`."""
    code = function.__code__
    by_file = _rewritten.setdefault(code, {})
    if code.co_filename not in by_file:
        if (found := PythonSource(function).definition()) is None:
            refuse(
                f"the source of {code.co_name}, in {code.co_filename}, is missing or has changed "
                "since Python read it. Define it in a file or a notebook cell, or call it outside "
                "the graph"
            )
        tree = as_function(found[0])
        tree.body = _Rewriter(tree, code).statements(tree.body)
        shown = code.replace(co_filename=found[1].shown_name())
        by_file[code.co_filename] = compiled(ast.fix_missing_locations(tree), shown, HOOKS)
    return by_file[code.co_filename]
