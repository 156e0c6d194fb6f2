"""The fit of a wave's speed, beside finite differences and the truth."""

import numpy as np
import pytest
from PIL import Image

from examples import wave_fit


def test_the_gradient_predicts_a_small_change():
    truth = wave_fit.hidden_speed(24)
    recorded, speed = wave_fit.simulate(truth), np.full_like(truth, wave_fit.WATER)
    _, gradient = wave_fit.misfit_and_gradient(speed, recorded)
    change = (truth - speed) / 50
    more, less = (np.sum((wave_fit.simulate(speed + x) - recorded) ** 2) for x in (change, -change))
    assert np.sum(gradient * change) == pytest.approx((more - less) / 2, rel=1e-2)


def test_the_fit_comes_near_the_hidden_speed():
    truth = wave_fit.hidden_speed(24)
    speed = np.full_like(truth, wave_fit.WATER)
    error = np.linalg.norm(speed - truth)
    misfits = list(wave_fit.fit(speed, wave_fit.simulate(truth), 25))
    assert misfits[-1] < misfits[0] / 10 and np.linalg.norm(speed - truth) < 0.7 * error


def test_the_plot_is_saved(tmp_path):
    wave_fit.main([str(path := tmp_path / "fit.png"), "--side", "24", "--rounds", "2"])
    with Image.open(path) as plot:
        assert plot.size == (880, 272)
