"""Pooled buffers, batches, copies, timing and large grids."""

import gc
import threading
import time
import weakref

import numpy as np
import pytest

import rooftile as rt
from tests.backends.wgpu.variants import add, calls_of, limited, needs_64_bits, python
from tests.systems import needs_fork


def test_a_freed_buffer_is_reused_after_the_launches_that_wait_on_it(monkeypatch):
    @rt.kernel
    def gather(x, out, at):
        out[at] = x[999]

    device = limited()
    out = rt.zeros(20, rt.i32, device)
    gather.over(1)(rt.zeros(1000, rt.i32, device), out, 0)
    gc.collect()
    created = calls_of(monkeypatch, device._queue.gpu, "create_buffer")
    for i in range(20):
        gather.over(1)(rt.asarray(np.full(1000 + i, i, np.int32), device), out, i)
    assert not created
    assert out.numpy().tolist() == list(range(20))


def test_a_view_keeps_its_buffer_and_a_cycle_gives_it_back():
    device = limited()
    view = rt.asarray(np.arange(64, dtype=np.int32), device)[60:]
    cycle = [rt.zeros(64, rt.i32, device)]
    cycle.append(cycle)
    del cycle
    gc.collect()
    assert device._pool.idle_bytes == 256
    add.over(64)(other := rt.zeros(64, rt.i32, device), 5)
    assert (view.numpy().tolist(), set(other.numpy())) == ([60, 61, 62, 63], {5})


def test_an_idle_buffer_is_destroyed_only_after_its_launches():
    @rt.kernel
    def fetch(x, out):
        out[0] = x[0]

    device = limited()
    out = rt.zeros(1, rt.i32, device)
    fetch.over(1)(rt.asarray(np.int32([7]), device), out)
    device._pool.trim(0)
    assert (device._pool.idle_bytes, int(out[0])) == (0, 7)


def test_launches_share_submissions_and_a_bind_group_and_keep_their_order(gpu, monkeypatch):
    @rt.kernel
    def mix(x, salt):
        x[0] = x[0] * 31 + salt

    x, want = rt.zeros(1, rt.u32), 0
    mix.over(1)(x, 0)
    gpu.synchronize()
    driver = gpu._queue.gpu
    submissions = calls_of(monkeypatch, driver.queue, "submit")
    uploads = calls_of(monkeypatch, driver.queue, "write_buffer")
    groups = calls_of(monkeypatch, driver, "create_bind_group")
    for i in range(200):
        mix.over(1)(x, i // 2)
        want = (want * 31 + i // 2) % 2**32
    assert (len(submissions), len(uploads), len(groups)) == (3, 3, 0)
    assert int(x[0]) == want


def test_a_write_comes_between_the_launches_around_it():
    x = rt.zeros(4, rt.i32)
    add.over(4)(x, 1)
    x[1::2] = 10
    add.over(4)(x, 2)
    assert x.numpy().tolist() == [3, 12, 3, 12]


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float64])
def test_copies_touch_only_their_own_elements(dtype):
    if dtype is np.float64:
        needs_64_bits()
    random = np.random.default_rng(0)
    host = random.integers(0, 99, (5, 7)).astype(dtype)
    x = rt.asarray(host)
    for _ in range(15):
        index = tuple(
            slice(*random.integers(-n, n, 2), random.choice([-2, -1, 1, 1, 2])) for n in host.shape
        )
        host[index] = x[index] = random.integers(0, 99, host[index].shape).astype(dtype)
        assert np.array_equal(x[index].T.numpy(), host[index].T)
        assert np.array_equal(x.numpy(), host)


