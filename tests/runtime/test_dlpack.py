"""Producers of every age, and what each means by its capsule."""

import numpy as np
import pytest

import rooftile as rt


@rt.kernel
def double(x: rt.Tensor, out: rt.Tensor):
    out[rt.position()] = 2 * x[rt.position()]


class Current:
    def __init__(self):
        self.values = np.ones(6, np.float32)[::-2]

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return self.values.__dlpack__(max_version=max_version, copy=copy is not False)


class Old(Current):
    def __dlpack__(self, stream=None):
        return self.values.__dlpack__()


class Unversioned(Current):
    def __dlpack__(self, **options):
        return self.values.__dlpack__()


class OnlyCopies(Current):
    def __dlpack__(self, *, copy=None, **options):
        if copy is False:
            raise BufferError("only as a copy")
        return self.values.copy().__dlpack__()


class CopiesAnyway(Current):
    def __dlpack__(self, *, copy=None, **options):
        return self.values.__dlpack__(copy=True, **options)


class Flagged(Current):
    def __dlpack__(self, **options):
        return np.broadcast_to(self.values, 3).__dlpack__(**options)


class SaysReadOnly(Old):
    @property
    def __array_interface__(self):
        return np.broadcast_to(self.values, 3).__array_interface__


class Immutable(Unversioned):
    __module__ = "jaxlib._jax"


@pytest.mark.parametrize("kind", [Current, Old, Unversioned])
def test_a_write_lands_in_the_producers_own_memory(kind):
    producer = kind()
    double.over(3)(producer, producer)
    rt.asarray(producer)[0] = 5
    assert producer.values.tolist() == [5, 2, 2]


@pytest.mark.parametrize("kind", [OnlyCopies, CopiesAnyway, Flagged, SaysReadOnly, Immutable])
def test_a_copy_or_a_constant_can_be_read_but_not_written(kind):
    producer, out = kind(), np.zeros(3, np.float32)
    double.over(3)(producer, out)
    for write in (lambda: double.over(3)(out, producer), lambda: rt.ops.gelu(out, out=producer)):
        with pytest.raises(rt.LaunchError, match="read-only"):
            write()
    assert out.tolist() == [2] * 3 and producer.values.tolist() == [1] * 3
