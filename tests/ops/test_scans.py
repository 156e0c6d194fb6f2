"""cumsum and topk."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rooftile as rt
from rooftile import ops
from rooftile.ops import _cumsum, _topk
from tests.ops.streaming import (
    BF16,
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


def whole_numbers(shape):
    """Their sums are exact in any order, and they have ties."""
    return np.asarray(np.rint(3 * noise(shape)))


def check_topk(x, host, k, axis=-1):
    values, indices = ops.topk(x, k, axis)
    ranked = torch.from_numpy(np.array(host, np.float64, order="C")).sort(
        dim=axis, descending=True, stable=True
    )
    assert values.dtype == host.dtype
    np.testing.assert_array_equal(values.numpy().astype(float), ranked.values.narrow(axis, 0, k))
    np.testing.assert_array_equal(indices.numpy(), ranked.indices.narrow(axis, 0, k))


@on_every_device
@settings(max_examples=12)
@given(layout=layouts(least_rank=1), data=st.data())
def test_cumsum_and_topk_work_over_any_axis_and_strides(device, layout, data):
    host, x = strided(device, layout, whole_numbers)
    axis = data.draw(st.integers(-host.ndim, host.ndim - 1))
    np.testing.assert_array_equal(ops.cumsum(x, axis).numpy(), host.cumsum(axis), strict=True)
    check_topk(x, host, data.draw(st.integers(0, host.shape[axis])), axis)


@on_every_device
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int32, np.float16, BF16, float], ids=str)
def test_cumsum_and_topk_work_in_other_types(device, dtype):
    need(device, dtype)
    host = np.random.default_rng(0).integers(0, 100, (2, 90)).astype(dtype)
    x, summed = rt.asarray(host, device), host.cumsum(1).dtype
    summed = summed if has(device, summed) else np.dtype(f"{summed.kind}4")
    want = host.astype(float).cumsum(1).astype(summed)
    np.testing.assert_array_equal(ops.cumsum(x, 1).numpy(), want, strict=True)
    check_topk(x, host, 3)


@every_config(_cumsum)
@pytest.mark.long("wgpu")
def test_every_config_of_cumsum_carries_across_chunks_in_place(device, config, monkeypatch):
    pin(monkeypatch, _cumsum, config)
    host = whole_numbers(shape_for(config))
    host[0, -9] = np.inf
    x = laid_out(device, config, host)
    np.testing.assert_array_equal(ops.cumsum(x, 1, out=x).numpy(), host.cumsum(1))


@pytest.mark.parametrize("plane_dim", [4, 64])
@pytest.mark.parametrize("length", [300, 3000])
def test_cumsum_is_right_at_any_plane_size(plane_dim, length):
    host = whole_numbers((3, length))
    got = ops.cumsum(rt.asarray(host, gpu_with_planes_of(plane_dim)), -1)
    np.testing.assert_array_equal(got.numpy(), host.cumsum(-1))


@every_config(_topk)
def test_every_config_of_topk_puts_nan_first_and_keeps_ties_in_order(device, config, monkeypatch):
    pin(monkeypatch, _topk, config)
    host = whole_numbers((3, 2 * config["span"] + 45))
    host[0, [70, -1]] = np.nan
    host[1] = -np.inf
    check_topk(laid_out(device, config, host), host, 5)


def test_topk_of_a_whole_line_sorts_it():
    host = noise(20_000)
    check_topk(rt.asarray(host), host, len(host))
