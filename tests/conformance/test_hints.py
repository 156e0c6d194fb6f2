"""Hints change how a kernel runs, and never what it gives."""

import numpy as np
import pytest

import rooftile as rt
from rooftile.language import api


@rt.kernel
def running_sum(x, by: rt.Const, out):
    for j in rt.unroll(range(1, len(x), 2), by=by):
        api.prefetch(x, j + 10**6)
        out[0] += x[j]
    out[1] = api.device_properties().max_units


@pytest.mark.parametrize("by", [1, 4])
def test_an_unrolled_loop_with_a_prefetch_visits_each_item(on, by):
    x = np.arange(23, dtype=np.int32)
    got = on.result(running_sum[1, 1], x, by, shape=2)
    assert got.tolist() == [x[1::2].sum(), on.properties.max_units]


def test_a_loop_is_not_unrolled_by_zero(on):
    with pytest.raises(rt.CompileError, match="n from 1 to"):
        on.result(running_sum[1, 1], np.int32([1]), 0, shape=2)
