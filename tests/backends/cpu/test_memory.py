"""Dropped kernels give their memory back, and a shortage is an error.

For a long run: `python -m tests.backends.cpu.test_memory 50000`.
"""

import ctypes
import errno
import gc
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu import binding, jit, linker
from rooftile.backends.cpu.machine import Machine
from rooftile.runtime import room

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def filling(value):
    @rt.kernel
    def fill(out: rt.Tensor):
        out[rt.position()] = value + 0.5

    assert filled(fill) == value + 0.5
    return fill


def filled(kernel):
    out = np.zeros(1)
    kernel.over(1)(out)
    return out[0]


def executable_mappings():
    gc.collect()
    return Path("/proc/self/maps").read_text().count(" r-xp 00000000 00:00 0 ")


def test_a_kernel_s_code_lives_as_long_as_the_kernel():
    kept = filling(7000)
    before = executable_mappings()
    dropped = [filling(value) for value in range(7000, 7012)]
    assert executable_mappings() > before + 5
    del dropped
    assert executable_mappings() <= before and filled(kept) == 7000.5


def allocated_by(action, times):
    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    if not (info := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc 2.33")
    info.restype, used = Info, []
    for _ in range(4):
        for _ in range(times):
            action()
        used.append(info().counts[7])
    return np.diff(used).min() / times


FUNCTION = "define i32 @f() { ret i32 7 }"


def test_linking_keeps_nothing_and_spares_older_libraries():
    code = jit.compile_object(FUNCTION, Machine.host())
    kept = linker.link([code], ["f"], {})
    assert allocated_by(lambda: linker.link([code], ["f"], {}), 256) < 50
    assert ctypes.CFUNCTYPE(ctypes.c_int)(kept.addresses["f"])() == 7


def test_optimising_keeps_nothing():
    allowed = 200 if binding._CALLBACKS_WORD else 2000
    assert allocated_by(lambda: jit.compile_object(FUNCTION, Machine.host()), 30) < allowed


SHORT = """
import resource, numpy as np, rooftile as rt
from tests.backends.cpu.test_long_kernels import window_sum
x, limits = np.ones(200, np.int32), resource.getrlimit(resource.RLIMIT_AS)
window_sum.over(1)(x, x.copy(), 1)
for spare in (3, 6, 12, 24, 1000):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (spare << 20), limits[1]))
    try:
        window_sum.over(1)(x, out := x.copy(), 51)
        print(out[0])
    except MemoryError:
        print("short")
    resource.setrlimit(resource.RLIMIT_AS, limits)
"""


def test_compiling_short_of_memory_raises_and_works_once_there_is_room(empty_store):
    root = Path(__file__).parents[3]
    seen = subprocess.check_output([sys.executable, "-c", SHORT], cwd=root, text=True).split()
    assert (seen[0], seen[-1]) == ("short", "102")


def test_nothing_is_traced_with_no_room_to_spare(monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.ENOMEM, "no memory")

    @rt.kernel
    def untraced(x):
        pytest.fail("CPython itself may abort, if tracing uses up the last of the memory")

    monkeypatch.setattr(room.mmap, "mmap", refuse)
    with pytest.raises(MemoryError, match="Free some"):
        untraced.over(1)(np.ones(1))


if __name__ == "__main__":
    for value in range(int(sys.argv[1]) + 1):
        filling(value)
        if value % 1000 == 0:
            mappings, pages = executable_mappings(), Path("/proc/self/statm").read_text().split()[1]
            print(f"{value} kernels: {pages} resident pages, {mappings} mappings", flush=True)
