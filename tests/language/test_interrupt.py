"""Ctrl-C, from the kernel's source down. It runs in a process of its own, which gets the signal."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, sys, threading, time
import numpy as np
import rooftile as rt

@rt.kernel
def counts(count):
    rt.atomic_add(count, 0, 1)

def interrupt(count):
    while not count[0]:
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
with rt.settings(device=sys.argv[1]):
    count = np.zeros(1, np.int64)
    threading.Thread(target=interrupt, args=(count,), daemon=True).start()
    try:
        counts[(2**30, 2**10), 32](count)
    except KeyboardInterrupt:
        count[:] = 0
        counts[3, 32](count)
        print(count[0])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_ctrl_c_ends_a_launch_of_many_cubes_and_leaves_the_device_usable(device):
    command = [sys.executable, "-c", SCRIPT, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["96"], done.stderr
