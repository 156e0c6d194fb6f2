"""Keeps traces in the store, so that another process runs none of the kernel's Python.

A trace is filed under the inventory of all that it could read. Its texts are the user's, so it is
enciphered with that inventory too: only a process that could make the trace can read it.
"""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import ml_dtypes
import numpy as np

from rooftile.ir import encoding
from rooftile.language.launch.arguments import ArraySignature, Constant, Launched, Number, Signature
from rooftile.language.launch.inventory import Inventory, Unknown
from rooftile.language.launch.request import Traced, TraceRequest
from rooftile.language.watching.guard import unchanged_test
from rooftile.language.watching.reach import ObjectWalk
from rooftile.runtime import store
from rooftile.runtime.store import sources

_VERSIONS = sys.version_info[:3], sys.flags.optimize, np.__version__, ml_dtypes.__version__


def recalled(request: TraceRequest, trace: Callable[[TraceRequest], Traced]) -> Traced:
    """The stored trace, or else that which `trace` makes, which is then stored if it can be."""
    ours = sources.digest(sources.TRACERS)
    if ours is None or (inventory := _inventory(request)) is None:
        return trace(request)
    secret = ours + inventory.digest
    key = f"trace {hashlib.sha256(secret).hexdigest()}"
    if stored := store.find_code(key):
        return _decoded(_cipher(secret, stored), request, inventory)
    traced = trace(request)
    if _may_be_kept(traced, request, inventory):
        with suppress(encoding.Unencodable):
            data = bytes([traced.varies]) + encoding.encode(traced.program, inventory.files)
            store.keep_code(key, _cipher(secret, data))
    return traced


def _decoded(data: bytes, request: TraceRequest, inventory: Inventory) -> Traced:
    walk, roots = ObjectWalk({id(code) for code in inventory.codes}), request.roots()
    for root in roots:
        walk.visit(root)
    program = encoding.decode(data[1:], inventory.files)
    return Traced(program, unchanged_test(walk, roots[0]), walk.holds_elements, bool(data[0]))


def _may_be_kept(traced: Traced, request: TraceRequest, before: Inventory) -> bool:
    """Not if the trace read what the inventory lacks, or changed what it holds."""
    if store.is_read_only() or not all(map(before.covers, traced.annotations)):
        return False
    after = _inventory(request)
    return bool(after and after.digest == before.digest) and sources.unedited(sources.TRACERS)


def _inventory(request: TraceRequest) -> Inventory | None:
    source, options, geometry, signatures, properties, small, _ = request
    values = [_VERSIONS, tuple(options), tuple(geometry), properties, small]
    values.append(repr(np.get_printoptions()))  # which a kernel's texts may be made by
    try:
        return Inventory(source, [*values, *map(_parts, signatures)])
    except Unknown:
        return None


def _parts(signature: Signature) -> Sequence[Any]:
    if isinstance(signature, ArraySignature):
        return "array", signature.dtype, signature.unit_strides, signature.alignment
    if isinstance(signature, Number):
        return "number", signature.dtype, signature.weak
    if isinstance(signature, Constant):
        return "constant", signature.value
    cls, *parts = signature
    return (cls, *parts) if cls is Launched else (cls, *map(_parts, parts))


def _cipher(secret: bytes, data: bytes) -> bytes:
    """Its own inverse."""
    pad = hashlib.shake_128(secret).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(pad, np.uint8)).tobytes()
