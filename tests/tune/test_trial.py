"""Tuning never corrupts data, and a wrong candidate never wins: for candidates in NumPy."""

import tracemalloc
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from rooftile import DeviceError, InvalidConfig, LaunchError, TuneError, asarray
from rooftile.runtime.device import Device, DeviceView
from rooftile.tune import Ceilings, Work, autotune
from tests.tune.simulation import fates, scripted

pytestmark = pytest.mark.usefixtures("empty_store")

TWO = [{"n": 0}, {"n": 1}]


def contest(*candidates, **options):
    """Later candidates are faster, so only the check can keep them from winning."""
    tune, spend = scripted([{"n": n} for n in range(len(candidates))], **options)

    @tune
    def function(x, out, *, n):
        spend(10 - n)
        return candidates[n](x, out)

    return function


def fill(x, out):
    out[...] = x


def all_but_last(x, out):
    out[:-1] = x[:-1]


def add(x, out):
    out += x


@pytest.mark.parametrize("dtype", [np.float32, np.int32, ml_dtypes.bfloat16, np.complex64])
def test_an_update_in_place_happens_once(dtype):
    @autotune(TWO)
    def bump(x, *, n):
        x += dtype(1)

    x = np.full(100, 5, dtype)
    bump(x)
    assert (x == 6).all()
    bump.explain(x[:7])
    assert (x == 6).all()


def test_arrays_are_found_inside_containers_and_may_alias():
    @dataclass(frozen=True)
    class Pair:
        left: np.ndarray
        rest: dict

    @autotune(TWO)
    def bump(pair, *more, n):
        for array in (pair.left, *pair.rest["arrays"], *more):
            array += 1

    base, scalar = np.zeros(6), np.zeros(())
    bump(Pair(base[::2], {"arrays": [base[::-1], scalar]}), base[:2], base[:0])
    assert base.tolist() == [3, 2, 2, 1, 2, 1] and scalar == 1


def test_torch_tensors_are_restored_and_checked():
    torch = pytest.importorskip("torch")
    out = torch.full((9,), 5, dtype=torch.bfloat16)
    function = contest(lambda x, out: out.add_(x), lambda x, out: out.add_(2 * x))
    function(torch.ones_like(out), out)
    assert out.tolist() == [6] * 9


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "u8", "?", ml_dtypes.bfloat16])
@pytest.mark.parametrize("leftover", [0, 1])
def test_a_candidate_that_skips_the_last_element_is_rejected_whatever_was_there(dtype, leftover):
    x, out = np.ones(70_000, dtype), np.full(70_000, leftover, dtype)
    record = contest(fill, all_but_last).explain(x, out)
    assert fates(record) == ["winner", "wrong"]
    assert "out[69999]" in record.candidates[1].reason and "out[69999]" in str(record)
    assert (out == leftover).all()


def test_a_missing_write_of_a_nan_is_seen():
    x = np.array([1, np.inf, -np.inf, np.nan])
    record = contest(fill, fill, all_but_last).explain(x, x.copy())
    assert fates(record) == ["slower", "winner", "wrong"]


def test_a_skipped_update_is_seen_even_below_the_tolerance():
    def add_but_last(x, out):
        out[:-1] += x[:-1]

    out = np.arange(1_000_000, dtype=np.float32)
    assert fates(contest(add, add_but_last).explain(np.ones_like(out), out))[1] == "wrong"


def test_what_a_candidate_does_not_write_keeps_its_value():
    out = np.full(5, 7.0)
    function = contest(all_but_last, all_but_last, fill)
    function(np.ones(5), out)
    assert out.tolist() == [1, 1, 1, 1, 7]
    assert fates(function.explain(np.ones(5), out)) == ["slower", "winner", "wrong"]


def test_an_update_that_changes_nothing_is_still_checked_on_real_data():
    def clip(low):
        return lambda x, out: np.maximum(out, low, out=out)

    record = contest(clip(0), clip(3)).explain(np.ones(4), np.arange(1.0, 5))
    assert fates(record) == ["winner", "wrong"]


