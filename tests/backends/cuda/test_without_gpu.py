"""What works, and what is said, on a machine that lacks the driver or the extra."""

import re
import subprocess
import sys

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends import cuda
from rooftile.backends.cuda import toolkit
from rooftile.backends.cuda.architectures import Architecture

pytest.importorskip("cuda.bindings.nvrtc")

without_driver = pytest.mark.skipif(bool(cuda.find_devices()), reason="this machine has a GPU")


@rt.kernel
def double(x):
    x[rt.position()] *= 2


@without_driver
def test_a_missing_driver_is_named_and_leaves_the_cpu_alone():
    with pytest.raises(rt.DeviceError, match=r"no NVIDIA (driver was found: install|GPU is vis)"):
        rt.zeros(3, device="cuda:0")
    x = np.ones(3)
    double.over(3)(x)
    assert x.tolist() == [2, 2, 2]


def test_a_missing_extra_is_named_and_leaves_the_cpu_alone():
    code = """
import sys
sys.modules["cuda.bindings"] = None
import numpy as np, rooftile as rt
from rooftile.backends import cuda

@rt.kernel
def double(x):
    x[rt.position()] *= 2

x = np.ones(3)
for action in (lambda: rt.device("cuda"), lambda: double.over(3).compile(x, target="cuda:sm_80")):
    try:
        action()
    except rt.DeviceError as error:
        print(error)
double.over(3)(x)
print(cuda.find_devices(), x.sum())
"""
    lines = subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    assert [line.endswith("pip install 'rooftile[cuda]'") for line in lines[:-1]] == [True, True]
    assert lines[-1] == "[] 6.0"


@without_driver
def test_the_list_of_devices_says_what_is_missing_and_what_has_not_been_run(monkeypatch, capsys):
    from rooftile.cli.devices import devices

    monkeypatch.setattr("rooftile.runtime.registry.BACKENDS", ("sim", "cuda"))
    devices()
    shown = " ".join(capsys.readouterr().out.split())
    assert "cuda: not available" in shown and "no NVIDIA" in shown
    assert "compiled and simulated, but has not been run on hardware" in shown


@pytest.mark.parametrize("name", ["sm_75", "sm_80", "sm_90a", "sm_120"])
def test_a_kernel_compiles_for_a_named_architecture(name):
    assembly = double.over(8).compile(np.ones(8, "f4"), target=f"cuda:{name}").assembly
    assert re.search(rf"\.target\s+{name}\b", assembly) and "STG" in assembly


@pytest.mark.parametrize("name", ["sm_60", "sm_99", "hopper"])
def test_an_unknown_architecture_is_refused_with_ones_that_are_known(name):
    with pytest.raises(rt.DeviceError, match=rf"{name}.* such as .*sm_90a"):
        double.over(8).compile(np.ones(8, "f4"), target=f"cuda:{name}")


@pytest.mark.parametrize(
    ("name", "resident", "gigabytes"),
    [("sm_75", 40 * 1024, 16), ("sm_89", 128 * 1536, 24), ("sm_90a", 132 * 2048, 80)],
)
def test_local_arrays_of_every_resident_unit_fit_the_card(name, resident, gigabytes):
    properties = Architecture.named(name).properties()
    assert 16 << 10 <= properties.local_bytes <= (gigabytes << 30) / 4 / resident
    if name == "sm_90a":
        assert rt.device("sim:h100").properties.local_bytes == properties.local_bytes


def test_an_instruction_that_an_architecture_lacks_is_named():
    source = '__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }'
    assert toolkit.cubin(source, Architecture.named("sm_90a")).startswith(b"\x7fELF")
    with pytest.raises(rt.CompileError, match=r"(?s)sm_80 cannot run .* another target.*wgmma"):
        toolkit.cubin(source, Architecture.named("sm_80"))


def test_the_compiler_takes_arrays_of_different_types_to_alias():
    @rt.kernel(checked=False)
    def punned(floats, ints, out):
        floats[0] = 1.0
        ints[0] = 7
        out[0] = floats[0]

    x = np.zeros(1, "f4")
    assembly = punned[1, 1].compile(x, x.view("i4"), x, target="cuda:sm_90a").assembly
    assert re.findall(r"\b(STG|LDG)\.", assembly) == ["STG", "STG", "LDG", "STG"]


def test_a_totals_loaded_index_is_the_one_that_was_checked():
    @rt.kernel
    def add(x, which, totals):
        totals[which[0]] += x[rt.position()]

    x = np.ones(99, np.int32)
    assembly = add.over(99).compile(x, x[:1].copy(), x.copy(), target="cuda:sm_80").assembly
    after_the_units = assembly[assembly.rindex("BAR.SYNC") :]
    assert "RED.E.ADD" in after_the_units and "LDG" not in after_the_units


def test_a_total_is_one_atomic_for_a_cube_and_a_counter_one_for_a_plane():
    @rt.kernel
    def add(x, total):
        total[0] += x[rt.position()]

    @rt.kernel(checked=False)
    def keep(x, count, out):
        if x[i := rt.position()] > 0:
            out[rt.atomic_add(count, 0, 1)] = x[i]

    x, one = np.ones(99, np.int32), np.zeros(1, np.int32)
    summing = add.over(99).compile(x, one, target="cuda:sm_80").assembly
    assert len(re.findall(r"RED\.E\.ADD", summing)) == 1
    assert summing.rindex("BAR.SYNC") < summing.index("RED.E.ADD")
    # NVIDIA's assembler has the lanes vote, and one of them add the count for all.
    counting = keep.over(99).compile(x, one, x.copy(), target="cuda:sm_80").assembly
    assert re.search(r"VOTE.*POPC.*@P\d ATOMG\.E\.ADD.*SHFL", counting, re.DOTALL)
