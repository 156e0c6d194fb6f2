"""`ops.matmul` and a launch on WebGPU, beside WGSL that `wgpu` runs on the same adapter."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.bench.matmul_cases import MatmulCase, check
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable
from rooftile.bench.timing import Contender, compare

DEVICE = "wgpu:0"
SIZE = 512
LAUNCHES = 256  # timed together, with the wait for the last one
_ELEMENTS = 256
_NAIVE_SIDE = 16

_BINDINGS = """
@group(0) @binding(0) var<storage, read> a: array<f32>;
@group(0) @binding(1) var<storage, read> b: array<f32>;
@group(0) @binding(2) var<storage, read_write> c: array<f32>;
"""
_NAIVE_MATMUL = """
@compute @workgroup_size({side}, {side})
fn main(@builtin(global_invocation_id) at: vec3<u32>) {{
  const n = {size}u;
  if at.x >= n || at.y >= n {{ return; }}
  var sum = 0.0;
  for (var k = 0u; k < n; k++) {{ sum += a[at.y * n + k] * b[k * n + at.x]; }}
  c[at.y * n + at.x] = sum;
}}
"""
_ADD = f"""
@compute @workgroup_size({_ELEMENTS})
fn main(@builtin(global_invocation_id) at: vec3<u32>) {{ c[at.x] = a[at.x] + b[at.x]; }}
"""
_RATIO = Column("ratio", "{ratio:.2f}"), SPREAD
_MATMUL_COLUMNS = (
    Column("M x N x K", "{case}"),
    Column("Rooftile", "{rooftile_gflops:.2f}"),
    Column("naive WGSL", "{naive_gflops:.2f}"),
    *_RATIO,
)
_LAUNCH_COLUMNS = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_us:.1f}"),
    Column("raw wgpu", "{raw_us:.1f}"),
    *_RATIO,
)
_ADAPTER_COLUMNS = (
    Column("model", "{model}"),
    Column("driver", "{driver}"),
    Column("kind", "{kind}"),
)


class _RawKernel:
    """`c = f(a, b)` with nothing of Rooftile's, and all that can be made ahead made ahead."""

    def __init__(self, gpu: Any, code: str, a: Any, b: Any, cubes: Sequence[int]) -> None:
        self._gpu, self._cubes, self._shape = gpu, cubes, a.shape
        self._buffers = [
            gpu.create_buffer_with_data(data=x, usage="STORAGE|COPY_SRC")
            for x in (a, b, np.zeros_like(a))
        ]
        module = gpu.create_shader_module(code=_BINDINGS + code)
        self._pipeline = gpu.create_compute_pipeline(layout="auto", compute={"module": module})
        entries = [{"binding": i, "resource": {"buffer": x}} for i, x in enumerate(self._buffers)]
        layout = self._pipeline.get_bind_group_layout(0)
        self._group = gpu.create_bind_group(layout=layout, entries=entries)

    def run(self, dispatches: int = 1) -> None:
        """They go in one submission, which is waited for."""
        encoder = self._gpu.create_command_encoder()
        commands = encoder.begin_compute_pass()
        commands.set_pipeline(self._pipeline)
        for _ in range(dispatches):
            commands.set_bind_group(0, self._group)
            commands.dispatch_workgroups(*self._cubes)
        commands.end()
        self._gpu.queue.submit([encoder.finish()])
        self._gpu.queue.on_submitted_work_done_sync()

    def result(self) -> np.ndarray[Any, Any]:
        data = self._gpu.queue.read_buffer(self._buffers[-1])
        return np.frombuffer(data, np.float32).reshape(self._shape)


def _matmul(device: Any) -> dict[str, Any]:
    case = MatmulCase(SIZE, SIZE, SIZE)
    a, b = case.operands()
    code = _NAIVE_MATMUL.format(side=_NAIVE_SIDE, size=SIZE)
    naive = _RawKernel(device._connection.gpu, code, a, b, [rt.cdiv(SIZE, _NAIVE_SIDE)] * 2)
    x, y, out = (rt.asarray(v, device) for v in (a, b, np.zeros_like(a)))

    def ours() -> None:
        ops.matmul(x, y, out=out)
        device.synchronize()

    ours()
    naive.run()
    check(a, b, {"rooftile": out.numpy(), "naive WGSL": naive.result()})
    timings = compare({"rooftile": Contender(ours), "naive": Contender(naive.run)})
    speeds = {f"{name}_gflops": case.flops / timings.seconds(name) / 1e9 for name in timings.rounds}
    ratio, least, greatest = timings.speedup("rooftile", over="naive")
    return {"case": case.name, **speeds, "ratio": ratio, "least": least, "greatest": greatest}


@rt.kernel
def _add(a: rt.Tensor, b: rt.Tensor, c: rt.Tensor) -> None:
    i = rt.position()
    c[i] = a[i] + b[i]


def _launch(device: Any) -> dict[str, Any]:
    a, b = np.random.default_rng(0).standard_normal((2, _ELEMENTS), np.float32)
    raw = _RawKernel(device._connection.gpu, _ADD, a, b, [1])
    x, y, out = (rt.asarray(v, device) for v in (a, b, np.zeros_like(a)))

    def ours() -> None:
        for _ in range(LAUNCHES):
            _add.over(_ELEMENTS)(x, y, out)
        device.synchronize()

    ours()
    raw.run()
    if not np.array_equal([out.numpy(), raw.result()], [a + b] * 2):
        raise rt.Error("a sum of two arrays is wrong")
    timings = compare({"rooftile": Contender(ours), "raw": Contender(lambda: raw.run(LAUNCHES))})
    costs = {f"{name}_us": timings.seconds(name) / LAUNCHES * 1e6 for name in timings.rounds}
    ratio, least, greatest = timings.speedup("raw", over="rooftile")
    case = f"one of {LAUNCHES} in a row"
    return {"case": case, **costs, "ratio": ratio, "least": least, "greatest": greatest}


def run(request: Request) -> list[ResultTable]:
    device: Any = rt.device(DEVICE)

    def rows(name: str, measure: Callable[[Any], dict[str, Any]]) -> list[dict[str, Any]]:
        if not request.wants(name):
            return []
        request.progress(name)
        return [measure(device)]

    matmul, launch = rows("matmul", _matmul), rows("launch", _launch)
    connection = device._connection
    kind = "a software driver: these are not a GPU's figures" if connection.software else "a GPU"
    adapter = {"model": connection.model, "driver": connection.driver, "kind": kind}
    return [
        ResultTable("adapter", "Adapter", _ADAPTER_COLUMNS, [adapter] if matmul or launch else []),
        ResultTable(
            "matmul", "GFLOP/s, and how many times faster Rooftile is", _MATMUL_COLUMNS, matmul
        ),
        ResultTable("launch", "µs a launch, and Rooftile's cost over raw", _LAUNCH_COLUMNS, launch),
    ]
