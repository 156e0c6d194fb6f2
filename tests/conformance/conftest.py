"""Every test here takes `on`, and so runs once for each name in `tests.devices.DEVICES`."""

import numpy as np
import pytest

import rooftile as rt
from tests.devices import DEVICES


class Bench:
    """One device, and the means to get arrays onto it and back."""

    def __init__(self, name):
        self.name = name
        self.device = rt.device(name)
        self.properties = self.device.properties
        self.wide = rt.i64 in self.properties.dtypes  # whether weak ints are 64-bit

    def has(self, *dtypes):
        return all(any(ours == given for ours in self.properties.dtypes) for given in dtypes)

    def needs(self, *dtypes):
        """Skip the test on a device that lacks a type. test_types.py checks that it refuses."""
        if not self.has(*dtypes):
            pytest.skip(f"{self.name} lacks one of {dtypes}")

    def put(self, x, dtype=None):
        return rt.asarray(np.array(x, dtype), device=self.device)

    def zeros(self, shape, dtype=rt.f32):
        return rt.zeros(shape, dtype, self.device)

    def run(self, launcher, *args):
        """Launch on copies of the NumPy arrays, wait, and copy them back, even after a fault."""
        placed = [self.put(x) if isinstance(x, np.ndarray) else x for x in args]
        try:
            launcher(*placed)
            self.device.synchronize()
        finally:
            for host, array in zip(args, placed, strict=True):
                if host is not array:
                    host[...] = array.numpy()

    def result(self, launcher, *args, shape=(), dtype=np.int32):
        """What the kernel leaves in its last argument, which starts as zeros."""
        out = np.zeros(shape, dtype)
        self.run(launcher, *args, out)
        return out


@pytest.fixture(scope="session", params=DEVICES)
def on(request):
    try:
        return Bench(request.param)
    except rt.DeviceError as reason:
        pytest.skip(str(reason))
