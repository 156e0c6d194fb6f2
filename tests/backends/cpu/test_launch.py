import io
import re
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rooftile as rt
from rooftile import DeviceError, LaunchError, settings
from rooftile.backends.cpu import executable
from rooftile.errors import KernelIndexError
from rooftile.ir import types
from rooftile.ir.nodes import Buffer, Program, Scalar
from tests.backends.cpu.handwritten import (
    COUNT,
    ECHO,
    FAIL,
    PRINT,
    SCRATCH,
    SLEEP,
    compiled,
    kernel,
    threads_that_meet,
)


def threads_of(run, microseconds):
    cells = np.array(microseconds, np.int64)
    run((len(cells),), cells, 0)
    return cells.tolist()


@pytest.mark.parametrize("threads", [1, 2, 3, 8])
def test_every_task_runs_exactly_once(threads):
    run = kernel(COUNT)
    with settings(threads=threads):
        for tasks in [*range(1, 40), 1000, 4097, 300_001]:
            counts = np.zeros(tasks + 1, np.int64)
            for _ in range(3):
                run((tasks,), counts, 0)
            assert (counts[:-1] == 3).all() and counts[-1] == 0


@pytest.mark.parametrize("dtype", types.DTYPES, ids=str)
def test_a_number_arrives_as_the_bits_of_its_type(dtype):
    run, out = kernel(ECHO, Scalar("x", dtype)), np.zeros(1, np.int64)
    values = [0.1, -0.0, -3, True, np.nan] if dtype.is_float else [*dtype.bounds, True]
    for value in values:
        expected = np.array(value).astype(dtype.dtype)
        for given in (value, expected[()]):
            run((1,), out, given)
            assert out.tobytes()[: dtype.itemsize] == expected.tobytes()


def test_an_array_arrives_as_its_address_extents_and_strides():
    x = np.zeros((5, 1, 7), types.bf16)[::-2, :, 1::3]
    point = np.zeros((), np.float32)
    params = [
        Buffer("x", "global", types.bf16, unit_strides=(False,) * 3),
        Buffer("point", "global", types.f32),
        Scalar("n", types.i64),
    ]
    out = np.zeros(9, np.int64)
    kernel(ECHO, *params)((1,), out, x, point, -7)
    assert out.tolist() == [x.ctypes.data, *x.shape, *x.strides, point.ctypes.data, -7]


def test_arguments_that_do_not_match_raise_and_run_nothing():
    run, out = kernel(COUNT), np.zeros(1, np.int64)
    for args in [(), ((1,), out), ((1, 1), out, 0), ((1,), [0], 0), ((1,), out[None], 0)]:
        with pytest.raises(LaunchError, match="do not match"):
            run(*args)
    with pytest.raises(TypeError):
        run((1,), out, None)
    assert out[0] == 0


def test_a_grid_too_large_to_count_is_refused():
    run = executable.bind(executable.link(compiled(COUNT), 0), Program("empty"))
    with pytest.raises(LaunchError, match=r"2\*\*62"):
        run((2**31 - 1,) * 3)


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_threads_setting_holds_for_each_launch(threads):
    with settings(threads=threads):
        assert len(threads_that_meet(threads)) == threads


def test_a_tiny_launch_stays_on_the_calling_thread():
    run = kernel(SLEEP)
    with settings(threads=2):
        helped = sum(set(threads_of(run, [0] * 8)) != {threading.get_ident()} for _ in range(2000))
    assert helped < 200  # the first may be, and those that follow one that was preempted


def test_a_launch_of_no_tasks_runs_nothing():
    out = np.zeros(1, np.int64)
    kernel(COUNT)((0,), out, 0)
    assert not out[0]


def test_a_launch_that_turns_out_long_recruits_workers():
    run = kernel(SLEEP)
    with settings(threads=2):
        for _ in range(100):
            threads_of(run, [0] * 8)
        assert len(set(threads_of(run, [30_000] * 8))) == 2


def test_two_long_tasks_run_side_by_side_after_a_tiny_launch_of_another_size():
    run = kernel(SLEEP)
    with settings(threads=2):
        for _ in range(100):
            threads_of(run, [0] * 3)
        assert len(set(threads_of(run, [200_000] * 2))) == 2


def test_each_thread_has_aligned_scratch_that_grows():
    with settings(threads=3):
        for size in (100, 32 << 20, 5000):
            out = np.zeros(60, np.int64)
            kernel(SCRATCH, scratch_bytes=size)((60,), out, size - 1)
            addresses = np.unique(out)
            assert 2 <= len(addresses) <= 3
            assert (addresses % 4096 == 0).all() and (np.diff(addresses) >= size).all()


