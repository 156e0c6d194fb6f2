"""`ops.matmul` on narrow types beside its own f32, and with an epilogue beside torch."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from rooftile import ops
from rooftile.bench.matmul_cases import MatmulCase
from rooftile.bench.suite import SPREAD, Column, Request, ResultTable, find_peer
from rooftile.bench.timing import Contender, compare
from rooftile.errors import Error
from rooftile.ir.types import DType
from rooftile.language import api as rt

SQUARE, LAYER = MatmulCase(1024, 1024, 1024), MatmulCase(512, 3072, 768)

_COLUMNS = (
    Column("case", "{case}"),
    Column("Rooftile", "{rooftile_gflops:.1f}"),
    Column("beside", "{peer}"),
    Column("its speed", "{peer_gflops:.1f}"),
    Column("ratio", "{ratio:.2f}"),
    SPREAD,
)
Run = Callable[[], Any]


@rt.function
def _gelu(v: Any) -> Any:
    return 0.5 * v * (1 + rt.erf(v * math.sqrt(0.5)))


def _row(
    name: str, case: MatmulCase, ours: Run, peer: str, theirs: Run, bound: float
) -> dict[str, Any]:
    result, expected = (np.asarray(run(), np.float64) for run in (ours, theirs))
    if not np.abs(result - expected).max() <= bound * np.abs(expected).max():
        raise Error(f"{name}: Rooftile and {peer} disagree")
    timings = compare({"rooftile": Contender(ours), peer: Contender(theirs)})
    ratio = timings.speedup("rooftile", over=peer)
    return {
        "case": name,
        "peer": peer,
        "rooftile_gflops": case.flops / timings.seconds("rooftile") / 1e9,
        "peer_gflops": case.flops / timings.seconds(peer) / 1e9,
        "ratio": ratio.median,
        "least": ratio.least,
        "greatest": ratio.greatest,
    }


def _narrow(name: str, dtype: DType, bound: float) -> dict[str, Any]:
    scale = 1 if dtype.is_float else 20
    narrow = [(scale * x).astype(dtype.dtype) for x in SQUARE.operands()]
    wide = partial(ops.matmul, *(x.astype(np.float32) for x in narrow))
    return _row(name, SQUARE, partial(ops.matmul, *narrow), "Rooftile f32", wide, bound)


def _fused(name: str, torch: Any) -> dict[str, Any]:
    a, b = LAYER.operands()
    bias = b[0].copy()
    tensors = [torch.from_numpy(x) for x in (bias, a, b)]

    def theirs() -> Any:
        return torch.nn.functional.gelu(torch.addmm(*tensors))

    ours = partial(ops.matmul, a, b, bias=bias, epilogue=_gelu)
    return _row(name, LAYER, ours, "torch", theirs, 1e-5)


def table(request: Request) -> ResultTable:
    cases = {
        SQUARE.name.replace("f32", dtype.name): partial(_narrow, dtype=dtype, bound=bound)
        for dtype, bound in ((rt.f16, 2**-10), (rt.bf16, 2**-7), (rt.i8, 0))
    }
    if torch := find_peer("torch"):
        cases[f"{LAYER.name}, bias and GELU"] = partial(_fused, torch=torch)
    rows = []
    for name in filter(request.wants, cases):
        request.progress(name)
        rows.append(cases[name](name))
    return ResultTable("variants", "Other types and a fused epilogue: GFLOP/s", _COLUMNS, rows)
