import itertools
import operator
import pickle
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from rooftile.errors import DeviceError, Error, LaunchError
from rooftile.ir.types import DTYPES, bf16, f16, f32, i64, u8
from rooftile.runtime import registry
from rooftile.runtime.array import asarray, empty, zeros
from rooftile.runtime.device import Device, DeviceView
from rooftile.runtime.operands import pinned_device
from rooftile.runtime.settings import settings


class Remote(Device):
    """A device whose memory can be reached only by reading and writing, as a GPU's is."""

    name, on_host, _identity, _load = "remote", False, "", None

    def _allocate(self, shape, dtype):
        dense = np.empty(shape, dtype)
        return DeviceView(
            self, bytearray(b"\1" * dense.nbytes), 0, shape, dense.strides, dense.dtype
        )

    def _open(self, view):
        return np.ndarray(view.shape, view.dtype, view.memory, view.offset, view.strides)

    def _read(self, source):
        return self._open(source).copy()

    def _write(self, target, values):
        assert (values.shape, values.dtype) == (target.shape, target.dtype)
        self._open(target)[...] = values


@pytest.fixture(params=["cpu", "remote"])
def device(request):
    return Remote() if request.param == "remote" else registry.device("cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_zeros_reports_its_layout(device, dtype):
    a, expected = zeros((2, 3), dtype, device), np.zeros((2, 3), dtype)
    for name in ("shape", "size", "nbytes", "ndim", "strides"):
        assert getattr(a, name) == getattr(expected, name)
    assert a.dtype is dtype and a.device is device is pinned_device(a) and len(a) == 2
    assert a.numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    "take",
    [
        lambda a: a[1],
        lambda a: a[-1, ::-2, 1:],
        lambda a: a[..., None, np.int8(2)],
        lambda a: a[1, 2, 3, ...],
        lambda a: a[:, 2:1],
        lambda a: a.T[1:][::-1],
        lambda a: a.transpose(1, 0, 2),
        lambda a: a.reshape(-1, 4)[::2].reshape((3, 2, 2)),
    ],
)
def test_views_read_and_write_what_numpy_s_do(device, take):
    expected = np.arange(24).reshape(2, 3, 4).astype(bf16)
    a = asarray(expected.copy(), device)
    assert np.array_equal(take(a).numpy(), take(expected))
    take(a)[...] = take(expected)[...] = -1
    assert np.array_equal(a.numpy(), expected)


def test_assignment_takes_any_array_even_one_that_overlaps(device):
    a = asarray([0, 1, 2, 3], device)
    a[1:] = a[:-1]
    assert a.numpy().tolist() == [0, 0, 1, 2]
    a[:2] = torch.tensor([7.0, 8.0], dtype=torch.bfloat16)
    a[3] = 9
    assert [int(element) for element in a] == [7, 8, 1, 9]
    assert float(a[0]) == 7 and not zeros(1, device=device)


def test_asarray_shares_host_memory_and_numpy_copies_it():
    x = np.zeros(3, np.float32)
    for a in (asarray(x), asarray(x, dtype=torch.float32), asarray(memoryview(x), dtype=f32)):
        a[1] = x[1] + 1
        a.numpy()[0] = 5
    assert x.tolist() == [0, 3, 0] and np.shares_memory(np.asarray(a), x)


def test_asarray_converts_and_moves(device):
    a = asarray([[1, 2]], device)
    assert a.dtype is i64 and asarray(a).device is device
    converted = asarray(a, dtype=f16)
    assert (converted.dtype, converted.device) == (f16, device)
    assert np.asarray(asarray(converted, "cpu")).tolist() == [[1, 2]]
    assert asarray(np.ones(1, ">f4"), dtype=f32).numpy().tolist() == [1]
    assert asarray(2.5, device).shape == ()


def test_an_array_remembers_its_simulator():
    with settings(device="sim"):
        a = zeros(3)
    assert pinned_device(a[1:]) is registry.device("sim") is pickle.loads(pickle.dumps(a)).device
    assert pinned_device(np.ones(1)) is None


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dlpack_shares_every_dtype_with_torch(dtype):
    if dtype.name.startswith("f8") and torch.__version__ < "2.13":
        pytest.skip("an older torch may not give 8-bit floats to DLPack")
    a = asarray([[0, 1, 2], [3, 4, 6]], dtype=dtype).T
    for tensor in (torch.from_dlpack(a), torch.from_dlpack(a.__dlpack__())):
        assert str(tensor.dtype) == f"torch.{dtype.dtype.name}"
        assert tensor.double().tolist() == a.numpy().astype(float).tolist()
        assert tensor.data_ptr() == np.asarray(a).ctypes.data


