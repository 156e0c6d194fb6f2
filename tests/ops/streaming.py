"""What the tests of the streaming ops share: arrays on devices, oracles' tolerances and pinning."""

from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import rooftile as rt
from rooftile.backends.sim.device import SimDevice
from tests.devices import DEVICES

BF16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float16), BF16, np.dtype(np.float32), np.dtype(np.float64)]

on_every_device = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def untuned():
    with rt.settings(tune_effort="off"):
        yield


def has(device, dtype):
    return any(known == np.dtype(dtype) for known in rt.device(device).properties.dtypes)


def need(device, dtype):
    if not has(device, dtype):
        pytest.skip(f"{device} has no {np.dtype(dtype)}")


def noise(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).normal(size=shape)).astype(dtype)


def assert_close(got, want, ulps=4, scale=0.0):
    """Within `ulps` of the result's type, at the size of `want` or at `scale` if that is more."""
    got = got.numpy() if isinstance(got, rt.Array) else got
    assert got.shape == np.shape(want)
    tolerance = ulps * float(ml_dtypes.finfo(got.dtype).eps)
    np.testing.assert_allclose(got.astype(np.float64), want, rtol=tolerance, atol=tolerance * scale)


@st.composite
def layouts(draw, least_rank=0, least_extent=0):
    """A shape to allocate, and a function that takes a strided view of such an array."""
    rank = draw(st.integers(least_rank, 4))
    extents = st.sampled_from([2, 3, 1, 9, 37, 0][: 6 - least_extent])
    shape = draw(st.tuples(*[extents] * rank).filter(lambda shape: np.prod(shape) < 1500))
    steps = draw(st.tuples(*[st.sampled_from([1, 1, 2, -1])] * rank))
    order = draw(st.permutations(range(rank)))
    index = (*(slice(None, None, step) for step in steps), ...)
    whole = tuple(n * abs(step) for n, step in zip(shape, steps, strict=True))
    return whole, lambda array: array[index].transpose(tuple(order))


def strided(device, layout, values):
    """The same view on the host and on the device."""
    whole, view = layout
    host = values(whole)
    return view(host), view(rt.asarray(host, device))


class Offer(dict):
    """A config, and whether it was offered for lines that lie side by side."""

    def __init__(self, config, across):
        super().__init__(config)
        if "steps" in config:  # shorter chunks show as much
            self["steps"] = 3
        if self.get("planes", 1) > 1:  # and so do fewer planes
            self.update(n=self["n"] // self["planes"] * 2, planes=2)
        self.across = across

    @property
    def label(self):
        return "-".join([*(f"{k}{v}" for k, v in self.items()), *["across"] * self.across])


def offered_configs(module, device):
    """Each config that the op in `module` offers `device`, for some layout."""
    flat, offers = rt.empty(1 << 18, device=device), []
    with rt.settings(device="cpu"):
        for length in (4, 64, 1024, 16384):
            rows = flat.reshape(-1, length)
            for x, across in (
                (rows, False),
                (rows.T, length > 4 and "topk" not in module.__name__),
            ):
                offers += [Offer(config, across) for config in module.configs_for(x)]
    return list({offer.label: offer for offer in offers}.values())


def every_config(module):
    cases = [
        pytest.param(device, config, id=f"{device}-{config.label}")
        for device in DEVICES
        for config in offered_configs(module, device)
    ]
    return pytest.mark.parametrize(("device", "config"), cases)


def pin(monkeypatch, module, config):
    for name in [name for name in vars(module) if name.startswith("tuned_")]:
        monkeypatch.setattr(module, name, partial(getattr(module, name), **config))


def shape_for(config):
    """Lines with a ragged end that span three chunks or steps, and do not fill the last tile."""
    return max(config["m"] + 3, 5), 2 * config["n"] * config.get("steps", 1) + 77


def laid_out(device, config, host):
    """`host` on the device, between NaNs, and dense in the direction that the config is for."""
    across = config.across
    padded = np.pad(host.T if across else host, 1, constant_values=np.nan)
    inner = rt.asarray(np.ascontiguousarray(padded), device)[1:-1, 1:-1]
    return inner.T if across else inner


@cache
def gpu_with_planes_of(units):
    device = SimDevice("sim")
    device._target.properties = replace(device.properties, plane_dim=units)
    return device
