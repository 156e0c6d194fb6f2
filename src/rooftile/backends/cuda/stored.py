"""Keeps each kernel's C++ in the store, so that a second process lowers and emits nothing."""

from __future__ import annotations

import json
from dataclasses import replace
from typing import Any

from rooftile.backends.cuda.architectures import Architecture
from rooftile.backends.cuda.emitter import EmittedKernel, emit
from rooftile.backends.cuda.primitives import require_aligned
from rooftile.backends.cuda.tensor_maps import MapTiling
from rooftile.backends.cuda.widening import Groups
from rooftile.backends.cuda.writer import Parameter
from rooftile.ir.nodes import Buffer, Program, Scalar
from rooftile.ir.printer import fingerprint
from rooftile.ir.types import DTYPES
from rooftile.runtime import store

_DTYPES = {dtype.name: dtype for dtype in DTYPES}


def emitted_for(program: Program, architecture: Architecture, *, narrow: bool) -> EmittedKernel:
    """As `emit` gives it, but its program has no body: only what a launch needs."""
    key = f"c++ {fingerprint(program)} {architecture!r} {narrow}"
    if (stored := store.find_code(key)) is None:
        kernel = emit(program, architecture, narrow=narrow)
        require_aligned(kernel.program)
        store.keep_code(key, stored := _to_bytes(kernel))
    return _from_bytes(stored, program)


def _to_bytes(kernel: EmittedKernel) -> bytes:
    """Names and messages are left out. They are the user's text, and the code is the same."""
    scalars = [None if isinstance(p, Buffer) else p.dtype.name for p in kernel.program.params]
    parameters = [
        (vars(replace(each, tiling=None)), each.tiling and each.tiling[1:])
        for each in kernel.parameters
    ]
    launch = kernel.program.cube_dim, kernel.shared_bytes, kernel.groups
    return json.dumps((kernel.source, scalars, parameters, *launch)).encode()


def _from_bytes(stored: bytes, program: Program) -> EmittedKernel:
    source, scalars, parameters, cube_dim, shared_bytes, groups = json.loads(stored)
    params = [Scalar("", _DTYPES[n]) if n else program.params[at] for at, n in enumerate(scalars)]
    lowered = Program(program.name, params, cube_dim=tuple(cube_dim), messages=program.messages)

    def parameter(fields: dict[str, Any], tiling: list[list[int]] | None) -> Parameter:
        if tiling:
            array = params[fields["argument"]]
            assert isinstance(array, Buffer)
            fields["tiling"] = MapTiling(array, tuple(tiling[0]), tuple(tiling[1]))
        return Parameter(**fields)

    taken = tuple(parameter(*each) for each in parameters)
    return EmittedKernel(source, taken, lowered, shared_bytes, Groups(*groups))
