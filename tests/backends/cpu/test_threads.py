"""How many threads a launch has, on which cores, and in which floating-point mode."""

import ctypes
import ctypes.util
import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu import host, openmp
from tests.backends.cpu.handwritten import threads_that_meet
from tests.systems import WINDOWS


def python(code, **variables):
    env = {k: v for k, v in os.environ.items() if not k.startswith("OMP_")} | variables
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=env, text=True, timeout=120).split()


def team():
    return len(threads_that_meet(rt.device("cpu").properties.cores, tasks=9))


@rt.kernel
def third(x: rt.Tensor, out: rt.Tensor):
    out[rt.position()] = x[rt.position()] / 3


def test_every_thread_rounds_as_the_caller_does():
    libm = ctypes.CDLL("ucrtbase" if WINDOWS else ctypes.util.find_library("m"))
    toward_zero = 0x300 if WINDOWS else 0xC00 if platform.machine() == "x86_64" else 0xC00000
    x = np.ones(1 << 21, np.float32)
    out, nearest = np.empty_like(x), np.float32(1 / 3)
    with rt.settings(threads=4):
        third.over(len(x))(x, out)
        for mode, expected in [(toward_zero, np.nextafter(nearest, 0)), (0, nearest)] * 5:
            libm.fesetround(mode)
            try:
                third.over(len(x))(x, out)
            finally:
                libm.fesetround(0)
            assert (out == expected).all()


@pytest.mark.parametrize(
    ("text", "threads"),
    [("1", 1), (" 3,2 ", 3), ("64", 8), ("", 8), ("0", 8), ("-2", 8), ("many", 8)],
)
def test_omp_num_threads_lowers_the_default(monkeypatch, text, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", text)
    monkeypatch.setattr(host, "usable_cores", lambda: 8)
    assert host.default_threads.__wrapped__() == threads


def test_threadpoolctl_limits_every_thread_and_then_lets_go():
    threadpoolctl = pytest.importorskip("threadpoolctl")
    cpu = rt.device("cpu")
    with rt.settings(threads=3):
        with threadpoolctl.threadpool_limits(2):
            with threadpoolctl.threadpool_limits(1, user_api="rooftile"):
                assert team() == 1
                with ThreadPoolExecutor(1) as pool:
                    assert pool.submit(team).result() == 1
            assert team() == cpu.properties.cores == 2
        assert cpu.properties.cores == 3
        ours = [lib for lib in threadpoolctl.threadpool_info() if lib["user_api"] == "rooftile"]
        assert [lib["num_threads"] for lib in ours] == [3]
    with rt.settings(threads=7):
        assert cpu.properties.cores == 7


@pytest.mark.parametrize("imports", ["threadpoolctl, rooftile", "rooftile, threadpoolctl"])
def test_a_limit_holds_from_the_first_launch_in_either_order_of_imports(imports):
    pytest.importorskip("threadpoolctl")
    code = f"""import {imports}
with threadpoolctl.threadpool_limits(1):
    print(rooftile.device().properties.cores)
print(rooftile.device().properties.cores)"""
    assert python(code, ROOFTILE_THREADS="3", OMP_NUM_THREADS="2") == ["1", "3"]


@pytest.mark.skipif(
    sys.platform != "linux" or host.usable_cores() < 2 or not ctypes.util.find_library("gomp"),
    reason="needs GNU OpenMP and two cores",
)
@pytest.mark.parametrize("variable", [{"OMP_PROC_BIND": "true"}, {"OMP_PLACES": "threads"}])
def test_workers_have_all_the_cores_after_openmp_pins_the_caller(variable):
    code = """import ctypes, os, numpy as np, rooftile as rt
from tests.backends.cpu.handwritten import SLEEP, kernel
cores, others = os.sched_getaffinity(0), set(os.listdir("/proc/self/task"))
ctypes.CDLL("libgomp.so.1")
kernel(SLEEP)((4,), np.full(4, 20_000), 0)
worker = min(map(int, set(os.listdir("/proc/self/task")) - others))
print(len(os.sched_getaffinity(0)), os.sched_getaffinity(worker) == cores)
print(rt.device().properties.cores)"""
    assert python(code, **variable) == ["1", "True", str(host.usable_cores())]
    assert not openmp.cores_before_binding()


@rt.kernel
def through_shared(x: rt.Tensor, out: rt.Tensor):
    stage, me = rt.shared(64, rt.i64), rt.unit_pos()
    stage[me] = x[me]
    rt.sync_cube()
    out[me] = stage[63 - me]


def test_callers_never_share_scratch_memory():
    def all_right(seed):
        x, out = np.arange(64) + 64 * seed, np.zeros(64, np.int64)
        for _ in range(3000):
            through_shared[1, 64](x, out)
            if out.tobytes() != x[::-1].tobytes():
                return False
        return True

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(all_right, range(6)))
