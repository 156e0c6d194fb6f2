"""The ray marcher, beside its own functions as CPython runs them."""

import numpy as np
import pytest
from PIL import Image

from examples import raymarch


def test_the_picture_is_the_one_that_cpython_draws(tmp_path):
    raymarch.main([str(path := tmp_path / "scene.png"), "--size", "12", "7", "--samples", "1"])
    got, eye = np.asarray(Image.open(path)), np.float32(raymarch.EYE)
    want = [raymarch.pixel(*at, got.shape, eye, 1) for at in np.ndindex(7, 12)]
    # Rounding may send a ray that grazes an edge another way.
    agrees = (abs(got.reshape(-1, 3) - np.array(want)) < 2).all(axis=1)
    assert agrees.mean() > 0.95 and got.std() > 20


def test_a_file_that_cannot_be_written_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*absent"):
        raymarch.main([str(tmp_path / "absent" / "scene.png"), "--size", "12", "7"])
