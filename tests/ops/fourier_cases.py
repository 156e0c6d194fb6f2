"""Seeded random Fourier transforms beside SciPy's, both judged by a more precise one.

python -m tests.ops.fourier_cases DEVICE FIRST LAST
"""

import sys

import numpy as np
import scipy.fft

import rooftile as rt
from rooftile import ops
from tests.ops.streaming import has

KINDS = "fft", "ifft", "rfft", "irfft"
_PRIMES = 2, 2, 2, 2, 3, 3, 5, 7, 11, 13, 31, 127, 131, 251, 1009
HAS_LONG_DOUBLE = np.finfo(np.longdouble).eps < 1e-18


def signal(shape, kind, part, seed=0):
    random = np.random.default_rng(seed)
    real, imag = random.standard_normal((2, *shape)).astype(part)
    return real if kind == "rfft" else real + 1j * imag


def errors(kind, x, got, n=None, axis=-1):
    """Ours and SciPy's, as root mean squares in units of the result's and of epsilon."""
    transform = getattr(scipy.fft, kind)
    theirs = transform(x, n, axis)
    assert got.shape == theirs.shape and got.dtype == theirs.dtype
    eps = np.finfo(theirs.dtype).eps
    exact = transform(x.astype(np.result_type(x, "f8" if eps > 1e-10 else np.longdouble)), n, axis)
    size = np.linalg.norm(exact) * eps or 1
    return [float(np.linalg.norm(found - exact) / size) for found in (got, theirs)]


def assert_accurate(kind, x, got, n=None, axis=-1):
    got = got.numpy() if isinstance(got, rt.Array) else got
    ours, theirs = errors(kind, x, got, n, axis)
    if not HAS_LONG_DOUBLE and np.finfo(got.dtype).bits == 64:
        assert ours <= 6  # the distance between the two
    else:
        # A few numbers are no sample: SciPy's may happen to be exact.
        assert ours <= 2 * (theirs if got.size >= 200 else max(theirs, 1)), (kind, x.shape, n)


def check(device, seed, most=3000, parts=(np.float32, np.float64)):
    """Any kind, length, `n`, axis and layout."""
    random = np.random.default_rng(seed)
    kind, part = KINDS[seed % 4], parts[seed // 4 % len(parts)]
    part = part if has(device, part) else np.float32
    length = 1
    for prime in random.choice(_PRIMES, random.integers(1, 14)).tolist():
        length *= prime if length * prime <= most else 1
    shape = [length // 2 + 1 if kind == "irfft" else length]
    if random.random() < 0.3:
        shape[0] = int(random.integers(1, 2 * shape[0] + 2))
    axis = 0
    for extent in random.choice([1, 2, 3, 8, 9, 21, 70], random.integers(4)).tolist():
        if np.prod(shape) * extent <= 4 * most:
            shape.insert(at := int(random.integers(len(shape) + 1)), extent)
            axis += at <= axis
    steps = random.choice([1, 1, 1, 1, 2, -1], len(shape)).tolist()
    order = random.permutation(len(shape)) if random.random() < 0.3 else np.arange(len(shape))
    stored = [shape[i] * abs(steps[i]) for i in order]
    whole = signal(stored, "rfft" if random.random() < 0.15 else kind, part, seed)

    def view(array):
        index = tuple(slice(None, None, step) for step in steps)
        return array.transpose(tuple(np.argsort(order).tolist()))[index]

    got = getattr(ops, kind)(view(rt.asarray(whole, device)), length, axis)
    assert_accurate(kind, view(whole), got, length, axis)


if __name__ == "__main__":
    name, first, last = sys.argv[1:]
    for number in range(int(first), int(last)):
        try:
            check(name, number, most=(3000, 200, 3000 if "sim" in name else 100_000)[number % 3])
        except Exception:
            print("seed", number)
            raise
