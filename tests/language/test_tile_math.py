"""The math functions reach a tile's elements through its `_elementwise`."""

import numpy as np
import pytest

import rooftile as rt
from rooftile import tile
from rooftile.tile.kernel.vectors import tabulate

CASES = {
    "exp": (rt.exp, np.exp),
    "where": (lambda t: rt.where(t > 1, t, 0.5), lambda x: np.where(x > 1, x, 0.5)),
    "maximum": (lambda t: rt.maximum(1, t), lambda x: np.maximum(1, x)),
    "fma": (lambda t: rt.fma(t, 2, t), lambda x: 3 * x),
    "cast": (rt.i32, np.trunc),
    "bitcast": (lambda t: rt.bitcast(t, rt.i32) >> 23, lambda x: x.view(np.int32) >> 23),
    "isinf": (lambda t: rt.isinf(1 / (t - 1)), lambda x: x == 1),
    "cdiv": (lambda t: rt.cdiv(rt.i32(t), 2), lambda x: np.ceil(np.trunc(x) / 2)),
}


@rt.kernel
def applies(function, x, out):
    def piece(place, width):
        at = place["m"], place["n"]
        return x.load(at, width) if width else x[at]

    result = function(tabulate({"m": 2, "n": 11}, piece))
    assert isinstance(result, tile.Tile)
    for m in rt.unroll(range(2)):
        for n in rt.unroll(range(11)):
            out[m, n] = result[m, n]


@pytest.mark.parametrize("name", CASES)
def test_a_math_function_works_on_each_element_of_a_tile(name):
    ours, numpys = CASES[name]
    x = np.arange(22, dtype=np.float32).reshape(2, 11) / 4
    applies.over(1)(ours, x, out := np.zeros_like(x))
    np.testing.assert_allclose(out, numpys(x), rtol=3 * 2**-23)
