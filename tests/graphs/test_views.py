"""Random chains of views and assignments, against NumPy's and torch's own."""

import random

import numpy as np
import pytest

import rooftile as rt
from tests.graphs.common import KINDS, data, host, torch


def view(x, name, arguments):
    if name == "index":
        return x[(*[slice(*part) if isinstance(part, list) else part for part in arguments], ...)]
    return x.T if name == "T" else getattr(x, name)(*arguments)


def chain(x, steps):
    for name, arguments in steps:
        x = view(x, name, arguments)
    return x


def random_step(chance, x, kind):
    name = chance.choice(["index", "index", "reshape", "transpose"])
    if name == "transpose":
        return "permute" if kind == "torch" else name, [chance.sample(range(x.ndim), x.ndim)]
    if name == "reshape":
        size = int(np.prod(x.shape))
        first = chance.choice([n for n in range(1, 9) if size % n == 0])
        return name, chance.choice([[-1], [first, size // first], [1, size // first, first]])
    parts = []
    for extent in x.shape[: chance.randint(0, x.ndim)]:
        bounds = [chance.choice([None, chance.randint(-8, 8)]) for _ in range(2)]
        steps = [None, 1, 2] + [-1, -3] * (kind != "torch")
        at = chance.randrange(-extent, extent) if extent and chance.random() < 0.2 else None
        parts += [None] * (chance.random() < 0.1)
        parts.append([*bounds, chance.choice(steps)] if at is None else at)
    return name, parts


def nudged(chance, steps):
    """The same steps with other bounds, which a list may or may not serve."""

    def nudge(part):
        is_slice = isinstance(part, list)
        return [n and n + chance.randint(-1, 1) for n in part[:2]] + part[2:] if is_slice else part

    return [(name, [*map(nudge, given)] if name == "index" else given) for name, given in steps]


@pytest.mark.parametrize("kind", KINDS)
def test_views_are_those_of_the_library(kind):
    chance, graph = random.Random(1), rt.graph(chain)
    for _ in range(120):
        x, steps = KINDS[kind](np.arange(120.0).reshape(4, 5, 6)), []
        for _ in range(chance.randint(1, 3)):
            try:
                steps.append(random_step(chance, chain(x, steps), kind))
                chain(x, steps)
            except (ValueError, RuntimeError):
                steps.pop()
        for each in (steps, steps, nudged(chance, steps), nudged(chance, steps)):
            try:
                expected = chain(x, each)
            except (ValueError, IndexError, RuntimeError):
                with pytest.raises(rt.Error):
                    graph(x, each)
                continue
            result = graph(x, each)
            assert type(result) is type(expected) and np.array_equal(host(result), host(expected))
            if kind != "array" and 0 not in expected.shape:
                shared = [np.shares_memory(host(y), host(x)) for y in (result, expected)]
                assert shared[0] == shared[1]


def assign(x, target, source, value):
    x[slice(*target)] = x[slice(*source)]
    x[0, 1:] = value
    x[-1] = [1, 2, 3]
    x[:, 0] = x[1, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_assignments_read_before_they_write(dtype):
    chance, graph = random.Random(2), rt.graph(assign)
    for _ in range(60):
        count, x = chance.randint(0, 5), data(9, 3).astype(dtype)
        starts = chance.randint(0, 4), chance.randint(0, 4)
        arguments = *[(start, start + count) for start in starts], chance.uniform(-9, 9)
        assign(expected := x.copy(), *arguments)
        graph(x, *arguments)
        assert np.array_equal(x, expected)


OF_NUMPY = [
    lambda x: (x.mT, x.swapaxes(0, 2), x[:1].squeeze(), x.T.ravel(), x.flatten(), x[0, 1, 2]),
    lambda x: (x.T.copy(), x.T.astype(np.int8), np.ascontiguousarray(x[:, ::2]), np.copy(x.T)),
    lambda x: (*np.split(x, 2, axis=2), *np.split(x, [1], 1), np.moveaxis(x, 0, -1), *x),
    lambda x: (np.expand_dims(x, (0, 2)), np.broadcast_to(x[0], (2, 3, 4)), np.reshape(x, -1)),
    lambda x: (np.zeros_like(x.T), np.ones(2, int), np.full((2, 2), 1.5), np.full_like(x, 3)),
]
OF_TORCH = [
    lambda x: (x.mT, x[0].t(), x.unsqueeze(-1), x[:1].squeeze(0), x.flatten(1), x[0, 1, 2]),
    lambda x: (x.view(6, -1), x.unflatten(2, (2, 2)), x[:1].expand(3, -1, -1), x.movedim(0, 2)),
    lambda x: (*x.chunk(2, 1), *x.split([1, 3], -1), *x.unbind(), torch.transpose(x, 0, 1)),
    lambda x: (x.mT.contiguous(), x.mT.clone(), x.to(torch.int32), x.new_zeros(x.size(1))),
    lambda x: (torch.zeros(2, 3), torch.full((2,), 4), torch.ones_like(x), x.clone().fill_(2)),
    lambda x: (x.narrow(2, -3, 2), x.select(1, 2), x.mT.view_as(x.mT), x[: x.stride(1) - 3].data),
    lambda x: (x.to(x.device, torch.int8).type_as(x), torch.zeros_like(x, device=x.device)),
]


@pytest.mark.parametrize("body", OF_NUMPY + OF_TORCH)
def test_the_libraries_other_views_and_copies(body):
    graph, make = rt.graph(body), np.array if body in OF_NUMPY else torch.tensor
    for seed in range(3):
        x = make(data(2, 3, 4, seed=seed))
        for result, expected in zip(graph(x), body(x), strict=True):
            assert (type(result), result.dtype) == (type(expected), expected.dtype)
            assert np.array_equal(host(result), host(expected))
            assert host(result).flags.writeable == host(expected).flags.writeable
            assert host(result).flags.c_contiguous == host(expected).flags.c_contiguous
