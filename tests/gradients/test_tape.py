"""`rt.Tape`, beside formulas and plain torch."""

import gc
import threading
import tracemalloc

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from tests.devices import DEVICES
from tests.gradients import programs

LARGE = 80_000  # floats, which are saved in place
SIZES = pytest.mark.parametrize("n", [5, LARGE])


@rt.kernel
def multiply(a, b, out):
    i = rt.position()
    out[i] = a[i] * b[i]


@rt.kernel
def add_product(a, b, out):
    i = rt.position()
    out[i] += a[i] * b[i]


@rt.kernel
def add_up(x, loss):
    loss[0] += x[rt.position()]


def total(x):
    loss = rt.zeros(1, x.dtype, x.device) if isinstance(x, rt.Array) else np.zeros(1, x.dtype)
    add_up.over(len(x))(x, loss)
    return loss


def times(a, b):
    multiply.over(len(a))(a, b, out := np.empty(len(a), a.dtype))
    return out


def full(n, value):
    return np.full(n, value, np.float32)


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_on_reused_buffers_agree_with_torch(seed):
    programs.check(seed, programs.on_a_tape)
    with programs.as_if_large():
        programs.check(seed, programs.on_a_tape)


@pytest.mark.parametrize("device", DEVICES)
def test_buffers_take_turns_and_the_source_is_overwritten(device):
    x, rate = rt.asarray(full(5, 2), device), rt.asarray(full(5, 3), device)
    with rt.Tape() as tape:
        now, later = x, rt.empty(5, device=device)
        for _ in range(4):
            multiply.over(5)(now, rate, later)
            now, later = later, now
        loss = total(now)
    multiply.over(5)(x, x, rate)  # after the tape
    for _ in range(2):
        found = tape.gradient(loss, {"x": x, "rate": rate})
        assert found["x"].device is x.device
        assert (found["x"] == 3**4).all() and (found["rate"] == 2 * 4 * 3**3).all()


@pytest.mark.parametrize("device", DEVICES)
def test_an_arrays_own_copies_are_recorded(device):
    x = np.arange(4.0)
    with rt.Tape() as tape:
        moved = rt.asarray(x, device, dtype=rt.f32)
        moved[1:] = moved[:-1]
        moved[-1] = 7
        spread = rt.empty((2, 4), device=device)
        spread[...] = moved
        back = spread.numpy()
        loss = total(times(back[0], back[1]))
    assert tape.gradient(loss, x).tolist() == [0, 2, 0, 0]


def test_warm_lists_graphs_and_tuned_functions_are_recorded():
    @rt.autotune([{"turned": False}, {"turned": True}])
    def tuned(a, b, out, *, turned):
        add_product.over(len(a))(*((b, a) if turned else (a, b)), out)

    step = rt.graph(lambda a, b, out: add_product.over(len(a))(a, b, out))
    x, out = full(5, 3), full(5, 0)
    for _ in range(3):
        step(x, x, out)
    for _ in range(2):
        with rt.Tape() as tape:
            add_product.over(5)(x, x, out)
            step(x, x, out)
            tuned(x, x, out)
            loss = total(out)
        assert (tape.gradient(loss, x) == 18).all()
    assert (out == 81).all()


def test_a_number_is_a_0d_array():
    @rt.kernel
    def scale(x, typed: rt.f32, plain, out):
        i = rt.position()
        out[i] = x[i] * typed * plain

    typed, plain, out = np.array(2.0), np.array(3, np.float32), full(5, 0)
    with rt.Tape() as tape:
        scale.over(5)(full(5, 1), typed, plain, out)
        loss = total(out)
    of_typed, of_plain = tape.gradient(loss, (typed, plain))
    assert (of_typed, of_typed.dtype, of_plain) == (15, np.float64, 10)


