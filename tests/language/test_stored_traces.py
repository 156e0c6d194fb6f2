"""A second process loads a kernel's trace from the store, unless anything that it read differs."""

import contextlib
import importlib.util
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from rooftile import _lazy, ops
from rooftile.runtime.observe import counters
from rooftile.runtime.store import sources

HEAD = """
import collections, dataclasses, enum, functools, math, os, types, typing
import numpy as np
import rooftile as rt
"""
KERNEL = """
@rt.kernel
def apply(x, out):
    out[rt.position()] = f(x[rt.position()])
"""


@pytest.fixture
def load(tmp_path, empty_store):
    """Imports a text as a new process would: it shares no object with an earlier import."""

    def load(text, name="program"):
        path = tmp_path / f"{name}_{len(list(tmp_path.glob('*.py')))}.py"
        path.write_text(HEAD + textwrap.dedent(text))
        os.utime(path, (1e9, 1e9))  # a file that is newer than the process may have been edited
        spec = importlib.util.spec_from_file_location(path.stem, path)
        module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
        loaded.append(path.stem)
        spec.loader.exec_module(module)
        return module

    loaded = []
    with rt.settings(cache_dir=str(empty_store)):
        yield load
    for name in loaded:
        del sys.modules[name]


def traces(module):
    """Whether the launch traced. Its result must be that of plain Python."""
    x, out, before = np.arange(1.0, 4.0), np.zeros(3), counters["traced"]
    module.apply.over(3)(x, out)
    traced = counters["traced"] > before
    np.testing.assert_allclose(out, [module.f(v) for v in x.tolist()], rtol=1e-12)
    return traced


# Each defines `f`, which depends on N. N is set outside the text, wherever the text can read it.
READS = {
    "global": "def f(v): return v * N",
    "helper": "def g(v): return v * N\ndef f(v): return g(v) + 1",
    "decorated": "@rt.function\ndef f(v): return v * N if v > 1 else -v",
    "closure": "def make(n): return lambda v: v * n\nf = make(N)",
    "default": "def f(v, n=N): return v * n",
    "keyword": "def f(v, *, n=N): return v * n",
    "attribute": "def f(v): return v * f.n\nf.n = N",
    "partial": "def g(n, v): return v * n\nf = functools.partial(g, N)",
    "list": "T = [1, [N]]\ndef f(v): return v * T[1][0]",
    "order": "T = dict.fromkeys([N, 5 - N])\ndef f(v): return v * next(iter(T))",
    "zero": "Z = 0.0 if N == 2 else -0.0\ndef f(v): return v * math.copysign(1, Z)",
    "identity": "A = []\nB = A if N == 2 else []\ndef f(v): return v if A is B else -v",
    "sentinel": "@dataclasses.dataclass(frozen=True, eq=False)\nclass M: pass\nA, B = M(), M()\n"
    "MODE = A if N == 2 else B\ndef f(v): return v if MODE == A else -v",
    "one tuple": "A = (1, [])[:1]\nB = A if N == 2 else (*A,)\n"
    "def f(v): return v if A is B else -v",
    "old defaults": "P = collections.namedtuple('P', 'n')\nP.__new__.__defaults__ = (N,)\n"
    "def f(v): return v * P().n",
    "view": "T = np.array([1.0, N])[:1]\ndef g(): return T.base[1]\ndef f(v): return v * g()",
    "member": "class E(enum.Enum): A = 1\nE.A._n_ = N\ndef f(v): return v * E.A._n_",
    "flag": "class E(enum.Flag): A = 1; B = 2\nX = E(N)\ndef f(v): return v * X.value",
    "array": "T = np.array([1.0, N])\ndef f(v): return v * T[1]",
    "function": "g = math.sin if N == 2 else math.cos\ndef f(v): return v * g(1.0)",
    "ufunc": "g = np.sin if N == 2 else np.cos\ndef f(v): return g(v)",
    "shadow": "if N == 3: abs = lambda v: -v\ndef f(v): return abs(v)",
    "module": "m = types.ModuleType('m')\nm.n = N\ndef f(v): return v * m.n",
    "namespace": "s = types.SimpleNamespace(n=N)\ndef f(v): return v * s.n",
    "class": "class A: n = N\nclass B(A): pass\ndef f(v): return v * B.n",
    "object": "class A:\n def __call__(self, v): return v * self.n\nf = A()\nf.n = N",
    "slots": "class A: __slots__ = ('n',)\na = A()\na.n = N\ndef f(v): return v * a.n",
    "method": "class A:\n def g(self, v): return v * N\nf = A().g",
    "property": "class A:\n n = property(lambda _: N)\na = A()\ndef f(v): return v * a.n",
    "enum": "class E(enum.Enum): A = N\ndef f(v): return v * E.A.value",
    "int enum": "class E(enum.IntEnum): A = N\ndef f(v): return v * int(E.A)",
    "tuple": "class T(typing.NamedTuple):\n n: int = N\ndef f(v): return v * T().n",
    "dataclass": "@dataclasses.dataclass\nclass D:\n n: int = dataclasses.field("
    "default_factory=lambda: N)\ndef f(v): return v * D().n",
    "struct": "@rt.struct\nclass S:\n n: float = N\n def g(self, v): return v * self.n\n"
    "def f(v): return S().g(v)",
}
# What can't be written down is traced by each process.
HIDDEN = {
    "environment": "os.environ['FACTOR'] = str(N)\ndef f(v): return v * int(os.environ['FACTOR'])",
    "cache": "g = functools.cache(lambda: N)\ndef f(v): return v * g()",
    "getattr": "m = types.ModuleType('m')\nm.n = N\ndef f(v): return v * getattr(m, 'n')",
    "lazy": "m = types.ModuleType('m')\nm.__getattr__ = {'n': N}.get\ndef f(v): return v * m.n",
    "globals": "def g(): pass\ndef f(v): return v * g.__globals__['N']",
    "subclass": "class F(float): pass\nK = F(N)\ndef f(v): return v * float(K)",
    "log": "LOG = []\ndef f(v):\n LOG.append(1)\n return v * N",
}


