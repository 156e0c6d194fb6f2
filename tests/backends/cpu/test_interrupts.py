"""Signals end a launch wherever its threads are, and a handler that returns disturbs nothing."""

import signal
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

import rooftile as rt
from tests.systems import SPARE_SIGNAL, WINDOWS

ENDLESS = 2**62


class Interrupted(Exception):
    pass


def interrupt(*_):
    raise Interrupted


@contextmanager
def signal_once(ready, handler=interrupt):
    def send():
        while not ready():
            time.sleep(0.005)
        signal.raise_signal(SPARE_SIGNAL)

    before, sender = signal.signal(SPARE_SIGNAL, handler), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        sender.join()
        signal.signal(SPARE_SIGNAL, before)


@rt.kernel
def spin(started: rt.Tensor, passes: rt.Tensor, out: rt.Tensor, style: rt.Const[str]):
    me = rt.cube_pos()
    if rt.unit_pos() == 0:
        rt.atomic_exchange(started, me, 1)
    v, n = out[me], passes[me]
    if style == "while":
        while n:
            v = v * 0.5 + 1
    elif style == "for":
        for _ in range(n):
            v = v * 0.5 + 1
    elif style == "nested":
        for _ in range(min(n, 1 << 20)):
            for _ in range(1 << 20):
                for _ in range(1 << 20):
                    v = v * 0.5 + 1
    elif style == "barriers":
        for _ in range(n):
            v = v * 0.5 + 1
            rt.sync_cube()
    out[me] = v


@pytest.mark.parametrize("style", ["while", "for", "nested", "barriers"])
@pytest.mark.parametrize("cubes", [1, 3])
def test_a_signal_ends_an_endless_loop_in_every_thread(style, cubes):
    started, out = np.zeros(cubes, np.int64), np.zeros(cubes)
    with rt.settings(threads=cubes):
        with pytest.raises(Interrupted), signal_once(started.all):
            spin[cubes, 64](started, np.full(cubes, ENDLESS), out, style)
        out[:] = 5
        spin[cubes, 64](started, np.zeros(cubes, np.int64), out, style)
    assert (out == 5).all()


@rt.kernel
def strand_a_worker(started: rt.Tensor, out: rt.Tensor, fail: rt.Const[bool]):
    """The caller has the first cube, and stays on it until a worker has the second."""
    if rt.cube_pos() == 0:
        while rt.atomic_add(started, 0, 0) == 0:
            pass
        assert not fail or started[0] < 0, "the first cube failed"
    else:
        rt.atomic_add(started, 0, 1)
        v = out[0]
        for _ in range(ENDLESS):
            v = v * 0.5 + 1
        out[0] = v


def test_a_signal_ends_a_worker_that_the_caller_waits_for():
    started = np.zeros(1, np.int64)
    with rt.settings(threads=2), pytest.raises(Interrupted), signal_once(started.any):
        strand_a_worker[2, 1](started, np.zeros(1), False)


def test_a_fault_ends_a_worker_s_endless_loop():
    with rt.settings(threads=2), pytest.raises(rt.KernelError, match="first cube"):
        strand_a_worker[2, 1](np.zeros(1, np.int64), np.zeros(1), True)


@pytest.mark.skipif(WINDOWS, reason="no signal is used")
def test_the_program_s_own_use_of_our_signal_is_left_alone():
    started, seen = np.zeros(1, np.int64), []
    before = signal.signal(signal.SIGURG, lambda *_: seen.append(1))
    try:
        with pytest.raises(Interrupted), signal_once(started.any):
            spin[1, 64](started, np.full(1, ENDLESS), np.zeros(1), "for")
    finally:
        signal.signal(signal.SIGURG, before)
    assert not seen


@rt.kernel
def count_until_told(flags: rt.Tensor, counts: rt.Tensor, passes: rt.Tensor):
    total, n = rt.f64(rt.unit_pos()), 0
    rt.atomic_add(flags, 0, 1)
    while rt.plane_max(rt.atomic_add(flags, 1, 0)) == 0:
        total += 3
        n += 1
    counts[rt.unit_pos()], passes[rt.unit_pos()] = total, n


def test_a_handler_may_launch_and_return_in_the_middle_of_a_loop():
    flags, counts, passes = np.zeros(2, np.int64), np.zeros(4), np.zeros(4, np.int64)
    inner = np.zeros(2)

    def handler(*_):
        spin[2, 64](np.zeros(2, np.int64), np.ones(2, np.int64), inner, "for")
        flags[1] = 1

    with signal_once(flags.any, handler):
        count_until_told[1, 4](flags, counts, passes)
    assert inner.all() and passes.all() and (counts == np.arange(4) + 3 * passes).all()


@rt.kernel
def count_in_every_register(flags: rt.Tensor, sums: rt.Tensor, passes: rt.Tensor):
    totals, n = tuple(sums.load(16 * row, 16) for row in range(7)), 0
    rt.atomic_add(flags, 0, 1)
    while rt.atomic_add(flags, 1, 0) < 3:
        totals = tuple(total + 1 for total in totals)
        n += 1
    for row in rt.unroll(range(7)):
        sums.store(16 * row, totals[row])
    passes[0] = n


def test_handlers_that_use_the_vector_registers_leave_the_kernel_s_alone():
    flags, passes = np.zeros(2, np.int64), np.zeros(1, np.int64)
    sums, noise = np.arange(112, dtype=np.uint32), np.ones((64, 64), np.float32)

    def handler(*_):
        np.exp(noise @ noise / 64)
        flags[1] += 1
        if flags[1] < 3:
            threading.Timer(0.01, signal.raise_signal, [SPARE_SIGNAL]).start()

    with signal_once(flags.any, handler):
        count_in_every_register[1, 1](flags, sums, passes)
    assert passes[0] > 0 and (sums == (np.arange(112) + passes) % 2**32).all()
