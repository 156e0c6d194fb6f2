"""A line of public_api.txt is never withdrawn. `python -m tests.test_public_api` prints today's."""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import typer

import rooftile as rt
from rooftile import cli

ROOT = Path(__file__).parent.parent
MODULES = ["", ".ops", ".tile", ".tile.primitives", ".torch", ".tune"]


def parameters(thing):
    try:
        given = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return ""
    public = [p.replace(annotation=p.empty) for p in given if not p.name.startswith("_")]
    return str(inspect.Signature(public))


def members(cls):
    names = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for base in cls.__mro__:
        ours = vars(base) if base.__module__.startswith("rooftile") else ()
        names |= {name for name in ours if hasattr(cls, name)}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = inspect.getattr_static(cls, name, None)
        yield name + (parameters(member) if inspect.isfunction(member) else "")


def flags(name, command):
    for parameter in command.params:
        yield f"{name} {' '.join(parameter.opts)}"
    for word, inner in sorted(getattr(command, "commands", {}).items()):
        yield f"{name} {word}"
        yield from flags(f"{name} {word}", inner)


def surface():
    for module in (importlib.import_module(f"rooftile{suffix}") for suffix in MODULES):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing):
                yield path + (parameters(thing) if dataclasses.is_dataclass(thing) else "")
                yield from (f"{path}.{member}" for member in members(thing))
            else:
                yield path + (parameters(thing) if inspect.isfunction(thing) else "")
    yield from flags("$ rooftile", typer.main.get_command(cli.app))


def test_the_public_surface_is_the_pinned_one():
    assert list(surface()) == (ROOT / "tests/public_api.txt").read_text().splitlines()


def test_the_docs_name_every_public_name():
    words = " ".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    for suffix in MODULES:
        names = importlib.import_module(f"rooftile{suffix}").__all__
        assert [name for name in names if name not in words] == []


def test_a_type_checker_sees_every_signature_and_no_misspelt_name(tmp_path, monkeypatch):
    names = [f"rt.{name}" for name in rt.__all__ if name != "Const"]  # which is only an annotation
    names += [f"rt.ops.{name}" for name in rt.ops.__all__]
    lines = ["import rooftile as rt", *[f"reveal_type({name})" for name in names], "rt.ops.matmull"]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    monkeypatch.chdir(ROOT)  # where the linter has left its cache
    monkeypatch.setenv("MYPYPATH", "src")
    # In this process, mypy would leave the recursion limit and the collector's thresholds raised.
    command = [sys.executable, "-m", "mypy", program]
    report = subprocess.run(command, capture_output=True, text=True, timeout=600).stdout
    seen = dict(zip(names, re.findall(r'Revealed type is "(.*)"', report), strict=True))
    assert [name for name, type in seen.items() if re.match(r"Any|def \(\*Any", type)] == []
    assert "out_dtype: " in seen["rt.ops.matmul"]
    assert re.findall(r"error: (.*?\")[; ]", report) == ['Module has no attribute "matmull"']


if __name__ == "__main__":
    print(*surface(), sep="\n")
