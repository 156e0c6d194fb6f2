import itertools
import math
import operator
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt
from rooftile import ops
from rooftile.ops import _reductions
from tests.ops.streaming import (
    BF16,
    FLOATS,
    assert_close,
    every_config,
    gpu_with_planes_of,
    has,
    laid_out,
    layouts,
    need,
    noise,
    on_every_device,
    pin,
    shape_for,
    strided,
    untuned,  # noqa: F401
)

EXACT = ("max", "min", "argmax", "argmin")
NAMES = ("sum", "prod", "mean", "var", "logsumexp", *EXACT)


def expected(name, x, axis=None, keepdims=False):
    if name == "logsumexp":
        with np.errstate(divide="ignore"):
            return np.log(np.exp(x.astype(np.float64)).sum(axis, keepdims=keepdims))
    with warnings.catch_warnings(action="ignore"):  # the mean of nothing
        return getattr(np, name)(x.astype(np.float64), axis, keepdims=keepdims)


def check(name, got, want, scale=1.0):
    if name in EXACT:
        np.testing.assert_array_equal(got.numpy().astype(np.float64), want, strict=False)
        assert got.shape == want.shape
    else:
        assert_close(got, want, 8, scale)


@on_every_device
@settings(max_examples=40)
@given(layout=layouts(), keepdims=st.booleans(), data=st.data())
def test_reductions_follow_numpy_over_any_axes_and_strides(device, layout, keepdims, data):
    host, x = strided(device, layout, noise)
    name = data.draw(st.sampled_from(["sum", "var", "max", "argmin"]))
    one = st.integers(-host.ndim, host.ndim - 1) if host.ndim else st.nothing()
    many = st.lists(one, unique_by=lambda axis: axis % host.ndim).map(tuple)
    axis = data.draw(st.none() | one | (many if host.ndim and name != "argmin" else st.nothing()))
    try:
        want = expected(name, host, axis, keepdims)
    except ValueError:
        with pytest.raises(rt.LaunchError, match=f"{name}: there is no element"):
            getattr(ops, name)(x, axis, keepdims=keepdims)
    else:
        got = getattr(ops, name)(x, axis, keepdims=keepdims)
        check(name, got, want, math.sqrt(host.size))


@on_every_device
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_every_reduction_works_in_every_float_type(device, dtype):
    need(device, dtype)
    host = (1 + noise((3, 41)) / 8).astype(dtype)
    for name in NAMES:
        got = getattr(ops, name)(rt.asarray(host, device), 1)
        assert name.startswith("arg") or got.dtype == dtype
        check(name, got, expected(name, host, 1), 0)


@on_every_device
@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.uint64], ids=str)
def test_ints_and_bools_get_numpys_values_and_types(device, dtype):
    need(device, dtype)
    host = np.random.default_rng(0).integers(-128, 128, (3, 41)).astype(dtype)
    for name in ("sum", "prod", "mean", "max", "argmin"):
        got, want = getattr(ops, name)(rt.asarray(host, device), 1), getattr(np, name)(host, 1)
        if not has(device, want.dtype):
            want = want.astype(f"{want.dtype.kind}4")
        assert got.dtype == want.dtype
        if name == "mean":
            assert_close(got, want)
        else:
            np.testing.assert_array_equal(got.numpy(), want)


