"""A launch sees a change to what tracing read, and traces again for nothing else."""

import contextvars
import decimal
import enum
import functools
import gc
import importlib
import os
import sys
import types
import weakref

import numpy as np
import pytest

import rooftile as rt
from rooftile.runtime.observe import counters

GAIN = 1
SETTINGS = {"gain": 1, "steps": 0, "table": [0, 1]}


@pytest.fixture(autouse=True)
def simulated():
    with rt.settings(device="sim"):
        yield


@rt.kernel
def calls(function, out):
    out[()] = function()


def result(kernel, *args, **named):
    out = np.zeros(())
    kernel.over(1)(*args, out=out, **named)
    return out.item()


def assert_follows(read, change, values=(2, 3)):
    """After each `change(value)`, a kernel that calls `read` is right, and traced once."""

    @rt.kernel
    def reads(out):
        out[()] = read()

    seen = set()
    for value in values:
        change(value)
        assert result(reads) == read()
        traced = counters["traced"]
        assert result(reads) == read()
        assert counters["traced"] == traced
        seen.add(float(read()))
    assert len(seen) == len(values)


def two(a=0, *, b=0):
    return 2 + a + b


def three(a=0, *, b=0):
    return 3 + a + b


EDITS = [
    lambda f, n: setattr(f, "__code__", {2: two, 3: three}[n].__code__),
    lambda f, n: setattr(f, "__defaults__", (n,)),
    lambda f, n: setattr(f, "__kwdefaults__", {"b": n}),
    lambda f, n: f.__kwdefaults__.update(b=n),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("kind", ["plain", "decorated", "method"])
def test_a_function_that_is_changed_in_place_is_seen(edit, kind):
    def helper(a=0, *, b=0):
        return a + b

    @rt.struct
    class Holder:
        method = staticmethod(helper)

    read = {"plain": helper, "decorated": rt.function(helper), "method": lambda: Holder().method()}
    assert_follows(read[kind], lambda n: edit(helper, n))


def test_a_kernel_that_is_changed_in_place_is_seen_by_a_launcher_that_is_held():
    def puts(out, a=1, *, b=10):
        out[()] = a + b

    def longer(out, a=1, c=0, *, b=10):
        out[()] = a - b + c

    def swapped(a, out):
        out[()] = a

    launch, out = rt.kernel(puts).over(1), np.zeros(())
    changes = [
        (lambda: None, 11),
        (lambda: setattr(puts, "__defaults__", (2,)), 12),
        (lambda: puts.__kwdefaults__.update(b=20), 22),
        (
            lambda: [
                setattr(puts, "__code__", longer.__code__),
                setattr(puts, "__defaults__", (5, 1)),
            ],
            -14,
        ),
    ]
    for change, expected in changes:
        change()
        launch(out)
        assert out == expected
    puts.__code__ = swapped.__code__
    launch(7, out)
    assert out == 7


class Mode(enum.IntEnum):
    LOUD = 10

    def level(self):
        return self.value * GAIN

    @property
    def half(self):
        return GAIN / 2


class Box(enum.Enum):
    ITEMS = [0]  # noqa: RUF012


def set_gain(value):
    global GAIN
    GAIN = value


def test_a_module_that_is_found_by_its_name_is_seen():
    assert_follows(lambda: sys.modules[__name__].GAIN, set_gain)
    assert_follows(lambda: importlib.import_module(__name__).GAIN, set_gain)


def test_what_an_enums_methods_read_is_seen():
    assert_follows(Mode.LOUD.level, set_gain)
    assert_follows(lambda: Mode(10).half, set_gain)
    assert_follows(lambda: sum(member.level() for member in Mode), set_gain)
    assert_follows(lambda: sum(Box["ITEMS"].value), Box.ITEMS.value.append)


@pytest.mark.parametrize(
    "read",
    [
        lambda: int(os.getenv("KERNEL_GAIN", "0")),
        rt.function(lambda: int(os.getenv("KERNEL_GAIN", "0"))),
        lambda: int(os.environ.get("KERNEL_GAIN", "0")),
        lambda: int(dict(os.environ).get("KERNEL_GAIN", "0")),
        lambda: len(os.path.expandvars("$KERNEL_GAIN")),
    ],
)
def test_the_environment_is_seen(read, monkeypatch):
    def change(value):
        if value:
            monkeypatch.setenv("KERNEL_GAIN", str(value))

    assert_follows(read, change, (0, 2, 33))


def test_the_state_of_the_process_is_seen(monkeypatch, tmp_path):
    level = contextvars.ContextVar("level")
    assert_follows(lambda: level.get(), level.set)
    assert_follows(rt.function(lambda: level.get()["n"]), lambda n: level.set({"n": n}))
    assert_follows(lambda: level.get()["n"], lambda n: level.get().update(n=n))
    assert_follows(lambda: len(os.getcwd()), monkeypatch.chdir, (tmp_path, tmp_path.parent))
    with decimal.localcontext() as context:
        assert_follows(lambda: decimal.getcontext().prec, lambda n: setattr(context, "prec", n))


def test_code_that_is_found_by_its_name_is_watched(monkeypatch):
    module = types.ModuleType("found_by_name")
    exec("def gain():\n    return GAIN", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    name = module.__name__
    for read in (lambda: importlib.import_module(name).gain(), lambda: sys.modules[name].gain()):
        assert_follows(read, functools.partial(setattr, module, "GAIN"))


def test_small_arrays_of_every_kind_are_seen():
    for array in (np.zeros(2), bytearray(2), memoryview(bytearray(2)), rt.zeros(2, device="cpu")):
        view = np.asarray(array)
        read = functools.partial(lambda a: float(np.asarray(a).sum()), array)
        assert_follows(read, functools.partial(view.__setitem__, 0))


def test_views_masks_builtins_and_patches_are_seen(monkeypatch):
    flat, record = np.zeros(2).flat, np.zeros(1, [("a", "f8")])[0]
    assert_follows(lambda: flat[1], functools.partial(flat.__setitem__, 1))
    assert_follows(lambda: record["a"], functools.partial(record.__setitem__, "a"))
    masked = np.ma.array([1.0, 2.0, 4.0, 8.0], mask=False)
    assert_follows(lambda: masked.sum(), lambda n: masked.__setitem__(n, np.ma.masked))
    add = functools.partial(monkeypatch.setattr, raising=False)
    assert_follows(lambda: added, lambda n: add("builtins.added", n))  # noqa: F821
    assert_follows(lambda: np.added(), lambda n: add(np, "added", lambda: n))


def test_a_large_array_is_seen_or_refused_if_its_elements_are_read():
    large = np.zeros(300_000, np.float32)

    class Model:
        def __init__(self):
            self.weights, self.gain = large, 1

        def scale(self):
            return self.gain + len(self.weights) + self.weights.shape[0]

        def first(self, k=0):
            return self.weights[k]

    model = Model()
    assert_follows(lambda: large[5] + len(large), functools.partial(large.__setitem__, 5))
    assert_follows(model.scale, lambda n: setattr(model, "gain", n))
    tables = {"a": [large]}
    for read in (lambda: large.sum(), model.first, lambda: next(iter(tables.values()))[0][1]):
        with pytest.raises(rt.CompileError, match=r"(?s)as an argument.*test_changes\.py"):
            result(calls, read)


def test_a_change_to_another_item_traces_nothing():
    @rt.kernel
    def reads(out):
        out[()] = SETTINGS["gain"] + SETTINGS["table"][1] + SETTINGS["table"][-1]

    assert result(reads) == 3
    traced = counters["traced"]
    SETTINGS["steps"] += 1
    SETTINGS["table"][0] += 1
    assert result(reads) == 3
    assert counters["traced"] == traced


def scaled(n, by=1):
    return n * by


def nested(n):
    def inner():
        return n

    return inner


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda: n,
        lambda n: lambda n=n: n,
        lambda n: rt.function(lambda: n),
        lambda n: functools.partial(scaled, 1, by=n),
        lambda n: (lambda items: lambda: items[0]())([nested(n)]),
        nested,
    ],
)
def test_a_function_that_is_made_at_each_call_is_traced_once_for_what_it_holds(make):
    values = [1, 2, 1.5, -0.0, 0.0]
    for _ in range(2):
        traced = counters["traced"]
        assert [repr(result(calls, make(n))) for n in values] == [repr(float(n)) for n in values]
    assert counters["traced"] == traced


def test_what_an_inline_function_holds_may_change():
    seen, first = [], [1]

    def counts():
        seen.append(1)
        return n + first[0]

    for n, first[0] in ((1, 1), (2, 1), (2, 5), (1, 1)):
        assert result(calls, counts) == result(calls, counts) == n + first[0]
    assert len(seen) == 4


def test_a_dropped_kernel_is_freed_with_its_code_and_its_arguments():
    def use():
        @rt.struct
        class Pair:
            a: rt.f32

        @rt.kernel
        def fills(pair, function, out):
            out[()] = function(pair.a)

        held = np.zeros(1)
        function = lambda v: v + len(held)  # noqa: E731
        assert result(fills, Pair(1), function) == 2
        return [weakref.ref(x) for x in (fills, Pair, function, held)]

    references = use()
    gc.collect()
    assert [reference() for reference in references] == [None] * 4
