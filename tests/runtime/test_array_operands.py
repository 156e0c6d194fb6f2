import array
import itertools
import mmap
import sys

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided as numpy_strided

from rooftile.errors import DeviceError, LaunchError
from rooftile.ir.types import DTYPES, bf16, f32
from rooftile.runtime import operands, registry
from rooftile.runtime.array import Array, asarray
from rooftile.runtime.device import DeviceView
from rooftile.runtime.operands import to_operand
from rooftile.runtime.outputs import empty_like_kind
from rooftile.runtime.overlap import overlap, overlaps_itself


class OnlyDLPack:
    def __init__(self, inner, device=None):
        self.inner, self.device = inner, device

    def __dlpack__(self, **options):
        return self.inner.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device or self.inner.__dlpack_device__()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("wrap", [lambda tensor: tensor, OnlyDLPack], ids=["torch", "dlpack"])
def test_a_tensor_of_any_dtype_is_shared_with_its_strides(dtype, wrap):
    if wrap is OnlyDLPack and dtype.name.startswith("f8") and torch.__version__ < "2.13":
        pytest.skip("an older torch may not give 8-bit floats to DLPack")
    tensor = torch.arange(12).reshape(3, 4).to(getattr(torch, dtype.dtype.name)).T[1::2]
    operand = to_operand(wrap(tensor), "x")
    assert operand.dtype == dtype.dtype and operand.ctypes.data == tensor.data_ptr()
    assert operand.astype(float).tolist() == tensor.double().tolist()
    operand[0, 0] = 0
    assert tensor[0, 0].double() == 0


def test_buffers_and_subclasses_are_shared():
    class Subclass(np.ndarray):
        pass

    for obj in (array.array("f", [1, 2]), bytearray(2), np.ones(2).view(Subclass)):
        operand = to_operand(obj, "x")
        operand[1] = 7
        assert type(operand) is np.ndarray and obj[1] == 7 and operands.is_array(obj)
    assert not to_operand(b"ab", "x").flags.writeable


def test_numbers_and_containers_are_not_arrays():
    others = (1, 1.0, True, "a", None, [1], (1,), np.float32(1), np.ndarray, torch.Tensor, f32, len)
    assert not any(map(operands.is_array, others))


def closed_map():
    with mmap.mmap(-1, 16) as mapping:
        return mapping


