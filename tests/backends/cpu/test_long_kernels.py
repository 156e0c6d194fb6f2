import numpy as np

import rooftile as rt


@rt.kernel
def chain(x: rt.Tensor, out: rt.Tensor, steps: rt.Const[int]):
    v = a = x[rt.position()]
    for _ in rt.unroll(range(steps)):
        v = (v * 3 + a) % 1000
    out[rt.position()] = v


def test_a_long_run_of_arithmetic_is_cut_into_short_blocks_that_share_a_division():
    x = np.arange(-20, 20)
    optimised = chain.over(40).compile(x, x, 60, target="cpu:avx2").source
    counts = [block.count(" srem <") for block in optimised.split("\n\n")]
    assert 0 < sum(counts) <= 33 and max(counts) <= 12


def test_values_cross_those_cuts_in_full_planes_and_in_the_tail():
    x = expected = np.arange(-20, 20)
    out = np.empty_like(x)
    chain.over(40)(x, out, 60)
    for _ in range(60):
        expected = (expected * 3 + x) % 1000
    assert (out == expected).all()
