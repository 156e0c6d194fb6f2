"""Ctrl-C, from the kernel's source down. It runs in a process of its own, which gets the signal."""

import subprocess
import sys

import pytest

from tests.systems import OWN_CONSOLE, PRESS_CTRL_C

SCRIPT = f"""
import os, signal, sys, threading, time
import numpy as np
import rooftile as rt

@rt.kernel
def counts(count, started):
    rt.atomic_exchange(started, 0, 1)  # the count may reach memory only when the launch ends
    rt.atomic_add(count, 0, 1)

def interrupt(started):
    while not started[0]:
        time.sleep(0.01)
    {PRESS_CTRL_C}

signal.signal(signal.SIGINT, signal.default_int_handler)
with rt.settings(device=sys.argv[1]):
    count, started = np.zeros(1, np.int64), np.zeros(1, np.int64)
    threading.Thread(target=interrupt, args=(started,), daemon=True).start()
    try:
        counts[(2**30, 2**10), 32](count, started)
    except KeyboardInterrupt:
        count[:] = 0
        counts[3, 32](count, started)
        print(count[0])
"""


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_ctrl_c_ends_a_launch_of_many_cubes_and_leaves_the_device_usable(device):
    command = [sys.executable, "-c", SCRIPT, device]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **OWN_CONSOLE)
    assert done.stdout.split() == ["96"], done.stderr
