"""Runs small functions on the simulator, beside CPython."""

import importlib.util
import itertools

import numpy as np
import pytest

import rooftile as rt

PAIRS = np.array(list(itertools.product(range(-1, 6), range(-1, 4))), np.int32)


@rt.kernel
def _each(function, pairs, out):
    i = rt.position()
    for j, value in enumerate(function(int(pairs[i, 0]), int(pairs[i, 1]))):
        out[i, j] = value


def in_kernel(function, results=1):
    """`function(a, b)` for each of PAIRS, given as run-time Python ints."""
    out = rt.zeros((len(PAIRS), results), rt.f64, "sim")
    _each.over(len(PAIRS))(rt.function(function), rt.asarray(PAIRS, "sim"), out)
    return out.numpy().tolist()


def assert_like_cpython(function):
    expected = [list(function(a, b)) for a, b in PAIRS.tolist()]
    assert in_kernel(function, len(expected[0])) == expected


def refusal(function):
    with pytest.raises(rt.CompileError) as caught:
        in_kernel(function)
    return str(caught.value)


def imported(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
