"""Convolution on matrix instructions: simulated, and built to cubins."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops._conv import chunks
from rooftile.ops._matmul import tensor_plans
from rooftile.ops._matmul.plan import MatmulProblem
from rooftile.runtime import registry
from rooftile.tile import Reader
from tests.ops.sass import built, count, loop_around, some_of
from tests.ops.streaming import BF16
from tests.ops.test_attention_matrices import instructions
from tests.ops.test_conv import check, untuned  # noqa: F401
from tests.tile.primitives.cases import H100, having

CASES = [  # the shapes of x and the weight, their layouts, and the options
    ((2, 40, 5, 7), (24, 40, 3, 3), ("last", "last"), {"padding": 1}),
    ((2, 3, 9, 11), (17, 3, 3, 5), ("first", "first"), {"stride": 2, "padding": (0, 2)}),
    ((3, 32, 21), (18, 16, 3), ("last", "first"), {"groups": 2, "dilation": 3, "padding": "same"}),
    ((1, 10, 3, 4, 5), (16, 5, 2, 2, 2), ("spaced", "spaced"), {"groups": 2, "padding": 1}),
    ((2, 72, 5, 7), (70, 72, 1, 1), ("last", "first"), {}),
    ((2, 16, 5, 7), (8, 16, 1, 1), ("last", "last"), {"stride": (1, 2), "padding": (1, 0)}),
]


@pytest.mark.parametrize("device", having("wgmma.f16"))
@pytest.mark.parametrize("case", range(len(CASES)))
def test_it_is_right_on_ragged_shapes_amid_nan(device, case):
    *given, options = CASES[case]
    dtype = [BF16, np.float16][case % 2]
    assert "group_mma" in instructions(lambda: check(device, *given, dtype, **options))


def test_the_plan_for_planes_is_right_too(monkeypatch):
    properties, fit = registry.target("cuda:sm_80").properties, (Reader.ASYNC, Reader.ASYNC)
    problem = MatmulProblem(1, 128, 32, 512, rt.bf16, True, False, True, properties)
    plan = tensor_plans.plans(problem, tensor_plans.Fit("bf16", fit, (True, True)))[0]
    tuned = chunks.matrix_conv
    monkeypatch.setattr(chunks, "matrix_conv", lambda *args: tuned(*args, plan=plan))
    assert "mma" in instructions(lambda: check(H100, *CASES[0][:3], BF16, **CASES[0][3]))


@pytest.mark.parametrize(
    ("architecture", "instruction", "last"),
    some_of([("sm_90a", "HGMMA", True), ("sm_80", "HMMA", False)]),
)
def test_the_first_config_builds_with_no_spills(architecture, instruction, last):
    pytest.importorskip("cuda.bindings.nvrtc")
    x, weight = np.empty((64, 256, 28, 28), BF16), np.empty((256, 256, 3, 3), BF16)
    if last:
        x, weight = (np.moveaxis(np.moveaxis(a, 1, 3).copy(), 3, 1) for a in (x, weight))
    *copies, sass = built(ops.conv, architecture, x, weight, padding=1)
    loop = loop_around(sass, instruction)
    assert len(copies) == 2 * (not last) and count(loop, instruction) >= 4
    assert count(loop, "LDGSTS.E.BYPASS.128") and not count(loop, "LDG.") + count(loop, "MUFU")
