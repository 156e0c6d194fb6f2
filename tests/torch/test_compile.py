import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")


@pytest.mark.parametrize("first", ["rooftile", "torch._dynamo"])
def test_calls_run_under_torch_compile_and_are_never_traced(first):
    program = Path(__file__).with_name("compiled_program.py")
    done = subprocess.run([sys.executable, program, first], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
