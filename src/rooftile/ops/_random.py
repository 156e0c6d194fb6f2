"""Counter-based random numbers: element i depends on the seed and on i alone.

The generator is Threefry-2x32 with 20 rounds (Salmon et al., 2011). It needs only 32-bit adds,
shifts and xors, which every device does alike.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

import rooftile as rt
from rooftile.ops import _axes
from rooftile.ops._arguments import (
    FLOATS,
    Call,
    DType,
    computed_in,
    explained,
    find_dtype,
    listed,
    new_array,
    shape_of,
    shown,
    streaming,
    typed,
)
from rooftile.ops._tiling import Config, configs, partitioning, store
from rooftile.tile import Partitioning, Tile

Words = tuple[Any, Any]  # two u32, the low one first

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_DIGITS = {rt.bf16: 8, rt.f16: 11, rt.f32: 24, rt.f64: 53}
_SECOND_DRAW = 1 << 31  # in the counter's high word, where no index reaches


def threefry(key: Words, counter: Words) -> Words:
    keys = *key, key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for turn in range(1, 6):
        for bits in _ROTATIONS[1 - turn % 2]:
            a = a + b
            b = a ^ (b << bits | b >> (32 - bits))
        a, b = a + keys[turn % 3], b + (keys[(turn + 1) % 3] + turn)
    return a, b


def _fraction(words: Words, dtype: DType) -> Any:
    """In [0, 1), from as many leading bits as `dtype` holds exactly."""
    digits = _DIGITS[dtype]
    if digits <= 32:
        return rt.f32(rt.i32(words[0] >> (32 - digits))) * 2.0**-digits
    return rt.f64(words[0]) * 2.0**-32 + rt.f64(words[1] >> (64 - digits)) * 2.0**-digits


def box_muller(first: Words, second: Words, dtype: DType) -> Any:
    positive = 1 - _fraction(first, dtype)  # never 0, so every draw is finite
    return rt.sqrt(abs(2 * rt.log(positive))) * rt.cos(math.tau * _fraction(second, dtype))


def _words(number: Any) -> Words:
    if isinstance(number, Tile):
        return number.astype(rt.u32), (number >> 32).astype(rt.u32)
    return rt.u32(number), rt.u32(number >> 32)


def _draw(name: str, key: Words, counter: Words, dtype: DType) -> Any:
    low, high = counter
    if isinstance(low, Tile):
        return low.map(lambda *words: _draw(name, key, words, dtype), high)
    words = threefry(key, counter)
    if name == "uniform":
        return dtype(_fraction(words, dtype))
    more = threefry(key, (low, high | _SECOND_DRAW)) if dtype is rt.f64 else words[::-1]
    return dtype(box_muller(words, more, computed_in(dtype)))


@rt.kernel(checked=False)
def draw_tiles(p: Partitioning, out: rt.Tensor, key: Words, name: rt.Const[str]) -> None:
    count, length = out.shape[-2:]
    for cube in p:
        start = cube.origin("n")
        first, high = _words((cube.origin("b") * count + cube.indices("m")) * length + start)
        low = first + (cube.indices("n") - start).astype(rt.u32)
        store(out, cube, _draw(name, key, (low, high + (low < first).astype(rt.u32)), out.dtype))


def configs_for(out: Any) -> list[Config]:
    return configs(out, along=[(1, 1024)], across=[(32, 64)], per_unit=4)


@rt.autotune(
    configs_for, work=lambda out: streaming(1, out), name="ops.random", writes=("out",), ranked=True
)
def tuned_draw(out: Any, key: Words, name: str, *, m: int, n: int, planes: int) -> None:
    draw_tiles[partitioning(out, m, n, planes)](out, key, name)


def _holds_ints(given: Any) -> bool:
    """Whether it is an int, or a vector or a tile of them."""
    dtype = find_dtype(getattr(given, "dtype", rt.i64 if type(given) is int else rt.bool_))
    return dtype is not None and dtype.is_int and not isinstance(given, rt.Tensor | np.ndarray)


def _in_kernel(name: str, index: Any, seed: Any, dtype: Any, misplaced: bool) -> Any:
    element = find_dtype(rt.f32 if dtype is None else dtype)
    ints = _holds_ints(index) and _holds_ints(seed) and not isinstance(seed, Tile)
    if misplaced or not ints or element is None or element.dtype not in FLOATS:
        raise rt.CompileError(
            f"in a kernel, {name} takes an int index, an int seed and a float dtype: "
            f"write ops.{name}(i, seed=seed)"
        )
    return _draw(name, _words(seed), _words(index), element)


def _random(name: str, shape: Any, seed: Any, dtype: Any, device: Any, out: Any) -> Any:
    if rt.in_kernel():
        return _in_kernel(name, shape, seed, dtype, device is not None or out is not None)
    return _on_host(name, shape, seed, dtype, device, out)


@listed
def _on_host(name: str, shape: Any, seed: Any, dtype: Any, device: Any, out: Any) -> Any:
    call = Call(name)
    seed = call.integer("seed", seed)
    if not rt.u64.holds(seed):
        raise call.error(f"seed is {seed}, but must be from 0 to 2**64 - 1")
    if dtype is None:
        dtype = rt.f32 if out is None else call.like("out", out).dtype
    element = find_dtype(dtype)
    if element is None or element.dtype not in FLOATS:
        raise call.error(f"dtype is {element or shown(dtype)}, but must be f16, bf16, f32 or f64")
    extents = [call.integer("an extent", n) for n in (shape if np.iterable(shape) else [shape])]
    try:
        shape = shape_of(extents)
    except rt.LaunchError as error:
        raise call.error(str(error)) from None
    if out is None:
        out = new_array(rt.device(device), shape, element.dtype)
    call.like("out", out)
    if device is not None and not call.is_on(rt.device(device)):
        raise call.error(f"out is on {call.device}, and not on {device}")
    _, target = call.output(out, shape, element.dtype)
    if 0 not in shape:
        key = typed(seed % 2**32, rt.u32), typed(seed // 2**32, rt.u32)
        tuned_draw(*_axes.as_elements(call, True, target), key, name)
    return out


@explained
def uniform(
    shape: Any, *, seed: Any, dtype: Any = None, device: Any = None, out: Any = None
) -> Any:
    """An Array of draws from [0, 1), f32 by default, with the same bits on every device.

    In a kernel, `uniform(i, seed=seed)` is element `i` of that array, counted row by row.
    """
    return _random("uniform", shape, seed, dtype, device, out)


@explained
def normal(shape: Any, *, seed: Any, dtype: Any = None, device: Any = None, out: Any = None) -> Any:
    """An Array of draws from the standard normal distribution, f32 by default.

    In a kernel, `normal(i, seed=seed)` is element `i` of that array, counted row by row.
    """
    return _random("normal", shape, seed, dtype, device, out)
