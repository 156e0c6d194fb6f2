"""Seeded programs of launches on views of a few buffers, which they use again and again.

Each has a twin in plain torch, with no write in place, whose gradient is the oracle.

    python -m tests.gradients.programs DEVICE FIRST LAST
"""

import random
import sys
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

import rooftile as rt

ROWS, WIDTH, BUFFERS = 6, 6, 3


@rt.kernel
def product(a, b, out):
    i = rt.position()
    out[i] = rt.sin(a[i]) * b[i]


@rt.kernel
def add_to(a, b, out):
    i = rt.position()
    out[i] += a[i] * b[i] / 2


@rt.kernel
def squash(a, b, out):
    i = rt.position()
    out[i] = rt.tanh(out[i]) * a[i] + b[i]


@rt.kernel
def constant(a, b, out):
    out[rt.position()] = 0.5


@rt.kernel
def all_but_the_first(a, b, out):
    i = rt.position()
    if i[0] > 0:
        out[i] = a[i] - b[i]


@rt.kernel
def next_row(rows, t, b):
    (i,) = rt.position()
    rows[t + 1, i] = rt.cos(rows[t, i]) * b[i]


@rt.kernel
def add_squares(x, loss):
    loss[0] += x[rt.position()] ** 2


TWINS = {
    product: lambda a, b, out: a.sin() * b,
    add_to: lambda a, b, out: out + a * b / 2,
    squash: lambda a, b, out: out.tanh() * a + b,
    constant: lambda a, b, out: torch.full_like(out, 0.5),
    all_but_the_first: lambda a, b, out: torch.cat([out[:1], (a - b)[1:]]),
}
ALL = slice(None)
VIEWS = [  # the views in each list have one shape
    [(ALL, ALL)],
    [(row, ALL) for row in range(ROWS)] + [(ALL, column) for column in range(WIDTH)],
    [(slice(0, 3), ALL), (slice(2, 5), ALL), (slice(3, 6), ALL), (slice(1, 6, 2), ALL)],
]
PLACES = np.arange(ROWS * WIDTH).reshape(ROWS, WIDTH)


def _meet(a, b):
    return a[0] == b[0] and bool(np.intersect1d(PLACES[a[1]], PLACES[b[1]]).size)


def program(seed):
    """Each launch's kernel, and its views' buffers and indices. The last buffer is only read."""
    choose, steps = random.Random(seed), []
    while len(steps) < 3 + seed % 12:
        views = choose.choice(VIEWS)
        a, b = ((choose.randrange(BUFFERS + 1), choose.choice(views)) for _ in range(2))
        out = choose.randrange(BUFFERS), choose.choice(views)
        if choose.random() < 0.2:
            steps.append((next_row, out[0], choose.randrange(ROWS - 1), (BUFFERS, (0, ALL))))
        elif not any(_meet(x, out) and x != out for x in (a, b)):
            steps.append((choose.choice(list(TWINS)), a, b, out))
    return steps


def launch(steps, buffers, loss):
    for kernel, *args in steps:
        if kernel is next_row:
            at, t, (other, index) = args
            next_row.over((WIDTH,))(buffers[at], t, buffers[other][index])
        else:
            views = [buffers[at][index] for at, index in args]
            kernel.over(tuple(views[0].shape))(*views)
    for buffer in buffers:
        add_squares.over((ROWS, WIDTH))(buffer, loss)


def expected(steps, starts):
    sources = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in starts]
    buffers = list(sources)
    for kernel, *args in steps:
        if kernel is next_row:
            at, t, (other, index) = args
            target, values = (at, t + 1), buffers[at][t].cos() * buffers[other][index]
        else:
            target, values = args[-1], TWINS[kernel](*(buffers[at][index] for at, index in args))
        buffers[target[0]] = buffers[target[0]].clone()
        buffers[target[0]][target[1]] = values
    loss = sum(x.square().sum() for x in buffers)
    return [x.numpy() for x in torch.autograd.grad(loss, sources)]


@contextmanager
def as_if_large():
    """Arrays are then saved in place, as those are that tests can't afford."""
    with (
        mock.patch("rooftile.gradients.contents.COPIED_AT_ONCE", 0),
        mock.patch("rooftile.gradients.saved_tensors.COPIED_AT_ONCE", 0),
    ):
        yield


def on_a_tape(steps, starts, wanted, device):
    sources = [rt.asarray(x.copy(), device) for x in starts]
    with rt.Tape() as tape:
        buffers = [rt.empty(x.shape, x.dtype, device) for x in sources]
        for buffer, source in zip(buffers, sources, strict=True):
            buffer[...] = source
        launch(steps, buffers, loss := rt.zeros(1, rt.f32, device))
    return [x.numpy() for x in tape.gradient(loss, [sources[at] for at in wanted])]


def in_torch(steps, starts, wanted, device):
    sources = [torch.tensor(x, requires_grad=at in wanted) for at, x in enumerate(starts)]
    launch(steps, [x.clone() for x in sources], loss := torch.zeros(1))
    if not loss.requires_grad:
        return [np.zeros_like(starts[at]) for at in wanted]
    found = torch.autograd.grad(loss, [sources[at] for at in wanted], materialize_grads=True)
    return [x.numpy() for x in found]


def check(seed, way, device="cpu"):
    steps, choose = program(seed), np.random.default_rng(seed)
    starts = choose.uniform(-1, 1, (BUFFERS + 1, ROWS, WIDTH)).astype(np.float32)
    oracle = expected(steps, starts)
    wanted = [at for at in range(BUFFERS + 1) if oracle[at].any() and choose.random() < 0.6]
    wanted = wanted or [BUFFERS]
    for at, got in zip(wanted, way(steps, starts, wanted, device), strict=True):
        np.testing.assert_allclose(got, oracle[at], rtol=1e-3, atol=1e-4, err_msg=f"seed {seed}")


if __name__ == "__main__":
    device, first, last = sys.argv[1], *map(int, sys.argv[2:])
    for seed in range(first, last):
        for way in (on_a_tape, in_torch) if device == "cpu" else (on_a_tape,):
            check(seed, way, device)
            with as_if_large():
                check(seed, way, device)
    print(f"{last - first} programs agree")
