"""Arguments with any strides, views, vectors and bounds checks."""

import array

import numpy as np
import pytest

import rooftile as rt


@rt.kernel
def add(x, y, out):
    at = rt.position()
    out[at] = x[at] + y[at]


@rt.kernel
def row_sums(x, out):
    row, total = rt.position(), 0.0
    for col in range(x.shape[1]):
        total += x[row, col]
    out[row] = total


def sums(on, x):
    return on.result(row_sums.over(len(x)), x, shape=len(x)).tolist()


def needs_host_memory(on):
    if not on.device.on_host:
        pytest.skip(f"{on.name} cannot address host memory")


def test_one_kernel_follows_each_calls_strides(on):
    a = on.put(np.arange(12).reshape(3, 4), np.float32)
    assert sums(on, a) == [6, 22, 38]
    assert sums(on, a[:, :2]) == [1, 9, 17]
    assert sums(on, a.T) == [12, 15, 18, 21]
    assert sums(on, a[::-1, ::-2]) == [20, 12, 4]


def test_negative_strides_are_read_and_gaps_are_left_alone(on):
    x, base = on.put(np.arange(5), np.int32)[::-1], on.zeros(6, rt.i32)
    assert on.result(add.over(5), x, x, shape=5).tolist() == [8, 6, 4, 2, 0]
    add.over(3)(on.put([1, 1, 1], np.int32), on.zeros(3, rt.i32), base[::2])
    assert base.numpy().tolist() == [1, 0, 1, 0, 1, 0]


def test_a_view_may_be_less_aligned_than_the_one_before(on):
    @rt.kernel
    def total(x, out):
        lanes = rt.vector(rt.f32(0), 4)
        for i in range(0, len(x), 4):
            lanes += x.load(i, 4)
        out[()] = lanes.sum()

    x = on.put(np.arange(1028), np.float32)
    assert on.result(total.over(1), x[:1024]) == 523776
    assert on.result(total.over(1), x[1:1025]) == 524800


def test_empty_and_zero_dimensional_arrays(on):
    assert sums(on, on.zeros((0, 3)).T) == [0, 0, 0]
    assert sums(on, on.zeros((0, 3))) == []
    assert on.result(add.over(()), np.array(2, np.int32), np.array(3, np.int32)) == 5
    assert on.result(add.over(0), np.int32([1]), np.int32([1]), shape=1) == 0


def test_arguments_may_alias(on):
    @rt.kernel
    def chained(a, b):
        a[0] = 5
        b[0] += 1
        a[1] = a[0]

    x = on.put(np.arange(19), np.int32)
    add.over(19)(x, x, x)
    chained.over(1)(x, x)
    assert x.numpy().tolist() == [6, 6, *range(4, 38, 2)]


def test_offsets_past_2_to_the_31_are_right(on):
    @rt.kernel
    def last_row(x, flat):
        row = rt.position() + (len(x) - 1)
        x[row, 0] = 1
        flat[row * x.shape[1] + 1] = 2

    on.needs(rt.u8, rt.i64)
    if on.device.simulated:
        pytest.skip("the simulator would shadow every byte")
    if (on.properties.max_array_bytes or 2**63) < 70000 * 32768:
        with pytest.raises(rt.DeviceError, match="limit"):
            on.zeros((70000, 32768), rt.u8)
        return
    x = on.zeros((70000, 32768), rt.u8)
    last_row.over(1)(x, x.reshape(-1))
    assert x[-1, :3].numpy().tolist() == [1, 2, 0]
    wrapped = (69999 * 32768 - 2**31) // 32768
    assert not x[wrapped, :3].numpy().any()


def test_bad_arrays_are_refused_by_name(on):
    x = on.zeros(3)
    for bad in ([0.0] * 3, np.zeros(3, ">f4"), np.zeros(3, "m8[s]")):
        with pytest.raises(rt.LaunchError, match=r"\by\b"):
            add.over(3)(x, bad, x)


def test_host_arrays_may_be_misaligned_or_broadcast_but_not_written_if_read_only(on):
    needs_host_memory(on)
    odd = np.zeros(77, np.uint8)[1:].view(np.float32)
    frozen = np.broadcast_to(np.float32(2), 19)
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (19,), (0,))
    with rt.settings(device=on.name):
        add.over(19)(np.arange(19, dtype=np.float32), frozen, odd)
        for bad in (frozen, overlapping):
            with pytest.raises(rt.LaunchError, match="writes to out"):
                add.over(19)(odd, odd, bad)
    assert odd.tolist() == list(range(2, 21))


def test_torch_dlpack_and_buffer_arguments_are_used_in_place(on):
    class Foreign:
        def __init__(self, x):
            self.x = x

        def __dlpack__(self, **options):
            return self.x.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.x.__dlpack_device__()

    needs_host_memory(on)
    torch = pytest.importorskip("torch")
    tensor, foreign, buffer = torch.arange(6.0), np.ones(3, np.float32), array.array("f", [0] * 3)
    with rt.settings(device=on.name):
        add.over(3)(tensor[::2], Foreign(foreign), buffer)
        add.over(3)(buffer, buffer, tensor[3:])
        add.over(3)(buffer, tensor[:3], Foreign(foreign))
    assert (list(buffer), tensor[3:].tolist()) == ([1, 3, 5], [2, 6, 10])
    assert foreign.tolist() == [1, 4, 7]


