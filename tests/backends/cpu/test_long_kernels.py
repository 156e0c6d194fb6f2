import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cpu import codegen, jit
from rooftile.backends.cpu.codegen import text
from tests.backends.cpu.lanes import agree
from tests.backends.cpu.test_codegen_fuzz import SOURCE, RandomProgram


@rt.kernel
def chain(x: rt.Tensor, out: rt.Tensor, steps: rt.Const[int]):
    v = a = x[rt.position()]
    for _ in rt.unroll(range(steps)):
        v = (v * 3 + a) % 1000
    out[rt.position()] = v


def test_a_long_run_of_arithmetic_is_cut_into_short_blocks_that_share_a_division():
    x = np.arange(-20, 20)
    optimised = chain.over(40).compile(x, x, 60, target="cpu:avx2").source
    counts = [block.count("@llvm.trunc.") for block in optimised.split("\n\n") if "call" in block]
    assert sum(counts) > 0 and max(counts) <= 12  # each is one division in floats
    assert " srem <" not in optimised  # ints too large for that call one function


def test_values_cross_those_cuts_in_full_planes_and_in_the_tail():
    x = expected = np.arange(-20, 20)
    out = np.empty_like(x)
    chain.over(40)(x, out, 60)
    for _ in range(60):
        expected = (expected * 3 + x) % 1000
    assert (out == expected).all()


@rt.kernel
def window_sum(x: rt.Tensor, out: rt.Tensor, taps: rt.Const[int]):
    i, total = rt.position(), 0
    for tap in rt.unroll(range(taps)):
        total += x[i + tap] * (tap % 3 + 1)
        if total < 0:
            return
    out[i] = total


def test_llvm_is_given_no_more_at_once_for_a_longer_kernel(monkeypatch):
    sizes = []

    def measure(module, machine):
        sizes[-1].append(module.count("\n"))
        return jit.Listing("", "")

    monkeypatch.setattr(jit, "listing", measure)
    x = np.zeros(1, np.int32)
    for taps in (256, 1024):
        sizes.append([])
        window_sum.over(1).compile(x, x, taps, target="cpu:avx2")
    short, long = sizes
    assert max(long) < 1.2 * max(short) and sum(long) < 4.4 * sum(short)


def test_values_exits_and_faults_cross_the_pieces_of_a_long_kernel():
    taps, x = 150, np.arange(190, dtype=np.int32)
    x[170] = -(10**6)
    weights, out = np.arange(taps) % 3 + 1, np.full(41, -7, np.int32)
    window_sum.over(41)(x, out, taps)
    sums = np.correlate(x, weights)
    assert (out == np.where(sums < 0, -7, sums)).all()
    with pytest.raises(IndexError, match="index 160 "):
        window_sum.over(12)(x[:160], out, taps)


@pytest.mark.parametrize("seed", range(100, 108))
def test_a_random_program_cut_at_every_turn_gives_the_simulators_result(monkeypatch, seed):
    monkeypatch.setattr(codegen, "_MAX_WHOLE_EFFORT", 0)
    monkeypatch.setattr(text, "_PIECE_EFFORT", 80)
    sample = RandomProgram(seed)
    source = np.random.default_rng(seed).integers(-4, 20, SOURCE)
    args = (source, np.zeros(sample.size, np.int64), seed % 7)
    agree(sample.s.program, sample.grid, *args, vector_bytes=(32, 16, 64)[seed % 3])
