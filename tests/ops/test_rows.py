import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import rooftile as rt
from rooftile import ops
from rooftile.ops import _gelu, _rows
from tests.devices import DEVICES
from tests.ops.sass import built, count, shortest_run
from tests.ops.streaming import (
    FLOATS,
    assert_close,
    every_config,
    gpu_with_planes_of,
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


def exact(host):
    return torch.from_numpy(np.array(host, np.float64, order="C"))


def check_rows(x, host, device, out=None):
    """The softmax and both norms along the last axis."""
    columns = host.shape[-1:]
    weight, bias = noise(columns, host.dtype, 1), noise(columns, host.dtype, 2)
    w, b = rt.asarray(weight, device), rt.asarray(bias, device)
    assert_close(ops.softmax(x, out=out), exact(host).softmax(-1), 8, 0.01)
    want = functional.layer_norm(exact(host), columns, exact(weight), exact(bias))
    assert_close(ops.layer_norm(x, w, b, out=out), want, 8, 4)
    want = functional.rms_norm(exact(host), columns, exact(weight), 1e-6)
    assert_close(ops.rms_norm(x, w, out=out), want, 4, 0.01)


@on_every_device
@settings(max_examples=15)
@given(layout=layouts(), data=st.data())
def test_softmax_and_gelu_follow_torch_over_any_axis_and_strides(device, layout, data):
    host, x = strided(device, layout, noise)
    rank = host.ndim or 1
    axis = data.draw(st.integers(-rank, rank - 1))
    assert_close(ops.log_softmax(x, axis), exact(host).log_softmax(axis), 4, 1)
    assert_close(ops.gelu(x), functional.gelu(exact(host)), 4, 1)


@on_every_device
@settings(max_examples=10)
@given(layout=layouts(least_rank=1, least_extent=1))
def test_a_norm_follows_torch_in_place_with_any_strides(device, layout):
    host, x = strided(device, layout, noise)
    want = functional.layer_norm(exact(host), host.shape[-1:], eps=0.1)
    assert ops.layer_norm(x, eps=0.1, out=x) is x
    assert_close(x, want, 8, 1)


@on_every_device
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.long("wgpu")
def test_rows_work_in_every_float_type(device, dtype):
    need(device, dtype)
    host = noise((3, 77), dtype)
    x = rt.asarray(host, device)
    check_rows(x, host, device)
    for approximate in ("none", "tanh"):
        want = functional.gelu(exact(host), approximate=approximate)
        assert_close(ops.gelu(x, approximate), want, 4, 1)


@every_config(_rows)
@pytest.mark.long("wgpu")
def test_every_config_gets_rows_and_masked_softmax_right(device, config, monkeypatch):
    pin(monkeypatch, _rows, config)
    host = noise(shape_for(config))
    check_rows(laid_out(device, config, host), host, device, laid_out(device, config, host))
    host[:, :-2], host[:, -2:] = -np.inf, 0
    x = laid_out(device, config, host)
    np.testing.assert_array_equal(ops.softmax(x, out=x).numpy(), np.exp(host) / 2)


@every_config(_gelu)
def test_every_config_of_gelu_writes_its_elements_and_no_others(device, config):
    host = noise(shape_for(config))
    padded = rt.zeros((len(host) + 2, host.shape[1] + 2), device=device)
    _gelu.tuned_gelu(laid_out(device, config, host), padded[1:-1, 1:-1], "tanh", **config)
    assert_close(padded, np.pad(functional.gelu(exact(host), approximate="tanh"), 1), 4, 1)


@pytest.mark.parametrize("plane_dim", [4, 8, 16, 64])
@pytest.mark.parametrize("length", [300, 3000])
def test_rows_are_right_at_any_plane_size(plane_dim, length):
    host, device = noise((5, length)), gpu_with_planes_of(plane_dim)
    check_rows(rt.asarray(host, device), host, device)


@on_every_device
def test_softmax_and_gelu_at_the_extremes(device):
    host = np.full(8192, -np.inf, np.float32)
    host[-2:] = 0
    np.testing.assert_array_equal(ops.softmax(rt.asarray(host, device)).numpy(), np.exp(host) / 2)
    rows = np.array([[1e30, 1e30, 0], [np.nan, 1, 2], [1, 2, np.nan], [-np.inf] * 3], np.float32)
    assert_close(ops.softmax(rt.asarray(rows, device)), exact(rows).softmax(-1))
    far = np.array([30, -30, 3e38, -3e38], np.float32)
    for approximate in ("none", "tanh"):
        got = ops.gelu(rt.asarray(far, device), approximate)
        np.testing.assert_array_equal(got.numpy(), np.maximum(far, 0))


@on_every_device
def test_layer_norm_is_stable_far_from_zero(device):
    host = noise((2, 768)) + np.float32(1000)
    got = ops.layer_norm(rt.asarray(host, device)).numpy()
    np.testing.assert_allclose(got, functional.layer_norm(exact(host), (768,)), atol=2e-4)


@on_every_device
def test_layer_norm_of_a_constant_row_is_zeros(device):
    host = np.float32([[0.1], [100.1], [1234.567], [1e6 + 0.1], [-3.3e9]]).repeat(1000, 1)
    np.testing.assert_array_equal(ops.layer_norm(rt.asarray(host, device)).numpy(), 0)


def test_tuning_in_place_normalises_once():
    x, weight = noise((128, 1024)), noise(1024)
    want = functional.rms_norm(exact(x), (1024,), exact(weight), 1e-6)
    with rt.settings(tune_effort="full"):
        ops.rms_norm(x, weight, out=x)
    assert_close(x, want)


@pytest.mark.parametrize("device", ["sim:h100", *DEVICES[2:]])
@pytest.mark.parametrize(("rows", "length"), [(3, 24), (2, 1048)])
def test_a_gpu_moves_aligned_rows_by_runs_up_to_their_ends(device, rows, length):
    need(device, rt.bf16.dtype)
    host = noise((rows, length), rt.bf16.dtype)
    frames = [rt.asarray(np.pad(x, 8, constant_values=np.nan), device) for x in (host, 0 * host)]
    x, out = (frame[8:-8, 8:-8] for frame in frames)
    assert_close(ops.softmax(x, out=out), exact(host).softmax(-1), 8, 0.01)
    assert np.isnan(frames[1].numpy()).sum() == frames[1].size - host.size


@pytest.mark.parametrize("length", [1000, 4096])
def test_a_gpus_softmax_reads_once_and_takes_20_instructions_an_element(length):
    pytest.importorskip("cuda.bindings.nvrtc")
    [sass] = built(ops.softmax, "sm_90a", np.empty((512, length), rt.bf16.dtype))
    run = shortest_run(sass, "STG.E.128", 4)  # of a unit that has 32 elements
    assert count(run, "LDG") == count(run, "LDG.E.128") == 4 and count(run, "STG") == 4
    assert count(run, "MUFU.EX2") == 32 and len(run) <= 20 * 32