@pytest.mark.parametrize(
    ("obj", "reason"),
    [
        ([1.0], "not list"),
        (np.float32(1), "not float32"),
        (np.ones(2, ">f4"), "byte-swapped"),
        (np.ones(2, "datetime64[s]"), "datetime64"),
        (np.array(["a"]), "unsupported dtype"),
        (np.zeros(1, "f4,f4"), "unsupported dtype"),
        (np.ma.ones(2), "masked"),
        (torch.ones(2, dtype=torch.complex64).conj(), "resolve_conj"),
        (torch.ones(2, dtype=torch.complex64).conj().imag, "resolve_neg"),
        (torch.ones(2).to_sparse(), "sparse"),
        (torch.ones(2, device="meta"), "meta"),
        (torch.ones(2, requires_grad=True), "requires grad"),
        (torch.ones(2, dtype=torch.bfloat16, requires_grad=True), "requires grad"),
        (OnlyDLPack(np.ones(2, ">f4")), "DLPack"),
        (OnlyDLPack(np.ones(2), (8, 0)), "unsupported device"),
        (closed_map(), "closed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_names_the_argument_and_the_reason(obj, reason):
    with pytest.raises(LaunchError, match=f"'weights'.*{reason}"):
        to_operand(obj, "weights")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_parameter_is_taken_while_gradients_are_off(dtype, mode):
    weight = torch.nn.Parameter(torch.ones((), dtype=dtype))
    with mode():
        assert to_operand(weight, "x") == 1
        operands.note_written(torch.ones(2))


def test_autograd_sees_a_write():
    x, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (x * saved).sum()
    operands.note_written(saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_cuda_producer_is_handed_to_its_device(monkeypatch):
    class Cuda:
        def _adopt(self, obj):
            return DeviceView(self, obj, 0, (2,), (4,), f32.dtype)

    cuda, producer = Cuda(), OnlyDLPack(None, (2, 3))
    monkeypatch.setitem(registry._opened, "cuda:3", cuda)
    view = to_operand(producer, "x")
    assert view.memory is producer
    assert operands.device_of(view) is operands.pinned_device(view) is cuda


def test_overlap_agrees_with_a_list_of_every_byte():
    rng, memory = np.random.default_rng(0), np.zeros(400, np.uint8)

    def draw():
        ndim = rng.integers(0, 4)
        shape, strides = rng.integers(0, 4, ndim).tolist(), rng.integers(-12, 13, ndim).tolist()
        offset = int(rng.integers(190, 210))
        starts = [offset + np.dot(i, strides) for i in itertools.product(*map(range, shape))]
        host = np.ndarray(shape, bf16, memory, offset, strides)
        remote = DeviceView(None, memory, offset, tuple(shape), tuple(strides), host.dtype)
        return (host, remote), [start + byte for start in starts for byte in (0, 1)]

    for _ in range(1000):
        (firsts, first_bytes), (seconds, second_bytes) = draw(), draw()
        for a, b in zip(firsts, seconds, strict=True):
            assert overlap(a, b) == bool(set(first_bytes) & set(second_bytes))
            assert overlaps_itself(a) == (len(set(first_bytes)) < len(first_bytes))


def test_views_of_different_memories_do_not_overlap():
    a, b = (DeviceView(None, object(), 0, (2,), (4,), f32.dtype) for _ in range(2))
    assert not overlap(a, b) and not overlap(a, np.ones(2))


@pytest.mark.parametrize("dtype", [f32, bf16])
@pytest.mark.parametrize("step", [1, 2, -1])
@pytest.mark.parametrize("writeable", [True, False])
def test_as_strided_gives_a_view_that_keeps_its_memory_alive(dtype, step, writeable):
    x = np.arange(24).astype(dtype)[::step]
    x.flags.writeable = writeable
    (stride,), references = x.strides, sys.getrefcount(x) + sys.getrefcount(x.base)
    view = operands.as_strided(x, (2, 3, 2), (stride, 2 * stride, 0), 3 * stride)
    assert references < sys.getrefcount(x) + sys.getrefcount(x.base)
    assert view.tolist() == numpy_strided(x.astype(float)[3:], (2, 3, 2), (8, 16, 0)).tolist()
    assert view.dtype == x.dtype and view.flags.writeable == writeable
    assert np.shares_memory(view, x)
    assert operands.as_strided(x[:0], (0, 5), (400, 80)).shape == (0, 5)


@pytest.mark.parametrize(
    ("like", "kind"),
    [(np.ones(1), np.ndarray), (b"a", np.ndarray), (torch.ones(1), torch.Tensor), (None, Array)],
)
def test_a_result_is_of_the_kind_of_the_argument(like, kind):
    like = asarray([1]) if like is None else like
    result = empty_like_kind(like, (2, 3), bf16.dtype)
    operand = to_operand(result, "x")
    assert type(result) is kind and (operand.dtype, operand.strides) == (bf16.dtype, (6, 2))
    for shape in [(2**58,), (2**58, 2**58)]:
        with pytest.raises(DeviceError, match="out of memory"):
            empty_like_kind(like, shape, f32.dtype)


def test_the_remedy_for_what_is_no_array_works():
    sparse = pytest.importorskip("scipy.sparse")
    for x in (sparse.eye(2, format="csr"), sparse.eye_array(2), [1, 1], 2, np.ma.ones(2)):
        with pytest.raises(LaunchError) as refusal:
            to_operand(x, "x")
        assert to_operand(eval(str(refusal.value).split()[-1]), "x").sum() == 2
    with pytest.raises(LaunchError, match="pass a NumPy array"):
        to_operand({"a": 1}, "x")
