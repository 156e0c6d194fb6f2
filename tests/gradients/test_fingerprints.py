"""The hash by which a tape finds NumPy's writes."""

import numpy as np
import pytest

from rooftile.gradients.fingerprints import MODULUS, fingerprint


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.int8])
def test_the_parts_add_up_to_the_whole(dtype):
    x = np.random.default_rng(0).uniform(-99, 99, (6, 10)).astype(dtype)
    for parts in ([x[:1], x[1:]], [x[:, ::2], x[::-1, 1::2].T]):
        assert sum(map(fingerprint, parts)) % MODULUS == fingerprint(x) != 0
    assert fingerprint(np.broadcast_to(x, (3, 6, 10))) == fingerprint(x.T)
    assert fingerprint(np.zeros_like(x)) == 0


@pytest.mark.parametrize("value", [1.0, 2.0, -0.5, 0.1])
def test_regular_changes_show(value):
    x, seen = np.zeros((512, 512), np.float32), []
    for rows in (1, 2, 256):
        for start in (0, 1, 2, 64, 128, 256):
            for sign in (1, -1):
                x[:] = 0
                x[start : start + rows] = sign * value
                seen.append(fingerprint(x))
    for place in 2 ** np.arange(18):
        x[:] = 0
        x.flat[place] = value
        seen.append(fingerprint(x))
    assert len(set(seen)) == len(seen)