def test_a_candidate_that_spoils_its_input_is_rejected():
    def spoil(x, out):
        out[...], x[0] = x, -1

    x = np.ones(4)
    assert fates(contest(fill, spoil).explain(x, np.zeros(4))) == ["winner", "wrong"]
    assert (x == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_reordered_long_sum_passes_and_one_that_lacks_a_term_does_not(dtype):
    x = np.random.default_rng(0).standard_normal((32768, 64)).astype(dtype)
    function = contest(
        lambda x, out: x.sum(0, dtype=np.float64).astype(dtype),
        lambda x, out: x[::-1].sum(0),
        lambda x, out: x[:-1].sum(0),
    )
    assert fates(function.explain(x, None)) == ["slower", "winner", "wrong"]


def test_a_huge_mask_value_excuses_nothing_else():
    x = np.array([-1e30] * 50 + [1.0] * 50, np.float32)
    record = contest(lambda x, out: x.copy(), lambda x, out: x + 0.5).explain(x, None)
    assert fates(record) == ["winner", "wrong"]


@pytest.mark.parametrize(
    ("tolerance", "fate"), [(None, "wrong"), (0.02, "winner"), ((0, 0.02), "winner"), (0, "wrong")]
)
def test_a_tolerance_replaces_the_default(tolerance, fate):
    function = contest(fill, lambda x, out: fill(x * 1.01, out), tolerance=tolerance)
    assert fates(function.explain(np.ones(4), np.zeros(4)))[1] == fate


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        (1.0, 1.1),
        (2**62, 2**62 + 1),
        (2**70, 2**70 + 1),
        ("yes", "no"),
        (None, 0),
        ((1, np.ones(2)), (1, np.zeros(2))),
        ({"a": 1}, {"b": 1}),
        (np.ones(2), np.ones(3)),
        (np.ones(2), None),
        (np.ones(2, np.float32), np.ones(2, np.float16)),
    ],
)
def test_return_values_are_compared(right, wrong):
    function = contest(*(lambda x, out, v=v: v for v in (right, right, wrong)))
    assert fates(function.explain(None, None)) == ["slower", "winner", "wrong"]
    assert function(None, None) is right


@pytest.mark.parametrize("size", [10, 5000])
def test_recycled_memory_does_not_hide_a_missing_write_in_a_new_output(size):
    def allocating(write):
        def candidate(x, _):
            write(x, out := np.empty_like(x))
            return out

        return candidate

    function = contest(allocating(fill), allocating(all_but_last))
    assert fates(function.explain(np.arange(size) + 0.5, None)) == ["winner", "wrong"]


@pytest.mark.parametrize(
    "reference", [fill, lambda x, out: np.positive(x, out=out), lambda x: x.astype(np.float64)]
)
def test_a_reference_overrules_the_first_candidate(reference):
    x = np.ones(9, np.float32)
    function = contest(all_but_last, fill, all_but_last, reference=reference)
    assert fates(function.explain(x, x.copy())) == ["wrong", "winner", "wrong"]


def test_a_reference_that_fails_is_named():
    out = np.zeros(3)
    with pytest.raises(TuneError, match=r"reference of function failed: ZeroDivisionError"):
        contest(fill, reference=lambda x, out: (fill(x, out), 1 / 0))(np.ones(3), out)
    assert not out.any()


# With these, the second candidate of a contest ends the search, and the first does not.
BOUNDED = {"work": lambda: Work(flops=7.5), "ceilings": Ceilings(flops=1)}


