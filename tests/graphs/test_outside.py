"""What a body reads is read again, and what it cannot repeat is refused."""

import argparse
import collections
import copy
import dataclasses
import functools
import gc
import itertools
import os
import random
import sysconfig
import threading
import time
import weakref
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from tests.graphs.common import axpy, data, host, plus, torch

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


@dataclass
class Mutable:
    w: object
    scale: int = dataclasses.field(default_factory=lambda: SCALE)

    def __post_init__(self):
        self.other = STATE.w


class Vector:
    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return Vector(plus(self.x, other.x, SCALE))

    def __imul__(self, a):
        self.x = plus(self.x, self.x, a + SCALE)
        return self

    def __neg__(self):
        return Vector(plus(self.x, STATE.w, -1))


def updating(x):
    v, items = Vector(x), [Vector(x)]
    alias = items
    v += v
    items += [v]
    items[0] *= 3
    return (-(alias[0] + alias[1])).x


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
    lambda x: plus(x, np.triu(np.ones((3, 3), "f"))[1] * SCALE + np.full(3, SCALE, "f") / 2),
    lambda x: plus(x, np.fromfunction(lambda i: i * SCALE, (3,), dtype=np.float32)),
    lambda x: plus(x, np.vectorize(lambda i: np.float32(i * SCALE))(np.arange(3))),
    lambda x: plus(x, x, collections.defaultdict(lambda: SCALE)[0]),
    lambda x: plus(x, x, float(os.environ.get("GRAPH_SCALE"))),
    lambda x: plus(x, STATE.proxy["w"], len(STATE.proxy) + sum(STATE.chain.values())),
    lambda x: plus(STATE.local.w, x, STATE.weak.scale),
    lambda x: plus(Mutable(x).other, x, Mutable(x).scale),
    lambda x: plus(dataclasses.replace(STATE.mutable, scale=2).w, x),
    updating,
    with_default,
    importing,
    looping,
    trying,
    launching,
    with_epilogue,
]


VIEWED, NUMBERS, LOCAL, WEAK = {}, {}, threading.local(), Base()
PROXY, CHAIN = MappingProxyType(VIEWED), collections.ChainMap(NUMBERS)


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
    monkeypatch.setenv("GRAPH_SCALE", str(n))
    VIEWED.update(w=w, **{f"key{n}": 0})
    NUMBERS["scale"], LOCAL.w, WEAK.scale = n, w, n
    STATE.proxy, STATE.chain, STATE.weak = PROXY, CHAIN, weakref.proxy(WEAK)
    STATE.local, STATE.mutable = LOCAL, Mutable(w)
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
            self.at, self.steps, self.total, self.log = 0, 0, rt.zeros(3), np.zeros((9, 3), "f")

        @rt.graph
        def push(self, x):
            nonlocal runs
            runs += 1
            self.steps += 1
            self.total = plus(self.total, x)
            self.log[self.at] = self.total
            self.at += 1

    first, second, runs = Stream(), Stream(), 0
    for _ in range(9):
        first.push(X), second.push(2 * X)
    assert first.at == second.at == first.steps == 9 and runs <= 2
    assert first.log[:, 0].tolist() == [*range(1, 10)] and (second.log == 2 * first.log).all()


def test_a_count_or_a_log_that_a_tuned_function_reads_is_kept_up():
    steps, counts, log, calls = 0, {"steps": 0}, [], []

    @rt.kernel
    def put(out):
        out[0] = steps

    @rt.autotune(configs=[{"block": 1}])
    def note(out, block):
        calls.append("note")
        put.over(1)(out)
        out[1:] = counts["steps"], len(log)

    def counting(out):
        nonlocal steps
        calls.append("body")
        steps += 1
        counts["steps"] += 1
        note(out)

    out, step = np.zeros(3), rt.graph(counting)
    with rt.settings(tune_effort="off"):
        for n in range(1, 9):
            step(out)
            assert out.tolist() == [n, n, 0]
        assert calls.count("body") <= 4
        step = rt.graph(lambda out: log.append(1) or note(out))
        for n in range(1, 4):
            step(out)
            assert out[2] == n


def test_a_kernel_never_runs_with_a_count_that_has_stopped():
    steps = 0

    @rt.kernel
    def put(out):
        out[0] = steps

    @rt.graph
    def step(out):
        nonlocal steps
        steps += 1
        put.over(1)(out)

    out = np.zeros(1)
    with pytest.raises(rt.Error, match=r"(?s)Pass that as an argument.*put\.over"):
        for n in range(1, 6):
            step(out)
            assert out[0] == n


def test_a_result_is_made_again_without_its_classs_own_new():
    class Pair:
        def __new__(cls, first, second):
            return super().__new__(cls)

        def __init__(self, first, second):
            self.first, self.second = first, second

    step = rt.graph(lambda n: Pair(n, 2 * n))
    assert [vars(step(n)) for n in range(4)] == [{"first": n, "second": 2 * n} for n in range(4)]


