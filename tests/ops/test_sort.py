"""sort and argsort, and topk where it sorts."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt
from rooftile import ops
from rooftile.backends.sim.device import SimDevice
from rooftile.ops import _sort
from rooftile.ops._sort import on_cores
from tests.devices import DEVICES
from tests.ops.sorts import (
    KINDS,
    TYPES,
    assert_same_bits,
    check,
    check_random,
    check_topk,
    stable_order,
    values_of,
)
from tests.ops.streaming import (
    layouts,
    need,
    on_every_device,
    strided,
    untuned,  # noqa: F401
)

F32, I64 = np.dtype(np.float32), np.dtype(np.int64)


def check_kind(device, kind, shape, dtype=F32, descending=False):
    host = values_of(kind, shape, dtype)
    check(rt.asarray(host, device), host, descending=descending)


@pytest.fixture
def small_tiles(monkeypatch):
    """A GPU's every way of sorting, on few elements."""
    monkeypatch.setattr(_sort, "tuned_sort", partial(_sort.tuned_sort, short=8, units=32, items=2))


def test_nan_is_greatest_and_equal_elements_keep_their_order_and_bits():
    x = np.float32([0.0, np.nan, -0.0, 2, -np.nan, -np.inf, 0.0, np.inf])
    assert ops.argsort(x).tolist() == [5, 0, 2, 6, 3, 7, 1, 4]
    assert ops.argsort(x, descending=True).tolist() == [1, 4, 7, 3, 0, 2, 6, 5]
    assert_same_bits(ops.sort(x), x[[5, 0, 2, 6, 3, 7, 1, 4]])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_type_is_ordered_to_the_ends_of_its_range(dtype, small_tiles):
    check_kind("sim", "extremes", (2, 7), dtype)
    check_kind("sim", "any bits", (1, 50), dtype, descending=True)
    check_kind("sim", "extremes", (1, 50), dtype)


@pytest.mark.parametrize("dtype", [F32, I64], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_cpu_sorts_keys_of_any_spread(kind, dtype):
    for shape in ((40, 19), (9, 33), (3, 1001), (1, 70_001)):
        check_kind("cpu", kind, shape, dtype, descending=shape[0] == 3)
    check_kind("cpu", kind, (2, 20_000), dtype, descending=True)


def test_a_cpu_sorts_narrow_keys():
    for kind in KINDS:
        host = values_of(kind, 40_001, np.uint16)
        assert_same_bits(ops.sort(host), np.sort(host))


@pytest.mark.parametrize("distinct", [1, 2, 9, 32, 33])
def test_few_values_are_sorted_whatever_turns_up_among_them(distinct):
    random = np.random.default_rng(distinct)
    values = np.float32([0, np.nan, *random.normal(size=distinct)])[:distinct]
    for rare in ([], [-0.0], [-np.nan, 7], random.normal(size=50)):
        host = random.choice(values, (1, 70_001))
        host[0, random.integers(0, host.size, len(rare))] = rare
        for descending in (False, True):
            want = np.take_along_axis(host, stable_order(host, descending=descending), 1)
            assert_same_bits(ops.sort(host, descending=descending), want)


def test_a_network_sorts_every_length_and_puts_back_zeros_and_nans():
    for length in (*range(1, 140), 255, 257, 1000, 1024):
        host = values_of("extremes" if length % 3 else "normal", (19, length), F32, seed=length)
        order = stable_order(host, descending=length % 2 == 0)
        want = np.take_along_axis(host, order, 1)
        assert_same_bits(ops.sort(host, descending=length % 2 == 0), want)
        assert_same_bits(ops.sort(host.T.copy(), 0, descending=length % 2 == 0).T, want)


@pytest.mark.parametrize("seed", range(30))
def test_random_sorts_on_a_cpu(seed):
    check_random("cpu", seed, [F32, I64])


def test_a_cpu_stays_within_its_arrays(monkeypatch):
    for name in ("sort_by_network", "rank_lines", "sort_lines", "deal_chunks", "sort_buckets"):
        checked = rt.kernel(getattr(on_cores, name).__wrapped__, plane_dim=1)
        monkeypatch.setattr(on_cores, name, checked)
    for kind in KINDS:
        for shape in ((3, 5), (3, 32), (5, 65), (2, 16_384), (2, 90_001)):
            host = values_of(kind, shape, np.float64)
            order = ops.argsort.__wrapped__(host)  # past the launch lists of other tests
            np.testing.assert_array_equal(order, stable_order(host))
    for shape in ((8, 8), (37, 509)):
        host = values_of("extremes", shape, np.float64)
        want = np.take_along_axis(host, stable_order(host), 1)
        assert_same_bits(ops.sort.__wrapped__(host), want)


def test_denormals_are_sorted_where_the_processor_takes_them_for_zero():
    host = np.random.default_rng(0).integers(0, 2**24, (1, 40_000), np.int32).view(F32)
    orders = stable_order(host), stable_order(host[:, :500])
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor has no such mode")
    try:
        found = ops.argsort(host), ops.argsort(host[:, :500])
    finally:
        torch.set_flush_denormal(False)
    assert all(map(np.array_equal, found, orders))


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("shape", [(3, 20), (2, 200), (2, 4500)], ids=str)
def test_a_gpu_sorts_short_lines_tiles_and_long_lines(device, shape):
    host = values_of("mixed", shape, F32, seed=1)
    found = ops.argsort(rt.asarray(host, device), descending=True)
    np.testing.assert_array_equal(found.numpy(), stable_order(host, descending=True))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float64], ids=str)
