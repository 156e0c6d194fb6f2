"""Starts Python on the stand-in, from a process that does not have it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]


def python_on_stand_in(*arguments):
    pytest.importorskip("cuda.bindings.driver")
    if not shutil.which("g++"):
        pytest.skip("the stand-in for the driver needs g++")
    command = [sys.executable, "-m", "tests.backends.cuda.stand_in", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
