"""What is particular to the emitted C++. These run on "cuda:0": a GPU, or the stand-in."""

import re

import numpy as np
import pytest

import rooftile as rt


def put(x):
    return rt.asarray(x, device="cuda:0")


@rt.kernel
def blend(x, row, out):
    i, j = rt.position()
    v = rt.f32(x[i, j])
    if v > 20:
        v = v / row[j] + i
    out[i, j] = v + j


@pytest.mark.parametrize("dtype", [rt.u8, rt.bf16, rt.f32, rt.f64], ids=str)
def test_units_that_take_several_elements_write_each_once_and_no_more(dtype):
    x = np.random.default_rng(0).integers(0, 40, (5, 64)).astype(dtype)
    row = np.full(64, 2, np.float32)
    i, j = np.indices(x.shape)
    want = (np.where(x > 20, x.astype("f4") / 2 + i, x.astype("f4")) + j).astype(dtype)
    for columns in (1, 2, 15, 16, 37, 64):
        out = rt.zeros(x.shape, dtype, "cuda:0")
        blend.over((5, columns))(put(x), put(row), out)
        assert (out.numpy() == np.where(j < columns, want, 0)).all()


@pytest.mark.parametrize("dtype", [rt.bf16, rt.f32], ids=str)
def test_units_whose_elements_lie_far_apart_write_each_once_and_no_more(dtype):
    x = np.random.default_rng(0).integers(0, 40, (43, 3)).astype(dtype)
    i, j = np.indices(x.shape)
    want = (np.where(x > 20, x.astype("f4") / 2 + i, x.astype("f4")) + j).astype(dtype)
    for rows in (1, 3, 4, 8, 9, 25, 43):
        out = rt.zeros(x.shape, dtype, "cuda:0")
        blend.over((rows, 3))(put(x), put(np.full(3, 2, "f4")), out)
        assert (out.numpy() == np.where(i < rows, want, 0)).all()
    blend.over((44, 3))(put(x), put(np.full(3, 2, "f4")), out)
    with pytest.raises(IndexError, match=r"\b43\b"):
        rt.synchronize()


@pytest.mark.parametrize("skip", [0, 1])
def test_a_load_still_follows_a_store_through_another_name(skip):
    @rt.kernel
    def twice(x, alias):
        i = rt.position()
        x[i] = x[i] + 1
        x[i] = alias[i] * 2

    x = put(np.arange(70, dtype="f4"))[skip:]
    twice.over(len(x))(x, x)
    assert x.numpy().tolist() == [2 * (i + 1) for i in range(skip, 70)]


@rt.kernel
def gather(x, places, out):
    i = rt.position()
    out[i] = x[places[i]]


def test_a_fault_inside_a_group_of_elements_names_its_own_index():
    x, places = put(np.arange(50, dtype="f4")), np.arange(64, dtype="i4") % 50
    whole = rt.zeros(64, device="cuda:0")
    gather.over(23)(x, put(places), whole[:22])
    with pytest.raises(IndexError, match=r"\b22\b"):
        rt.synchronize()
    assert not whole.numpy()[22:].any()
    places[9] = 77
    gather.over(64)(x, put(places), whole)
    with pytest.raises(IndexError, match=r"\b77\b"):
        rt.synchronize()


@rt.kernel
def wander(x, out):
    unit = rt.unit_pos()
    total = 0
    for step in range(x[unit] % 7):
        if (x[unit] >> step) & 1:
            total += rt.plane_sum(unit)
            if total % 5 == 0:
                break
            if total % 7 == 0:
                out[unit] = -total
                return
        elif step == 2:
            continue
        else:
            total += rt.plane_exclusive_sum(unit + step)
        total += rt.plane_max(total)
    out[unit] = total + rt.plane_inclusive_sum(1)


@pytest.mark.parametrize("units", [64, 45])
def test_plane_operations_see_just_the_lanes_that_reach_them(units):
    for seed in range(5):
        x = np.random.default_rng(seed).integers(0, 999, units)
        want, got = np.zeros(units, "i8"), rt.zeros(units, rt.i64, "cuda:0")
        with rt.settings(device="sim"):
            wander[1, units](x, want)
        wander[1, units](put(x), got)
        assert got.numpy().tolist() == want.tolist()


def test_a_failed_unit_holds_up_no_barrier_and_no_waiting_loop():
    @rt.kernel
    def waits(x, flag):
        value = x[rt.unit_pos()]
        rt.sync_cube()
        if rt.unit_pos() == 63:
            rt.atomic_exchange(flag, 0, 1)
        while rt.atomic_add(flag, 0, 0) == 0:
            pass
        x[0] = rt.plane_sum(value)

    waits[1, 64](rt.zeros(63, device="cuda:0"), rt.zeros(1, rt.i32, "cuda:0"))
    with pytest.raises(IndexError, match="63"):
        rt.synchronize()


def test_loops_whose_last_step_would_overflow_still_end():
    @rt.kernel
    def count(bounds, out):
        for _ in range(bounds[0], bounds[1], 5):
            out[0] += 1
        for _ in range(-bounds[0], -bounds[1], bounds[2]):
            out[1] += 1

    out = rt.zeros(2, rt.i32, "cuda:0")
    count[1, 1](put(np.array([2**63 - 12, 2**63 - 1, -4])), out)
    assert out.numpy().tolist() == [3, 3]


def test_atomic_sums_keep_denormals():
    @rt.kernel
    def total(x, out):
        rt.atomic_add(out, 0, x[rt.position()])

    out = rt.zeros(1, device="cuda:0")
    total.over(100)(put(np.full(100, 2.0**-149, "f4")), out)
    assert out.numpy()[0] == np.float32(100 * 2.0**-149)


