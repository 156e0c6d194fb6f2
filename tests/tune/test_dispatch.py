import inspect
import sys

import numpy as np
import pytest

from rooftile.errors import TuneError
from rooftile.runtime.observe import counters
from rooftile.tune import Work, autotune, dispatch

pytestmark = pytest.mark.usefixtures("empty_store")

ONE = [{"n": 7}]
X = np.zeros(3)


@pytest.mark.parametrize("configs", [ONE, lambda x, scale=0: ONE])
def test_a_config_may_be_passed_by_keyword_or_position(configs):
    @autotune(configs)
    def function(x, scale=2, n=0):
        """Doc."""
        return scale, n

    assert (function(X), function(X, scale=3)) == ((2, 7), (3, 7))
    measured = counters["measured"]
    assert (function(np.zeros(99), n=1), function(np.zeros(99), 4, 5)) == ((2, 1), (4, 5))
    assert counters["measured"] == measured
    assert (function.__doc__, str(inspect.signature(function))) == ("Doc.", "(x, scale=2, n=0)")


def test_every_kind_of_parameter_reaches_the_function_and_its_callbacks():
    seen = []

    @autotune(
        [{"n": 1, "extra": 2}],
        work=lambda *args, **kwargs: seen.append((args, kwargs)),
        key=lambda type: type,
    )
    def function(a, /, type, *rest, flag=False, n, **more):
        return a, type, rest, flag, n, more

    for _ in range(2):
        assert function(1, 2, 3, z=4) == (1, 2, (3,), False, 1, {"z": 4, "extra": 2})
    assert seen == [((1, 2, 3), {"flag": False, "z": 4})]


def test_a_configs_function_may_feed_a_catch_all():
    @autotune(lambda x: ONE)
    def function(x, **config):
        return config

    assert (function(X), function(X), function(X, n=1)) == ({"n": 7}, {"n": 7}, {"n": 1})


def test_a_method_can_be_tuned():
    class Model:
        @autotune(ONE)
        def step(self, x, *, n):
            return n

    assert Model().step(X) == 7


def test_half_a_config_is_refused():
    @autotune([{"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}])
    def function(x, *, a, b, c=0):
        return c

    assert function(X, a=1, b=1) == 0
    with pytest.raises(TuneError, match="pins 'a' but not 'b'"):
        function(X, a=1)
    with pytest.raises(TuneError, match="explain without 'a'"):
        function.explain(X, a=1, b=1)
    with pytest.raises(TypeError, match=r"function\(\) missing 1 required"):
        function()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"configs": []}, "empty"),
        ({"configs": [[], []]}, "empty"),
        ({"configs": None}, "needs `configs`"),
        ({"configs": {"n": 1}}, "list of dicts"),
        ({"configs": [4, 8]}, "must be a dict"),
        ({"configs": [{"m": 1}]}, "'m', which function does not take"),
        ({"configs": [{"n": 1}, {}]}, "lacks 'n'"),
        ({"configs": lambda x: []}, "empty"),
        ({"configs": lambda x: [{"n": 1, "x": 1}]}, "sets 'x'"),
        ({"configs": lambda x, n: ONE}, "no parameter is left"),
        ({"work": Work(1)}, "`work` is .* must be a Python function"),
        ({"work": lambda x: 5}, "must give an rt.Work"),
        ({"work": lambda x, y: None}, r"`work` must take the arguments of function\(x\)"),
        ({"tolerance": -1}, "`tolerance`"),
        ({"clock": 0}, "`clock`"),
        ({"ceilings": 1e9}, "`ceilings`"),
    ],
)
def test_bad_options_are_refused_before_anything_runs(options, message):
    def function(x, *, n):
        pytest.fail("it ran")

    with pytest.raises(TuneError, match=message):
        autotune(**{"configs": ONE} | options)(function)(X)


def test_a_config_key_is_never_run_as_source():
    with pytest.raises(TuneError, match="does not take"):
        autotune([{"n=print()": 1}])(lambda x, **config: None)


def test_a_warm_call_enters_no_python_function_but_its_own(no_collector):
    @autotune(ONE)
    def function(x, out, *, n):
        pass

    function(X, X)
    function(X, X)
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    function(X, X)
    sys.setprofile(None)
    assert entered == ["dispatch", "<lambda>", "<lambda>", "function"]  # with its guards


def test_the_lists_of_shapes_are_bounded(monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_LISTS", 4)
    function = autotune(ONE)(lambda x, *, n: None)
    for length in range(17, 33):
        function(np.zeros(length))
    assert 0 < len(function.__globals__["_rt_dispatcher"].lists) <= 4
