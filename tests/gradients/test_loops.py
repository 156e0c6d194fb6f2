"""Loops, exits, and the values that they keep for the way back."""

import numpy as np
import pytest

import rooftile as rt
from rooftile.language.launch import backward
from rooftile.runtime import registry
from rooftile.runtime.observe import observe
from tests.devices import DEVICES
from tests.gradients.checking import agrees_with_differences, gradients_of


@rt.kernel
def scan(a, x, y):
    d, state = rt.position(), 0.0
    for t in range(len(x)):
        state = rt.tanh(a[d] * state + x[t, d])
        y[t, d] = state


@rt.kernel
def scan_in_memory(a, x, y):
    d = rt.position()
    y[0, d] = rt.tanh(x[0, d])
    for t in range(1, len(x)):
        y[t, d] = rt.tanh(a[d] * y[t - 1, d] + x[t, d])


@rt.kernel
def scan_while(a, x, y):
    d, t, state = rt.position(), 0, rt.local(2, x.dtype)
    state[0] = 0
    while t < len(x):
        state[1 - t % 2] = rt.tanh(a[d] * state[t % 2] + x[t, d])
        t += 1
        y[t - 1, d] = state[t % 2]


def by_hand(a, x, weights):
    states = [np.zeros(len(a))]
    for row in x:
        states.append(np.tanh(a * states[-1] + row))
    of_a, of_x, carried = np.zeros(len(a)), np.zeros(x.shape), 0
    for t in reversed(range(len(x))):
        of_x[t] = (carried + weights[t]) * (1 - states[t + 1] ** 2)
        of_a, carried = of_a + of_x[t] * states[t], of_x[t] * a
    return {"a": of_a, "x": of_x}


def check_scan(kernel, length, device, width=19):
    random = np.random.default_rng(length)
    a = random.uniform(-0.9, 0.9, width).astype("f")  # so that roundings die away
    x, weights = random.normal(size=(2, length, width)).astype("f")
    arguments = {"a": a, "x": x, "y": np.zeros_like(x)}
    got = gradients_of(kernel.over(width), arguments, {"y": weights}, ["a", "x"], device)
    for name, want in by_hand(a, x, weights).items():
        np.testing.assert_allclose(got[name], want, atol=3e-5 * np.abs(want).max())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kernel", [scan, scan_in_memory, scan_while])
def test_a_scan_of_any_length(kernel, device):
    for length in (1, 7, 270):  # off the CPU, the last is past what a unit keeps for itself
        check_scan(kernel, length, device)


@pytest.mark.parametrize("kernel", [scan, scan_while])
def test_the_units_of_a_long_loop_take_turns_in_the_memory_for_it(kernel, monkeypatch):
    monkeypatch.setattr(backward, "MAX_KEPT_BYTES", 4 << 20)
    x = np.zeros((140_000, 5), np.float32)
    arguments = {"a": np.ones(5, np.float32), "x": x, "y": x.copy()}
    weights = np.zeros_like(x)
    weights[-1] = range(5)
    got = gradients_of(kernel.over(5), arguments, {"y": weights}, ["x"])
    assert (got["x"] == range(5)).all()


def test_a_loop_that_keeps_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(backward, "MAX_KEPT_BYTES", 1100)
    with pytest.raises(rt.KernelError, match=r"(?s)300 passes of a loop.*1,100.*state = "):
        check_scan(scan, 300, "sim")


@rt.kernel
def uneven(x, counts, out):
    i, total = rt.position(), x[0] * 0 + 1
    for k in range(counts[i]):
        inner = total
        for j in range(k % 3, -1, -1):
            inner = rt.sin(inner + x[j])
        total += 0.01 * inner * x[i]
    out[i] = total


@rt.function
def root(v):
    guess = v
    while True:
        better = (guess + v / guess) / 2
        if abs(better - guess) < 1e-14:
            return better
        guess = better


@rt.kernel
def exits(x, counts, out):
    i = rt.position()
    v = root(2 + x[i] * x[i])
    for k in rt.unroll(range(12)):
        v = v * rt.cos(x[k % 5]) + 0.5
        if counts[i] % 13 == k:
            break
    for k in range(counts[i] % 7):
        for j in range(4, k, -2):
            if x[j] > 1:
                continue
            v = v * x[j] + 1
            if v < 0:
                out[i] = v * v
                return
        else:
            v = rt.sin(v)
    out[i] += v


@pytest.mark.parametrize("device", ["sim", "cpu"])
@pytest.mark.parametrize("kernel", [uneven, exits])
def test_loops_whose_lengths_differ_between_units(kernel, device):
    x, out = np.random.default_rng(1).normal(size=(2, 11))
    counts = np.array([0, 1, 2, 3, 90, 5, 6, 12, 11, 4, 13])
    agrees_with_differences(
        kernel.over(11), {"x": x, "counts": counts, "out": out}, ["out"], device
    )


@pytest.mark.parametrize("kernel", [scan_while, uneven])
def test_the_way_back_compiles_for_cuda(kernel):
    programs = set()

    def note(launch, run):
        if launch.name.startswith(kernel.__name__):
            programs.add(launch.program)
        run()

    x = np.ones((300, 2), np.float32)
    given = {"a": x[0], "x": x} if kernel is scan_while else {"x": x[:, 0], "n": np.array([0, 200])}
    out = x * 0 if kernel is scan_while else x[0] * 0
    with observe(note):
        gradients_of(kernel.over(2), {**given, "out": out}, {"out": out + 1}, ["x"], "sim:h100")
    assert len(programs) == 3  # the kernel, and its gradient with frames local and spilled
    for program in programs:
        assert "EXIT" in registry.target("cuda:sm_90a").listing(program).assembly
