import math

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops, tile
from rooftile.ops import _random
from rooftile.tile import Levels, Partitioning, Space
from tests.ops.streaming import (
    FLOATS,
    every_config,
    need,
    on_every_device,
    pin,
    shape_for,
    untuned,  # noqa: F401
)

SEED = 0x8000_0001_0000_0002


def words(*numbers):
    return tuple(np.array([n], np.uint32) for n in numbers)


def expected_uniform(count, seed=SEED):
    """From the generator on NumPy's ints, which the published vectors check."""
    counter = np.arange(count, dtype=np.uint32), np.zeros(count, np.uint32)
    first, _ = _random.threefry(words(seed & 0xFFFFFFFF, seed >> 32), counter)
    return ((first >> 8) / 2**24).astype(np.float32)


@pytest.mark.parametrize(
    ("key", "counter", "result"),
    [
        ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
        ((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 2, (0x1CB996FC, 0xBB002BE7)),
        ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
    ],
)
def test_the_generator_gives_the_published_threefry_vectors(key, counter, result):
    assert _random.threefry(words(*key), words(*counter)) == words(*result)


@every_config(_random)
def test_uniform_has_the_same_bits_on_every_device_and_config(device, config, monkeypatch):
    pin(monkeypatch, _random, config)
    shape = shape_for(config)
    got = ops.uniform(shape, seed=SEED, device=device).numpy()
    np.testing.assert_array_equal(got, expected_uniform(got.size).reshape(shape), strict=True)


@on_every_device
def test_a_draw_depends_on_the_index_and_not_on_the_strides(device):
    out = rt.zeros((6, 10), device=device)[:, ::2].T
    assert ops.uniform((5, 6), seed=SEED, out=out) is out
    np.testing.assert_array_equal(out.numpy().ravel(), expected_uniform(30))
    assert ops.uniform((), seed=SEED, device=device).numpy() == expected_uniform(1)[0]
    assert ops.normal((0, 3), seed=0, device=device).shape == (0, 3)


@on_every_device
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_draws_have_their_distributions(device, dtype):
    need(device, dtype)
    count = 20_000
    flat = ops.uniform(count, seed=1, dtype=dtype, device=device).numpy().astype(float)
    bell = ops.normal(count, seed=1, dtype=dtype, device=device).numpy().astype(float)
    assert flat.min() >= 0 and flat.max() < 1
    for sample in (flat, np.array([(1 + math.erf(v / math.sqrt(2))) / 2 for v in bell])):
        # Kolmogorov-Smirnov at 0.1%, plus a step of bf16.
        assert np.abs(np.sort(sample) - np.arange(count) / count).max() < 1.95 / count**0.5 + 2**-8
        assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 4 / count**0.5


@on_every_device
def test_a_kernel_draws_the_elements_of_the_same_array(device):
    @rt.kernel
    def draw(flat: rt.Tensor, bell: rt.Tensor, seed: int):
        i = rt.position()
        flat[i] = ops.uniform(i, seed=SEED)
        bell[i] = ops.normal(i, seed=seed)

    flat, bell = rt.empty(50, device=device), rt.empty(50, device=device)
    draw.over(50)(flat, bell, 7)
    np.testing.assert_array_equal(flat.numpy(), expected_uniform(50))
    np.testing.assert_allclose(bell.numpy(), ops.normal(50, seed=7).numpy(), atol=1e-5)


@on_every_device
def test_a_normal_draw_from_extreme_bits_is_finite(device):
    @rt.kernel
    def draw(bits: rt.Tensor, out: rt.Tensor):
        pair = (bits[rt.position()],) * 2
        out[rt.position()] = _random.box_muller(pair, pair, rt.f32)

    out = rt.empty(2, device=device)
    draw.over(2)(rt.asarray(np.array([0, 0xFFFFFFFF], np.uint32), device), out)
    np.testing.assert_allclose(out.numpy(), [0, math.sqrt(48 * math.log(2))], rtol=1e-5, atol=1e-3)


def test_a_kernel_draws_for_a_tile_of_indices():
    @rt.kernel
    def draw(p: Partitioning, out: rt.Tensor):
        for cube in p:
            tile.view(out, "i").at(cube).store(ops.uniform(cube.indices("i"), seed=SEED))

    draw[Partitioning(Space(i=50), Levels.leaf(i=16).cubes("i"))](out := np.empty(50, np.float32))
    np.testing.assert_array_equal(out, expected_uniform(50))


def test_a_kernel_cannot_draw_a_shape():
    @rt.kernel
    def draw(out: rt.Tensor):
        out[0] = ops.uniform((2, 3), seed=1)

    with pytest.raises(rt.CompileError, match="takes an int index"):
        draw.over(1)(np.zeros(1, np.float32))
