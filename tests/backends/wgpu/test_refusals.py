"""Each kind of bad input has its own message, before anything runs, and the tuner skips it."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.wgpu import adapters
from tests.backends.wgpu.variants import (
    add,
    bare,
    limited,
    needs_64_bits,
    needs_software_driver,
    python,
)
from tests.systems import WINDOWS
from tests.vulkan import why_no_webgpu

OPEN = """
import rooftile as rt
assert not [device for device in rt.devices() if "wgpu" in device.name]
try:
    rt.device("wgpu:0")
except rt.DeviceError as error:
    print(error)
"""


def test_no_adapter(tmp_path):
    needs_software_driver()
    done = python("-c", OPEN, VK_DRIVER_FILES=str(tmp_path / "none.json"))
    assert done.stdout.startswith("WebGPU found no adapter. Install a Vulkan, Metal or DX12 driver")


def test_a_missing_extra_still_lets_wgsl_be_written():
    compiles = """
import numpy as np
from tests.backends.wgpu.variants import add
print(add.over(4).compile(np.zeros(4, "f4"), 1, target="wgpu:baseline").source)
"""
    done = python("-c", "import sys; sys.modules['wgpu'] = None" + OPEN + compiles)
    assert "pip install 'rooftile[wgpu]'" in done.stdout
    assert "@compute @workgroup_size(256)" in done.stdout


def test_an_adapter_that_is_not_there():
    with pytest.raises(rt.DeviceError, match="no device 'wgpu:99': this machine has wgpu:0"):
        rt.device("wgpu:99")


def test_a_driver_that_cuts_loops_short_as_old_mesa_does(monkeypatch):
    cut_short = adapters._PROBE.replace("trips < data[0]", "trips < min(data[0], 65535u)")
    monkeypatch.setattr(adapters, "_PROBE", cut_short)
    with pytest.raises(rt.DeviceError, match=r"after 65,535 of 70,000 .* Install a newer Mesa"):
        adapters.connect(adapters.adapters()[0])


@rt.kernel
def ones(x: rt.Tensor, way: rt.Const):
    unit = rt.unit_pos()
    x[unit] = 1
    if way == "shared":
        rt.shared(1 << 20, rt.f32)[unit] = 0
    elif way == "barrier":
        if unit < 2:
            rt.sync_cube()
    elif way == "plane barrier":
        if rt.plane_pos() == 1:
            rt.sync_plane()
    elif way == "planes":
        x[unit] = rt.plane_max(x[unit])
    elif way == "f64":
        x[unit] = rt.f64(x[unit]) / 3
    elif way == "atomics":
        x[unit] = rt.atomic_add(rt.shared(1, rt.i64), 0, 1)


@pytest.mark.parametrize(
    ("way", "device", "message"),
    [
        ("shared", limited, "needs 4,194,304 bytes of shared memory"),
        ("barrier", limited, r"(?s)divergent control flow.*rt.sync_cube\(\)"),
        ("planes", bare, "subgroups"),
        ("f64", bare, "no f64"),
        ("atomics", lambda: limited(int64_atomics=False), "no 64-bit atomics"),
        ("plane barrier", lambda: limited(subgroup_barrier=False), "barrier for one plane"),
    ],
)
def test_a_kernel_that_the_adapter_cannot_run(way, device, message):
    if way == "atomics":
        needs_64_bits()
    x = rt.zeros(128, rt.f32, device())
    with pytest.raises(rt.CompileError, match=message):
        ones[1, 128](x, way)
    assert not x.numpy().any()


def test_under_over_an_atomic_that_the_adapter_lacks_runs_on_one_unit():
    @rt.kernel
    def count(x, bins, before):
        i = rt.position()
        bins[x[i]] += 2**40
        before[i] = rt.atomic_add(bins, 3, 1)

    needs_64_bits()
    device, x = limited(int64_atomics=False), np.arange(1000, dtype=np.int32) % 3
    bins, before = rt.zeros(4, rt.i64, device), rt.zeros(1000, rt.i64, device)
    count.over(1000)(rt.asarray(x, device), bins, before)
    assert bins.numpy().tolist() == [*(np.bincount(x) << 40), 1000]
    assert before.numpy().tolist() == list(range(1000))


def test_an_array_of_a_type_that_the_adapter_lacks():
    with pytest.raises(rt.LaunchError, match="has no f64"):
        rt.asarray(np.zeros(3), bare())


def test_a_buffer_past_the_binding_limit():
    device = limited(max_array_bytes=4096)
    add.over(1024)(x := rt.zeros(1024, rt.f32, device), 1)
    assert x.numpy().all()
    with pytest.raises(rt.DeviceError, match="4,100 bytes, past the binding limit of 4,096"):
        rt.empty(1025, rt.f32, device)


def test_more_arrays_than_the_adapter_binds():
    @rt.kernel
    def total(a, b, out):
        out[0] = a[0] + b[0] + 1

    device = limited(max_bindings=3)  # one is for faults
    a, b, out = (rt.zeros(2, rt.i32, device) for _ in range(3))
    with pytest.raises(rt.LaunchError, match="3 separate arrays, but this adapter can bind 2"):
        total.over(1)(a, b, out)
    total.over(1)(a, a[1:], out[1:])
    assert out.numpy().tolist() == [0, 1]


def test_more_units_than_over_can_launch():
    needs_64_bits()
    with pytest.raises(rt.LaunchError, match=r"past the 2\*\*31 - 1 units"):
        add.over(2**31)(rt.zeros(1), 1)


def with_room_for(nbytes, device, monkeypatch):
    """Make the device's driver refuse new buffers past this total, as a full GPU's does."""
    import wgpu

    create, made = device._queue.gpu.create_buffer, []

    def create_if_room(*, size, usage):
        if size + sum(buffer.size for buffer in made) > nbytes:
            raise wgpu.GPUOutOfMemoryError("not enough memory left")
        made.append(buffer := create(size=size, usage=usage))
        destroy = buffer.destroy
        buffer.destroy = lambda: (made.remove(buffer), destroy())
        return buffer

    monkeypatch.setattr(device._queue.gpu, "create_buffer", create_if_room)


def test_a_full_device_says_so_and_works_again_once_arrays_are_freed(monkeypatch):
    with_room_for(10_000, device := limited(), monkeypatch)
    held = [rt.empty(1024, rt.f32, device) for _ in range(2)]
    with pytest.raises(rt.DeviceError, match=r"out of memory for f32 of shape \(1024,\) \(4,096"):
        rt.empty(1024, rt.f32, device)
    held.clear()
    add.over(2048)(x := rt.zeros(2048, rt.f32, device), 1)  # which no idle buffer fits
    assert x.numpy().all()


def test_the_tuner_skips_each_of_them(gpu, monkeypatch):
    reasons = {
        "shared": "shared memory",
        "barrier": "divergent",
        "binding": "binding limit",
        "memory": "no memory",
    }
    scratch = {"binding": gpu.properties.max_array_bytes + 1, "memory": 77 << 20}

    @rt.autotune([{"way": way} for way in [*reasons, "plain"]])
    def fill(x, *, way):
        rt.empty(scratch.get(way, 0), rt.u8)
        ones[1, 8](x, way)

    with_room_for(64 << 20, gpu, monkeypatch)
    fill(x := rt.zeros(8))
    record = fill.explain(x)
    assert (record.winner, x.numpy().tolist()) == ({"way": "plain"}, [1] * 8)
    skipped = {c.config["way"]: c.reason for c in record.candidates}
    assert all(words in skipped[way] for way, words in reasons.items()), skipped


@pytest.mark.skipif(WINDOWS, reason="runs a shell script")
def test_ci_never_skips_these_tests(tmp_path, monkeypatch):
    (make := tmp_path / "make").write_text('#!/bin/sh\necho "$REQUIRE_EXTRAS"\n')
    make.chmod(0o755)
    entry = Path(__file__).parents[3] / ".ci" / "run"
    if not entry.exists():
        pytest.skip("this copy of the tests has no CI")
    told = subprocess.check_output(entry, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, text=True)

    def missing(name):
        raise rt.DeviceError("no adapter")

    with monkeypatch.context() as patch:
        patch.setattr(rt, "device", missing)
        patch.delenv("REQUIRE_EXTRAS", raising=False)
        assert "no adapter" in why_no_webgpu.__wrapped__()
        patch.setenv("REQUIRE_EXTRAS", told.strip())
        assert why_no_webgpu.__wrapped__() is None