def test_remote_memory_is_never_copied_silently():
    a = zeros(3, device=Remote())
    for convert in (np.asarray, np.from_dlpack):
        with pytest.raises(LaunchError, match=r"\.numpy\(\)"):
            convert(a)


@pytest.mark.parametrize(
    ("misuse", "reason"),
    [
        (lambda a: a[2], "out of bounds"),
        (lambda a: a[2**70], "bad index"),
        (lambda a: a[0, 0, 0], "too many"),
        (lambda a: a[[0]], "not list"),
        (lambda a: a[True], "not bool"),
        (lambda a: a[::0], "zero"),
        (lambda a: a.T.reshape(6), "no view"),
        (lambda a: a.reshape(5), "no view"),
        (lambda a: a.transpose(0, 0), "transpose"),
        (lambda a: a.__setitem__(0, [1, 2]), r"shape \(2,\) to shape \(3,\)"),
        (lambda a: a.__setitem__(0, 300), "300"),
        (lambda a: a.__setitem__(0, None), "None"),
        (lambda a: a.__setitem__(0, np.ones(3, complex)), "complex"),
        (lambda a: asarray(b"ab").__setitem__(0, 1), "read-only"),
        (lambda a: asarray([[1], [1, 2]]), "'x'"),
        (lambda a: asarray(["a"]), "unsupported dtype"),
        (lambda a: empty(-1), "negative"),
        (lambda a: empty((2.0,)), "ints"),
        (lambda a: empty(1, np.str_), "unsupported dtype"),
        (lambda a: empty(1, device="tpu"), "unknown device"),
    ],
)
def test_misuse_is_an_error_that_changes_nothing(device, misuse, reason):
    a = zeros((2, 3), u8, device)
    with pytest.raises(Error, match=reason):
        misuse(a)
    assert not a.numpy().any()


@pytest.mark.parametrize("shape", [2**58, (2**40, 2**40), 2**70])
def test_running_out_of_memory_is_a_device_error(shape):
    with pytest.raises(DeviceError, match="out of memory"):
        empty(shape)


COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("dtype", [f32, bf16, u8], ids=str)
def test_a_0d_array_compares_as_its_number(device, compare, dtype):
    two = asarray([1, 2], device, dtype=dtype)[1]
    kinds = int, float, np.float32, np.array, torch.tensor, lambda n: asarray(n, device)
    for n, kind in itertools.product((1, 2, 3), kinds):
        assert compare(two, kind(n)) is compare(2, n)
        assert bool(compare(kind(n), two)) is compare(n, 2)


def test_a_0d_array_formats_as_its_number(device):
    tenth, seven = asarray(0.1, device, dtype=f32), asarray(7, device)
    assert f"{tenth} {tenth!s} {tenth:.2f} {seven:03d}" == "0.1 0.1 0.10 007"
    assert tenth == 0.1 == pytest.approx(tenth.numpy()) and tenth == pytest.approx(0.1)
    assert f"{asarray(0.5, device, dtype=bf16):.1%}" == "50.0%"
    assert (round(tenth), round(tenth, 3)) == (0, 0.1)
    assert range(9)[seven] == asarray(np.arange(9), device)[seven] == 7
    assert seven in [None, "seven", 7] and asarray(np.nan, device) != np.nan
    for misuse in (lambda: seven in {7}, lambda: range(tenth), lambda: seven < None):
        with pytest.raises(TypeError):
            misuse()


@pytest.mark.parametrize("compare", COMPARISONS)
def test_other_arrays_compare_by_value_or_not_at_all(device, compare):
    values, others = np.arange(6).reshape(2, 3), np.array([3, 1, 0])
    a = asarray(values, device)
    for other in (others, others.tolist(), asarray(others, device), torch.tensor(others)):
        assert np.array_equal(compare(a, other), compare(values, others))
    with nullcontext() if device.on_host else pytest.raises(TypeError, match=r"\.numpy\(\)"):
        assert np.array_equal(compare(others, a), compare(others, values))
    assert 4 in a and 6 not in a


def test_an_array_of_many_is_no_truth_and_no_number(device):
    a = zeros(3, device=device)
    with pytest.raises(ValueError, match=r"a\.numpy\(\)\.any\(\)"):
        bool(a)
    for convert in (int, float, lambda a: f"{a:.2f}"):
        with pytest.raises(TypeError, match=r"a\.numpy\(\)"):
            convert(a)