@pytest.mark.parametrize("options", [{}, BOUNDED])
def test_a_neighbours_winner_is_not_trusted_over_the_first_config(options):
    def pairs(x, out):
        out[: len(x) // 2 * 2] = x[: len(x) // 2 * 2]

    function = contest(fill, pairs, **options)
    assert function.explain(np.ones(8), np.zeros(8)).winner == {"n": 1}
    assert fates(function.explain(np.ones(31), np.zeros(31))) == ["winner", "wrong"]


def test_a_fallback_that_was_never_tried_must_pass_the_reference():
    def even_only(x, out):
        if len(x) % 2:
            raise InvalidConfig("odd")
        fill(x, out)

    function = contest(even_only, even_only, all_but_last, fill, reference=fill, **BOUNDED)
    assert fates(function.explain(np.ones(8), np.zeros(8)))[2:] == ["not tried"] * 2
    function(np.ones(7), out := np.zeros(7))
    assert (out == 1).all()


def failing(error):
    def candidate(x, out):
        out += 100
        raise error

    return candidate


def test_a_candidate_that_raises_is_skipped_and_its_writes_are_undone():
    out = np.full(3, 5.0)
    function = contest(failing(RuntimeError("boom")), add, failing(MemoryError()))
    function(np.ones(3), out)
    assert (out == 6).all()
    assert function.explain(np.ones(3), out).candidates[0].reason == "RuntimeError: boom"


def test_an_interrupt_leaves_the_arrays_as_they_were_and_the_key_free():
    out = np.full(3, 5.0)
    function = contest(add, failing(KeyboardInterrupt()))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            function(np.ones(3), out)
        assert (out == 5).all()


def test_a_bad_argument_is_reported_once_and_is_still_a_launch_error():
    refuse = failing(LaunchError("argument 'out' is read-only"))
    with pytest.raises(TuneError) as caught:
        contest(refuse, refuse)(np.ones(3), np.ones(3))
    assert isinstance(caught.value, LaunchError) and str(caught.value).count("read-only") == 1


def test_a_fault_that_breaks_the_device_ends_tuning_and_names_the_candidate():
    fault = DeviceError("illegal address")
    fault.fatal = True
    with pytest.raises(DeviceError, match=r"n=1 broke the device: illegal address"):
        contest(fill, failing(fault), fill)(np.ones(3), np.ones(3))


@pytest.mark.parametrize(("options", "copies"), [({}, 2), ({"writes": ("out",)}, 0.5)])
def test_tuning_takes_at_most_two_copies_of_the_arguments(options, copies):
    x, out = np.ones((8, 1 << 17), np.float32), np.zeros(1 << 17, np.float32)
    function = contest(*[lambda x, out: x.sum(0, out=out)] * 3, **options)
    function(x[:, :2], out[:2])  # imports
    tracemalloc.start()
    function(x, out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < copies * (x.nbytes + out.nbytes) and (out == 8).all()


class Remote(Device):
    """Its memory is reached only through `_read` and `_write`, as a GPU's is."""

    name = _identity = "remote"
    on_host = False
    _load = None

    def _allocate(self, shape, dtype):
        memory = np.zeros(shape, dtype.dtype)
        return DeviceView(self, memory, 0, shape, memory.strides, memory.dtype)

    def _read(self, source):
        return source.memory.copy()

    def _write(self, target, values):
        assert (values.shape, values.dtype) == (target.shape, target.dtype)
        target.memory[...] = values


@pytest.mark.parametrize(("right", "after"), [(fill, 1), (add, 2)])
def test_memory_that_the_host_cannot_address_is_restored_poisoned_and_checked(right, after):
    def remotely(candidate):
        return lambda x, out: candidate(x._operand.memory, out._operand.memory)

    device = Remote()
    x, out = (asarray(np.ones(9, np.float32), device) for _ in range(2))
    function = contest(*map(remotely, (right, right, all_but_last)))
    function(x, out)
    record = function.explain(x, out)
    assert (record.device, fates(record)) == ("remote", ["slower", "winner", "wrong"])
    assert (out.numpy() == after).all()


class Optimiser:
    def __init__(self):
        self.weights, self.state = np.full(3, 5.0), {"steps": np.zeros(1, int)}
        self.table, self.ready = np.zeros(3), False

    def __call__(self):
        """As a model is, which makes it count by value."""


def test_arrays_that_an_object_holds_are_updated_once_and_checked():
    tune, spend = scripted([{"n": n} for n in range(3)])

    @tune
    def step(self, gradient, *, n):
        spend(3 - n)
        if not self.ready:
            self.table[:], self.ready = 1, True
        self.weights += self.table * gradient + (n == 2)
        self.state["steps"] += 1

    step(held := Optimiser(), np.ones(3))
    assert fates(step.explain(held, np.ones(3))) == ["slower", "winner", "wrong"]
    assert (held.weights == 6).all() and held.state["steps"] == 1 and (held.table == 1).all()


def test_an_interrupt_restores_the_arrays_that_an_object_holds():
    @scripted([{"n": 0}])[0]
    def step(self, *, n):
        self.weights += 1
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        step(held := Optimiser())
    assert (held.weights == 5).all()


def test_the_arrays_of_a_returned_object_are_compared():
    tune, spend = scripted([{"n": n} for n in range(3)])

    @tune
    def function(*, n):
        spend(3 - n)
        made = Optimiser()
        made.weights[-1] += n == 2
        return made

    assert fates(function.explain()) == ["slower", "winner", "wrong"]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_output_of_any_name_that_holds_the_right_answer_hides_no_missing_write(dtype):
    tune, spend = scripted([{"n": 0}, {"n": 1}])

    @tune
    def double(x, y, *, n):
        spend(2 - n)
        y[: len(y) - n] = 2 * x[: len(y) - n]

    x, y = np.ones(8, dtype), np.full(8, 2, dtype)
    assert fates(double.explain(x, y)) == ["winner", "wrong"]
    assert (x == 1).all() and (y == 2).all()
