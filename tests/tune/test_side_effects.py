"""The caller's objects see exactly one call, however many the tuner makes."""

import functools
import io
import random
import threading
import weakref
from collections import deque
from dataclasses import dataclass, field
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.observe import counters
from tests.tune.simulation import scripted, tunes

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]
TABLE = np.zeros(4)


class Slotted:
    __slots__ = ("count", "weight")


@dataclass
class State:
    steps: int = 0
    log: list = field(default_factory=list)
    seen: deque = field(default_factory=deque)
    layers: dict = field(default_factory=lambda: {"a": [SimpleNamespace(w=np.zeros(8))]})
    rng: object = field(default_factory=lambda: np.random.default_rng(1))
    raw: bytearray = field(default_factory=lambda: bytearray(2))


def step(state, x):
    state.steps += 1
    state.log.append(len(x))
    state.seen.append(state.steps)
    state.raw[0] += 1
    state.layers["a"][0].w -= x[:8] * state.rng.random()
    state.layers["b"] = state.layers["a"][0].w * 2


def facts(state):
    arrays = state.layers["a"][0].w.tolist(), state.layers["b"].tolist()
    return state.steps, state.log, state.seen, state.raw, arrays, state.rng.random()


def test_nested_objects_end_as_after_plain_calls():
    tune, spend = scripted(TWO)

    @tune
    def tuned(state, x, *, n):
        spend(2 - n)
        step(state, x)

    ours, plain, x = State(), State(), np.arange(64.0)
    for size in (64, 60, 33, 64, 9):
        tuned(ours, x[:size])
        step(plain, x[:size])
    assert tuned.explain(ours, x).winner == {"n": 1}
    assert facts(ours) == facts(plain)


def test_slots_callbacks_and_class_attributes_see_one_call():
    class Base:
        shared = np.zeros(3)

    class Model(Base):
        def __init__(self):
            self.inner, self.me = Slotted(), self
            self.inner.count, self.inner.weight = 0, np.zeros(4)

        @rt.autotune(TWO)
        def update(self, report, append, *, n):
            self.me.inner.count += 1
            self.inner.weight += 1
            self.shared[1:] += 1
            report(1)
            append(2)

    model, heard = Model(), []
    assert tunes(model.update, lambda value: heard.append(value), heard.append)
    assert (model.inner.count, heard) == (1, [1, 2])
    assert model.inner.weight.tolist() == [1] * 4 and Base.shared.tolist() == [0, 1, 1]


def test_callbacks_of_every_build_are_heard_once():
    heard = []

    @functools.wraps(print)
    def wrapper():
        heard.append(1)

    def call_each(*callbacks, n):
        for callback in callbacks:
            callback()

    others = (lambda log=heard: log.append(2)), functools.partial(heard.append, 3)
    assert tunes(rt.autotune(TWO)(call_each), wrapper, *others)
    assert heard == [1, 2, 3]


def test_the_object_of_a_bound_method_sees_one_call():
    class Model:
        def __init__(self):
            self.steps, self.w, self.v = 0, np.zeros(2), np.zeros(2)

        def update(self, *, n):
            self.steps += 1
            self.w += 1
            self.v = self.v + self.w

    model = Model()
    assert tunes(rt.autotune(TWO)(model.update))
    assert (model.steps, model.w[0], model.v[0]) == (1, 1, 1)


@pytest.mark.filterwarnings("error")
def test_special_arrays_are_copied_as_they_are():
    class Tagged(np.ndarray):
        pass

    seen = set()

    @rt.autotune(TWO)
    def bump(tagged, masked, broadcast, *, n):
        tagged += broadcast
        masked += 1
        tagged.tags.append(0)
        seen.add((tagged.strides, broadcast.strides, masked.count()))

    tagged, masked = np.zeros((3, 8))[:, ::2].view(Tagged), np.ma.array([0, 0], mask=[0, 1])
    tagged.tags = []
    assert tunes(bump, tagged, masked, np.broadcast_arrays(np.ones(4), tagged)[0])
    assert seen == {((64, 16), (0, 8), 1)} and (tagged == 1).all() and tagged.tags == [0]


def test_a_torch_module_takes_one_step():
    torch = pytest.importorskip("torch")

    def train(model, optimiser, x):
        optimiser.zero_grad()
        model(x).square().sum().backward()
        optimiser.step()

    tuned = rt.autotune(TWO)(lambda model, optimiser, x, *, n: train(model, optimiser, x))
    found, measured = [], counters["measured"]
    for function in (train, tuned):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        optimiser = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        function(model, optimiser, torch.randn(8, 4))
        found.append({name: value.tolist() for name, value in model.state_dict().items()})
    assert found[0] == found[1] and counters["measured"] > measured


def test_copies_have_the_strides_and_overlaps_of_the_originals():
    layouts = set()

    @rt.autotune(TWO)
    def shift(a, b, same, *, n):
        distance = a.ctypes.data - b.ctypes.data
        layouts.add((a.strides, b.strides, distance, a.ctypes.data % 64, same is a))
        a += b

    x, plain = (np.arange(200.0).reshape(10, 20) for _ in range(2))
    a = x[::-2, 1::2]
    assert tunes(shift, a, x[:5, :10], a)
    plain[::-2, 1::2] += plain[:5, :10]
    assert len(layouts) == 1 and (x == plain).all()