def test_arrays_on_two_devices_are_refused(on):
    other = rt.zeros(3, device="sim:h100" if on.name == "sim" else "sim")
    with pytest.raises(rt.LaunchError, match=r"x is on .* y is on"):
        add.over(3)(on.zeros(3), other, on.zeros(3))


@rt.function
def views(x, n):
    corner, row = x[n:, 1:-1], x[-1, ::-2]
    sizes = *corner.shape, corner.size, len(row), x.ndim, *x.T.strides, len(x[:99]), len(x[n:1])
    return *sizes, corner[1, 0], row[1], x[..., n][n], x[None, :, ::n][0, 1, -1], x.T[n, 1]


def test_views_and_attributes_are_numpys(on):
    @rt.kernel
    def looks(x, n, out):
        for k, value in enumerate(views(x, n)):
            out[k] = value

    x = np.arange(30, dtype=np.int32).reshape(5, 6)
    expected = list(views(x, 2))
    assert on.result(looks.over(1), x, 2, shape=len(expected)).tolist() == expected


@pytest.mark.parametrize("row", [3, -1])
def test_an_index_out_of_range_touches_nothing_and_is_named(on, row):
    @rt.kernel
    def pokes(x, rows):
        x[rows[0], 1] = 9

    base = on.zeros((5, 4), rt.i32)
    message = rf"(?s)index {row} .*axis 0 of x, with shape \(3, 4\).*x\[rows\[0\], 1\] = 9"
    with pytest.raises(rt.KernelError, match=message) as caught:
        on.run(pokes.over(1), base[1:4], np.int32([row]))
    assert isinstance(caught.value, IndexError)
    assert not base.numpy().any()


def test_views_and_run_time_slices_are_checked(on):
    @rt.kernel
    def peeks(x, stop, at, out):
        out[()] = x[1:stop][at]

    x = np.arange(6, dtype=np.int32)
    assert on.result(peeks.over(1), x, 6, 4) == 5
    for stop, at in ((3, 2), (7, 0), (-1, 0)):
        with pytest.raises(IndexError):
            on.result(peeks.over(1), x, stop, at)


def test_an_unchecked_kernel_gives_the_same_results(on):
    @rt.kernel(checked=False)
    def gathers(x, places, out):
        out[rt.position()] = x[places[rt.position()]]

    places = np.random.default_rng(0).permutation(19).astype(np.int32)
    np.testing.assert_array_equal(
        on.result(gathers.over(19), -places, places, shape=19), -places[places]
    )


@pytest.mark.parametrize("width", [1, 3, 4, 16])
def test_masked_vectors_stop_at_the_edge(on, width):
    @rt.kernel
    def scales(x, out, totals):
        row, part = rt.position()
        mask = part * width + rt.vector(range(width)) < x.shape[1]
        v = x.load((row, part * width), width, mask=mask, fill=-1)
        out.store((row, part * width), rt.where(v > 5, v * 2, 0), mask=mask)
        totals[row, part] = v.sum()

    x, parts = np.arange(38, dtype=np.float32).reshape(2, 19), -(-19 // width)
    padded = np.pad(x, ((0, 0), (0, parts * width - 19)), constant_values=-1)
    for source in (on.put(x), on.put(x.T.copy()).T):
        base = on.zeros((2, 21))
        totals = on.result(scales.over((2, parts)), source, base[:, :19], shape=(2, parts))
        np.testing.assert_array_equal(
            base.numpy(), np.pad(np.where(x > 5, x * 2, 0), ((0, 0), (0, 2)))
        )
        np.testing.assert_array_equal(totals, padded.reshape(2, parts, width).sum(2))


@rt.function
def lanes(v, n):
    reductions = v.sum(), v.prod(), v.min(), v.max(), (v > 2).any(), (v > 2).all()
    return *reductions, v[1], v[-1], v[n], *v[::-2], *rt.sqrt(v * v), *(v.astype(rt.i32) >> 1)


def test_a_vector_has_lanes_and_reductions(on):
    @rt.kernel
    def looks(x, n, out):
        for k, value in enumerate(lanes(x.load(0, 4), n)):
            out[k] = value

    x = np.float32([4, -1, 8, 2])
    expected = list(lanes(x, 2))
    assert on.result(looks.over(1), x, 2, shape=len(expected)).tolist() == expected


def test_a_vector_that_crosses_the_edge_is_a_fault(on):
    @rt.kernel
    def fills(x, last: rt.Const):
        x.store(2, rt.vector(1, 4), mask=None if last is None else [True, True, True, last])

    base = on.zeros(8, rt.i32)
    for last in (None, True):
        with pytest.raises(IndexError, match="index 5"):
            on.run(fills.over(1), base[:5], last)
    assert not base.numpy().any()
    on.run(fills.over(1), base[:5], False)
    assert base.numpy().tolist() == [0, 0, 1, 1, 1, 0, 0, 0]


def test_a_vector_is_made_of_the_elements_of_others(on):
    @rt.kernel
    def shuffle(x: rt.Tensor, out: rt.Tensor):
        a, b, c = x.load(0, 4), x.load(4, 4), x.load(8, 2)
        out.store(0, rt.vector([b[3], a[0], b[0], a[2], a[2]]))
        out.store(5, rt.vector([c[1], a[1], c[0]]))
        out.store(8, rt.vector([b[2], b[1]]))

    got = on.result(shuffle.over(1), np.arange(10, dtype=np.int32), shape=10)
    assert got.tolist() == [7, 0, 4, 2, 2, 9, 1, 8, 6, 5]