def with_nans_and_ties(config):
    host = noise(shape_for(config))
    length = host.shape[1]
    host[0, [length // 2 + 1, -1]] = np.nan
    host[1] = -np.inf
    host[2, [length // 2 + 7, length // 2 + 32, -2]] = 9
    host[3, -1] = 9
    return host


@every_config(_reductions)
def test_every_config_sums_and_finds_the_greatest_or_nan(device, config, monkeypatch):
    pin(monkeypatch, _reductions, config)
    host = noise(shape_for(config))
    scale = host.shape[1] ** 0.5
    check("sum", ops.sum(laid_out(device, config, host), 1), expected("sum", host, 1), scale)
    host = with_nans_and_ties(config)
    check("max", ops.max(laid_out(device, config, host), 1), expected("max", host, 1))


@every_config(_reductions)
def test_every_config_finds_the_first_nan_or_tie(device, config, monkeypatch):
    pin(monkeypatch, _reductions, config)
    host = with_nans_and_ties(config)
    check("argmax", ops.argmax(laid_out(device, config, host), 1), expected("argmax", host, 1))


@pytest.fixture(params=[3, 4])
def by_turns(request, monkeypatch):
    """Pins a config that reads several lines by turns, with chunks short enough to test cheaply."""
    pin(monkeypatch, _reductions, {"m": request.param, "n": 4096, "planes": 1})


def test_reading_by_turns_takes_each_element_once(by_turns):
    host = np.random.default_rng(0).integers(-99, 99, (16, 9000), np.int32)
    for count, length in itertools.product([2, 3, 4, 7, 16], [17, 100, 4096, 4097, 4300, 9000]):
        x, out = host[:count, :length], np.full(count + 9, 7)
        ops.sum(x, 1, out=out[:count])
        assert out.tolist() == [*x.sum(1), *[7] * 9]
    for x in (host[:2, :50], host[:2]):
        assert (ops.reduce(x, operator.xor, 0, 1) == np.bitwise_xor.reduce(x, 1)).all()


@pytest.mark.parametrize("name", ["var", "logsumexp"])
def test_lines_read_by_turns_keep_their_own_centres(by_turns, name):
    host = noise((3, 8, 333)) + 20 * noise((3, 8, 1), seed=1)
    for axis in (2, (0, 2)):
        x = host[:2, 1:]  # two axes that do not merge
        assert_close(getattr(ops, name)(x, axis), expected(name, x, axis), 8, 1)


def test_a_position_is_not_found_by_the_config_that_won_for_a_sum():
    x = np.random.default_rng(0).integers(-9, 9, (100, 1003), np.int32)
    with rt.settings(tune_effort="minimal"):
        assert (ops.sum(x, 1) == x.sum(1)).all()
        assert (ops.argmax(x, 1) == x.argmax(1)).all()


@pytest.mark.parametrize("plane_dim", [4, 8, 16, 64])
@pytest.mark.parametrize("length", [300, 3000])
def test_reductions_are_right_at_any_plane_size(plane_dim, length):
    host = noise((5, length))
    x = rt.asarray(host, gpu_with_planes_of(plane_dim))
    for name in ("logsumexp", "argmin"):
        check(name, getattr(ops, name)(x, -1), expected(name, host, -1))


@on_every_device
def test_max_and_argmax_of_nan_infinities_and_ties(device):
    rows = [[2, np.nan, 9, np.nan], [-np.inf] * 4, [1, 7, 7, 0], [-1, -0.0, 0.0, -1]]
    x = rt.asarray(np.array(rows, np.float32), device)
    np.testing.assert_array_equal(ops.max(x, 1).numpy(), [np.nan, -np.inf, 7, 0])
    assert ops.argmax(x, 1).numpy().tolist() == [1, 0, 1, 1]
    assert ops.argmin(x, 1).numpy().tolist() == [1, 0, 3, 0]


@on_every_device
def test_a_flat_argmax_counts_row_by_row_whatever_the_strides(device):
    host = np.zeros((40, 50), np.float32)
    host[3, 20] = host[30, 2] = 1
    assert int(ops.argmax(rt.asarray(host, device).T)) == host.T.argmax()


@on_every_device
@pytest.mark.parametrize("dtype", [np.float16, BF16], ids=str)
def test_narrow_floats_accumulate_in_f32(device, dtype):
    need(device, dtype)
    assert ops.sum(rt.asarray(np.ones(10_000, dtype), device)).numpy() == np.array(10_000, dtype)
    assert ops.mean(rt.asarray(np.full(1000, 200, dtype), device)).numpy() == 200


@pytest.mark.parametrize(("shape", "axis"), [((1 << 25) + 64, None), ((300_000, 16), 0)])
def test_long_sums_keep_pairwise_accuracy(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    want = np.full(x.shape[1:], float(x.flat[0]) * len(x))
    assert_close(ops.sum(x, axis), want, 6)


@on_every_device
def test_var_is_stable_far_from_zero_and_logsumexp_near_overflow(device):
    host = noise((2, 1000)) + np.float32(10_000)
    x = rt.asarray(host, device)
    np.testing.assert_allclose(ops.var(x, 1).numpy(), expected("var", host, 1), rtol=1e-5)
    rows = [[1000, 1000], [-np.inf, -np.inf], [np.inf, 1], [np.nan, 1], [-np.inf, 3]]
    got = ops.logsumexp(rt.asarray(np.array(rows, np.float32), device), 1)
    assert_close(got, torch.tensor(rows, dtype=torch.float64).logsumexp(1).numpy())


@on_every_device
def test_reducing_nothing_gives_the_identity(device):
    x = rt.empty((0, 3), device=device)
    for name, want in {"sum": 0, "prod": 1, "mean": np.nan, "logsumexp": -np.inf}.items():
        np.testing.assert_array_equal(getattr(ops, name)(x, 0).numpy(), [want] * 3)
    assert ops.max(x, 1).shape == (0,)


@rt.function
def gcd(a, b):
    while b != 0:
        a, b = b, a % b
    return a


@on_every_device
def test_reduce_takes_a_function_that_branches(device):
    host = np.random.default_rng(0).integers(1, 50, (3, 3000), np.int32) * np.int32(
        [[6], [35], [1]]
    )
    assert ops.reduce(rt.asarray(host, device), gcd, 0, -1).numpy().tolist() == [6, 35, 1]


def test_reduce_sees_a_change_to_what_its_function_reads():
    def capped_sum(a, b):
        return rt.minimum(a + b, cap)

    for cap in (5, 7):
        assert ops.reduce(np.ones(9, np.int32), capped_sum, 0) == cap


def test_a_broadcast_input_is_read_as_numpy_reads_it():
    x = np.broadcast_to(np.arange(5, dtype=np.float32)[:, None], (3, 5, 40))
    for axis in (None, 0, (0, 2)):
        np.testing.assert_array_equal(ops.sum(x, axis), x.sum(axis))


def test_a_tuned_reduction_gives_the_same_bits_on_any_number_of_threads(monkeypatch):
    x = noise((2, 200_000))
    with rt.settings(tune_effort="full"):
        record = _reductions.tuned_reduction.explain(x, np.empty(2, np.float32), "var")
    assert {candidate.fate for candidate in record.candidates} <= {"winner", "slower", "dropped"}
    pin(monkeypatch, _reductions, record.winner)
    with rt.settings(threads=1):
        alone = ops.var(x, 1)
    assert ops.var(x, 1).tobytes() == alone.tobytes()