def test_arrays_reached_through_globals_and_closures_are_updated_once():
    TABLE[:], captured = 0, {"x": np.zeros(2)}

    def helper():
        TABLE[1:] += 1

    @rt.autotune(TWO)
    def bump(*, n):
        helper()
        captured["x"] += 2

    assert tunes(bump)
    assert TABLE.tolist() == [0, 1, 1, 1] and captured["x"].tolist() == [2, 2]


@pytest.mark.parametrize("make", [threading.Lock, lambda: (n for n in range(9))])
def test_the_first_config_runs_once_where_nothing_can_be_copied(make):
    @rt.autotune(TWO)
    def tuned(owner, *, n):
        owner.ran.append(n)

    owner = SimpleNamespace(ran=[], resource=make())
    assert not tunes(tuned, owner)
    assert "copies" in tuned.explain(owner).note and owner.ran == [0]


def test_another_threads_writes_last():
    tune, spend = scripted(TWO)
    x, runs = np.zeros(200), []
    original = weakref.ref(x)  # which the tuner does not follow

    @tune
    def first_only(slots, *, n):
        spend(2 - n)
        slots[0] += 1
        runs.append(n)
        other = threading.Thread(target=original().__setitem__, args=(len(runs), 7))
        other.start()
        other.join()

    first_only(x)
    assert x.tolist() == [1] + [7] * len(runs) + [0] * (199 - len(runs)) and len(runs) > 4


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_winner_that_fails_at_a_new_shape_leaves_no_trace(make):
    tune, spend = scripted(TWO)

    @tune
    def draw(owner, x, *, n):
        spend(2 - n)
        owner.draws.append(owner.rng.random())
        if n and len(x) == 36:
            raise ValueError("not this one")

    owner, plain = SimpleNamespace(rng=make(3), draws=[]), make(3)
    for size in (63, 36):
        draw(owner, np.arange(size))
    assert owner.draws == [plain.random(), plain.random()]


@pytest.mark.parametrize("make", [lambda: ModuleType("state"), lambda: type("State", (), {})])
def test_a_module_or_a_class_that_is_passed_sees_one_call(make):
    @rt.autotune(configs=[{"n": 0}, {"n": 1}])
    def update(state, *, n):
        state.steps += 1
        state.weight += 1

    state = make()
    state.steps, state.weight = 0, np.zeros(4)
    update(state)
    assert (state.steps, state.weight.tolist()) == (1, [1] * 4)


class Registered:
    """Like a singleton, it unpickles as itself."""

    calls = 0

    def __reduce__(self):
        return "THE_ONE"

    def __call__(self):
        self.calls += 1


class Wrapper:
    def __init__(self):
        self.calls, self.__wrapped__ = 0, len

    def __call__(self):
        self.calls += 1


THE_ONE = Registered()


@pytest.mark.parametrize("counter", [THE_ONE, Wrapper()])
def test_a_singleton_a_wrapper_and_a_record_see_one_call(counter):
    @rt.autotune(configs=[{"n": 0}, {"n": 1}])
    def update(counter, row, *, n):
        counter()
        row["hits"] += 1

    counter.calls, table = 0, np.zeros(3, [("hits", "f4")])
    update(counter, table[1])
    assert (counter.calls, table["hits"].tolist()) == (1, [0, 1, 0])


def test_streams_and_iterators_see_one_call_where_a_new_shape_launches_new_code():
    @rt.kernel
    def fill(out: rt.Tensor, value: rt.Const):
        out[rt.position()] = value

    tune, spend = scripted([{"n": 0}, {"n": 1}])

    @tune
    def step(state, out, *, n):
        spend(2 - n)
        state.text.write(str(next(state.numbers)))
        state.log.append(1)
        fill.over(len(out))(out, len(out))

    state = SimpleNamespace(text=io.StringIO(), numbers=iter(range(9)), log=bytearray(1))
    for size in (61, 59, 57):
        step(state, out := np.zeros(size, np.int32))
        assert (out == size).all()
    assert (state.text.getvalue(), len(state.log)) == ("012", 4)


def test_with_writes_only_those_arrays_are_copied_and_candidates_are_still_checked():
    seen = []

    @rt.autotune([{"n": 1}, {"n": 2}], writes=("out",))
    def add(x, out, *, n):
        seen.append((x is given, out is total))
        out += n * x

    given, total = np.ones(4), np.ones(4)
    add(given, total)
    assert (total == 2).all() and set(seen) == {(True, False), (True, True)}
    assert add.explain(given, total).candidates[1].fate == "wrong"


def test_a_write_that_writes_leaves_out_is_an_error():
    @rt.autotune([{"n": 1}, {"n": 2}], writes=("out",))
    def add(x, out, *, n):
        x += 1

    with pytest.raises(rt.TuneError, match=r"x has changed.*`writes`"):
        add(np.ones(4), np.ones(4))
    for names in ("out", ("other",)):
        with pytest.raises(rt.TuneError, match="tuple of names"):
            rt.autotune([{"n": 1}], writes=names)(lambda out, *, n: None)
