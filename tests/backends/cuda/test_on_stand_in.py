"""Runs tests on the stand-in for the driver, which needs a process of its own.

Each kernel is built to cubins for sm_80, sm_90a and sm_120, and its C++ then runs on the host. CI
samples the conformance suite; ALL_KERNELS=1 runs all of it.
"""

import os
import re

import pytest

from tests.backends.cuda.stand_in.process import python_on_stand_in

EVERY = "1" if os.environ.get("ALL_KERNELS") else "11"
RUNS = {
    "driver": [f"tests/backends/cuda/{name}_cases.py" for name in ("driver", "primitive", "fault")],
    "lists": [f"tests/backends/cuda/{name}_cases.py" for name in ("list", "batch", "tensor")],
    "kernels": [f"tests/backends/cuda/{name}_cases.py" for name in ("kernel", "carrying")],
    "conformance": ["tests/conformance", "-k", "cuda:0", "--every", EVERY],
}


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.long("[kernels]")
def test_the_cases_pass(name):
    done = python_on_stand_in("-m", "pytest", "-q", "--tb=short", *RUNS[name])
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\b\d\d+ passed", done.stdout) and "nothing ran on a GPU" in done.stdout
