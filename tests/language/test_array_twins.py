"""Small arrays and complex numbers cost no more than their scalars written out."""

import pytest

import rooftile as rt
from tests.language.array_twins import TWINS, arguments


@pytest.mark.parametrize("name", TWINS)
def test_the_bits_are_the_same_and_the_code_is_no_longer(name):
    results, lengths = [], []
    for kernel in TWINS[name]:
        x, out = (rt.asarray(array, "sim") for array in arguments(9))
        kernel.over(9)(x, out)
        results.append(out.numpy().tobytes())
        lengths.append(kernel.over(9).compile(x, out, target="wgpu").source.count("\n"))
    assert results[0] == results[1]
    assert lengths[0] <= lengths[1]
