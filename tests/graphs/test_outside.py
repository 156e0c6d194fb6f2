"""What a body reads is read again, and what it cannot repeat is refused."""

import argparse
import collections
import copy
import functools
import itertools
import random
import threading
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from tests.graphs.common import axpy, data, host, plus

STATE = SimpleNamespace(w=None)
SCALE = 1
X = np.ones(3, np.float32)


class Base:
    scale = 1

    def apply(self, x):
        return plus(x, self.weights, self.scale)

    @property
    def weights(self):
        return STATE.w


class Derived(Base):
    def __init__(self):
        self.__hidden = [STATE.w]

    def apply(self, x):
        return plus(super().apply(x), self.__hidden[0], 1)

    def __call__(self, x):
        return self.apply(x)

    def __matmul__(self, x):
        return self(x)


class Layers:
    def __iter__(self):
        yield from (STATE.w, STATE.w)

    def __getitem__(self, at):
        return STATE.w

    def __len__(self):
        return SCALE


class Dotted(dict):
    __getattr__ = dict.__getitem__


@dataclass(frozen=True)
class Frozen:
    w: object
    scale: int


@functools.cache
def cached(_):
    return STATE


def with_default(x, state=STATE, *, other=STATE):
    return plus(state.w, other.w)


def importing(x):
    from tests.graphs.test_outside import SCALE

    return plus(x, x, SCALE)


def looping(x):
    for w in STATE.list:
        x = plus(x, w)
    return x


def trying(x):
    try:
        return plus(x, STATE.sometimes)
    except AttributeError:
        return plus(x, x)


@rt.kernel
def scales(x, out):
    i = rt.position()
    out[i] = x[i] * SCALE


def launching(x):
    scales.over(len(x))(x, out := np.empty_like(x))
    return out


def with_epilogue(x):
    scale = STATE.scale
    return ops.matmul(x[None], STATE.w[:, None], epilogue=lambda v: v * scale + SCALE)


BODIES = [
    lambda x: plus(x, STATE.w, SCALE),
    lambda x: plus(x, STATE.list[-1], STATE.scale),
    lambda x: plus(x, STATE.dict["w"], STATE.dict.get("scale", 7)),
    lambda x: plus(*[w for name, w in STATE.dict.items() if name == "w"], x),
    lambda x: plus(x, getattr(STATE, "sometimes", x)),
    lambda x: plus(x, x, len(STATE.list) + ("scale" in STATE.dict) + hasattr(STATE, "sometimes")),
    lambda x: functools.reduce(plus, STATE.list, x),
    lambda x: plus(*map(plus, STATE.list[:2], itertools.repeat(x))),
    lambda x: STATE.partial(x),
    lambda x: STATE.closure(x),
    lambda x: STATE.method(x),
    lambda x: STATE.object @ x,
    lambda x: Derived()(x),
    lambda x: plus(*Layers(), len(Layers())),
    lambda x: plus(x, Layers()[0]),
    lambda x: plus(x, STATE.dotted.w),
    lambda x: plus(x, STATE.frozen.w, STATE.frozen.scale),
    lambda x: plus(x, STATE.options.w),
    lambda x: plus(x, x, STATE.mode == "odd"),
    lambda x: plus(x, x, 1 in STATE.set),
    lambda x: plus(x, STATE.deque[0]),
    lambda x: plus(x, cached(1).w),
    lambda x: plus(x, x, STATE.w is STATE.list[0]),
    lambda x: plus(x, np.arange(3, dtype=np.float32) * SCALE),
    lambda x: plus(x, rt.asarray([1.0, 2.0, SCALE], dtype=rt.f32)),
    with_default,
    importing,
    looping,
    trying,
    launching,
    with_epilogue,
]