def test_a_cube_can_have_all_of_the_shared_memory():
    size = rt.device("cuda:0").properties.shared_bytes

    @rt.kernel
    def ends(out):
        memory = rt.shared(size, rt.u8)
        memory[size - 1 - rt.unit_pos()] = rt.unit_pos()
        rt.sync_cube()
        out[rt.unit_pos()] = memory[size - 64 + rt.unit_pos()]

    out = rt.zeros(64, rt.u8, "cuda:0")
    ends[1, 64](out)
    assert out.numpy().tolist() == list(range(63, -1, -1))


@pytest.mark.parametrize("dtype", [rt.bool_, rt.i8, rt.f16, rt.u32, rt.i64], ids=str)
def test_wide_accesses_keep_elements_in_order(dtype):
    @rt.kernel
    def reverse(x, out):
        for width in rt.unroll((2, 4, 16)):
            at = rt.unit_pos() * width
            out.store((width, at), x.load(at, width)[::-1])

    x = np.random.default_rng(1).integers(-1, 2, 32).astype(dtype)
    out = rt.zeros((17, 32), dtype, "cuda:0")
    reverse[1, 2](put(x), out)
    for width in (2, 4, 16):
        want = x[: 2 * width].reshape(2, width)[:, ::-1].ravel()
        assert out.numpy()[width, : 2 * width].tolist() == want.tolist()


def test_a_unit_can_have_all_of_its_local_memory():
    size = rt.device("cuda:0").properties.local_bytes

    @rt.kernel
    def ends(places):
        memory = rt.local(size, rt.u8)
        for i in range(size):
            memory[i] = i % 251
        places[rt.unit_pos()] = memory[places[rt.unit_pos()]]

    places = put(np.array([7, size - 1]))
    ends[1, 2](places)
    assert places.numpy().tolist() == [7, (size - 1) % 251]


@rt.kernel
def sample(x, start, step, out):
    out[rt.position()] = x[(start + step * rt.position()) % len(x)]


def test_usual_code_indexes_in_32_bits():
    x = put(np.zeros((8, 9), "f4"))
    source = blend.over((8, 9)).compile(x, x[0], x).source
    assert "i32 stride0_0" in source and not re.search(r"i64 (stride|extent|arg)", source)


def test_ints_and_offsets_on_both_sides_of_32_bits_are_right_in_launches_and_replays():
    x, out = put(np.arange(97, dtype="i4")), rt.zeros(5, rt.i32, "cuda:0")
    for _ in range(2):
        for start in (1, 2, 2**29, 2**29 + 1, 2**31 - 1, 2**31, -(2**29) - 1, 2**40):
            for step in (3, 2**29, 2**33):
                sample.over(5)(x, start, step, out)
                assert out.numpy().tolist() == [(start + step * i) % 97 for i in range(5)]

    huge = rt.empty(2**31 + 2**20, rt.u8, "cuda:0")
    for step in (1, 2, 2**20, 2**29 - 1, 2**29, 2**29 + 2**10):
        for view in (huge[: 4 * step + 1 : step], huge[4 * step :: -step]):
            view[...] = values = np.arange(5) + step % 199
            sample.over(5)(view, 0, 1, out)
            assert out.numpy().tolist() == values.tolist()


def test_arguments_of_every_size_arrive_whole():
    @rt.kernel
    def spread(a, b, c, d, e, f, g, out):
        for i, value in rt.unroll(enumerate((a, b, c, d, e, f, g))):
            out[i] = value

    values = np.int8(-3), 0.1, np.float16(1.5), True, np.uint64(2**63), rt.bf16(-2), np.float32(7)
    out = rt.zeros(7, rt.f64, "cuda:0")
    spread[1, 1](*values, out)
    assert out.numpy().tolist() == [float(value) for value in values]


def test_strided_views_are_read_and_written_with_no_other_byte_touched():
    want = np.arange(60, dtype="i2").reshape(3, 4, 5)
    x = put(want)
    for index, value in [
        (np.s_[::-1, 1::2], np.arange(5)),
        (np.s_[1], 258),
        (np.s_[2], -1),
        (np.s_[..., 3], np.arange(12).reshape(3, 4)),
        (np.s_[0, 0, 0], 9),
        (np.s_[:0], 9),
    ]:
        x[index] = want[index] = value
        assert (x.numpy() == want).all() and (x[index].numpy() == want[index]).all()
    assert (x.T.numpy() == want.T).all()


@rt.kernel
def gated(gate, up, out):
    at = rt.position()
    v = rt.f32(gate[at])
    out[at] = v / (1 + rt.exp(-v)) * up[at]


@pytest.mark.parametrize(
    ("shape", "dtype", "load", "count"),
    [
        ((4096,), rt.f32, "LDG.E.128", 2),
        ((4096,), rt.bf16, "LDG.E.128", 2),
        ((8, 512), rt.bf16, "LDG.E.128", 2),
        ((8, 511), rt.f32, "LDG.E", 4),
    ],
    ids=str,
)
def test_a_unit_has_16_bytes_or_more_in_flight_before_it_computes(shape, dtype, load, count):
    x = rt.empty(shape, dtype, "cuda:0")
    assembly = gated.over(shape).compile(x, x, x, target="cuda:sm_90a").assembly
    steps = re.findall(r"\b(LDG[.\w]*|MUFU\.RCP|BRA|EXIT|STL)\b", assembly)
    assert " ".join([load] * count) in " ".join(steps) and "STL" not in steps
