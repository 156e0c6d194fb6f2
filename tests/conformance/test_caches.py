"""Caches and processes. tests/runtime/test_store.py damages the store in many more ways."""

import linecache
import os
import shutil
import subprocess
import sys

import pytest

import rooftile as rt
from rooftile.ir import encoding
from rooftile.runtime.observe import counters
from tests.systems import needs_fork

SCRIPT = """
import os
import rooftile as rt
from rooftile.runtime.observe import counters

@rt.kernel
def count(out):
    rt.atomic_add(out, rt.position() % 2, 1)

def total():
    out = rt.zeros(2, rt.i32)
    count.over(200_000)(out)
    return out.numpy().sum()
"""


def python(on, code, **variables):
    """Start `python -c`, with this device as the default."""
    environment = os.environ | {"ROOFTILE_DEVICE": on.name} | variables
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", code], env=environment, text=True, **pipes)


def output(process):
    out, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return out.strip(), errors


def storing(value):
    @rt.kernel
    def stores(out):
        out[()] = value

    return stores


def needs_a_store(on):
    if on.device.simulated:
        pytest.skip("the simulator stores no code")


def test_a_change_two_calls_deep_in_another_file_is_seen(on, tmp_path, monkeypatch):
    (tmp_path / "deep.py").write_text(
        "import rooftile as rt\nSCALE = 2\n"
        "@rt.function\ndef inner(v):\n    return v * SCALE\n"
        "@rt.function\ndef outer(v):\n    return inner(v) + 1\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    deep = __import__("deep")
    del sys.modules["deep"]

    @rt.kernel
    def calls(v, out):
        out[()] = deep.outer(v)

    assert on.result(calls.over(1), 10) == 21
    before = counters.copy()
    assert on.result(calls.over(1), 20) == 41
    assert (counters - before).keys() <= {"recorded"}
    deep.SCALE = 3
    assert on.result(calls.over(1), 10) == 31
    deep.inner = lambda v: -v
    assert on.result(calls.over(1), 10) == -9


def test_kernels_from_one_factory_keep_their_own_values(on):
    kernels = [storing(1), storing(2)]
    assert [on.result(kernel.over(1)) for kernel in kernels * 2] == [1, 2, 1, 2]


def test_a_notebook_cell_may_be_redefined_and_exec_names_a_way(on, monkeypatch):
    names = {"rt": rt}
    for value in (1, 2):
        text, cell = f"@rt.kernel\ndef stores(out):\n    out[()] = {value}\n", "<cell>"
        monkeypatch.setitem(linecache.cache, cell, (len(text), None, text.splitlines(True), cell))
        exec(compile(text, cell, "exec"), names)
        assert on.result(names["stores"].over(1)) == value
    exec(text, names)
    with pytest.raises(rt.CompileError, match="write a file and import it"):
        on.result(names["stores"].over(1))


@pytest.mark.long("wgpu")
def test_processes_share_a_store_that_is_then_truncated_and_deleted(on, empty_store):
    needs_a_store(on)
    for process in [python(on, SCRIPT + "print(total())") for _ in range(8)]:
        assert output(process)[0] == "200000"
    assert output(python(on, SCRIPT + "print(total(), counters['compiled'])"))[0] == "200000 0"
    for file in empty_store.iterdir():
        os.truncate(file, file.stat().st_size // 3)
    assert output(python(on, SCRIPT + "print(total())"))[0] == "200000"
    assert on.result(storing(3).over(1)) == 3
    shutil.rmtree(empty_store)
    assert on.result(storing(4).over(1)) == 4


def test_a_store_that_cannot_be_made_costs_at_most_one_warning(on, tmp_path):
    (tmp_path / "file").touch()
    nowhere = str(tmp_path / "file" / "store")
    out, errors = output(python(on, SCRIPT + "print(total())", ROOFTILE_CACHE_DIR=nowhere))
    assert out == "200000"
    assert errors.count("Warning:") <= 1


@needs_fork
def test_a_forked_child_launches_or_is_told_to_spawn(on):
    child = """
total()
if not os.fork():
    try:
        print(total(), flush=True)
    except rt.Error as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
"""
    out, _ = output(python(on, SCRIPT + child))
    assert out == "200000" if on.device.on_host else "spawn" in out


def test_stored_code_is_loaded_with_no_tracing_and_no_body(on, monkeypatch):
    if on.device.simulated:
        pytest.skip("a simulator has no code")

    def run(count):
        @rt.kernel
        def ramp(step, out):
            out[rt.position()] = step * rt.position()

        return on.result(ramp.over(count), 3, shape=4).tolist()

    assert run(4) == [0, 3, 6, 9]
    before = counters.copy()
    monkeypatch.setattr(encoding, "_decode_body", lambda *_: pytest.fail("the body was decoded"))
    assert run(3) == [0, 3, 6, 0]
    with pytest.raises(rt.KernelError, match=r"(?s)4.*test_caches.py.*out\[rt.position\(\)\] ="):
        run(5)
    assert all(counters[name] == before[name] for name in ("traced", "compiled"))