def test_like_launches_keep_their_own_numbers_and_sizes():
    @rt.kernel
    def scale(x, typed: rt.f32, plain, row, z, out):
        i = rt.position()
        out[row, i] = x[i] * typed * plain * z.imag

    x, out = full(5, 1), np.zeros((6, 5), np.float32)
    for _ in range(2):
        with rt.Tape() as tape:
            for row in range(6):
                scale.over(5 - row % 2)(x, row, row + 0.5, row, complex(0, row), out)
            loss = total(out.ravel())
        assert tape.gradient(loss, x).tolist() == out.sum(0).tolist() == [*[252.5] * 4, 82]


def test_broadcasts_windows_narrow_floats_and_complex_numbers():
    @rt.kernel
    def mixed(a, b, narrow, z, loss):
        i, j = rt.position()
        loss[0] += a[i, j] * b[i, j] * narrow[i] + (z[i] * z[i]).imag

    a, b = np.arange(3.0), np.arange(6.0)
    narrow, z, loss = np.ones(4, np.float16), np.full(4, 1 + 2j), np.zeros(1)
    wide, windows = np.broadcast_to(a, (4, 3)), np.lib.stride_tricks.sliding_window_view(b, 3)
    with rt.Tape() as tape:
        mixed.over((4, 3))(wide, windows, narrow, z, loss)
    of_a, of_b, of_narrow, of_z = tape.gradient(loss, [a, b, narrow, z])
    assert of_a.tolist() == windows.sum(0).tolist() and of_b.tolist() == [0, 1, 3, 3, 3, 2]
    assert of_narrow.dtype == np.float16 and of_narrow.tolist() == (windows @ a).tolist()
    assert (of_z == 12 + 6j).all()


def test_what_a_launch_makes_can_be_a_source():
    x = full(5, 3)
    with rt.Tape() as tape:
        square = times(x, x)
        loss = total(times(square, x))
    assert [g[0] for g in tape.gradient(loss, [x, square])] == [27, 3]


@SIZES
def test_numpy_may_clear_a_sum(n):
    x, force, loss = full(n, 2), full(n, 0), full(1, 0)
    with rt.Tape() as tape:
        for _ in range(3):
            force[:] = 0
            add_product.over(n)(x, x, force)
            add_up.over(n)(times(force, x), loss)
    assert (tape.gradient(loss, x) == 3 * 3 * 2**2).all()


def test_clearing_what_was_zero_already_is_not_missed():
    x, force, loss = full(5, 0), full(5, 0), full(1, 0)
    with rt.Tape() as tape:
        for scaled in (x, full(5, 1), x):
            force[:] = 0
            add_product.over(5)(scaled, full(5, 2), force)
            add_up.over(5)(force, loss)
    with pytest.raises(rt.LaunchError, match="once held only zeros"):
        tape.gradient(loss, x)


@SIZES
def test_numpy_may_refill_a_small_input(n):
    x, pulse, out = full(n, 1), full(n, 0), full(n, 0)
    with rt.Tape() as tape:
        for height in (0, 5, 0):
            pulse[2] = height
            add_product.over(n)(x, pulse, out)
        loss = total(out)
    if n == LARGE:
        with pytest.raises(rt.LaunchError, match="add_product needs what b held"):
            tape.gradient(loss, x)
    else:
        assert tape.gradient(loss, x).tolist() == [0, 0, 5, 0, 0]