def test_threads_may_launch_at_once():
    def work(x, amount):
        for _ in range(100):
            add.over(3)(x, amount)

    arrays = [rt.zeros(3, rt.i32) for _ in range(3)]
    threads = [threading.Thread(target=work, args=(x, i)) for i, x in enumerate(arrays, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [x.numpy().tolist() for x in arrays] == [[100] * 3, [200] * 3, [300] * 3]


def test_timing_is_by_the_devices_clock_and_spans_batches(gpu, monkeypatch):
    if gpu._queue.stopwatch is None:
        pytest.skip("this adapter has no timestamps")
    x = rt.zeros(1, rt.i32)
    resolved = calls_of(monkeypatch, gpu._queue.gpu.queue, "read_buffer")
    assert gpu._time(lambda: time.sleep(0.01)) == 0

    start = time.perf_counter()
    seconds = gpu._time(lambda: [add.over(1)(x, 1) for _ in range(130)])
    assert 0 < seconds < time.perf_counter() - start
    assert resolved[-1][0][-1] == 3 * 2 * 8  # three batches, each between two timestamps
    assert int(x[0]) == 130


@rt.kernel
def count_cubes(seen: rt.Tensor):
    if rt.unit_pos() == 0:
        seen[rt.cube_pos(2), rt.cube_pos(1), rt.cube_pos(0)] += 1 + rt.cube_pos() + rt.cube_count()


@pytest.mark.parametrize(
    ("grid", "most"),
    [((65_537, 1, 1), 65_535), ((1, 1, 70_000), 65_535), ((7, 4, 9), 3), ((3, 3, 3), 3)],
)
def test_each_cube_of_a_grid_past_one_dispatch_runs_once(grid, most):
    seen = rt.zeros(grid[::-1], rt.i32, limited(max_dispatch=most))
    count_cubes[grid, 1](seen)
    assert np.array_equal(seen.numpy().ravel(), 1 + np.arange(seen.size) + seen.size)


def test_each_position_of_an_over_past_one_dispatch_runs_once():
    @rt.kernel
    def number(x):
        row, column = rt.position()
        x[row, column] += row * 1000 + column

    x = rt.zeros((37, 53), rt.i32, limited(max_dispatch=3))
    number.over(x.shape)(x)
    assert np.array_equal(x.numpy(), np.add.outer(np.arange(37) * 1000, np.arange(53)))


@needs_fork
def test_a_fork_is_refused():
    code = """if True:
        import os, rooftile as rt
        from tests.backends.wgpu.variants import add
        add.over(2)(x := rt.zeros(2, rt.i32, "wgpu:0"), 1)
        if os.fork() == 0:
            try:
                add.over(2)(x, 1)
            except rt.DeviceError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    done = python("-c", code)
    assert "spawn" in done.stdout


def test_a_dropped_kernel_s_pipeline_is_freed_and_its_launch_still_runs(monkeypatch):
    @rt.kernel
    def fill(x):
        x[rt.position()] = 7

    x, pipelines = rt.zeros(4, rt.i32, limited()), weakref.WeakSet()
    create = x.device._queue.gpu.create_compute_pipeline

    def create_and_note(**options):
        pipelines.add(made := create(**options))
        return made

    monkeypatch.setattr(x.device._queue.gpu, "create_compute_pipeline", create_and_note)
    fill.over(4)(x)
    assert len(pipelines) == 1
    del fill
    gc.collect()
    assert x.numpy().tolist() == [7] * 4 and not pipelines


@pytest.mark.parametrize("launches", [40, 150, 600])
def test_a_graphs_replay_is_one_submission(gpu, monkeypatch, launches):
    @rt.kernel
    def add(x, amount):
        x[rt.position()] += amount

    @rt.graph
    def many(x):
        for amount in range(launches):
            add.over(4)(x, amount)

    x, queue, sizes = rt.zeros(4, rt.i32), gpu._queue, []
    many(x)
    rt.synchronize()
    submit = queue.submit
    monkeypatch.setattr(queue, "submit", lambda: (sizes.append(queue._dispatches), submit()))
    for _ in range(3):
        many(x)
    assert x.numpy().tolist() == [4 * sum(range(launches))] * 4
    assert [size for size in sizes if size] == [launches] * 3
