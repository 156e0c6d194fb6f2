"""A user's function and its twin: the rewritten function that runs in its place in a trace."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from functools import partial, update_wrapper
from itertools import chain
from types import CellType, CodeType, FunctionType
from typing import Any
from weakref import WeakKeyDictionary, ref

from rooftile.errors import CompileError
from rooftile.language.core.trace import FORWARDER, LANGUAGE_FOLDER, active, tracing
from rooftile.language.rewriting import scopes
from rooftile.language.rewriting.rewrite_expressions import HOOKS
from rooftile.language.rewriting.source import Definition, find_definition, nested_code
from rooftile.language.rewriting.texts import Text, at_definition, lasting

# Every decorated function has these.
OWN_ATTRIBUTES = frozenset(("__wrapped__", "_rooftile_source", "gradient"))
GRADIENT = "_rooftile_gradient"  # where the original keeps its hand-written derivative
# By the original code, and then by its file, which code does not compare.
_rewritten: WeakKeyDictionary[CodeType, dict[str, CodeType]] = WeakKeyDictionary()


def is_rewritten(code: CodeType) -> bool:
    """Whether this is a twin's code, or is defined inside it."""
    return HOOKS in code.co_freevars


class PythonSource:
    """A function, and its text. It follows the function when that is given new code."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self._read = function.__code__, at_definition(function)
        self.around: Callable[..., Any] | None = None  # calls the twin, to apply annotations
        self._made: tuple[tuple[Any, ...], FunctionType] | None = None

    def texts(self) -> list[Text]:
        """Those that were at hand when the function got its code."""
        function = self.function
        if self._read[0] is not function.__code__:
            self._read = function.__code__, at_definition(function)
        return self._read[1]

    def definition(self) -> tuple[Definition, Text] | None:
        return find_definition(self.function.__code__, chain(self.texts(), lasting(self.function)))

    def can_be_rewritten(self) -> bool:
        """Once it has been, the text is no longer needed, and may have been edited."""
        code = self.function.__code__
        return code.co_filename in _rewritten.get(code, ()) or self.definition() is not None

    def twin(self) -> FunctionType:
        function, made = self.function, self._made
        code, closure, defaults = function.__code__, function.__closure__, function.__defaults__
        parts = code, closure, defaults, function.__kwdefaults__
        # A twin is replaced, never changed: without the GIL, that would stop every thread.
        if made is None or not all(map(operator.is_, made[0], parts)):
            if is_rewritten(code):
                return function
            new = self._rewrite(code)
            cells = dict(zip(code.co_freevars, closure or (), strict=True))
            cells[HOOKS] = CellType(active().hooks)
            ordered = tuple(cells[name] for name in new.co_freevars)
            twin = FunctionType(new, function.__globals__, None, defaults, ordered)
            if function.__kwdefaults__ is not None:
                twin.__kwdefaults__ = function.__kwdefaults__
            made = self._made = parts, twin
        return made[1]

    def _rewrite(self, code: CodeType) -> CodeType:
        from rooftile.language.rewriting.rewrite import rewritten

        by_file = _rewritten.setdefault(code, {})
        if code.co_filename not in by_file:
            if (found := self.definition()) is None:
                raise CompileError(
                    f"the source of {code.co_name}, in {code.co_filename}, is missing or has "
                    "changed since Python read it. Define it in a file or a notebook cell, and "
                    "reload a file that you have edited. For generated code, write a file and "
                    "import it"
                )
            tree, text = found
            by_file[code.co_filename] = rewritten(tree, code.replace(co_filename=text.shown_name()))
        return by_file[code.co_filename]

    def __getstate__(self) -> tuple[Any, ...]:
        """The text travels too, since a notebook's cells are not where the function goes.

        So do the globals in its variables' annotations, which its code does not name.
        """
        if (found := self.definition()) is None:
            return self.function, self.around, [], {}
        typed = [node.annotation for node in ast.walk(found[0]) if isinstance(node, ast.AnnAssign)]
        known = self.function.__globals__
        named = {use.id: known[use.id] for use in scopes.uses(typed) if use.id in known}
        return self.function, self.around, [found[1]], named

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.function, self.around, kept, named = state
        for name, value in named.items():
            self.function.__globals__.setdefault(name, value)
        self._read, self._made = (self.function.__code__, kept), None


class _Link:
    """Leads from a decorated function's code to its source.

    The link is weak since the collector does not look inside code. The function keeps the source.
    """

    def __init__(self, source: PythonSource) -> None:
        self.source: Callable[[], Any] = ref(source)

    def version(self) -> Any:
        source = self.source()
        if (trace := tracing.trace) is None:
            return source.function
        trace.note_run(source.function.__code__)
        call = partial(source.around, source.twin()) if source.around else source.twin()
        if trace.differentiating and GRADIENT in vars(source.function):
            return partial(trace.differentiating, source.function, call)
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (self.source(),)


_TEMPLATE = f"def {FORWARDER}(*args, **kwargs): return 'link'.version()(*args, **kwargs)"
# The file's name is ours to Dynamo. But `%autoreload` gives it to the user's edited code as well,
# so it lies outside the folder whose frames errors leave out.
_FORWARDING = next(nested_code(compile(_TEMPLATE, f"{LANGUAGE_FOLDER}.function", "exec")))
_LINK_AT = _FORWARDING.co_consts.index("link")


def decorated(source: PythonSource) -> FunctionType:
    """A function that runs the twin in a trace, and the original elsewhere.

    It has no closure, and the original's globals. So its code can be exchanged for that of any
    other version of the function, decorated or not, which is how `%autoreload` works.
    """
    constants = tuple(_Link(source) if c == "link" else c for c in _FORWARDING.co_consts)
    made = FunctionType(_FORWARDING.replace(co_consts=constants), source.function.__globals__)
    update_wrapper(made, source.function)
    made._rooftile_source = source  # type: ignore[attr-defined]
    return made


def is_decorated(f: Any) -> bool:
    return type(f) is FunctionType and f.__code__.co_name == FORWARDER


def source_behind(f: FunctionType) -> PythonSource:
    source: PythonSource = f.__code__.co_consts[_LINK_AT].source()
    return source