@pytest.mark.parametrize("name", [*READS, *HIDDEN])
def test_a_trace_is_loaded_only_if_all_that_it_read_is_the_same(name, load, monkeypatch):
    monkeypatch.setenv("FACTOR", "")
    text = (READS | HIDDEN)[name] + KERNEL
    assert traces(load(f"N = 2\n{text}"))
    assert traces(load(f"N = 2\n{text}", "another_name")) == (name in HIDDEN)
    assert traces(load(f"N = 3\n{text}"))


def test_a_method_that_is_put_into_our_class_is_not_taken_for_ours(load, monkeypatch):
    for n in (2, 3):
        module = load(
            f"N = {n}\ndef m(self): return N\n@rt.kernel\ndef k(out): out[0] = out.mine()"
        )
        monkeypatch.setattr(rt.Tensor, "mine", module.m, raising=False)
        module.k.over(1)(out := np.zeros(1))
        assert out[0] == n


def test_a_loaded_kernel_still_notices_a_change(load):
    text = "T = [2]\ndef g(v): return v * T[0]\ndef f(v): return g(v)" + KERNEL
    traces(load(text))
    module = load(text)
    assert not traces(module)
    module.T[0] = 5
    assert traces(module)
    module.g = abs
    assert traces(module)


@pytest.mark.parametrize(
    "text",
    [
        "@rt.kernel\ndef k(out):\n x: rt.{} = 0.1\n out[0] = x",
        "T = rt.{}\n@rt.kernel\ndef k(out):\n x: T = 0.1\n out[0] = x",
        "T = rt.{}\n@rt.kernel\ndef k(out):\n x: 'T' = 0.1\n out[0] = x",
        "T = rt.{}\n@rt.kernel\ndef k(out):\n @rt.function\n def g(x: 'T'): return x\n"
        " out[0] = g(0.1)",
        "@rt.function\ndef g(x: rt.{}): return x\n@rt.kernel\ndef k(out): out[0] = g(0.1)",
        "@rt.struct\nclass S:\n x: rt.{}\n@rt.kernel\ndef k(out): out[0] = S(0.1).x",
    ],
)
def test_annotations_count_though_no_bytecode_has_them(text, load):
    for dtype in (rt.f32, rt.f64, rt.f32):
        load(text.format(dtype)).k.over(1)(out := np.zeros(1))
        assert out[0] == float(dtype(0.1))


def test_an_epilogue_counts_by_what_it_does_and_not_by_its_module(load):
    a = np.arange(16, dtype=np.float32).reshape(4, 4)
    for n, name, new in [(2, "script", True), (2, "imported", False), (3, "script", True)]:
        f, before = load(f"N = {n}\ndef f(v): return v * N", name).f, counters["traced"]
        with rt.settings(tune_effort="off"):
            np.testing.assert_array_equal(ops.matmul(a, a, epilogue=f), n * a @ a)
        assert (counters["traced"] > before) == new


FAILING = """
def pick(x, i):
    return x[i + 1]

@rt.kernel
def tally(x, bins, note: rt.Const):
    assert x[0] >= 0, f"{note} {x[0]}"
    bins[pick(x, rt.position())] += 1
"""


