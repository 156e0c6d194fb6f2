"""Each processor's way to `rt.dot4`. Instructions that this one may lack are spelled out for it."""

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu.codegen.byte_products import ByteProducts
from rooftile.backends.cpu.codegen.text import Code

STEPS, WIDTH = 10, 8
MASKS = [255, 127, 15]  # of the left bytes, which some instructions gain from
# From the makers' manuals: whether each side's bytes are signed, the bits of a sum, and whether it
# saturates.
INSTRUCTIONS = {
    "vpdpbusd": (False, True, 32, False),
    "neon.sdot": (True, True, 32, False),
    "neon.udot": (False, False, 32, False),
    "pmadd.ub.sw": (False, True, 16, True),
}


def chains(a, b, out):
    """A chain of products for each pair of signs, and each mask."""
    pairs = [(x, y) for x in (rt.i8, rt.u8) for y in (rt.i8, rt.u8)]
    for row, (left, right) in enumerate(pairs):
        for column, mask in enumerate(MASKS):
            total = 1
            for step in rt.unroll(range(STEPS)):
                x, y = a.load((step, 0), 4 * WIDTH) & mask, b.load((step, 0), 4 * WIDTH)
                total = rt.dot4(rt.bitcast(x, left), rt.bitcast(y, right), total)
            out.store((row, column, 0), total)


def operands():
    a, b = np.random.default_rng(0).integers(0, 256, (2, STEPS, WIDTH, 4), np.uint8)
    a[:, :5] = np.uint8([255, 255, 128, 128, 127])[:, None]
    b[:, :5] = np.uint8([128, 127, 128, 255, 128])[:, None]
    return a.reshape(STEPS, -1), b.reshape(STEPS, -1), np.zeros((4, len(MASKS), WIDTH), np.int32)


def spelled_out(call):
    def emulate(code, name, result, *args, **options):
        how = next((how for key, how in INSTRUCTIONS.items() if key in name), None)
        if how is None:
            return call(code, name, result, *args, **options)
        *signs, bits, saturates = how
        count = result.width * bits // 8
        x, y = (
            code.resize(code.regrouped(side, "i8", count), "i32", signed)
            for side, signed in zip(args[-2:], signs, strict=True)
        )
        products, step = code.binary("mul", x, y), bits // 8
        total = args[0] if len(args) == 3 else None
        for first in range(step):
            part = code.shuffle(products, products, range(first, count, step))
            total = code.binary("add", total, part) if total else part
        if saturates:
            total = code.intrinsic("smin", total, total.like(2**15 - 1))
            total = code.intrinsic("smax", total, total.like(-(2**15)))
        return code.resize(total, result.element)

    return emulate


@pytest.mark.parametrize("features", ["", "ssse3", "avxvnni", "dotprod", None])
def test_chains_of_products_are_exact(features, monkeypatch, tmp_path):
    if features is not None:
        start = ByteProducts.__init__
        given = frozenset(features.split())
        monkeypatch.setattr(ByteProducts, "__init__", lambda self, c, _: start(self, c, given))
        monkeypatch.setattr(Code, "call", spelled_out(Code.call))
    a, b, out = operands()
    with rt.settings(cache_dir=tmp_path):
        rt.kernel(plane_dim=1, checked=False)(chains).over(1)(a, b, out)
    for row, (left, right) in enumerate((x, y) for x in ("i1", "u1") for y in ("i1", "u1")):
        for column, mask in enumerate(MASKS):
            products = (a & mask).view(left).astype(int) * b.view(right)
            expected = 1 + products.reshape(STEPS, WIDTH, 4).sum((0, 2))
            assert out[row, column].tolist() == expected.tolist(), (left, right, mask)


@rt.kernel(plane_dim=1, checked=False)
def nibbles(a, b, out):
    total = 0
    for step in rt.unroll(range(8)):
        total = rt.dot4(a.load(64 * step, 64) & 15, b.load(64 * step, 64), total)
    out.store(0, total)


@pytest.mark.parametrize(
    ("target", "counts"),
    [
        ("avx2", {"vpmaddubsw": 16, "vpmaddwd": 2}),
        ("avx512", {"vpmaddubsw": 8, "vpmaddwd": 1}),
        ("avx512vnni", {"vpdpbusd": 8}),
        ("neon", {"sdot": 32}),
    ],
)
def test_small_bytes_take_one_multiply_for_each_register(target, counts):
    arrays = np.zeros(512, np.uint8), np.zeros(512, np.int8), np.zeros(16, np.int32)
    assembly = nibbles.over(1).compile(*arrays, target=f"cpu:{target}").assembly
    assert {name: assembly.count(name) for name in counts} == counts
