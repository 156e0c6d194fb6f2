"""Threads that all start at once. `make platform-check` runs this without a GIL too."""

import ast
import subprocess
import sys
from functools import cache
from pathlib import Path

import rooftile

PACKAGE = Path(rooftile.__file__).parent
FILES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def test_threads_that_share_functions_from_a_cold_start_get_right_results(empty_store):
    command = [sys.executable, "-m", "tests.runtime.crowd", "4", "25"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def packages_of(module):
    return [module[:at] for at, letter in enumerate(module) if letter == "."]


def _imports(body, in_function=False):
    for node in body:
        if isinstance(node, ast.ImportFrom) and node.module in FILES:
            yield node, in_function
        elif isinstance(node, ast.If) and getattr(node.test, "id", "") == "TYPE_CHECKING":
            yield from _imports(node.orelse, in_function)
        elif isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
            inner = in_function or isinstance(node, ast.FunctionDef)
            yield from _imports(ast.iter_child_nodes(node), inner)


@cache
def imports_of(module):
    """Each `from rooftile... import` that runs, and whether it waits for a function's call."""
    return list(_imports(ast.parse(FILES[module].read_text(encoding="utf-8")).body))


def named_by(statement):
    parts = (f"{statement.module}.{alias.name}" for alias in statement.names)
    return [
        name for name in (*packages_of(statement.module), statement.module, *parts) if name in FILES
    ]


def loaded_by(statement, found):
    """Adds to `found` every module that is loaded once this statement has run."""
    for module in named_by(statement):
        if module not in found:
            found.add(module)
            for inner, in_function in imports_of(module):
                if not in_function:
                    loaded_by(inner, found)
    return found


@cache
def loaded_with(module):
    """Once its own packages have loaded."""
    return loaded_by(ast.ImportFrom(module, []), set(packages_of(module)))


def test_no_import_locks_a_module_before_a_package_that_needs_it():
    """Write `from package import module` instead. `_lazy.import_part` says why."""
    hazards = []
    for module in FILES:
        loaded = {module, *packages_of(module)}
        for statement, in_function in imports_of(module):
            for package in set(packages_of(statement.module)) - loaded:
                if statement.module in loaded_with(package):
                    hazards.append(f"{module}: {ast.unparse(statement)}")
            if not in_function:
                loaded.update(*map(loaded_with, named_by(statement)))
    assert not hazards, "\n".join(hazards)
