"""Cases that need a process of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.systems import OWN_CONSOLE, PRESS_CTRL_C, needs_fork

PRELUDE = f"""
import os, signal, threading, time
import numpy as np
from rooftile.runtime.settings import settings
from tests.backends.cpu.handwritten import *

def press_ctrl_c():
    {PRESS_CTRL_C}

def team(size):
    return len(threads_that_meet(size))
"""


def run(code):
    command = [sys.executable, "-W", "ignore", "-c", PRELUDE + textwrap.dedent(code)]
    root = Path(__file__).parents[3]
    done = subprocess.run(
        command, cwd=root, capture_output=True, text=True, timeout=120, **OWN_CONSOLE
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


@needs_fork
def test_a_child_launches_after_a_fork_in_the_middle_of_a_launch():
    assert run("""
        cells = np.full(40, 20_000)
        def background():
            with settings(threads=3):
                sleep((len(cells),), cells, 0)
        sleep = kernel(SLEEP)
        thread = threading.Thread(target=background)
        thread.start()
        while (cells == 20_000).all():
            time.sleep(0.001)
        with settings(threads=3):
            if not (child := os.fork()):
                counts = np.zeros(100_000, np.int64)
                kernel(COUNT)((len(counts),), counts, 0)
                print(team(3), (counts == 1).all(), flush=True)
                os._exit(0)
            print(os.waitpid(child, 0)[1])
            thread.join()
            print(team(3))
    """) == ["3", "True", "0", "3"]


def test_ctrl_c_ends_an_endless_launch_and_a_handler_that_returns_does_not():
    assert run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        endless = kernel("atomicrmw add ptr %out, i64 1 monotonic")
        def interrupt(ready):
            def wait():
                while not ready():
                    time.sleep(0.01)
                press_ctrl_c()
            threading.Thread(target=wait).start()
        for threads in (1, 3):
            count = np.zeros(1, np.int64)
            interrupt(count.any)
            try:
                with settings(threads=threads):
                    endless((10**17,), count, 0)
            except KeyboardInterrupt:
                print("interrupted")

        signal.signal(signal.SIGINT, lambda *_: print("handled"))
        cells = np.full(40, 10_000)
        interrupt(lambda: cells[0] != 10_000)
        with settings(threads=2):
            kernel(SLEEP)((len(cells),), cells, 0)
        for thread in threading.enumerate()[1:]:
            thread.join()
        print((cells != 10_000).all())
    """) == ["interrupted", "interrupted", "handled", "True"]


def test_python_exits_cleanly_while_a_daemon_thread_launches():
    assert run("""
        endless, count = kernel("atomicrmw add ptr %out, i64 1 monotonic"), np.zeros(1, np.int64)
        threading.Thread(target=endless, args=((10**17,), count, 0), daemon=True).start()
        while not count[0]:
            time.sleep(0.01)
        print("leaving")
    """) == ["leaving"]


@pytest.mark.skipif(sys.platform != "linux", reason="uses affinity and /proc")
def test_workers_follow_affinity_sleep_when_idle_and_use_no_more_memory():
    assert run("""
        allowed = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(allowed)])
        before = set(os.listdir("/proc/self/task"))
        print(len(threads_that_meet(1, tasks=12)))
        os.sched_setaffinity(0, allowed)
        with settings(threads=3):
            team(3)
        workers = set(os.listdir("/proc/self/task")) - before
        def states():
            return {open(f"/proc/self/task/{w}/stat").read().split()[2] for w in workers}
        deadline = time.monotonic() + 20
        while states() != {"S"} and time.monotonic() < deadline:
            time.sleep(0.05)
        print(len(workers), *states())

        run, counts = kernel(COUNT), np.zeros(2, np.int64)
        def pages_after(launches):
            with settings(threads=2):
                for step in range(launches):
                    run((2,), counts, step)
            return int(open("/proc/self/statm").read().split()[1])
        print(-pages_after(1000) + pages_after(1_000_000) < 100, *counts)
    """) == ["1", "2", "S", "True", "1001000", "1001000"]
