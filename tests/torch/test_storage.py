"""Torch may move or free a tensor's storage, and autograd must hear of each write."""

import gc

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from tests.ops.streaming import untuned  # noqa: F401

torch = pytest.importorskip("torch")


@rt.kernel
def double(x: rt.Tensor, out: rt.Tensor):
    out[rt.position()] = 2 * x[rt.position()]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_that_was_used_can_grow(dtype):
    x, out = torch.ones(4, dtype=dtype), torch.ones(4, dtype=dtype)
    double.over(4)(x, out)
    rt.asarray(x).numpy()
    for tensor in (out, ops.gelu(x), x):
        first = tensor[0].item()
        assert tensor.resize_(1000)[0] == first


MOVES = {
    "share_memory_": lambda tensor: tensor.share_memory_(),
    "resize_": lambda tensor: tensor.resize_(1 << 20),
    "storage": lambda tensor: tensor.untyped_storage().resize_(1 << 20),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_an_array_and_its_views_follow_the_storage(move):
    tensor = torch.arange(24.0)
    array = rt.asarray(tensor[4:].view(4, 5).T)
    view = rt.asarray(array[::-2, 1:][1], "sim")
    move(tensor)
    tensor[:24] += 100
    expected = np.arange(104, 124).reshape(4, 5).T
    assert np.array_equal(array.numpy(), expected)
    double.over(3)(view, view)
    expected[2, 1:] *= 2
    assert tensor[4:24].view(4, 5).T.tolist() == expected.tolist()


def test_an_array_keeps_storage_that_its_tensor_has_left():
    tensor = torch.ones(1 << 20)
    array = rt.asarray(tensor)
    tensor.set_(torch.zeros(3))
    del tensor
    gc.collect()
    assert array.numpy().sum() == 1 << 20


@pytest.mark.parametrize("take", [lambda t: t, lambda t: t[2:], lambda t: t[::3]])
@pytest.mark.parametrize("room", [0, 39])
def test_freed_storage_is_refused_until_it_is_given_back(take, room):
    whole = torch.ones(10)
    tensor = take(whole)
    array = rt.asarray(tensor)
    whole.untyped_storage().resize_(room)
    for use in (lambda: ops.sum(tensor), lambda: ops.sum(array), array.numpy):
        with pytest.raises(rt.LaunchError, match="freed"):
            use()
    whole.untyped_storage().resize_(40)
    whole.fill_(2)
    assert ops.sum(array) == ops.sum(tensor) == 2 * len(array)


def test_memory_that_numpy_was_given_cannot_be_resized_away():
    tensor = torch.ones(4)
    shared = np.asarray(rt.asarray(tensor))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1000)
    assert shared.tolist() == [1] * 4


def test_a_write_to_a_lazy_clone_leaves_its_source():
    source = torch.ones(4)
    array = rt.asarray(source)
    clone = torch._lazy_clone(source)
    double.over(4)(array, array)
    assert (source.tolist(), clone.tolist()) == ([2] * 4, [1] * 4)


WRITES = {
    "launch": lambda a: double.over(4)(a, a),
    "view": lambda a: double.over(2)(a[::-2], rt.asarray(a.reshape(2, 2).T[0])),
    "assignment": lambda a: a.__setitem__(1, 7),
    "op": lambda a: ops.gelu(a, out=a),
    "matmul": lambda a: ops.matmul(np.ones((1, 4), "f4"), np.eye(4, dtype="f4"), out=a[None]),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_write_through_an_array_is_seen_by_autograd_and_a_read_is_not(write):
    weight, x = torch.ones(4, requires_grad=True), torch.ones(4)
    with torch.inference_mode():
        array = rt.asarray(x)
    for _ in range(3):
        loss = (weight * x).sum()
        ops.sum(array)
        loss.backward(retain_graph=True)
        write(array)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_any_layout_is_seen_as_torch_sees_it():
    rng, memory = np.random.default_rng(0), torch.arange(200).to(torch.int16)
    for _ in range(300):
        shape, strides = rng.integers(0, 5, (2, rng.integers(0, 4))).tolist()
        tensor = memory.as_strided(shape, strides, int(rng.integers(0, 100)))
        values = rt.asarray(tensor).numpy()
        assert values.shape == tensor.shape and values.tolist() == tensor.tolist()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, 2).to_sparse(),
        lambda: torch.ones(2, 2).to_sparse_csr(),
        lambda: torch.ones(2, 2).to_mkldnn(),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(3)]),
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(3)], layout=torch.jagged),
        lambda: torch.quantize_per_tensor(torch.ones(4), 0.5, 0, torch.qint8),
        lambda: torch.full((4,), -1j).conj().imag,
        lambda: torch.ones(4, requires_grad=True),
    ],
)
def test_the_remedy_for_a_tensor_of_another_kind_works(make):
    x = make()
    with pytest.raises(rt.LaunchError) as refusal:
        rt.asarray(x)
    remedy = str(refusal.value).partition(": pass ")[2].partition(")")[0] + ")"
    assert rt.asarray(eval(remedy)).numpy().sum() == 4
