"""The kernels that measure the ceilings of matrix instructions do the work that they count."""

import math
from dataclasses import replace

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.sim.tracing import trace
from rooftile.runtime import registry
from rooftile.tune.roofline import matrix_probes, probes
from rooftile.tune.roofline.ceilings import MeasuredCeilings
from tests.tile.primitives.cases import H100


@pytest.mark.parametrize("dtype", [rt.bf16, rt.i8])
@pytest.mark.parametrize("target", ["cuda:sm_80", "cuda:sm_90a"])
def test_a_probe_runs_as_many_flops_as_it_claims(target, dtype):
    body, flops = matrix_probes.fastest(registry.target(target).properties, dtype)
    launch = rt.kernel(checked=False)(body)[1, matrix_probes.UNITS]
    out = rt.zeros((1, matrix_probes.UNITS), rt.f32 if dtype.is_float else rt.i32, H100)
    with trace() as events:
        launch(out, 2, dtype.name)
    ops = [event.op for event in events if event.op.kind.endswith("mma")]
    sums = [4 if op.kind == "mma" else math.prod(op.attr[0].shape) for op in ops]
    assert 2 * 32 * sum(sums) * (32 // dtype.itemsize) == 2 * flops
    assert np.isfinite(out.numpy()).all() and out.numpy().any()

    pytest.importorskip("cuda.bindings.nvrtc")
    name = ("H" if dtype.is_float else "I") + ("GMMA" if target.endswith("a") else "MMA")
    assert launch.compile(out, 2, dtype.name, target=target).assembly.count(name) >= len(ops) // 2


def test_the_ceiling_of_a_narrow_type_comes_from_its_matrix_instruction(monkeypatch):
    device = rt.device(H100)
    monkeypatch.setattr(device._target, "properties", replace(device.properties, cores=1))
    monkeypatch.setattr(probes, "_rate", lambda _, run, flops: (run(1), (flops, False))[1])
    probe = MeasuredCeilings(device)._compute_probe(rt.bf16)
    with trace() as events:
        flops, _ = probes.read(device, probe.kind, probe.setting)
    assert sum(op.kind == "group_mma" for op, _ in events) == 4
    assert flops == 2 * 2 * 4 * (2 * 64 * 256 * 16)  # cubes, groups and instructions
