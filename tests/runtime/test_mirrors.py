import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime import mirrors
from tests.devices import DEVICES

VIEWS = {
    "whole": lambda a: a,
    "transposed": lambda a: a.T,
    "reversed with gaps": lambda a: a[::-2, 1::3],
    "one element": lambda a: a[2, 3, ...],
    "empty": lambda a: a[:0],
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.int16])
@pytest.mark.parametrize("take", VIEWS.values(), ids=VIEWS)
def test_a_view_is_copied_and_zeroed_with_its_layout(device, dtype, take):
    values = np.arange(1, 36, dtype=dtype).reshape(5, 7)
    array = rt.asarray(values.copy(), device)
    view, on = take(array)._operand, array.device
    made = mirrors.copy_of(view, on)
    mirrors.zero(view, on)
    assert made.strides == view.strides
    np.testing.assert_array_equal(on._read(made), take(values))
    take(values)[...] = 0
    np.testing.assert_array_equal(array.numpy(), values)
    wide = mirrors.blank_like(view, on, rt.f32)
    assert [s // 4 for s in wide.strides] == [s // values.itemsize for s in view.strides]


def test_a_copy_of_a_broadcast_holds_each_element_once():
    view = np.broadcast_to(np.arange(3.0), (1000, 3))
    made = mirrors.copy_of(view, rt.device("cpu"))
    assert made.strides == (0, 8)
    np.testing.assert_array_equal(made, view)
