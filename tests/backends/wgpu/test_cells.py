"""The types that WGSL lacks, and arguments that share memory."""

import re

import ml_dtypes
import numpy as np
import pytest

import rooftile as rt
from tests.backends.wgpu.variants import bare, limited

NARROW = [np.bool_, np.int8, np.uint16, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def numbers(count, dtype, seed=0):
    return (np.random.default_rng(seed).integers(-9, 9, count) * 1.5).astype(int).astype(dtype)


@rt.kernel
def deal(x: rt.Tensor, out: rt.Tensor):
    """Neighbouring elements are written by different cubes."""
    i = rt.unit_pos() * rt.cube_count() + rt.cube_pos()
    if i < len(out):
        out[i] = x[i]


@pytest.mark.parametrize("dtype", NARROW)
def test_units_that_write_parts_of_one_word_all_succeed(dtype):
    x, want = numbers(4001, dtype), numbers(4006, dtype, seed=1)
    whole = rt.asarray(want)
    deal[63, 64](rt.asarray(x), whole[3:-2])
    want[3:-2] = x
    assert whole.numpy().tobytes() == want.tobytes()


@pytest.mark.parametrize("dtype", [rt.f16, rt.bf16, rt.f8e4m3, rt.f8e5m2], ids=str)
@pytest.mark.parametrize("device", [limited, bare])
def test_every_narrow_float_widens_exactly_and_rounds_to_even(device, dtype):
    @rt.kernel
    def convert(narrow, wide, widened, narrowed):
        i = rt.position()
        widened[i], narrowed[i] = rt.f32(narrow[i]), wide[i]

    device = device()
    narrow = np.arange(2**dtype.bits, dtype=f"u{dtype.itemsize}").view(dtype.dtype)
    with np.errstate(all="ignore"):
        exact = narrow.astype(np.float32)
        ties = exact / 2 + np.roll(exact, 1) / 2
        rounded = ties.astype(dtype.dtype).astype(np.float32)
    results = rt.zeros(len(narrow), rt.f32, device), rt.zeros(len(narrow), dtype, device)
    convert.over(len(narrow))(rt.asarray(narrow, device), rt.asarray(ties, device), *results)
    np.testing.assert_array_equal(results[0].numpy(), exact)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(results[1].numpy().astype(np.float32), rounded)


def test_f16_is_stored_as_itself_only_where_the_drivers_casts_are_exact():
    for exact in (True, False):
        x = rt.empty(8, rt.f16, limited(half_storage=True, half_casts=exact))
        assert ("array<f16>" in deal[1, 8].compile(x, x).source) == exact


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float16])
def test_atomics_on_parts_of_one_word_carry_nothing_into_their_neighbours(dtype):
    @rt.kernel
    def tally(x):
        rt.atomic_add(x, rt.position() % 5, 1)

    start = np.array([9, 250, -3, 0, 100, -200, 9]).astype(dtype)
    whole = rt.asarray(start)
    tally.over(1500)(whole[1:])
    start[1:6] += np.array(300).astype(dtype)
    assert np.array_equal(whole.numpy(), start)


def test_bytes_fill_shared_memory_at_their_own_size(gpu):
    size = gpu.properties.shared_bytes

    @rt.kernel
    def reverse(x):
        board = rt.shared(size, rt.i8)
        for i in range(rt.unit_pos(), size, 64):
            board[i] = x[i]
        rt.sync_cube()
        for i in range(rt.unit_pos(), size, 64):
            x[i] = board[size - 1 - i]

    host = numbers(size, np.int8)
    reverse[1, 64](x := rt.asarray(host))
    assert np.array_equal(x.numpy(), host[::-1])


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_one_kernel_follows_each_calls_aliasing(dtype):
    @rt.kernel
    def chain(a, b, c):
        a[0] = b[0] + 1
        a[1] = b[0] + c[0]
        a.store(4, c.load(0, 4))

    # Each argument is one of two arrays, from some element on.
    for places in ["00 10 10", "00 00 10", "00 10 00", "00 00 00", "10 11 10", "00 10 10"]:
        hosts = [np.arange(1, 17, dtype=dtype), np.arange(21, 37, dtype=dtype)]
        arrays = list(map(rt.asarray, hosts))
        chain.over(1)(*(arrays[int(which)][int(start) :] for which, start in places.split()))
        a, b, c = (hosts[int(which)][int(start) :] for which, start in places.split())
        a[0] = b[0] + 1
        a[1] = b[0] + c[0]
        a[4:8] = c[:4]
        assert np.array_equal([x.numpy() for x in arrays], hosts), places


@pytest.mark.parametrize("dtype", [rt.u8, rt.i16, rt.f16, rt.i32], ids=str)
def test_local_arrays_take_no_more_than_wgsl_promises(gpu, dtype):
    @rt.kernel
    def squares(out, count: rt.Const):
        own = rt.local(count, dtype)
        for i in range(count):
            own[i] = i % 11 + rt.unit_pos()
        rt.atomic_add(own, count - 2, dtype(1))
        for i in range(4):
            out[rt.unit_pos(), i] = own[count - 4 + i]

    assert gpu.properties.local_bytes == 8192
    out, count = rt.zeros((2, 4), dtype), 8192 // dtype.itemsize
    squares[1, 2](out, count)
    ends = np.arange(count - 4, count) % 11 + [0, 0, 1, 0]
    assert out.numpy().tolist() == [ends.tolist(), (ends + 1).tolist()]
    source = squares[1, 2].compile(out, count).source
    ((bits, length),) = re.findall(r"var<private> \w+: array<[a-z](\d+), (\d+)>", source)
    assert int(bits) * int(length) == 8 * 8192
    with pytest.raises(rt.CompileError, match="local memory"):
        squares[1, 2](out, count + 1)


@rt.kernel
def reversed_eights(x, out):
    board, i = rt.shared(32, x.dtype), rt.unit_pos()
    board.store(8 * i, x.load(8 * i, 8))
    rt.sync_cube()
    out.store(8 * i, board.load(8 * (3 - i), 8))
    out[32 + i] = x[i]  # so that an f16 is a cell


@pytest.mark.parametrize("dtype", ["f2", "i1"])
def test_a_vector_may_span_more_cells_than_one_of_wgsl_has(dtype):
    x, out = np.arange(32).astype(dtype), rt.zeros(36, np.dtype(dtype), "wgpu:0")
    reversed_eights[1, 4](rt.asarray(x, "wgpu:0"), out)
    assert out.numpy().tolist() == [*x.reshape(4, 8)[::-1].ravel(), 0, 1, 2, 3]
