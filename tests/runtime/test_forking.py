"""A child works, whatever another thread was doing at the fork."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

import rooftile as rt
from rooftile.runtime import forking
from tests.systems import needs_fork

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")]


def works_in_a_child(action):
    if not (child := os.fork()):
        signal.alarm(20)
        try:
            os._exit(0 if action() else 1)
        finally:
            os._exit(2)
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def held_by_another_thread(lock, seconds=None):
    holding, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            holding.set()
            done.wait(seconds)

    thread = threading.Thread(target=hold)
    thread.start()
    holding.wait()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_child_finds_another_thread_s_lock_free_and_keeps_its_own():
    theirs, ours = forking.lock(), forking.lock()
    with held_by_another_thread(theirs), ours:
        assert works_in_a_child(lambda: theirs.acquire() and ours.release() is None)
        assert not theirs.acquire(blocking=False)


def test_a_fork_waits_for_llvm():
    from rooftile.backends.cpu.binding import llvm

    with held_by_another_thread(llvm.ffi.lib._lock, 0.2):
        assert works_in_a_child(llvm.get_host_cpu_name)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="cached properties have no lock")
def test_a_child_computes_a_cached_property_that_another_thread_was_in():
    locks = forking._locks_of_cached_properties
    assert rt.kernel and rt.tile.Partitioning and locks()
    with held_by_another_thread(locks()[0]):
        assert works_in_a_child(lambda: all(lock.acquire() for lock in locks()))


FIRST_CALL = """
import os, signal, sys, threading, time
import numpy as np, rooftile as rt

def call():
    from rooftile import ops
    return (ops.sum(np.ones((64, 512), np.float32), axis=1) == np.full(64, 512)).all()

class Slow:
    def find_spec(self, name, path, target=None):
        if name in ("rooftile.ops", "llvmlite.binding.ffi") and threading.current_thread() is first:
            inside.release()
            time.sleep(0.2)

first, inside, children = threading.Thread(target=call), threading.Semaphore(0), []
sys.meta_path.insert(0, Slow())
first.start()
for _ in range(2):
    inside.acquire()
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if call() else 1)
    children.append(child)
print(*(os.waitpid(child, 0)[1] for child in children))
"""


def test_children_forked_during_another_thread_s_imports_can_call():
    command = [sys.executable, "-W", "ignore", "-c", FIRST_CALL]
    env = os.environ | {"ROOFTILE_TUNE_EFFORT": "off"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("0 0\n", "")
