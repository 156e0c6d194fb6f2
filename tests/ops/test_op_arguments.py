import subprocess
import sys

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from tests.ops.streaming import untuned  # noqa: F401

X = np.ones((3, 4), np.float32)
ROW = np.ones(4, np.float32)


def test_importing_ops_loads_no_kernel():
    code = "import sys, rooftile.ops; print([m for m in sys.modules if 'rooftile.ops._' in m])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


REFUSALS = {
    r"sum: axis 2 is out of range for 2 axes \(x has shape \(3, 4\)\)": lambda: ops.sum(X, 2),
    "mean: axis .* names an axis twice": lambda: ops.mean(X, (1, -1)),
    "argmax: axis must be an int": lambda: ops.argmax(X, (0, 1)),
    "softmax: axis must be an int, not 1.0": lambda: ops.softmax(X, 1.0),
    "var: keepdims must be True or False": lambda: ops.var(X, keepdims=X),
    "cumsum: axis must be an int, not True": lambda: ops.cumsum(X, True),
    r"max: there is no element .*\(3, 0\)": lambda: ops.max(X[:, :0], 1),
    "prod: argument 'x' must be an array, not list": lambda: ops.prod([1, 2]),
    "sum: .* is byte-swapped": lambda: ops.sum(X.astype(">f4")),
    "softmax: x is i32: convert it to f16, bf16, f32, f64": lambda: ops.softmax(X.astype("i4")),
    "gelu: approximate must be": lambda: ops.gelu(X, "erf"),
    r"layer_norm: bias must have shape \(4,\)": lambda: ops.layer_norm(X, ROW, ROW[:3]),
    "layer_norm: x needs an axis": lambda: ops.layer_norm(X[0, 0, ...]),
    "rms_norm: eps must be a number": lambda: ops.rms_norm(X, eps=-1),
    "layer_norm: eps must be a finite number": lambda: ops.layer_norm(X, eps=10**400),
    "rms_norm: eps must be a finite number": lambda: ops.rms_norm(X, eps=10**5000),
    "sum: axis is .* 64 bits": lambda: ops.sum(X, (0, 10**5000)),
    "topk: k is .* 64 bits": lambda: ops.topk(X, -(10**5000)),
    "quantize: block is .* 64 bits": lambda: ops.quantize(X, "int8", 10**400),
    "reduce: identity must be a number that f32": lambda: ops.reduce(X, rt.minimum, 10**400),
    "normal: an extent is .* 64 bits": lambda: ops.normal((0, 10**5000), seed=1),
    "rms_norm: x is on cpu and weight is on sim": lambda: ops.rms_norm(X, rt.asarray(ROW, "sim")),
    "topk: k is 5, but axis 1 has 4": lambda: ops.topk(X, 5),
    "topk: out must be a pair": lambda: ops.topk(X, 1, out=X),
    "reduce: combine must be a function": lambda: ops.reduce(X, "add", 0),
    "reduce: identity must be a number that u8": lambda: ops.reduce(
        X.astype("u1"), rt.minimum, 256
    ),
    "uniform: seed is -1": lambda: ops.uniform(3, seed=-1),
    "normal: dtype is i32": lambda: ops.normal(3, seed=1, dtype=rt.i32),
    "normal: shape .* none negative": lambda: ops.normal(-3, seed=1),
    "uniform: out is on cpu, and not on sim": lambda: ops.uniform(4, seed=1, device="sim", out=ROW),
    "prod has no gradient": lambda: ops.prod(torch.ones(3, requires_grad=True)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_refused_by_name(message):
    with pytest.raises(rt.LaunchError, match=message):
        REFUSALS[message]()


def test_a_bad_out_is_refused_with_nothing_written():
    memory = np.arange(12, dtype=np.float32)
    x, frozen = memory[:4], memory[8:].view()
    frozen.flags.writeable = False
    for out, message in [
        (memory[4:7], r"out is f32 of shape \(3,\), but must be f32 of shape \(4,\)"),
        (memory[4:].view(np.float64), "out is f64"),
        (frozen, "read-only"),
        (np.lib.stride_tricks.as_strided(memory[8:], (4,), (0,)), "share memory"),
        (memory[1:5], "out overlaps x"),
        (x[::-1], "out overlaps x"),
        (memory[4:8], "out overlaps weight"),
    ]:
        with pytest.raises(rt.LaunchError, match=message):
            ops.rms_norm(x, memory[4:8] if "weight" in message else None, out=out)
    with pytest.raises(rt.LaunchError, match="out overlaps x"):
        ops.sum(x, (), out=x)
    with pytest.raises(rt.LaunchError, match=r"out\[0\] overlaps out\[1\]"):
        ops.topk(x, 2, out=(memory[4:6], memory[4:8].view(np.int64)))
    np.testing.assert_array_equal(memory, np.arange(12))


def test_the_result_is_the_kind_of_array_that_came_in():
    assert type(ops.sum(X)) is np.ndarray
    assert ops.sum(rt.asarray(X, "sim")).device is rt.device("sim")
    total = ops.sum(torch.ones(3, 4, dtype=torch.bfloat16), 1)
    assert total.dtype is torch.bfloat16 and total.tolist() == [4, 4, 4]
    values, indices = ops.topk(torch.tensor([1.0, 3.0, 2.0]), 2)
    assert values.tolist() == [3, 2] and indices.dtype is torch.int64


def test_out_may_be_strided_and_of_another_kind():
    out = torch.zeros(3, 2)
    version = out._version
    ops.sum(X, 1, keepdims=True, out=out[:, 1:])
    assert out.tolist() == [[0, 4]] * 3 and out._version > version


def test_misaligned_arrays_work():
    x = np.zeros(161, np.uint8)[1:].view(np.float32)
    x[:] = np.arange(40)
    assert ops.sum(x) == 780
    np.testing.assert_array_equal(ops.cumsum(x, 0, out=x), np.arange(40).cumsum())