@SIZES
@pytest.mark.parametrize("changed", ["source", "between", "part", "loss"])
def test_numpy_may_not_change_what_depends_on_a_source(n, changed):
    x = full(n, 2)
    with rt.Tape() as tape:
        square = times(x, x)
        if changed != "loss":
            (x if changed == "source" else square)[0] *= -1
        part = slice(n // 5 if changed == "part" else n)
        loss = total(times(square[part], x[part]))
    loss /= 1 + (changed == "loss")
    with pytest.raises(rt.LaunchError, match="changed outside the tape's launches"):
        tape.gradient(loss, x)


def test_a_change_to_what_is_no_longer_needed_is_harmless():
    x, other = full(LARGE, 2), full(LARGE, 3)
    with rt.Tape() as tape:
        product = times(x, other)
        loss = total(product)
    x[:], product[:] = 7, 8
    assert (tape.gradient(loss, x) == 3).all()
    with pytest.raises(rt.LaunchError, match="multiply needs what a held"):
        tape.gradient(loss, other)


def test_another_threads_launch_is_a_write_from_outside():
    x = full(5, 2)
    with rt.Tape() as tape:
        square = times(x, x)
        (thread := threading.Thread(target=add_product.over(5), args=(x, x, square))).start()
        thread.join()
        loss = total(square)
    with pytest.raises(rt.LaunchError, match="changed outside"):
        tape.gradient(loss, x)


def test_a_gradient_is_never_missing_in_silence():
    x, unused = full(5, 2), full(5, 2)
    with rt.Tape() as tape:
        loss = total(times(x, x))
        through_numpy = total(2 * times(x, x))
    for given, source, problem in [
        (loss, [x, unused], "does not depend on source 1"),
        (loss, x.copy(), "does not depend on the source"),
        (through_numpy, x, "does not depend"),
        (loss + 1, x, "does not depend"),
        (loss[0], x, "the loss is a float32, and not an array"),
        (x, x, "must be one real number"),
        (loss, [0.5], "is a float, and not an array"),
        (loss, np.arange(5), "only floats have gradients"),
    ]:
        with pytest.raises(rt.LaunchError, match=problem):
            tape.gradient(given, source)


def test_no_gradient_passes_a_launch_that_failed():
    x, out = full(5, 2), full(5, 0)
    with rt.Tape() as tape:
        with pytest.raises(IndexError):
            multiply.over(9)(x, x, out)
        loss = total(times(out, x))
    with pytest.raises(rt.LaunchError, match="out of multiply, which a failed launch wrote"):
        tape.gradient(loss, x)


def test_tensors_and_empty_arrays_can_be_sources():
    x, empty, out = torch.full((LARGE,), 2.0), full(0, 0), full(LARGE, 0)
    with rt.Tape() as tape:
        multiply.over(LARGE)(x, x, torch.from_numpy(out))
        add_up.over(0)(empty, loss := total(out))
    of_x, of_empty = tape.gradient(loss, [x, empty])
    assert torch.equal(of_x, 2 * x) and of_empty.shape == (0,)


def test_what_is_paused_is_a_constant():
    x = np.float32([1, 2, 3])
    with rt.Tape() as tape:
        with pytest.raises(rt.LaunchError, match=r"ops.max has no gradient.*tape.paused"):
            ops.max(x)
        with tape.paused():
            assert ops.max(x) == 3
            constant = times(x, x)
        loss = total(times(x, constant))
    assert tape.gradient(loss, x).tolist() == [1, 4, 9]


def test_a_tape_records_once_and_alone():
    with pytest.raises(rt.LaunchError, match="recorded nothing"):
        rt.Tape().gradient(full(1, 0), [])
    with rt.Tape() as tape, pytest.raises(rt.LaunchError, match="do not nest"), rt.Tape():
        pass
    with pytest.raises(rt.LaunchError, match="records once"), tape:
        pass


@rt.kernel
def advance(history, t, rate):
    i = rt.position()
    history[t + 1, i] = history[t, i] * rate[i]


@pytest.mark.parametrize(
    ("style", "arrays"), [("new", 20), ("turns", 20), ("history", 0), ("linear", 1)]
)
def test_a_tape_keeps_one_copy_of_what_it_needs(style, arrays):
    rate, history = full(LARGE, 1), np.ones((21, LARGE), np.float32)

    def run():
        now, later = full(LARGE, 1), full(LARGE, 1)
        with rt.Tape() as tape:
            for t in range(20):
                if style == "history":
                    advance.over(LARGE)(history, t, rate)
                    now = history[t + 1]
                elif style == "linear":
                    programs.all_but_the_first.over((LARGE,))(now, rate, now := full(LARGE, 0))
                else:
                    multiply.over(LARGE)(now, rate, later)
                    now, later = later, now if style == "turns" else full(LARGE, 0)
            loss = total(now)
        return tape.gradient(loss, rate)

    assert abs(run()[1]) == 20
    gc.collect()
    tracemalloc.start()
    try:
        run()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < (arrays + 7) * rate.nbytes
