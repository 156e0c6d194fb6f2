"""The ops build for CUDA, as they would be launched on an H100."""

import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends.cuda import toolkit
from rooftile.runtime import registry

pytest.importorskip("cuda.bindings.nvrtc")

TARGET = "cuda:sm_90a"
CALLS = {
    "var": lambda x: (x, 0),
    "prod": lambda x: (x, 1),
    "argmax": lambda x: (x,),
    "reduce": lambda x: (x, rt.minimum, 1e9, 1),
    "softmax": lambda x: (x[:, :1000],),
    "layer_norm": lambda x: (x, x[0], x[1]),
    "gelu": lambda x: (x,),
    "cumsum": lambda x: (x, 1),
    "topk": lambda x: (x, 5),
    "sort": lambda x: (x[:, :1000],),
    "argsort": lambda x: (x,),
    "quantize": lambda x: (x, "int4"),
}


def assert_builds(op, *args, **kwargs):
    architecture = registry.target(TARGET).architecture
    sources = {kernel.source for kernel in op.compile(*args, target=TARGET, **kwargs)}
    assert sources and all(toolkit.cubin(s, architecture).startswith(b"\x7fELF") for s in sources)


@pytest.mark.parametrize("name", CALLS)
def test_an_op_builds_to_cubins(name):
    assert_builds(getattr(ops, name), *CALLS[name](rt.empty((64, 40_000), rt.bf16, "sim:h100")))


def test_random_numbers_build_to_cubins():
    assert_builds(ops.normal, (64, 40_000), seed=1, dtype=rt.bf16)


def test_more_batches_than_a_grid_has_along_y_or_z():
    x = rt.empty((70_000, 9, 3), device="sim:h100").transpose(0, 2, 1)
    assert_builds(ops.softmax, x)


@pytest.mark.parametrize(("last", "groups"), [(False, 1), (True, 2), (False, 32)])
def test_a_convolution_builds_to_cubins(last, groups):
    x, weight = (
        rt.empty((n, side, side, c) if last else (n, c, side, side), rt.bf16, "sim:h100")
        for n, c, side in ((2, 32, 14), (64, 32 // groups, 3))
    )
    if last:
        x, weight = x.transpose(0, 3, 1, 2), weight.transpose(0, 3, 1, 2)
    assert_builds(ops.conv, x, weight, padding=1, groups=groups)
