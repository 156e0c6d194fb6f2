"""`ops` is written as a user would write it: on public names, and its own `_arguments` module."""

import ast
import importlib
from pathlib import Path

import pytest

import rooftile.ops

FOLDER = Path(rooftile.ops.__file__).parent
PUBLIC = ("rooftile", "rooftile.tile", "rooftile.tile.primitives", "rooftile.tune")
# The package's `__init__` holds no op, and only loads the families.
TREES = {
    str(name): ast.parse(path.read_text())
    for path in sorted(FOLDER.rglob("*.py"))
    if (name := path.relative_to(FOLDER)).parts[0] not in ("__init__.py", "_arguments.py")
}
OF_NAMED_TUPLES = {"_replace", "_asdict", "_fields"}


def is_public(module, name=None):
    if not module.startswith("rooftile") or module.startswith("rooftile.ops"):
        return True
    if module not in PUBLIC or name is None:
        return module in PUBLIC
    return f"{module}.{name}" in PUBLIC or name in importlib.import_module(module).__all__


def private_names(tree, own=frozenset()):
    """`own` are the private attributes that `ops` itself defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if not is_public(alias.name))
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if node.level or not is_public(node.module, alias.name):
                    yield f"{node.module}.{alias.name}"
        elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[-1] != "_":
            on_self = isinstance(node.value, ast.Name) and node.value.id == "self"
            if not on_self and node.attr not in own | OF_NAMED_TUPLES:
                yield f".{node.attr}"


def test_ops_use_no_private_name_of_the_compiler():
    classes = [n for tree in TREES.values() for n in ast.walk(tree) if isinstance(n, ast.ClassDef)]
    own = {n.name for cls in classes for n in cls.body if isinstance(n, ast.FunctionDef)}
    found = {name: [*private_names(tree, own)] for name, tree in TREES.items()}
    assert len(found) > 10 and not {name: uses for name, uses in found.items() if uses}


@pytest.mark.parametrize(
    "code",
    [
        "import rooftile.ir.types",
        "from rooftile.language import api",
        "from rooftile import language",
        "from rooftile.tile.kernel.tiles import Tile",
        "from ...ir import types",
        "acc._multiply(a, b)",
    ],
)
def test_the_check_sees_each_way_round_the_public_names(code):
    assert [*private_names(ast.parse(code))]
