"""Quantised ints as they lie in memory: four or eight to a 32-bit word, the first one lowest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import rooftile as rt

PER_WORD = {"int8": 4, "int4": 8}
NIBBLE_OFFSET = 8  # that `add_products` adds to each int4, since x86 wants one side unsigned


def level(words: Any, scheme: str, place: Any) -> Any:
    """The int at this place of each i32."""
    bits = 32 // PER_WORD[scheme]
    return words << (32 - bits - bits * place) >> (32 - bits)


def as_bytes(words: Any, scheme: str) -> list[Any]:
    """Words for `rt.dot4`. Of int4 there are two: the even places, and the odd ones."""
    if scheme == "int8":
        return [words]
    raised = rt.bitcast(words, rt.u32) ^ 0x11111111 * NIBBLE_OFFSET
    return [raised & 0x0F0F0F0F, raised >> 4 & 0x0F0F0F0F]


def add_products(weights: Sequence[Any], activations: Sequence[Any], sums: Any) -> Any:
    for pair in zip(weights, activations, strict=True):
        sums = rt.dot4(*pair, sums)
    return sums


def multiply_add(x: Any, y: Any, total: Any) -> Any:
    return rt.fma(x, y, total) if rt.device_properties().fma else total + x * y
