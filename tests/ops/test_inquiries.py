"""Every op's `.explain` and `.compile`."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.runtime.observe import observe

X = np.ones((16, 32), np.float32)


@pytest.mark.parametrize("name", sorted({*ops.__all__} - {"Packed", "Quantized"}))
def test_every_op_can_be_asked(name):
    op = getattr(ops, name)
    assert callable(op.explain) and callable(op.compile)


def test_explain_tunes_and_writes_nothing(empty_store):
    out = np.zeros((16, 16), np.float32)
    with rt.settings(tune_effort="minimal"):
        for _ in range(2):
            record = ops.matmul.explain(X, X.T, out=out)
            assert record.winner and record.effort == "minimal" and not out.any()
            assert ops.matmul.compile(X, X.T, out=out) and not out.any()
        assert (ops.matmul(X, X.T, out=out) == 32).all()
    with pytest.raises(rt.TuneError, match="nothing to tune"):
        ops.gelu.explain(X[:0])


def test_compile_lists_the_kernels_that_a_call_launches():
    launched = []
    with rt.settings(tune_effort="off"):
        with observe(lambda launch, run: launched.append(launch.name) or run()):
            ops.softmax(X)
        kernels = ops.softmax.compile(X)
    assert [kernel.name for kernel in kernels] == launched != []
    assert all("define" in kernel.source and kernel.assembly for kernel in kernels)


@pytest.mark.parametrize(
    ("target", "word"), [("cuda:sm_80", "__global__"), ("cpu:neon", "define"), ("wgpu", "@compute")]
)
def test_compile_for_a_target_that_is_not_here(target, word):
    weights = ops.quantize(X, "int8")
    for kernels in (
        ops.matmul.compile(X[::-1], weights.T, target=target),
        ops.uniform.compile((4, 4), seed=1, target=target),
    ):
        assert kernels and all(word in kernel.source for kernel in kernels)