def test_loaded_code_fails_counts_and_shares_as_traced_code_does(load, empty_store):
    def outcomes(module):
        x, bins, errors = np.arange(4000) % 2, np.zeros(2, np.int64), []
        with rt.profile() as profile:
            module.tally.over(3999)(x, bins, "a private note")
        for given in (x, x - 1):
            with pytest.raises(rt.KernelError) as caught:
                module.tally.over(4000)(given, np.zeros(2, np.int64), "a private note")
            assert module.__file__ in str(caught.value)
            errors.append(str(caught.value).replace(module.__file__, ""))
        return bins.tolist(), errors, [(each.name, each._call.work) for each in profile.launches]

    first, before = outcomes(load(FAILING)), counters.copy()
    assert outcomes(load(FAILING)) == first
    assert counters["traced"] == before["traced"] and counters["compiled"] == before["compiled"]
    assert first[0] == [1999, 2000] and "return x[i + 1]\n           ^^^^^^^^" in first[1][0]
    assert b"private" not in (empty_store / "store.sqlite").read_bytes()


@pytest.mark.filterwarnings("error")
def test_a_read_only_store_gives_its_traces_and_misses_in_silence(load, empty_store):
    text = "def f(v): return 11 * v" + KERNEL
    assert traces(load(text))
    (empty_store / "store.sqlite").chmod(0o444)
    assert not traces(load(text))
    assert traces(load(f"# the same code, a line further down\n{text}"))


def test_a_damaged_trace_is_made_again(load, empty_store):
    text = "def f(v): return 13 * v" + KERNEL
    assert traces(load(text))
    with contextlib.closing(sqlite3.connect(empty_store / "store.sqlite")) as db, db:
        db.execute("UPDATE entries SET value = substr(value, 2)")
    with pytest.warns(RuntimeWarning, match="damaged entry"):
        assert traces(load(text))
    assert not traces(load(text))


OPS = """
import sys, numpy as np
from rooftile import ops
from rooftile.runtime.observe import counters
x = np.arange(12, dtype=np.float32).reshape(3, 4)
print(ops.sum(x, axis=1).tolist(), counters["traced"], counters["compiled"] > 0)
"""


def test_a_second_process_traces_no_op_unless_the_library_was_edited(tmp_path, empty_store):
    copy = tmp_path / "moved" / "rooftile"
    shutil.copytree(Path(rt.__file__).parent, copy)

    def run(package):
        own = {"PYTHONPATH": str(package.parent), "ROOFTILE_TUNE_EFFORT": "off"}
        command = [sys.executable, "-c", OPS]
        return subprocess.check_output(command, env=os.environ | own, text=True).strip()

    assert run(Path(rt.__file__).parent) == "[6.0, 22.0, 38.0] 1 True"
    assert run(copy) == "[6.0, 22.0, 38.0] 0 False"
    with open(copy / "tile" / "__init__.py", "a") as file:
        file.write("# an edit\n")
    assert run(copy) == "[6.0, 22.0, 38.0] 1 False"
    with open(copy / "backends" / "__init__.py", "a") as file:
        file.write("# an edit\n")
    assert run(copy) == "[6.0, 22.0, 38.0] 1 True"


EVERY_OP = """
import numpy as np
from rooftile.language.launch import binding, stored
from tests.tune.op_calls import op_calls, variants

def look(self, small):  # in place of tracing and launching, which would take half a minute
    binding._trace = lambda request: print(request.source.function.__name__, bool(
        stored._inventory(request)))
    self.trace(self.device().properties, small, stored=False)

binding.BoundLaunch.run = lambda self: look(self, True)
for call in (op_calls(np.asarray, 256) | variants()).values():
    call()
"""


def test_every_op_has_an_inventory(empty_store):
    own = {"ROOFTILE_TUNE_EFFORT": "off"}
    command, root = [sys.executable, "-c", EVERY_OP], Path(__file__).parents[2]
    lines = subprocess.check_output(command, env=os.environ | own, text=True, cwd=root).splitlines()
    assert len(set(lines)) > 10 and [line for line in lines if not line.endswith("True")] == []


def test_a_process_whose_library_is_edited_stores_nothing(load, monkeypatch):
    monkeypatch.setattr(sources, "_unedited", {})
    monkeypatch.setattr(_lazy, "IMPORTED_AT", 0.0)
    monkeypatch.setattr(sources, "digest", lambda _: b"as it was at the start")
    for _ in range(2):
        assert traces(load("def f(v): return 7 * v" + KERNEL))


def test_numpys_print_options_count(load):
    text = "TABLE = np.array([1 / 3])\ndef f(v):\n    return v * len(str(TABLE))\n" + KERNEL
    assert traces(load(text))
    with np.printoptions(precision=2):
        assert traces(load(text))
