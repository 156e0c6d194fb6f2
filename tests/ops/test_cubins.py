"""The ops build for CUDA, as they would be launched on an H100."""

import pytest

import rooftile as rt
from rooftile import ops
from rooftile.backends.cuda import toolkit
from rooftile.ops import _cumsum, _gelu, _random, _rows, _topk
from rooftile.ops._conv import depthwise
from rooftile.ops._matmul import tuned
from rooftile.ops._reductions import kernel as _reduction_kernel
from rooftile.runtime import registry

pytest.importorskip("cuda.bindings.nvrtc")

TARGET = "cuda:sm_90a"
KERNELS = {
    _reduction_kernel: ["reduction"],
    _rows: ["softmax_rows", "norm_rows"],
    _gelu: ["gelu_lines"],
    _cumsum: ["scan_lines", "total_chunks", "scan_groups"],
    _topk: ["select"],
    _random: ["draw_lines"],
}
CALLS = {
    "var": lambda x: ops.var(x, 0),
    "prod": lambda x: ops.prod(x, 1),
    "argmax": lambda x: ops.argmax(x),
    "reduce": lambda x: ops.reduce(x, rt.minimum, 1e9, 1),
    "softmax": lambda x: ops.softmax(x[:, :1000]),
    "layer_norm": lambda x: ops.layer_norm(x, x[0], x[1]),
    "gelu": lambda x: ops.gelu(x),
    "cumsum": lambda x: ops.cumsum(x, 1),
    "topk": lambda x: ops.topk(x, 5),
    "normal": lambda x: ops.normal(x.shape, seed=1, out=x),
}


class Building:
    """Stands in for a kernel, and builds a cubin for each launch."""

    def __init__(self, kernel, cubins):
        self.kernel, self.cubins = kernel, cubins

    def __getitem__(self, geometry):
        return self.building(self.kernel[geometry])

    def over(self, shape):
        return self.building(self.kernel.over(shape))

    def building(self, launcher):
        def build(*args):
            source = launcher.compile(*args, target=TARGET).source
            self.cubins.append(toolkit.cubin(source, registry.target(TARGET).architecture))

        return build


@pytest.mark.parametrize("name", CALLS)
def test_an_op_builds_to_cubins(name, monkeypatch):
    cubins = []
    for module, kernels in KERNELS.items():
        for kernel in kernels:
            monkeypatch.setattr(module, kernel, Building(getattr(module, kernel), cubins))
    CALLS[name](rt.empty((64, 40_000), rt.bf16, "sim:h100"))
    assert cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize(("last", "groups"), [(False, 1), (True, 2), (False, 32)])
def test_a_convolution_builds_to_cubins(last, groups, monkeypatch):
    cubins = []
    for kernels in (tuned.PRODUCT, tuned.SUM_PARTS):
        monkeypatch.setitem(kernels, False, Building(kernels[False], cubins))
    monkeypatch.setattr(depthwise, "depthwise_runs", Building(depthwise.depthwise_runs, cubins))
    x, weight = (
        rt.empty((n, side, side, c) if last else (n, c, side, side), rt.bf16, "sim:h100")
        for n, c, side in ((2, 32, 14), (64, 32 // groups, 3))
    )
    if last:
        x, weight = x.transpose(0, 3, 1, 2), weight.transpose(0, 3, 1, 2)
    ops.conv(x, weight, padding=1, groups=groups)
    assert cubins and all(cubin.startswith(b"\x7fELF") for cubin in cubins)
