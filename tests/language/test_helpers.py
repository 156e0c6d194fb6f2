"""Undecorated code in a kernel means what it means in Python, or is refused with its line."""

import collections
import collections.abc
import copy
import cProfile
import ctypes
import datetime
import functools
import inspect
import itertools
import json
import logging
import math
import numbers
import os
import pathlib
import profile
import random
import secrets
import sys
import threading
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pytest

import rooftile as rt
from rooftile.language.core.trace import tracing

RIGHT, REFUSED = [], []
WEIGHTS = {"1": 10, "2": 20, "k1": 30, ("1",): 40}
COEFFICIENTS = np.array([1.0, 2.0, 3.0])
GENERATOR, PYTHONS = np.random.default_rng(0), random.Random(0)
COUNTER = itertools.count()
seed = 1


@rt.kernel
def applies(helper, x, out):
    i = rt.position()
    out[i] = helper(x[i])


def run(helper, x):
    out = rt.zeros(len(x), rt.f64, "sim")
    applies.over(len(x))(helper, rt.asarray(x, "sim"), out)
    return out.numpy().tolist()


def right(helper):
    RIGHT.append(pytest.param(helper, id=getattr(helper, "__name__", type(helper).__name__)))
    return helper


def refused(text):
    return lambda helper: REFUSED.append(pytest.param(helper, text, id=helper.__name__)) or helper


@right
def asks_isinstance(v):
    return v / 4 if isinstance(v, np.integer) else v


@right
def asks_an_abstract_class(v):
    return isinstance(v, numbers.Integral) + 2 * isinstance(v, collections.abc.Iterable)


@right
def asks_type(v):
    return 1 if type(v) is np.uint8 else 2


@right
def asks_the_type_of_a_sum(v):
    return len(type(v + 1).__name__)


kind_of = type
right(lambda v: kind_of(v) is np.uint8)


@right
def asks_the_type_of_each(v):
    count = 0
    for item in (v, "text"):
        count += type(item) is np.uint8
    return count


@right
def copies(v):
    return copy.copy(v) + copy.deepcopy([v])[0]


@right
def asks_for_attributes(v):
    return hasattr(v, "__len__") + 2 * hasattr(int(v), "dtype") + getattr(float(v), "dtype", 4)


@right
def asks_through_another_helper(v):
    return asks_type(v) + asks_isinstance(v)


@right
def asks_numpy(v):
    return np.isscalar(v)


@right
def matches_a_class(v):
    match v:
        case np.floating():
            return 1
    return 2


@functools.singledispatch
def by_type(v):
    return 1


by_type.register(np.integer, lambda v: 2)
right(lambda v: by_type(v))


@right
def branches_and_loops(v):
    total = 0
    for k in range(int(v)):
        if k % 2:
            total += k
    return max(total, 1) + math.floor(math.sqrt(float(v)))


@right
def keeps_pythons_own_loops(v):
    terms = []
    for k in range(3):
        terms.append(COEFFICIENTS[k] * v)
    while len(terms) > 1:
        terms = [terms[0] + terms[1], *terms[2:]]
    return terms[0]


@dataclass
class Dual:
    value: object
    slope: object

    def __mul__(self, other):
        if isinstance(other, numbers.Real):
            return Dual(self.value * other, self.slope * other)
        if type(other) is not Dual:
            raise TypeError(type(other))
        return Dual(self.value * other.value, self.slope * other.value + self.value * other.slope)

    def clamped(self, top):
        return self.slope if self.slope < top else top


@right
def uses_operators(v):
    return (Dual(v * 1.0, 1.0) * v * Dual(2.0, 0.0)).clamped(5)


class Clamp:
    def __call__(self, v, top=2):
        return top if v > top else v


right(Clamp())
right(functools.partial(Clamp(), top=1))


@right
def seeds_its_own_generators(v):
    drawn = np.random.default_rng(3).random() + np.random.RandomState(3).rand()
    return float(v) + drawn + random.Random(3).random()


@functools.cache
def drawn_once():
    return np.random.rand()


right(lambda v: float(v) + drawn_once())


