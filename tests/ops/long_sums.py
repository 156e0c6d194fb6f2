"""Every plan of matmul on long sums, beside NumPy: `python -m tests.ops.long_sums [DEVICE]`."""

import itertools
import sys

import numpy as np

import rooftile as rt
from rooftile.ops._matmul import tuned

SHAPES = [(1, 64), (3, 3), (8, 40), (40, 40)]
LENGTHS = [500, 3000, 200_000]


def operands(m, n, k, turned=False):
    """Positive, so that the sums grow as fast as they can."""
    generator = np.random.default_rng(k)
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


def main(device="cpu"):
    worst = 0
    for (m, n), k, turned in itertools.product(SHAPES, LENGTHS, (False, True)):
        a, b = operands(m, n, k, turned)
        exact = a.astype("f8") @ b.astype("f8")
        errors = [error(product(device, plan, a, b), exact) for plan in plans_for(device, a, b)]
        worst = max(worst, ratio := max(errors) / error(a @ b, exact))
        print(
            f"{m}x{k} @ {k}x{n}{'.T' * turned}: {len(errors)} plans, {ratio:.2f} of NumPy's error"
        )
    return worst > 4


if __name__ == "__main__":
    sys.exit(int(main(*sys.argv[1:])))
