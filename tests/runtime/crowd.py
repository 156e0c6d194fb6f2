"""Many threads at once, from a cold start: `python -m tests.runtime.crowd THREADS ROUNDS`.

They import, trace, compile, record, replay and tune the same functions, on ever new sizes.
Without a GIL they do so at the same instant. With one, Python is made to switch often.
"""

import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

import rooftile as rt


def ints(chance, *shape):
    return np.random.default_rng(chance.getrandbits(32)).integers(-9, 9, shape).astype(np.float32)


def definitions():
    @rt.function
    def scaled(a, x):
        return a * x

    @rt.kernel
    def axpy(a: rt.Const, x, y, out):
        i = rt.position()
        out[i] = scaled(a, x[i]) + y[i]

    @rt.kernel
    def count(bins):
        bins[rt.position() % len(bins)] += 1

    @rt.kernel
    def read(x, at: int, out):
        out[0] = x[at]

    @rt.autotune(configs=[{"a": 1}, {"a": 2}])
    def doubled(x, out, *, a):
        axpy.over(len(x))(a, x, x if a == 1 else np.zeros_like(x), out)

    @rt.graph
    def step(x, y):
        between, out = rt.empty(x.shape, x.dtype), rt.empty(x.shape, x.dtype)
        axpy.over(len(x))(2, x, y, between)
        axpy.over(len(x))(3, between, y, out)
        return out

    return axpy, count, read, doubled, step


def work(seed, rounds, start, shared, bins):
    """Gives how much it has added to each of the bins."""
    chance, added = random.Random(seed), 0
    start.wait()
    for name in chance.sample(["kernel", "autotune", "graph", "ops", "empty", "function"], 6):
        getattr(rt, name)
    axpy, count, read, doubled, step = shared()
    for _ in range(rounds):
        n = chance.choice([1, 7, 64, chance.randrange(2, 3000), 40_000])
        x, y, out = ints(chance, n), ints(chance, n), np.empty(n, np.float32)
        match chance.randrange(7):
            case 0:
                axpy.over(n)(a := chance.randrange(1, 4), x, y, out)
                assert (out == a * x + y).all()
            case 1:
                count.over(n * len(bins))(bins)
                added += n
            case 2:
                try:
                    read.over(1)(x, at := chance.choice([n - 1, n + seed]), out)
                except rt.KernelError as error:
                    assert at >= n and str(at) in str(error)
                else:
                    assert out[0] == x[at]
            case 3:
                doubled(x, out)
                assert (out == 2 * x).all()
            case 4:
                assert (np.asarray(step(x, y)) == 6 * x + 4 * y).all()
            case 5:
                with rt.settings(threads=chance.randrange(1, 4)):
                    assert rt.ops.sum(x) == x.sum()
            case 6:
                a, b = ints(chance, 20 + n % 40, 48), ints(chance, 48, 20 + n % 50)
                assert (rt.ops.matmul(a, b) == a @ b).all()
    return added


def main(threads, rounds):
    sys.setswitchinterval(1e-5)
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)
    had_gil, start, lock, once = (
        has_gil(),
        threading.Barrier(threads),
        threading.Lock(),
        cache(definitions),
    )

    def shared():
        with lock:
            return once()

    bins = np.zeros(5, np.int64)
    with ThreadPoolExecutor(threads) as pool:
        added = sum(pool.map(lambda seed: work(seed, rounds, start, shared, bins), range(threads)))
    assert (bins == added).all()
    assert has_gil() == had_gil, "an import has turned the GIL on"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