@right
def logs(v):
    logging.getLogger(__name__).warning("compiling")
    return v


@pytest.mark.parametrize("helper", RIGHT)
def test_a_helper_gives_what_python_gives(helper):
    for dtype in (np.uint8, np.float64):
        x = np.array([0, 1, 2, 7], dtype)
        assert run(helper, x) == [float(helper(v)) for v in x]


def test_a_tensor_is_an_array_to_isinstance():
    def first(x):
        return x[0] if isinstance(x, np.ndarray) else x

    @rt.kernel
    def adds(a, b, out):
        out[0] = first(a) + first(b) + isinstance(a, np.ndarray) + isinstance(a, rt.Tensor)

    adds.over(1)(np.array([10.0]), 20.0, out := np.zeros(1))
    assert out == 32


def test_a_helper_prints_each_units_number(capsys):
    def shows(v):
        print(f"v={v}")
        return v

    run(shows, np.int32([4]))
    assert capsys.readouterr().out == "v=4\n"


DRAWS = "pass the result"


@refused(DRAWS)
def numpy_draws(v):
    kick = np.random.normal()  # here
    return v + kick


@refused(DRAWS)
def a_coin_is_tossed(v):
    return v + (GENERATOR.random() < 1e-9)  # here


@refused(DRAWS)
def python_draws(v):
    return v + random.gauss()  # here


@refused(DRAWS)
def pythons_generator_draws(v):
    return v + PYTHONS.randrange(2)  # here


@refused(DRAWS)
def a_new_generator_draws(v):
    return v + np.random.default_rng().integers(2)  # here


@refused(DRAWS)
def a_new_random_state_draws(v):
    return v + np.random.RandomState(None).randint(2)  # here


@refused(DRAWS)
def a_new_python_generator_draws(v):
    return v + random.Random().randrange(2)  # here


@refused(DRAWS)
def the_system_draws(v):
    return v + secrets.randbelow(2) + uuid.uuid4().version  # here


@refused(DRAWS)
def a_generator_is_written_by_hand(v):
    global seed
    seed = seed * 48271 % 2147483647  # here
    return v + seed / 2147483647


@refused(DRAWS)
def a_counter_advances(v):
    return v + next(COUNTER) / 2  # here


STATE, QUEUE = {"n": 0}, list(range(100))


@refused(DRAWS)
def a_counter_is_kept_in_a_dict(v):
    STATE["n"] += 1
    return v + STATE["n"]  # here


@refused(DRAWS)
def a_queue_is_emptied(v):
    return v + QUEUE.pop()  # here


@refused("has no `.itemsize`")
def a_missing_attribute_is_caught(v):
    try:
        return v.itemsize  # here
    except AttributeError:
        return 5


@refused("Use the number")
def a_library_makes_text(v):
    return len(json.dumps(v, default=str))  # here


@refused(DRAWS)
def the_clock_is_read(v):
    return v + time.process_time()  # here


@refused(DRAWS)
def the_date_is_read(v):
    return v + datetime.date.today().day  # here


@refused(DRAWS)
def a_file_is_read(v):
    return v + len(pathlib.Path(__file__).read_text()) / 2  # here


if os.name == "posix":
    C = ctypes.CDLL(None)

    @refused(DRAWS)
    def c_draws(v):
        return v + C.rand() / 2  # here


@refused("Use the number")
def text_is_a_key(v):
    return WEIGHTS.get(str(v), 0)  # here


@refused("Use the number")
def longer_text_is_a_key(v):
    return WEIGHTS.get(f"k{v}", 0)  # here


@refused("Use the number")
def text_is_in_a_key(v):
    return WEIGHTS.get((repr(v),), 0)  # here


@refused("Use the number")
def text_is_a_subscript(v):
    return collections.defaultdict(int, WEIGHTS)["%s" % v]  # here  # noqa: UP031


@refused("Use the number")
def text_is_in_a_list(v):
    return "1" in [str(v)]  # here


@refused("Use the number")
def text_names_an_attribute(v):
    return getattr(math, f"log{v}", None) is None  # here


