"""The inner loops of products, in the assembly for ARM. They are only compiled."""

import re

import numpy as np
import pytest

from rooftile import ops

SUMS = 24  # registers, which leaves a row of `b` and one factor of `a` theirs


def inner_loop(kernels, instruction):
    """Of the loops that are one block, the one that has this instruction most often."""
    blocks = (re.findall(r"^(\.LBB\w+):(.*?)(?=^\.L)", k.assembly, re.M | re.S) for k in kernels)
    loops = [
        body[: found.start()]
        for pairs in blocks
        for label, body in pairs
        if (found := re.search(rf"^.*{re.escape(label)}$", body, re.M))
    ]
    loop = max(loops, key=lambda text: text.count(instruction))
    return [" ".join(line.split()) for line in loop.strip().splitlines()]


def zeros(*shape, dtype="f4"):
    return np.zeros(shape, dtype)


def square(dtype="f4"):
    return zeros(500, 500, dtype=dtype)


CASES = {
    "f32": lambda: (ops.matmul, square(), square()),
    "f32, transposed": lambda: (ops.matmul, square().T, square().T),
    "f64": lambda: (ops.matmul, square("f8"), square("f8")),
    "few rows": lambda: (ops.matmul, zeros(8, 1000), zeros(1000, 250)),
    "batches": lambda: (ops.matmul, zeros(100, 32, 32), zeros(100, 32, 32)),
    "convolution": lambda: (ops.conv, zeros(1, 64, 28, 28), zeros(64, 64, 3, 3)),
}


def assert_sums_stay_in_registers(loop, products):
    assert len({line.split()[1].split(".")[0] for line in products}) == SUMS
    assert not [line for line in loop if re.match(r"st\w* |mov v|ld\w* [qds]\d.*\[sp", line)]


@pytest.mark.parametrize("case", CASES)
def test_floats_are_multiplied_by_lane_with_no_spill(case):
    op, *operands = CASES[case]()
    loop = inner_loop(op.compile(*operands, target="cpu:neon"), "fmla")
    products = [line for line in loop if line.startswith("fmla")]
    assert_sums_stay_in_registers(loop, products)
    # A factor goes from memory to a lane, or else to every lane as it is loaded.
    assert not [line for line in loop if line.startswith("dup")]
    assert sum(line.endswith("]") for line in products) >= 0.75 * len(products)
    assert len(products) >= 0.55 * len(loop)


def test_bytes_are_widened_multiplied_and_added_in_one_instruction():
    loop = inner_loop(ops.matmul.compile(square("i1"), square("i1"), target="cpu:neon"), "smlal")
    products = [line for line in loop if line.startswith("smlal")]
    assert_sums_stay_in_registers(loop, products)
    assert len(products) == 2 * SUMS >= 0.55 * len(loop)
