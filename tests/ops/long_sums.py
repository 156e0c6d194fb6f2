"""Every plan of matmul on long sums, beside NumPy: `python -m tests.ops.long_sums [DEVICE]`."""

import itertools
import sys

import numpy as np

import rooftile as rt
from rooftile.ops._matmul import tuned

SHAPES = [(1, 64), (3, 3), (8, 40), (40, 40)]
LENGTHS = [500, 3000, 200_000]
RESULTS = 64  # at least, for each case: the ratio of a few errors is mostly chance


def operands(m, n, k, turned=False, draw=0):
    """Positive, so that the sums grow as fast as they can."""
    generator = np.random.default_rng(k + draw)
    a, b = generator.random((m, k), "f4"), generator.random((n, k), "f4").T
    return a, b if turned else np.ascontiguousarray(b)


def error(got, exact):
    return np.sqrt(np.mean((got.astype("f8") - exact) ** 2))


def plans_for(device, a, b):
    return tuned.plans_for(tuned.problem_of(a, b, rt.device(device).properties))


def product(device, plan, a, b):
    right = rt.asarray(b, device) if b.flags.c_contiguous else rt.asarray(b.T, device).T
    c = rt.zeros((len(a), b.shape[1]), rt.f32, device)
    tuned.matmul(rt.asarray(a, device), right, c, None, None, plan=plan)
    return c.numpy()


def errors(device, a, b):
    """NumPy's, and then each plan's."""
    exact = a.astype("f8") @ b.astype("f8")
    results = [a @ b, *(product(device, plan, a, b) for plan in plans_for(device, a, b))]
    return [error(result, exact) for result in results]


def main(device="cpu"):
    worst = 0
    for (m, n), k, turned in itertools.product(SHAPES, LENGTHS, (False, True)):
        draws = range(rt.cdiv(RESULTS, m * n))
        found = [errors(device, *operands(m, n, k, turned, draw)) for draw in draws]
        peers, *own = np.linalg.norm(found, axis=0)
        worst = max(worst, ratio := max(own) / peers)
        print(f"{m}x{k} @ {k}x{n}{'.T' * turned}: {len(own)} plans, {ratio:.2f} of NumPy's error")
    return worst > 4


if __name__ == "__main__":
    sys.exit(int(main(*sys.argv[1:])))
