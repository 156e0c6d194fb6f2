"""What tests do differently on Windows."""

import os
import signal
import subprocess
import sys

import pytest

WINDOWS = sys.platform == "win32"

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")

# One that nothing else sends.
SPARE_SIGNAL = signal.SIGBREAK if WINDOWS else signal.SIGUSR1

# A statement by which a process gets Ctrl-C. On Windows that goes to its whole console, so the
# process must be started with `OWN_CONSOLE`, and may have been told to ignore it.
PRESS_CTRL_C = (
    "import ctypes; ctypes.windll.kernel32.SetConsoleCtrlHandler(None, 0); "
    "os.kill(0, signal.CTRL_C_EVENT)"
    if WINDOWS
    else "os.kill(os.getpid(), signal.SIGINT)"
)
OWN_CONSOLE = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {}
