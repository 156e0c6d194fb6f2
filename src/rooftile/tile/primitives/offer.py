"""Emits a primitive, if the device has it."""

from __future__ import annotations

from typing import Any

from rooftile.errors import CompileError, InvalidConfig
from rooftile.ir.nodes import VOID, Op
from rooftile.ir.types import Type
from rooftile.language.builtins.position import cooperating
from rooftile.language.core.trace import Trace
from rooftile.language.core.values import static_int, to_index

# By feature: the targets that have it, and what any device can do instead.
_REMEDIES = {
    "ldmatrix": ("cuda:sm_75 and later", "plain loads"),
    "cp.async": ("cuda:sm_80 and later", "plain loads, as Reader.CYCLIC does"),
    "mbarrier": ("cuda:sm_80 and later", "rt.sync_cube"),
    "tma": ("cuda:sm_90 and later", "Reader.ASYNC or Reader.CYCLIC"),
    "setmaxnreg": ("cuda:sm_90a", "the registers that each unit starts with"),
    "mma": ("cuda:sm_80 and later", "an accumulator without matrix="),
    **dict.fromkeys(("mma.f8e4m3", "mma.f8e5m2"), ("cuda:sm_89 and later", "f16 operands")),
    "wgmma": ("cuda:sm_90a", "planes in place of plane groups"),
}


class Lacking(CompileError, InvalidConfig):
    """Another config may do without it, so the tuner skips this one."""


def having(feature: str) -> Trace:
    trace = cooperating("tile.primitives")
    properties = trace.properties
    names = {name for full in properties.matrix_instructions for name in (full, full.split(".")[0])}
    if feature not in names | properties.features:
        targets, instead = _REMEDIES.get(feature) or _REMEDIES[feature.split(".")[0]]
        raise Lacking(
            f"{properties.model} has no {feature}, which {targets} and sim:h100 have. "
            f"Ask the device's properties first, and where it is missing use {instead}"
        )
    return trace


def emit(feature: str, kind: str, *operands: Any, attr: Any = None, type: Type = VOID) -> Op:
    """Operands that are not ops yet are indices."""
    trace = having(feature)
    args = [x if isinstance(x, Op) else to_index(x, f"an operand of {kind}") for x in operands]
    return trace.builder.effect(kind, *args, type=type, attr=attr, site=trace.site())


def bounded(given: Any, what: str, least: int, most: int, multiple: int = 1) -> int:
    value = static_int(given, what)
    if not least <= value <= most or value % multiple:
        steps = f", in steps of {multiple}" * (multiple > 1)
        raise CompileError(f"{what} must be from {least} to {most}{steps}, not {value}")
    return value
