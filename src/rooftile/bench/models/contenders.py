"""The ways to run a model. Each gives a function that has been called once."""

from __future__ import annotations

import ctypes
import io
import os
import sys
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from rooftile.bench.models.cases import ModelCall, model_call
from rooftile.bench.suite import find_peer, peak_growth
from rooftile.torch.compiler.backend import backend
from rooftile.torch.compiler.segments import shared_temporaries

Run = Callable[[], Any]


def compiled_by(compiler: str, call: ModelCall, frozen: bool = False) -> Any:
    if compiler == "eager":
        call.run(function := call.module)
    elif compiler == "rooftile":
        call.run(function := call.compiled(backend=backend, options={"freeze": frozen}))
    else:
        from torch._inductor import config

        with config.patch(freezing=frozen):  # Dynamo reads it too
            call.run(function := call.compiled(options={"freezing": frozen}))
    return function


def onnx_runtime(call: ModelCall) -> Run | None:
    """None if it is not installed, or the model does not export."""
    if call.trains or (peer := find_peer("onnxruntime")) is None:
        return None
    names = [f"input{at}" for at in range(len(call.inputs))]
    torch._C._jit_set_onnx_log_output_stream("stderr")  # a failed export prints its whole graph
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            exported = io.BytesIO()
            torch.onnx.export(call.module, call.inputs, exported, input_names=names, dynamo=False)
    except Exception:  # an exporter has errors of all kinds
        return None
    options = peer.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = peer.InferenceSession(exported.getvalue(), options, ["CPUExecutionProvider"])
    feeds = {x.name: call.inputs[names.index(x.name)].numpy() for x in session.get_inputs()}
    return lambda: torch.from_numpy(session.run(None, feeds)[0])


def first_call(name: str, compiler: str, folder: str) -> dict[str, Any]:
    """For a new process: the wait for a first result, and how far later calls raise its memory."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
    call = model_call(name)
    start = time.perf_counter()
    function = compiled_by(compiler, call)
    return {"seconds": time.perf_counter() - start, "growth": _growth(call, function)}


def _growth(call: ModelCall, function: Any) -> int | None:
    """It counts the block of temporaries that Rooftile keeps between calls."""
    shared_temporaries().release()
    call.module.zero_grad()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
    return peak_growth(partial(call.run, function))
