"""What the lanes make of division, long counts and short rows, at the limits of each method."""

import numpy as np
import pytest

import rooftile as rt


@rt.kernel
def by_each(x: rt.Tensor, y: rt.Tensor, out: rt.Tensor):
    row, col = rt.position()
    out[0, row, col], out[1, row, col] = x[row, col] // y[row, col], x[row, col] % y[row, col]


@rt.kernel
def by_one(x: rt.Tensor, y: rt.Tensor, out: rt.Tensor):
    row, col = rt.position()
    out[0, row, col], out[1, row, col] = x[row, col] // y[row, 0], x[row, col] % y[row, 0]


@rt.kernel
def by_constant(x: rt.Tensor, y: rt.Tensor, out: rt.Tensor):
    row, col = rt.position()
    out[0, row, col], out[1, row, col] = x[row, col] // 109, x[row, col] % 109


@pytest.mark.parametrize("kernel", [by_each, by_one, by_constant], ids=lambda k: k.__name__)
@pytest.mark.parametrize("dtype", ["i8", "u8", "i4", "u4", "i2"])
def test_division_is_exact_next_to_multiples_of_any_magnitude(kernel, dtype):
    """A row's values have one magnitude, so that whole planes take each way of dividing."""
    random, info = np.random.default_rng(1), np.iinfo(dtype)
    signs = (1, -1) if info.min else (1,)

    def some(bits):
        return int.from_bytes(random.bytes(8), "little") % (1 << bits) * int(random.choice(signs))

    xs, ys = [], []
    for bits in np.repeat(range(1, info.max.bit_length() + 1), 12).tolist():
        divisor = some(int(random.integers(1, bits + 1))) or info.min or info.max
        divisor = 109 if kernel is by_constant else divisor
        near = (some(bits) // divisor * divisor + k % 3 - 1 for k in range(32))
        xs.append([min(max(x, info.min + 1), info.max) for x in near])
        ys.append([divisor] * 32)
    xs[-1][:2], ys[-1] = [info.min, info.max], [109] * 32
    x, y = np.array(xs, dtype), np.array(ys, dtype)
    out = np.zeros((2, *x.shape), dtype)
    kernel.over(x.shape)(x, y, out)
    np.testing.assert_array_equal(out, np.divmod(x, y))


@rt.kernel
def add_up(x: rt.Tensor, out: rt.Tensor):
    i = rt.position()
    total = 0
    for _ in range(x.shape[2]):
        for d in range(x.shape[1]):
            total += int(x[i, d, 0])
    out[i] = total


@pytest.mark.parametrize("length", [181, 182, 300])
def test_a_sum_of_small_ints_may_pass_32_bits(length):
    x, out = np.broadcast_to(np.uint16(65535), (40, length, length)), np.zeros(40, np.int64)
    add_up.over(40)(x, out)
    assert (out == 65535 * length**2).all()


@rt.kernel
def row_sums(x: rt.Tensor, out: rt.Tensor):
    i = rt.position()
    total = 0.0
    for c in range(x.shape[1]):
        total += x[i, c]
    out[i] = total


def test_each_length_of_a_short_row_gets_its_own_answer():
    for length in (3, 2, 3, 4, 9, 0, 1):
        x = np.arange(10_000 * length, dtype=np.float32).reshape(10_000, length)
        out = np.ones(len(x), np.float32)
        row_sums.over(len(x))(x, out)
        np.testing.assert_array_equal(out, x.sum(1))
