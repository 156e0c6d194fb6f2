"""Devices and arrays for the tests of primitives."""

import numpy as np

import rooftile as rt
from rooftile.runtime.device import DeviceView
from tests.devices import DEVICES

H100 = "sim:h100"


def having(feature):
    """The simulator, and any real device with this feature or matrix instruction."""

    def has(name):
        properties = rt.device(name).properties
        return feature in properties.features or feature in properties.matrix_instructions

    return [H100, *(name for name in DEVICES if name.startswith("cuda") and has(name))]


def small_ints(shape, dtype, seed=0):
    """Values whose products and sums are exact in every kind of instruction."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(dtype)


def aligned(shape, dtype, turned=False):
    """An argument to compile for: as aligned as a new array on a GPU, but with no memory."""
    size = np.dtype(dtype).itemsize
    strides = (size, shape[0] * size) if turned else (shape[1] * size, size)
    return DeviceView(rt.device(H100), None, 0, shape, strides, np.dtype(dtype))
