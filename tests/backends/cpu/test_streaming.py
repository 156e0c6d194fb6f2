import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu.codegen.streaming import LEAST_BYTES


@rt.kernel
def inner_plus_one(x: rt.Tensor, out: rt.Tensor):
    row, col = rt.position()
    out[row, col + 1] = x[row, col] + 1


@rt.kernel
def double(x: rt.Tensor):
    x[rt.position()] *= 2


def test_only_a_pure_output_passes_the_caches():
    x = np.ones((4, 4), np.float32)
    assert "vmovnt" in inner_plus_one.over((4, 3)).compile(x, x, target="cpu:avx2").assembly
    assert "vmovnt" not in double.over(4).compile(x[0], target="cpu:avx2").assembly


@pytest.mark.parametrize(
    ("dtype", "columns", "shift"),
    [("f4", 4099, 0), ("f4", 4099, 1), ("u1", 20011, 3), ("f8", 300, 8), ("i2", 100, 0)],
)
def test_a_large_output_is_whole_at_any_alignment(dtype, columns, shift):
    size = np.dtype(dtype).itemsize
    rows = LEAST_BYTES // size // columns + 1
    line = (np.arange(columns) % 100).astype(dtype)
    out = np.zeros(rows * (columns + 2) * size + shift, "u1")[shift:].view(dtype).reshape(rows, -1)
    inner_plus_one.over((rows, columns))(np.broadcast_to(line, (rows, columns)), out)
    assert (out == np.array([0, *(line + 1), 0], dtype)).all()