@refused("NumPy cannot hold")
def a_library_catches_the_refusal(v):
    return np.array_equiv(v, 2)  # here


@refused("Name the variables")
def reads_globals_by_text(v):
    return len(globals()["WEIGHTS"])  # here


class Tagged:
    def __add__(self, other):
        return 1 if type(other) is np.uint8 else 2


@refused("Decorate __add__")
def an_operator_asks_type(v):
    return Tagged() + v  # here


@pytest.mark.parametrize(("helper", "text"), REFUSED)
def test_what_would_run_once_is_refused_with_its_line(helper, text):
    lines, first = inspect.getsourcelines(helper)
    [line] = [first + i for i, source in enumerate(lines) if "# here" in source]
    with pytest.raises(rt.CompileError, match=text) as caught:
        run(helper, np.uint8([1, 2]))
    assert f'test_helpers.py", line {line},' in str(caught.value)
    assert sys.getprofile() is None


def test_torch_and_scipy_give_constants_but_no_draws():
    torch, stats = pytest.importorskip("torch"), pytest.importorskip("scipy.stats")
    x = np.zeros(2)

    @rt.function
    def bound(v):
        return stats.norm.ppf(0.975) * torch.tensor(2.0).item() if v == 0 else stats.t(3).ppf(0.9)

    assert run(bound, x) == pytest.approx([2 * 1.959964] * 2)
    own = torch.Generator()
    for draw in (
        lambda v: stats.bernoulli.rvs(1e-9),
        lambda v: torch.randn(()).item(),
        rt.function(lambda v: (torch.rand((), generator=own) < 0).item()),
    ):
        with pytest.raises(rt.CompileError, match=DRAWS):
            run(draw, x)


def test_another_threads_draws_are_not_the_kernels():
    stop = threading.Event()

    def draws():
        while not stop.wait(0.0002):
            np.random.rand()

    thread = threading.Thread(target=draws)
    thread.start()
    try:
        assert run(lambda v: v + sum(isinstance(v, str) for _ in range(3000)), np.ones(1)) == [1]
    finally:
        stop.set()
        thread.join()


def watched_trace_then(after):
    unique = object()
    assert run(lambda v: isinstance(v, float) + (unique is None), np.ones(1)) == [1]
    after()


def test_profilers_and_debuggers_go_on_after_a_trace(no_collector):
    def after():
        pass

    with cProfile.Profile() as profiler:
        watched_trace_then(after)
    assert after.__code__ in [entry.code for entry in profiler.getstats()]

    strict = profile.Profile()  # it asserts that each call has its return
    strict.runcall(watched_trace_then, after)
    assert "after" in [name for _, _, name in strict.timings]

    entered, earlier = [], sys.gettrace()
    sys.settrace(lambda frame, *_: entered.append(frame.f_code.co_name))
    try:
        watched_trace_then(after)
    finally:
        sys.settrace(earlier)
    assert {"<lambda>", "after"} <= set(entered)


def test_torchs_profiler_goes_on_after_a_trace():
    torch = pytest.importorskip("torch")

    def comes_after():
        torch.ones(1)

    def comes_before():
        torch.ones(1)

    with torch.profiler.profile(with_stack=True) as profiler:
        comes_before()
        watched_trace_then(comes_after)
    names = ""
    for event in profiler.profiler.kineto_results.events():
        with suppress(UnicodeDecodeError):  # torch garbles some names
            names += event.name()
    if "comes_before" not in names:
        pytest.skip("this torch sees no Python calls, as 2.10 on Python 3.13")
    assert "comes_after" in names


def test_a_helper_that_only_computes_is_traced_without_a_hook():
    hooks = []

    @rt.kernel
    def calls(helper, out):
        hooks.append(tracing.trace.monitor)
        out[0] = helper(out[0])

    for helper in (lambda v: rt.maximum(abs(v), 0) * math.pi, lambda v: isinstance(v, float)):
        calls.over(1)(helper, rt.zeros(1, device="sim"))
    assert [hook is None for hook in hooks] == [True, False]
