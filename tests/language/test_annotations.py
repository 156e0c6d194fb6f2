"""An annotation or an option is applied or refused."""

import itertools
import sys
import weakref

import numpy as np
import pytest

import rooftile as rt
from rooftile.tile import Levels, Partitioning, Space
from tests.language.running import imported

TENTH = float(np.float32(0.1))
HEAD = """\
import typing, numpy as np, numpy.typing as npt, rooftile as rt
from typing import *
Alias, Hidden = rt.f32, rt.f64
class Named(NamedTuple):
    a: rt.f32
"""
FUTURE = "from __future__ import annotations\n"
serial = itertools.count()


@pytest.fixture(autouse=True)
def simulated():
    with rt.settings(device="sim"):
        yield


@pytest.fixture(params=["", FUTURE], ids=["evaluated", "postponed"])
def load(request, tmp_path, monkeypatch):
    def load(text):
        module = imported(tmp_path / f"typed{next(serial)}.py", request.param + HEAD + text)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        return module

    return load


def put(kernel, value):
    kernel.over(1)(value, out := np.zeros(()))
    return out.item()


def kernel_text(annotation, read="v"):
    return f"@rt.kernel\ndef k(v: {annotation}, out):\n    out[()] = {read}\n"


@pytest.mark.parametrize(
    "annotation",
    [
        *("Alias", "'rt.f32'", "np.float32", "np.dtype('f4')", "Optional[np.float32]"),
        *("'rt.f32 | None'", "Annotated[np.float32, 'unit']", "rt.Const[np.float32]"),
        *("Union[rt.Tensor, np.float32]", "NewType('Length', np.float32)", "'Later'"),
        "Annotated[float, rt.f32]",
    ],
)
def test_a_dtype_is_applied_however_it_is_written(load, annotation):
    assert put(load(kernel_text(annotation) + "Later = rt.f32\n").k, 0.1) == TENTH


def test_torchs_dtypes_are_applied(load):
    pytest.importorskip("torch")
    assert put(load("import torch\n" + kernel_text("torch.float32")).k, 0.1) == TENTH


@pytest.mark.parametrize("annotation", ["float", "np.floating", "np.float32 | float", "'a remark'"])
def test_a_hint_leaves_a_python_number_as_it_is(load, annotation):
    assert put(load(kernel_text(annotation)).k, 0.1) == 0.1


def test_the_parts_of_an_argument_are_typed(load):
    for annotation in ("tuple[int, np.float32]", "tuple[np.float32, ...]"):
        assert put(load(kernel_text(annotation, "v[1]")).k, (1, 0.1)) == TENTH
    module = load(kernel_text("Named", "v.a"))
    assert put(module.k, module.Named(0.1)) == TENTH
    assert put(load(kernel_text("Optional[np.float32]", "v is None")).k, None) == 1


def test_a_factorys_variables_are_seen(load):
    module = load("""
def make(Hidden, Size):
    @rt.struct
    class Base:
        a: Hidden
    @rt.struct
    class Derived(Base):
        n: Size = 2
    def middle():
        @rt.kernel
        def plain(v: Hidden, out):
            out[()] = v
        return plain
    @rt.kernel
    def field(v, out):
        out[()] = v.a * len([0] * v.n)
    @rt.kernel
    def made(v, out):
        out[()] = Derived(v).a
    return middle(), field, made, Derived
""")
    plain, field, made, derived = module.make(rt.f32, rt.Const[int])
    assert put(plain, 0.1) == put(field, derived(0.1)) / 2 == put(made, 0.1) == TENTH


def test_a_variable_that_is_gone_is_not_mistaken_for_a_global(tmp_path):
    text = "def make(Hidden):\n    def k(v: Hidden, out):\n        out[()] = v\n    return k\n"
    module = imported(tmp_path / "gone.py", FUTURE + HEAD + text)
    with pytest.raises(rt.CompileError, match="Hidden is not defined"):
        put(rt.kernel(module.make(rt.f32)), 0.1)


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        ("np.datetime64", 1.0, "no type datetime64"),
        ("'Unknown'", 1.0, "drop the annotation"),
        ("np.float32 | np.float16", 1.0, "typed number"),
        ("'rt.Tensor[rt.f32]'", np.ones(()), "Write rt.Tensor"),
        ("npt.NDArray[np.float32]", np.ones(()), "annotated as f32"),
        ("tuple[np.float32, int]", (1.0,), "lists 2"),
    ],
)
def test_an_annotation_that_cannot_hold_is_refused(load, annotation, value, text):
    with pytest.raises(rt.Error, match=text):
        put(load(kernel_text(annotation, "1")).k, value)


def test_a_name_that_only_a_type_checker_knows_suits_an_array(load):
    assert put(load(kernel_text("'Unknown'", "v[0]")).k, np.ones(1)) == 1


def test_an_option_that_cannot_hold_is_refused():
    with pytest.raises(rt.CompileError, match="checked must be True or False"):
        rt.kernel(checked="no")
    kernel = rt.kernel(plane_dim=1)(lambda p: None)
    levels = Levels.leaf(m=1).launch_units("m", plane_dim=32, planes=1)
    with pytest.raises(rt.LaunchError, match="Make them agree"):
        kernel[Partitioning(Space(m=8), levels)]()


@pytest.mark.parametrize(
    "body",
    [
        "def f(v: Alias):\n    return v",
        "def f(w, v: 'Later' = 0.1):\n    return v",
        "def f(v) -> np.float32:\n    return v",
        "def f(v):\n    w: Alias = v\n    return w",
    ],
)
def test_a_helpers_dtype_types_a_python_number_and_refuses_another_type(load, body):
    module = load(f"@rt.function\n{body}\nLater = rt.f32\n" + kernel_text("Any", "f(v)"))
    assert put(module.k, 0.1) == put(module.k, np.float32(0.1)) == TENTH
    assert module.f(0.1) == 0.1
    if "Later" not in body:
        with pytest.raises(rt.CompileError, match="annotated as f32, but is f64"):
            put(module.k, np.float64(0.1))


def test_a_variables_annotation_is_followed_when_it_changes(load):
    module = load("@rt.kernel\ndef k(v, out):\n    w: Alias = v\n    out[()] = w\n")
    assert put(module.k, 0.1) == TENTH
    module.Alias = rt.f64
    assert put(module.k, 0.1) == 0.1


def test_defining_a_kernel_keeps_no_variable_of_the_caller_alive():
    large = np.zeros(3)
    alive = weakref.ref(large)

    @rt.kernel
    def fill(x: "rt.Tensor", v: "rt.f32"):
        x[rt.position()] = v

    del large
    assert alive() is None
