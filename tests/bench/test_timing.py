from types import SimpleNamespace

import numpy as np
import pytest

from rooftile import Error
from rooftile.bench import timing
from rooftile.bench.matmul_cases import MatmulCase, check
from rooftile.bench.timing import Contender, compare


class Machine:
    """A clock, and a peer's worker that halves the speed for 0.1 s after each of its calls."""

    def __init__(self):
        self.now, self.cpu, self.spinning_until, self.order = 0.0, 0.0, 0.0, []

    def sleep(self, seconds):
        self.cpu += min(seconds, max(0.0, self.spinning_until - self.now))
        self.now += seconds

    def run(self, name, seconds):
        if self.order[-1:] != [name]:
            self.order.append(name)
        self.now += seconds * (2 if name == "ours" and self.now < self.spinning_until else 1)
        if name == "peer":
            self.spinning_until = self.now + 0.1


def test_contenders_alternate_and_wait_for_a_spinning_peer(monkeypatch):
    machine = Machine()
    clock = SimpleNamespace(
        perf_counter=lambda: machine.now, process_time=lambda: machine.cpu, sleep=machine.sleep
    )
    monkeypatch.setattr(timing, "time", clock)
    timings = compare(
        {
            "ours": Contender(lambda: machine.run("ours", 0.002)),
            "peer": Contender(lambda: machine.run("peer", 0.003)),
        },
        rounds=3,
    )
    assert machine.order == ["ours", "peer", "ours", "peer"]  # AB, BA, AB
    assert timings.speedup("ours", over="peer") == pytest.approx((1.5, 1.5, 1.5))


def test_a_product_that_misses_one_term_or_holds_a_nan_is_not_timed():
    a, b = MatmulCase(8, 8, 16384, transposed="B").operands()
    assert b.T.flags.c_contiguous
    check(a, b, {"NumPy": a @ b})
    for wrong in (a[:, 1:] @ b[1:], np.where(np.eye(8), np.nan, a @ b)):
        with pytest.raises(Error, match="peer's product"):
            check(a, b, {"peer": wrong})