def test_a_gpu_takes_a_pass_for_each_byte(dtype, small_tiles):
    check_kind("sim", "any bits", (2, 150), dtype)


@pytest.mark.parametrize(("plane_dim", "features"), [(4, {"plane_ops"}), (32, set())])
def test_a_cube_takes_several_tiles_with_or_without_planes(plane_dim, features, small_tiles):
    device = SimDevice("sim")
    device._target.properties = replace(
        device.properties, cores=1, plane_dim=plane_dim, features=frozenset(features)
    )
    check_kind(device, "repeats", (4, 333), np.int16)


@pytest.mark.parametrize("device", DEVICES[2:])
def test_packed_elements_are_sorted_too(device):
    need(device, np.int8)
    host = values_of("any bits", (2, 4501), np.int8)
    assert_same_bits(ops.sort(rt.asarray(host, device)).numpy(), np.sort(host))


@pytest.mark.parametrize("device", DEVICES[:2])
@settings(max_examples=5)
@given(layout=layouts(least_rank=1), data=st.data())
def test_any_axis_and_strides(device, layout, data):
    host, x = strided(device, layout, lambda shape: values_of("few", shape, F32))
    check(x, host, data.draw(st.integers(-host.ndim, host.ndim - 1)), data.draw(st.booleans()))


@pytest.mark.parametrize("length", [5, 300, 40_000])
def test_out_may_be_strided_or_x_itself(length):
    host = values_of("normal", (2, length, 3), F32)
    x, order = host.copy(), np.full((2, 2 * length, 3), -1)
    assert ops.argsort(x, 1, out=order[:, ::-2]).base is order
    assert (order[:, ::-2] == stable_order(host, 1)).all() and (order[:, ::2] == -1).all()
    assert ops.sort(x, 1, out=x) is x and (x == np.sort(host, 1)).all()
    row = host[0, :, 0].copy()
    assert (ops.sort(row, out=row) == x[0, :, 0]).all()


def test_a_broadcast_array_is_sorted():
    row = values_of("normal", 100, F32)
    for axis in (0, 1):
        host = np.broadcast_to(row, (70, 100))
        np.testing.assert_array_equal(ops.argsort(host, axis), stable_order(host, axis))


def test_a_tensor_gives_tensors():
    x = torch.from_numpy(values_of("few", (3, 100), F32))
    values, indices = torch.sort(x, stable=True, descending=True)
    assert torch.equal(ops.sort(x, descending=True), values)
    assert torch.equal(ops.argsort(x, descending=True), indices)


def test_a_graph_sorts_lines_of_changing_length():
    both = rt.graph(lambda x, n: (ops.sort(x[:n]), ops.argsort(x[:n], descending=True)))
    host = values_of("repeats", 70_000, F32)
    for n in (3, 0, 1, 20, 32, 33, 900, 5000, 16_384, 16_385, 30_000, 70_000, 66_000, 40, 2):
        values, order = both(host, n)
        np.testing.assert_array_equal(values, np.sort(host[:n]))
        np.testing.assert_array_equal(order, stable_order(host[:n], descending=True))


@on_every_device
def test_topk_of_many_is_the_start_of_a_descending_sort(device):
    cases = [((3, 30), 12), ((2, 200), 90), ((2, 200), 200)]
    for shape, k in cases + [((2, 50_000), k) for k in (1999, 49_999) if device == "cpu"]:
        host = values_of("mixed", shape, F32, seed=k)
        check_topk(rt.asarray(host, device), host, k)


@pytest.mark.parametrize("op", [ops.sort, ops.argsort])
@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (np.ones((2, 3), F32), {"axis": 2}, "axis 2 is out of range for 2 axes"),
        (np.ones((2, 3), F32), {"axis": None}, "axis must be an int, not None"),
        (np.ones((), F32), {}, "axis -1 is out of range for 0 axes"),
        (np.ones((2, 3), np.complex64), {}, "x is c.*: convert it"),
        (np.ones((2, 3), F32), {"descending": "no"}, "descending must be True or False, not 'no'"),
        (np.ones((3, 2), F32), {}, "out is .* but must be"),
    ],
)
def test_a_bad_argument_is_refused_and_nothing_is_written(op, x, options, message):
    out = np.full((2, 3), 7, F32 if op is ops.sort else I64)
    with pytest.raises(rt.LaunchError, match=f"^{op.__name__}: {message}"):
        op(x, out=out, **options)
    assert (out == 7).all()
