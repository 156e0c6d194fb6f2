"""Seeded random sorts, compared with NumPy: `python -m tests.ops.sorts DEVICE FIRST LAST`."""

import sys

import ml_dtypes
import numpy as np

import rooftile as rt
from rooftile import ops

TYPES = [np.dtype(t) for t in (*"? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8".split(), ml_dtypes.bfloat16)]


def is_float(dtype):
    return dtype.kind not in "biu"


def _any_bits(random, n, dtype):
    if dtype.kind == "b":
        return random.random(n) < 0.5
    return random.integers(0, 256, n * dtype.itemsize, np.uint8).view(dtype)


def _extremes(random, n, dtype):
    """The ends of the type's range, zeros and NaNs of both signs, and the least denormals."""
    if dtype.kind == "b":
        return _any_bits(random, n, dtype)
    words = np.dtype(f"u{dtype.itemsize}")
    sign = 1 << 8 * dtype.itemsize - 1
    infinity = int(np.array(np.inf, dtype).view(words)) if is_float(dtype) else sign // 2
    sizes = [0, 1, 2, infinity - 1, infinity, infinity + 1, sign - 2, sign - 1]
    return random.choice(np.array([s | top for s in sizes for top in (0, sign)], words), n).view(
        dtype
    )


def _from_floats(draw):
    def values(random, n, dtype):
        found = draw(random, n)
        if dtype.kind in "iu":  # through 64 bits, so that narrow types wrap
            found = np.clip(found, -(2.0**62), 2.0**62).astype(np.int64)
        with np.errstate(over="ignore"):
            return found.astype(dtype)

    return values


def _nested(random, n, dtype):
    """Every pass finds nearly all keys in one bin, so that pieces nest as deep as they can."""
    if dtype.kind == "b":
        return _any_bits(random, n, dtype)
    words = np.dtype(f"u{dtype.itemsize}")
    found = random.integers(0, 3, n).astype(words)
    powers = np.ones((), words) << np.arange(8 * dtype.itemsize - 1, dtype=words)
    found[random.integers(0, n, len(powers))] = powers
    return found.view(dtype)


def _mixed(random, n, dtype):
    first, second = (KINDS[name] for name in random.choice([*KINDS][:-1], 2))
    chosen = random.random(n) < random.choice([0.001, 0.1, 0.5])
    found = first(random, n, dtype).copy()
    found[chosen] = second(random, n, dtype)[chosen]
    return found


KINDS = {
    "any bits": _any_bits,
    "extremes": _extremes,
    "nested": _nested,
    "normal": _from_floats(lambda r, n: r.normal(size=n) * 10.0 ** r.integers(-2, 12)),
    "long tail": _from_floats(lambda r, n: np.exp(4 * r.normal(size=n))),
    "few": _from_floats(lambda r, n: r.choice(1e6 * r.normal(size=r.integers(1, 40)), n)),
    "repeats": _from_floats(lambda r, n: r.integers(0, n // 16 + 1, n) * 1001.0),
    "clusters": _from_floats(lambda r, n: r.integers(0, 3, n) * 1e7 + r.integers(0, 5000, n)),
    "rising": _from_floats(lambda r, n: np.arange(n) // r.integers(1, 4) - n / 3),
    "falling": _from_floats(lambda r, n: n / 3 - np.arange(n) // r.integers(1, 4)),
    "nearly rising": _from_floats(lambda r, n: np.arange(n) + 3000.0 * (r.random(n) < 0.001)),
    "mixed": _mixed,
}


def values_of(kind, shape, dtype, seed=0):
    random = np.random.default_rng(seed)
    return KINDS[kind](random, int(np.prod(shape)), np.dtype(dtype)).reshape(shape)


def stable_order(host, axis=-1, descending=False):
    with np.errstate(invalid="ignore"):
        plain = host.astype(np.float64) if is_float(host.dtype) else host
    if not descending:
        return np.argsort(plain, axis, kind="stable")
    backwards = np.argsort(np.flip(plain, axis), axis, kind="stable")
    return host.shape[axis] - 1 - np.flip(backwards, axis)


def assert_same_bits(got, want):
    assert got.dtype == want.dtype
    words = f"u{want.dtype.itemsize}"
    np.testing.assert_array_equal(got.view(words), want.view(words), strict=True)


def check(x, host, axis=-1, descending=False):
    """`x` is an `rt.Array` with the elements of `host`."""
    order = stable_order(host, axis, descending)
    np.testing.assert_array_equal(ops.argsort(x, axis, descending=descending).numpy(), order)
    values = ops.sort(x, axis, descending=descending).numpy()
    assert_same_bits(values, np.take_along_axis(host, order, axis))


def check_topk(x, host, k, axis=-1):
    order = stable_order(host, axis, descending=True).take(range(k), axis)
    values, indices = ops.topk(x, k, axis)
    np.testing.assert_array_equal(indices.numpy(), order)
    assert_same_bits(values.numpy(), np.take_along_axis(host, order, axis))


def check_random(device, seed, dtypes=TYPES):
    random, properties = np.random.default_rng(seed), rt.device(device).properties
    dtypes = [t for t in dtypes if any(known == t for known in properties.dtypes)]
    most = 20.5 if properties.serial_units else 13
    length = max(int(2 ** random.uniform(0, most)) + random.integers(-1, 2), 1)
    lines = max(int(2 ** random.uniform(-4, min(most - np.log2(length), 10))), 1)
    kind = random.choice([*KINDS, "mixed", "mixed"])
    host = values_of(kind, (lines, length), dtypes[random.integers(len(dtypes))], seed)
    axis, descending = random.choice([1, 1, 0]), random.random() < 0.5
    host = np.ascontiguousarray(host.T) if axis == 0 else host
    with rt.settings(threads=int(random.choice([1, 2, 3, 16]))):
        check(x := rt.asarray(host, device), host, int(axis), descending)
        if seed % 2:
            check_topk(x, host, random.integers(length // 8, length + 1), int(axis))


if __name__ == "__main__":
    from tests.vulkan import use_installed_driver

    use_installed_driver()
    for seed in range(int(sys.argv[2]), int(sys.argv[3])):
        try:
            check_random(sys.argv[1], seed)
        except AssertionError as error:
            sys.exit(f"seed {seed}: {error}")
