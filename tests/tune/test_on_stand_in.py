import re

from tests.backends.cuda.stand_in.process import python_on_stand_in


def test_ops_on_cuda_arrays():
    done = python_on_stand_in("-m", "pytest", "-q", "--tb=short", "tests/tune/cuda_cases.py")
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\b\d\d+ passed", done.stdout)
