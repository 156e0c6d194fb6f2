"""What leaves the process: a store that is shipped, and a tuned function that is sent."""

import importlib
import pickle
import subprocess
import sys
from dataclasses import dataclass
from enum import Enum
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.store import upkeep as store_upkeep
from rooftile.tune.keys.definition import Definition
from tests.tune.simulation import scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]
SECRET = "made-up-" + "secret"


@dataclass(frozen=True)
class Account:
    token: str


@rt.kernel
def tagged(x, tag: rt.Const):
    x[rt.position()] = len(tag)


@rt.autotune(TWO)
def double(x, *, n):
    return 2 * x


def test_no_text_of_the_callers_is_stored(empty_store):
    def capturing(password):
        @rt.autotune(lambda held: [{"way": w} for w in (0, SECRET, 1, 2)], key=lambda held: held[0])
        def readable_name(x, held, constant: rt.Const, *, way):
            if way == SECRET:
                raise rt.InvalidConfig(f"{password} is refused")
            if way == 1:
                raise KeyError(password)
            tagged.over(len(x))(x, password)
            return password + "!" * way

        return readable_name

    held = [
        SECRET,
        {SECRET: np.ones(2)},
        Account(f"x: f32[{SECRET}]"),
        partial(print, SECRET),
        lambda: SECRET,
        frozenset([SECRET]),
        Enum("Kind", {"A": SECRET}).A,
    ]
    record = capturing(SECRET).explain(np.zeros(4, "f4"), held, (SECRET.encode(), Path(SECRET)))
    assert [each.fate for each in record.candidates] == ["winner", "invalid", "failed", "wrong"]
    assert all(SECRET in each.reason for each in record.candidates[1:])
    stored = b"".join(path.read_bytes() for path in empty_store.iterdir())
    assert SECRET.encode() not in stored
    (entry,) = store_upkeep.entries(["tuning"])
    assert "readable_name" in entry.label and entry.device == rt.device()._identity


def test_a_named_result_outlasts_new_names_for_the_function_and_its_parameters():
    tune, spend = scripted(TWO, name="mine.scale")
    tune(lambda x, *, n: spend(2 - n))(np.ones(4))

    @rt.autotune([{"way": 0}, {"way": 1}], name="mine.scale")
    def renamed(values, *, way):
        return way

    with rt.settings(tune_effort="frozen"):
        assert renamed(np.ones(4)) == 1


@pytest.mark.parametrize("configs", [list, lambda configs: lambda x: configs])
def test_a_frozen_winner_whose_config_is_gone_gives_way_to_the_first_choice(configs):
    tune, spend = scripted(configs(TWO), name="mine.scale")
    tune(lambda x, *, n: spend(2 - n))(np.ones(4))
    today = rt.autotune(configs([{"n": 5}, {"n": 0}]), name="mine.scale")(lambda x, *, n: n)
    with rt.settings(tune_effort="frozen"):
        assert today(np.ones(4)) == 5
        with pytest.raises(rt.TuneError, match="frozen"):
            today(np.ones(400))


def is_tuned(f):
    return "_rt_dispatcher" in getattr(f, "__globals__", ())


def test_every_tuned_function_of_the_library_has_an_id_of_its_own():
    package, ids = Path(rt.__file__).parent, []
    for path in (*(package / "ops").rglob("*.py"), *(package / "torch").rglob("*.py")):
        if "autotune(" in path.read_text():
            name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
            name = name.removesuffix(".__init__")
            if name.startswith("rooftile.torch"):
                pytest.importorskip("torch")
            members = vars(importlib.import_module(name)).values()
            for tuned in (m for m in members if is_tuned(m) and m.__module__ == name):
                definition: Definition = tuned.__globals__["_rt_dispatcher"].definition
                ids.append(definition.id)
    assert None not in ids and len(set(ids)) == len(ids) >= 16


def test_pickle_sends_a_tuned_function_by_reference():
    double(np.ones(3))
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(pickle.dumps(double.explain)) is double.explain


def test_cloudpickle_sends_one_by_value_and_it_finds_its_results():
    cloudpickle = pytest.importorskip("cloudpickle")

    @rt.kernel
    def fill(out, value):
        out[rt.position()] = value

    @rt.autotune(TWO, key=lambda out: len(out), clock=lambda: 0.0)
    def tuned(out, value=3.0, *, n):
        fill.over(len(out))(out, value)
        return out

    assert tunes(tuned, np.zeros(4))
    program = """
import pickle, sys, numpy as np, rooftile as rt
tuned = pickle.load(sys.stdin.buffer)
with rt.settings(tune_effort="frozen"):
    print(tuned(np.zeros(4)), tuned(np.zeros(4), 1.0), tuned(np.zeros(2), n=1))
print(tuned.explain(np.zeros(9)).function)"""
    command, sent = [sys.executable, "-c", program], cloudpickle.dumps(tuned)
    done = subprocess.run(command, input=sent, capture_output=True)
    assert done.stdout == b"[3. 3. 3. 3.] [1. 1. 1. 1.] [3. 3.]\ntuned\n", done.stderr.decode()


_RELOADING = """
import os, pathlib, sys
from IPython.core.interactiveshell import InteractiveShell

def edit(value, extra):
    file = pathlib.Path("edited.py")
    file.write_text(f'''import rooftile as rt
@rt.autotune([dict(n={value})])
def tuned(x, {extra}*, n):
    return x + n + {100 * value}
''')
    os.utime(file, (2e9 + 10 * value,) * 2)

def cell(code):
    InteractiveShell.instance().run_cell(code).raise_error()

edit(1, "")
cell("%load_ext autoreload\\n%autoreload 2\\nfrom edited import tuned\\nheld = [tuned]")
for value, extra in (1, ""), (2, ""), (3, "y=0, "):
    edit(value, extra)
    cell(f"assert tuned(0) == held[0](0) == held[0](0, n={value}) == {101 * value}")
"""


def test_autoreload_reaches_a_tuned_function(tmp_path):
    pytest.importorskip("IPython")
    command = [sys.executable, "-B", "-c", _RELOADING]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
