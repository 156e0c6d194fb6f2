"""Kernels in notebooks, on standard input, and sent to other processes."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rooftile as rt


def python(*arguments, tmp_path, **how):
    own = {"ROOFTILE_DEVICE": "sim", "IPYTHONDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    done = subprocess.run(
        [sys.executable, *arguments], env=os.environ | own, capture_output=True, timeout=300, **how
    )
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
    return done.stdout.decode()


@rt.function
def triple(v):
    return 3 * v


@rt.struct
class Offset:
    by: rt.i32

    def add(self, v):
        return v + self.by


@rt.kernel
def fills(out, function, offset):
    out[rt.position()] = offset.add(function(rt.position()))


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_pickle_sends_names(protocol, monkeypatch):
    def sent(x):
        return pickle.loads(pickle.dumps(x, protocol))

    assert sent(fills) is copy.deepcopy(fills) is fills
    assert sent(triple) is triple
    with rt.settings(device="sim"):
        sent(fills.over(3))(out := np.zeros(3), triple, sent(Offset(1)))
    assert out.tolist() == [1, 4, 7]


def test_a_program_on_standard_input_compiles(tmp_path):
    program = "import rooftile as rt\n@rt.kernel\ndef k(n):\n    print(n + 1)\nk.over(1)(41)\n"
    (tmp_path / "program.py").write_text(program)
    with open(tmp_path / "program.py") as file:
        assert python("-", stdin=file, tmp_path=tmp_path).split() == ["42"]


MODULE = """
import rooftile as rt

def plain(v, by=1):
    return v + {n} * by if v > -1 else 0

@rt.function
def decorated(v):
    return v + {m}

@rt.struct
class Scale:
    by: rt.f32

    def of(self, v):
        return v * self.by + {s}

@rt.kernel
def kernel(out, extra={k}):
    out[0] = plain(out[0]) + decorated(0) + Scale(1).of(0) + extra
"""

NOTEBOOK = r'''
import os, sys, time
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
folder, module = sys.argv[1:]
sys.path.insert(0, folder)

def cell(text):
    shell.run_cell(text, store_history=True).raise_error()

def defines(n):
    return f"""
@rt.kernel
def k(out):
    out[0] = math.floor(out[0]) + {n}
assert result(k) == {n}
"""

shell.run_cell("1 / 0", store_history=True)
cell("""
import math, pickle, numpy as np, rooftile as rt
def result(kernel, *args):
    kernel.over(1)(out := np.zeros(1), *args)
    return out[0]
""")
magics = ["", "%%time", "%%time", "%%timeit -n1 -r1", "%%prun -q", "%%capture\n%%time"]
for n, magic in enumerate(magics):
    cell(f"{magic}{defines(n)}")
cell("%%time\ndef later(v):\n    return 1 if v else 7")
cell("%%time\n@rt.kernel\ndef k(out):\n    out[0] = later(out[0])")
cell("assert result(k) == 7")
cell("%%time\n@rt.kernel\ndef bad(out):\n    out[0] = {}[out[0]]")
error = shell.run_cell("result(bad)").error_in_exec
assert "out[0] = {}[out[0]]" in str(error), error

def edit(step, **numbers):
    with open(path := os.path.join(folder, "edited.py"), "w") as file:
        file.write("# a line more\n" * step + module.format(**numbers))
    os.utime(path, (time.time() + 10 * step,) * 2)

numbers = dict(n=1, m=10, s=100, k=1000)
edit(0, **numbers)
cell("%load_ext autoreload\n%autoreload 2\nfrom edited import *\nimport edited")
cell("""
@rt.kernel
def own(out, scale):
    out[0] = plain(out[0]) + decorated(0) + scale.of(0)
held, scale = kernel.over(1), Scale(1)
""")
for step, name in enumerate(["n", "n", "m", "s", "k", "n", "m", "s", "k"], 1):
    numbers[name] *= 2
    edit(step, **numbers)
    total = sum(numbers.values())
    cell(f"assert result(kernel) == result(edited.kernel) == {total}, '{name}'")
    cell("assert result(own, scale) == plain(0) + decorated(0) + scale.of(0) != 111")
    cell(f"held(out := np.zeros(1)); assert out == {total}")

cell("""
import cloudpickle
@rt.function
def twice(v: rt.f64):
    one: np.float64 = 1
    return 2 * v if v else one

@rt.struct
class Job:
    by: np.float32
    def apply(self, v):
        return twice(v) * self.by

@rt.kernel
def travels(out, job):
    out[0] = job.apply(out[0])
Job.kernel = travels
assert result(travels, Job(3)) == 3
assert cloudpickle.loads(cloudpickle.dumps(edited.kernel)) is edited.kernel
with open(%r, "wb") as file:
    cloudpickle.dump((travels, travels.over(1), Job(0.5)), file)
""" % os.path.join(folder, "sent"))
'''

RECEIVER = """
import pickle, sys, numpy as np
kernel, launcher, job = pickle.load(open(sys.argv[1], "rb"))
launcher(out := np.zeros(1), job)
job.kernel.over(1)(out, job)
kernel.over(1)(out, type(job)(5))
print(out[0])
"""


def test_kernels_work_in_ipython_and_travel_from_it(tmp_path):
    pytest.importorskip("IPython")
    pytest.importorskip("cloudpickle")
    python("-c", NOTEBOOK, tmp_path, MODULE, tmp_path=tmp_path)
    assert python("-c", RECEIVER, tmp_path / "sent", tmp_path=tmp_path).split() == ["5.0"]


@pytest.mark.parametrize("name", ["cpu", "sim:h100"])
def test_a_device_is_sent_by_its_name(name):
    device = rt.device(name)
    assert pickle.loads(pickle.dumps(device)) is copy.deepcopy(device) is device
