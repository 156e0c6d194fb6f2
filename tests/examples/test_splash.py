"""The tank of water and jelly, beside CPython and the laws of motion."""

import dataclasses

import numpy as np
from PIL import Image

import rooftile as rt
from examples import splash


def test_particles_spread_as_in_cpython_and_keep_their_mass_and_momentum():
    rng, whole = np.random.default_rng(0), splash.scene()
    fields = [getattr(whole, f.name).numpy()[::100].copy() for f in dataclasses.fields(whole)]
    for field in fields[2:]:
        field += rng.normal(0, 0.1, field.shape)
    theirs = splash.Particles(*(field.copy() for field in fields))
    ours = splash.Particles(*map(rt.asarray, fields))
    count, want = len(theirs.kind), np.zeros((97, 65, 3), np.float32)
    for i in range(count):
        splash.spread_one(i, theirs, want)
    splash.spread.over(count)(ours, grid := rt.zeros(want.shape, rt.f32))
    np.testing.assert_allclose(grid.numpy(), want, atol=1e-5)
    np.testing.assert_allclose(ours.strain.numpy(), theirs.strain, atol=1e-6)
    totals = [*theirs.velocity.sum(axis=0), count]
    np.testing.assert_allclose(grid.numpy().sum(axis=(0, 1)), totals, atol=1e-3)


def test_jelly_falls_freely():
    particles = splash.scene()
    list(splash.film(particles, frames=2, height=32))
    speeds = particles.velocity.numpy()[particles.kind.numpy() != splash.WATER]
    seconds = 2 * splash.STEPS_IN_A_FRAME * splash.STEP
    np.testing.assert_allclose(speeds - seconds * splash.GRAVITY, 0, atol=1e-3)


def test_the_film_is_saved(tmp_path):
    splash.main([str(path := tmp_path / "splash.gif"), "--frames", "3", "--height", "128"])
    with Image.open(path) as film:
        assert (film.n_frames, film.size) == (3, (192, 128))
        red, _, blue = film.convert("RGB").getpixel((30, 100))
        assert blue > 4 * red