def test_a_wrapper_around_a_dataclasss_constructor_is_followed():
    @dataclass
    class Scaled:
        value: int

    written, state = Scaled.__init__, SimpleNamespace(scale=1)
    Scaled.__init__ = functools.wraps(written)(lambda self, n: written(self, n * state.scale))
    step = rt.graph(lambda n: Scaled(n).value)
    for state.scale in range(1, 5):
        assert step(3) == 3 * state.scale


def test_one_value_is_followed_by_all_of_its_names():
    class Counted:
        count = 0

    state, counted, totals = SimpleNamespace(a=0), Counted(), {}

    @rt.graph
    def step():
        before = counted.count
        Counted.count += 1
        state.a = state.a + 2
        totals.update(a=state.__dict__["a"])
        return before, counted.count

    for n in range(5):
        assert step() == (n, n + 1) and totals == {"a": 2 * n + 2}


@pytest.mark.parametrize("way", ["decorator", "with", "detach", "data"])
def test_the_body_may_set_a_parameters_gradient_aside(way):
    runs, layer = [], SimpleNamespace()

    def plain(x):
        runs.append(1)
        if way == "with":
            with torch.no_grad():
                return plus(x, layer.w), layer.w
        w = layer.w.detach() if way == "detach" else layer.w.data if way == "data" else layer.w
        return plus(x, torch.nn.functional.dropout(w, training=False)), layer.w

    step = rt.graph(torch.no_grad()(plain) if way == "decorator" else plain)
    for n in range(4):
        layer.w = torch.nn.Parameter(torch.full((3,), float(n)))
        result, w = step(X)
        assert (result.numpy() == n + 1).all() and w is layer.w
    assert len(runs) == 1
    with pytest.raises(rt.Error, match="requires grad"):
        rt.graph(lambda: plus(X, layer.w))()


def test_a_tuned_function_runs_in_the_bodys_modes():
    modes = rt.autotune([{"n": 0}])(lambda x, *, n: (rt.device().name, torch.is_grad_enabled()))

    @rt.graph
    def step(x):
        with rt.settings(device="sim"), torch.no_grad():
            inside = modes(x)
        return inside, modes(x)

    for grad in (False, False, True, True):
        with torch.set_grad_enabled(grad):
            assert step(X) == (("sim", False), ("cpu", grad))


def test_a_tuned_function_may_not_rebind_what_the_body_reads_after_it():
    state = SimpleNamespace(w=X)

    @rt.autotune([{"n": 0}])
    def keep(x, *, n):
        if x[0] > 1:
            state.w = x.copy()

    step = rt.graph(lambda x: keep(x) or plus(x, state.w))
    assert step(X).numpy()[0] == step(X).numpy()[0] == 2
    with pytest.raises(rt.Error, match=r"(?s)reads after it.*keep\(x\)"):
        step(2 * X)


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


VALUES = NUMBERS.values()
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
    (lambda x: STATE.dict.clear(), "did not make"),
    (lambda x: sum(VALUES), "view of a dict"),
    (lambda x: STATE == SimpleNamespace(), "unseen"),
    (lambda x: "{0.scale}".format(STATE), "unseen"),  # noqa: UP030, UP032
    (lambda x: np.piecewise(np.arange(2.0), [np.arange(2) > 0], [lambda v: SCALE]), "cannot see"),
    (lambda x: np.fill_diagonal(np.zeros((2, 2)), 1), "on the host"),
    (lambda x: [axpy.over(3)(1, x, x, y := np.ones(3, "f")), y * 2], "on the host"),
    (lambda x: x.copy(order="F"), "these arguments"),
    (lambda x: np.zeros_like(x, shape=2), "on the host"),
    (lambda x: {x}, "identity"),
    (swallowing, "on the host"),
    (locking, "`with`"),
    (changing, "did not make"),
]


@pytest.mark.parametrize(("body", "text"), REFUSED)
def test_what_cannot_be_repeated_is_refused_with_its_line(body, text, monkeypatch):
    rearrange(0, monkeypatch)
    STATE.counter, STATE.lock = itertools.count(), threading.Lock()
    if "tensor" in body.__code__.co_names:
        STATE.tensor = torch.ones(3)
    STATE.generator, step = np.random.default_rng(0), rt.graph(body)
    for _ in range(2):
        with pytest.raises(rt.Error, match=text) as caught:
            step(X)
        assert f'File "{__file__}", line' in str(caught.value) and "^" in str(caught.value)


def test_what_the_collector_calls_is_not_taken_for_the_bodys(monkeypatch):
    rearrange(0, monkeypatch)
    phases, thresholds = [], gc.get_threshold()
    gc.callbacks.append(note := lambda phase, _: phases.append(phase))
    # With no GIL, the collector heeds the first threshold only if the second is 0.
    gc.set_threshold(1, 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 10**6, 10**6)
    try:
        result = rt.graph(lambda x: plus(x, Frozen(STATE.w, 1).w))(X)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(note)
    assert phases and np.array_equal(result.numpy(), X + STATE.w)