def rearrange(n, monkeypatch):
    w, other = data(3, seed=n), data(3, seed=n + 100)
    vars(STATE).clear()
    STATE.w, STATE.scale, STATE.mode, STATE.set = w, n // 2, ("even", "odd")[n % 2], {n}
    monkeypatch.setitem(globals(), "SCALE", n // 2)
    monkeypatch.setattr(Base, "scale", n // 3)
    STATE.list = [w if n % 2 else other, other, w][: 2 + n // 3 % 2]
    STATE.dict = {"w": w} | ({"scale": n} if n % 3 else {})
    STATE.partial, STATE.closure = functools.partial(plus, w, a=n), lambda x: plus(x, other, n)
    STATE.object = Derived()
    STATE.method, STATE.dotted, STATE.frozen = STATE.object.apply, Dotted(w=w), Frozen(w, n)
    STATE.options, STATE.deque = argparse.Namespace(w=w), collections.deque([w])
    if n % 4 > 1:
        STATE.sometimes = other


@pytest.mark.parametrize("body", BODIES)
def test_every_way_to_a_captured_value_is_followed_again(body, monkeypatch):
    runs = []
    step = rt.graph(lambda x: runs.append(1) or body(x))
    for n in range(7):
        rearrange(n, monkeypatch)
        for _ in range(3):
            STATE.w += 1
            assert np.array_equal(host(step(X)), host(body(X)))
    assert len(runs) <= 7


def test_a_torch_module_may_be_a_graph():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.randint(3, (4, 4)).float())

        def forward(self, x):
            runs.append(1)
            return ops.matmul(x, self.w.T)

    runs, model = [], torch.nn.Sequential(Layer(), Layer())
    step, x = rt.graph(model), torch.ones(2, 4)
    with torch.no_grad():
        for n in range(4):
            model[1].w = torch.nn.Parameter(torch.eye(4) * n)
            assert torch.equal(step(x), x @ model[0].w.T * n)
    assert len(runs) == 2


def test_assignments_are_repeated_but_a_counter_counts_recordings():
    class Stream:
        def __init__(self):
            self.at, self.runs, self.total, self.log = 0, 0, rt.zeros(3), np.zeros((9, 3), "f")

        @rt.graph
        def push(self, x):
            self.runs += 1
            self.total = plus(self.total, x)
            self.log[self.at] = self.total
            self.at += 1

    first, second = Stream(), Stream()
    for _ in range(9):
        first.push(X), second.push(2 * X)
    assert first.at == second.at == 9 and first.runs + second.runs <= 2
    assert first.log[:, 0].tolist() == [*range(1, 10)] and (second.log == 2 * first.log).all()


def test_objects_that_become_one_are_noticed():
    @rt.graph
    def step(a, b, x):
        a.w = x
        return plus(b.w, b.w)

    a, b = SimpleNamespace(w=X), SimpleNamespace(w=X)
    assert [step(a, other, 5 * X).numpy()[0] for other in (b, b, a, b)] == [2, 2, 10, 2]


def test_a_list_that_the_body_grows_and_reads_is_never_stale():
    seen = []
    step = rt.graph(lambda x: seen.append(1) or plus(x, x, len(seen)))
    assert [step(X).numpy()[0] for _ in range(4)] == [2, 3, 4, 5]


def test_a_kernel_cannot_keep_a_table_that_the_graph_rewrites():
    table = np.zeros(1, np.float32)

    def first():
        return float(table[0])

    @rt.kernel
    def reads(out):
        out[0] = first()

    @rt.graph
    def step(value, out):
        table[0] = value
        reads.over(1)(out)

    step(1.0, out := np.zeros(1, np.float32))
    assert out == 1
    with pytest.raises(rt.Error, match=r"(?s)itself has changed.*reads.over"):
        step(2.0, out)


class Truthy:
    def __bool__(self):
        return SCALE > 0


def swallowing(x):
    try:
        return np.asarray(x)
    except Exception:
        return None


def locking(x):
    with STATE.lock:
        return plus(x, x)


def changing(x):
    items = STATE.list
    items.pop()


REFUSED = [
    (lambda x: np.asarray(plus(x, x)), "on the host"),
    (lambda x: STATE.w * 2, "arithmetic"),
    (lambda x: np.ones(3) @ np.tanh(STATE.w), "np.tanh"),
    (lambda x: np.concatenate([x, x]), "np.concatenate"),
    (lambda x: x.sum(), "`.sum`"),
    (lambda x: plus(x, x).numpy(), "`.numpy`"),
    (lambda x: float(x[0]), "number"),
    (lambda x: 1 if ops.sum(x) else 0, "truth"),
    (lambda x: plus(x, x, x[0]), "as a slice"),
    (lambda x: x[[0, 1]], "indexing with a list"),
    (lambda x: x[3], "out of range"),
    (lambda x: x.reshape(2, -1), "cannot reshape"),
    (lambda x: torch.relu(STATE.tensor), "on the host"),
    (lambda x: STATE.tensor + 1, "arithmetic"),
    (lambda x: copy.deepcopy(x), "copying"),
    (lambda x: plus(x, x, random.random()), "at each call"),
    (lambda x: plus(x, x, time.time()), "at each call"),
    (lambda x: plus(x, np.random.rand(3)), "at each call"),
    (lambda x: plus(x, x, STATE.generator.random()), "at each call"),
    (lambda x: plus(x, x, next(STATE.counter)), "iterator"),
    (lambda x: plus(x, vars(STATE)["w"]), "vars"),
    (lambda x: plus(x, copy.copy(STATE).w), "unseen"),
    (lambda x: 1 if Truthy() else 0, "__bool__"),
    (lambda x: STATE.list.append(x), "one call only"),
    (lambda x: axpy.over(3)(1, x, x, np.float32([1, 2, 3])), "rt.zeros"),
    (lambda x: ops.matmul(x, x[1:]), "matmul"),
    (swallowing, "on the host"),
    (locking, "`with`"),
    (changing, "did not make"),
]


@pytest.mark.parametrize(("body", "text"), REFUSED)
def test_what_cannot_be_repeated_is_refused_with_its_line(body, text, monkeypatch):
    rearrange(0, monkeypatch)
    STATE.tensor, STATE.counter, STATE.lock = torch.ones(3), itertools.count(), threading.Lock()
    STATE.generator, step = np.random.default_rng(0), rt.graph(body)
    for _ in range(2):
        with pytest.raises(rt.Error, match=text) as caught:
            step(X)
        assert f'File "{__file__}", line' in str(caught.value) and "^" in str(caught.value)