def test_scratch_that_cannot_be_had_is_a_device_error():
    out = np.zeros(4, np.int64)
    with pytest.raises(DeviceError, match="out of memory"):
        kernel(COUNT, scratch_bytes=1 << 60)((4,), out, 0)
    kernel(COUNT)((4,), out, 0)
    assert (out == 1).all()


def test_print_reaches_sys_stdout_from_every_thread(capsys):
    with settings(threads=4):
        kernel(PRINT)((300,), np.zeros(300, np.int64), 0)
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"task {i}" for i in range(300))


def test_an_error_while_printing_ends_the_launch(monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stdout", closed)
    with settings(threads=4), pytest.raises(ValueError, match="closed file"):
        kernel(PRINT)((10**15,), np.zeros(1, np.int64), 0)


def test_a_launch_may_start_in_the_middle_of_another(monkeypatch):
    inner, counts = kernel(COUNT), np.zeros(5000, np.int64)

    class Launching:
        def write(self, text):
            inner((len(counts),), counts, 0)

    monkeypatch.setattr(sys, "stdout", Launching())
    with settings(threads=3):
        kernel(PRINT)((20,), np.zeros(20, np.int64), 0)
    assert (counts == 20).all()


@pytest.mark.parametrize("tasks", [1, 5, 100_000])
def test_a_fault_is_raised_and_leaves_the_device_usable(tasks):
    run, out = kernel(FAIL), np.zeros(tasks, np.int64)
    with settings(threads=4):
        with pytest.raises(KernelIndexError, match=f"^task {tasks - 1}\n"):
            run((tasks,), out, tasks - 1)
        run((tasks,), out, tasks)
    assert out.all()


def test_a_fault_ends_the_other_tasks():
    with settings(threads=4), pytest.raises(KernelIndexError):
        kernel(FAIL)((10**15,), np.zeros(10, np.int64), 10)


def test_python_threads_may_launch_at_once():
    def launch(seed):
        run, sizes = kernel(COUNT), np.random.default_rng(seed).integers(1, 20_000, 200)
        counts = np.zeros(20_000, np.int64)
        with settings(threads=1 + seed):
            for size in sizes:
                run((int(size),), counts, 0)
        return (counts == (np.arange(20_000)[:, None] < sizes).sum(1)).all()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(launch, range(4)))


@pytest.mark.parametrize("tasks", [1, 2])
def test_python_runs_during_a_launch(tasks):
    wait = """
      store atomic i64 1, ptr %cell seq_cst, align 8
      br label %wait
    wait:
      %tries = phi i32 [0, %task], [%tried, %wait]
      call i32 @usleep(i32 1000)
      %tried = add i32 %tries, 1
      %flag = load atomic i64, ptr %out seq_cst, align 8
      %seen = icmp eq i64 %flag, 2
      %tired = icmp eq i32 %tried, 5000
      %over = or i1 %seen, %tired
      br i1 %over, label %answer, label %wait
    answer:
      %reply = getelementptr i64, ptr %out, i64 2
      store i64 %flag, ptr %reply
    """
    cells = np.zeros(3, np.int64)
    launcher = threading.Thread(target=kernel(wait), args=((tasks,), cells, 0))
    launcher.start()
    while launcher.is_alive() and not cells[0]:
        launcher.join(0.001)
    cells[0] = 2
    launcher.join()
    assert cells[2] == 2


def test_launches_keep_no_objects():
    run = kernel(COUNT, Scalar("a", types.i64), Scalar("b", types.bf16))
    out, big, small = np.zeros(2, np.int64), 10**12, 0.5
    run((2,), out, big, small)
    references = [sys.getrefcount(x) for x in (out, big, small)]
    tracemalloc.start()
    for _ in range(5000):
        run((2,), out, big, small)
        run((2,), out, np.int64(big), small)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 20_000
    assert references == [sys.getrefcount(x) for x in (out, big, small)]


@pytest.mark.parametrize("lanes", [1, 4, 32])
def test_plane_dim_is_the_number_of_lanes_under_over(lanes):
    @rt.kernel(plane_dim=lanes)
    def halve(x):
        x[rt.position()] /= 2

    x = np.arange(77, dtype=np.float32)
    source = halve.over(77).compile(x, target="cpu:avx2").source
    assert max(map(int, re.findall(r"<(\d+) x float>", source)), default=1) == lanes
    halve.over(77)(x)
    assert (x == np.arange(77) / 2).all()
