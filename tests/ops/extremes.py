"""Sweeps the ops over the whole exponent range, against the error bounds of docs/ops.md.

    python -m tests.ops.extremes [DEVICE ...]

The oracle is NumPy in long double, whose range no sum, square or product of these lines leaves.
"""

import math
import sys
from functools import partial

import ml_dtypes
import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops import _cumsum, _reductions, _rows
from tests.devices import DEVICES
from tests.ops.streaming import FLOATS, has, laid_out, offered_configs, pin

WIDE = np.longdouble
HAS_ORACLE = np.finfo(WIDE).maxexp > 2 * np.finfo(np.float64).maxexp


def computed(dtype):
    return np.finfo(np.float64 if dtype == np.float64 else np.float32)


def least(device, dtype):
    """The least positive number that arithmetic on `dtype` gives there."""
    flushes = device.startswith("wgpu")
    return WIDE(computed(dtype).smallest_normal if flushes else computed(dtype).smallest_subnormal)


def lines(device, dtype, length, steps, seed=0):
    """Lines of several kinds, at `steps` sizes from the least number of `dtype` to its greatest."""
    rng, info = np.random.default_rng(seed), ml_dtypes.finfo(dtype)
    low, top = info.minexp - info.nmant, WIDE(float(info.max))
    sizes = [WIDE(2) ** e for e in np.linspace(low + 2, info.maxexp - 0.01, steps)]
    sizes += [np.sqrt(top) * k for k in (0.1, 0.9, 4)]  # about where squares overflow
    halves = np.where(np.arange(length) < length // 2, 1.0, -1.0)
    rows = []
    for size in sizes:
        noise, spike = rng.uniform(-1, 1, length), np.arange(length) == rng.integers(length)
        sparse = abs(noise) * (rng.random(length) < 0.5)
        nearly_constant = 0.7 * (1 + spike * 2 * float(info.eps))
        kinds = noise, sparse, sparse / length, np.full(length, 0.7), nearly_constant, spike
        rows += [size * kind for kind in (*kinds, halves, np.resize([-1, 1, 1, -1], length))]
    powers = rng.uniform(info.minexp, -info.minexp, length // 2)
    for order in (rng.permutation, np.sort):  # of every size, with a product near 1
        rows.append(WIDE(2) ** order(np.concatenate([powers, -powers, [0] * (length % 2)])))
    rows += [np.resize([2, 0.5], length), np.arange(length) % 100, np.zeros(length)]
    for special in (np.inf, -np.inf, np.nan):
        rows += [np.where(spike, special, other) for other in (noise, top * halves)]
    with np.errstate(all="ignore"):
        x = np.array(rows, WIDE).astype(np.float64).astype(dtype)
        x[abs(x.astype(WIDE)) < least(device, dtype)] = 0
    return x


def product(x):
    fractions, exponents = np.frexp(x)
    result, exponent = np.ones(len(x), WIDE), exponents.sum(1)
    for start in range(0, x.shape[1], 4096):
        result, more = np.frexp(result * fractions[:, start : start + 4096].prod(1))
        exponent += more
    return np.ldexp(result, exponent.clip(-16000, 16000).astype(np.int32))


def distances(x):
    near = x - x[:, :1]
    return near - near.mean(1, keepdims=True)


def normalised(d, eps):
    return d / np.sqrt((d * d).mean(1, keepdims=True) + WIDE(eps))


def oracle(name, x, eps=None):
    """The exact result, and its allowed error in epsilons of the type that it is computed in."""
    peak, count = x.max(1, keepdims=True), x.shape[1]
    if name in ("sum", "mean"):
        return getattr(np, name)(x, 1), 16 * getattr(np, name)(abs(x), 1)
    if name == "cumsum":
        return x.cumsum(1), np.arange(count) / 2 * abs(x).cumsum(1)
    if name == "prod":
        return (want := product(x)), count / 2 * abs(want)
    if name == "var":
        return (want := (distances(x) ** 2).mean(1)), 16 * want
    if name in ("max", "min"):
        return getattr(np, name)(x, 1), 0
    if name == "logsumexp":
        shift = np.where(np.isinf(peak), 0, peak)
        want = np.log(np.exp(x - shift).sum(1)) + shift[:, 0]
        return want, 16 * np.maximum(abs(want), 1)
    if name in ("softmax", "log_softmax"):
        logs = x - peak - np.log(np.exp(x - peak).sum(1, keepdims=True))
        if name == "softmax":
            return np.exp(logs), (16 + np.minimum(peak - x, 1000)) * np.exp(logs)
        return logs, 16 * np.maximum(abs(logs), 1)
    if name == "layer_norm":
        return (want := normalised(distances(x), eps)), 16 * np.maximum(abs(want), 1)
    return (want := normalised(x, eps)), 16 * abs(want)


def assert_within(got, want, allowed, floor, what):
    """Besides `allowed`, the result may be rounded to its type, and be off by `floor`."""
    info = ml_dtypes.finfo(got.dtype)
    got, top = got.astype(np.float64).astype(WIDE), WIDE(float(info.max))
    rounding = abs(want) * float(info.eps) / 2 + WIDE(float(info.smallest_subnormal)) / 2
    allowed = allowed + rounding + floor
    right = (abs(got - want) <= allowed) & np.isfinite(want)
    right |= (got == want) | (np.isnan(got) & np.isnan(want))
    right |= np.isinf(got) & np.isfinite(want) & (np.sign(got) * want + allowed > top)
    if not right.all():
        at = tuple(np.argwhere(~right)[0].tolist())
        raise AssertionError(f"{what}: {at} is {got[at]}, not {want[at]}; {(~right).sum()} wrong")


def assert_orderly(sums, host, what):
    """No running sum moves at a zero, nor falls in a line with nothing negative."""
    sums, host = sums.astype(np.float64), host.astype(np.float64)
    before, after = sums[:, :-1], sums[:, 1:]
    assert not ((after != before) & (host[:, 1:] == 0) & ~np.isnan(before)).any(), f"{what} moves"
    assert not (after < before)[(host >= 0).all(1)].any(), f"{what} falls"


def check(name, device, host, place=None, **options):
    """`place` puts `host` on the device."""
    x = place(host) if place else rt.asarray(host.copy(), device)
    what = f"{name} {options or ''} of {host.dtype} {host.shape} on {device}"
    in_place = {"out": x} if name not in REDUCTIONS else {}
    got = getattr(ops, name)(x, **(options or {"axis": 1}), **in_place).numpy()
    with np.errstate(all="ignore"):
        want, epsilons = oracle(name, host.astype(np.float64).astype(WIDE), **options)
        count = host.shape[1]
        # A device that flushes may lose that much of every term.
        terms = count if name in ("sum", "cumsum") and device.startswith("wgpu") else 2
        floor = least(device, host.dtype) * (count**0.5 + 1 if name == "rms_norm" else terms)
        assert_within(got, want, epsilons * computed(host.dtype).eps, floor, what)
        if name == "cumsum":
            assert_orderly(got, host, what)


def check_gelu(device, dtype):
    info, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    sizes = 2 ** np.linspace(info.minexp - info.nmant, info.maxexp - 0.01, 999)
    host = np.concatenate([sizes, -sizes, rng.uniform(-12, 12, 999)]).astype(dtype)
    x = host.astype(np.float64).astype(WIDE)
    exact = np.array([math.erfc(-v / math.sqrt(2)) for v in x]) / WIDE(2)
    with np.errstate(all="ignore"):
        usual = 1 / (1 + np.exp(-2 * np.sqrt(2 / WIDE(np.pi)) * (x + WIDE("0.044715") * x**3)))
        for form, share in (("none", exact), ("tanh", usual)):
            got = ops.gelu(rt.asarray(host, device), form).numpy()
            allowed = 4 * computed(dtype).eps * abs(np.maximum(x, -6))
            assert_within(got, x * share, allowed, 2 * least(device, dtype), f"gelu {form} {dtype}")
            ends = rt.asarray(np.array([-np.inf, np.inf, np.nan], dtype), device)
            got = ops.gelu(ends, form).numpy().astype(float)
            np.testing.assert_array_equal(got, [0, np.inf, np.nan])


def check_quantize(device, dtype, scheme, steps):
    host = lines(device, dtype, 33, steps)
    with np.errstate(all="ignore"):
        host = host[(abs(host.astype(np.float64)) <= float(np.finfo(np.float32).max)).all(1)]
    if dtype == np.float32:
        host[-1, 0] = np.finfo(dtype).max
    x, greatest = host.astype(np.float64).astype(WIDE), {"int8": 127, "int4": 7, "fp8": 448}[scheme]
    got = ops.dequantize(ops.quantize(rt.asarray(host, device), scheme, 34)).numpy()
    scale = abs(x).max(1, keepdims=True) / greatest + least(device, np.float32)
    allowed = np.maximum(abs(x) / 16, scale / 1024) if scheme == "fp8" else scale / 2
    what = f"quantize {scheme} of {dtype} on {device}"
    assert_within(got, x, allowed * 1.01, least(device, np.float32), what)


def check_choices(device, dtype, steps):
    host = lines(device, dtype, 300, steps)
    x, wide = rt.asarray(host, device), host.astype(np.float64)
    for name in ("argmax", "argmin"):
        np.testing.assert_array_equal(getattr(ops, name)(x, 1).numpy(), getattr(np, name)(wide, 1))
    order = np.lexsort((-wide, ~np.isnan(wide)))[:, :9]
    values, indices = (part.numpy() for part in ops.topk(x, 9))
    np.testing.assert_array_equal(indices, order)
    np.testing.assert_array_equal(values.astype(np.float64), np.take_along_axis(wide, order, 1))


REDUCTIONS = ("sum", "mean", "var", "prod", "logsumexp", "max", "min")
FAMILIES = {
    _reductions: [(name, {}) for name in REDUCTIONS],
    _cumsum: [("cumsum", {})],
    _rows: [("softmax", {}), ("log_softmax", {})]
    + [(f"{n}_norm", {"eps": eps}) for n in ("layer", "rms") for eps in (1e-5, 0, 1e-70, 1e70)],
}


def check_config(module, device, config, dtype, steps, calls=None):
    """With chunks cut short, so that lines of a few steps need several passes."""
    n = min(config["n"], 512 if config["planes"] == 1 else 1 << 20)
    short = {**config, "n": n}
    span = n * short.get("steps", 1)
    with pytest.MonkeyPatch.context() as patch:
        pin(patch, module, short)
        for length in (span - 1, 2 * span + 5):
            host = lines(device, dtype, length, steps)
            for name, options in calls or FAMILIES[module]:
                check(name, device, host, partial(laid_out, device, config), **options)


def sweep(device, dtype):
    steps = 6 if rt.device(device).simulated else 48
    for module, calls in FAMILIES.items():
        for length in (1, 2, 7, 1000, 140_000):
            host = lines(device, dtype, length, steps if length <= 1000 else 2)
            for name, options in calls if length <= 1000 or steps > 6 else ():
                yield partial(check, name, device, host, **options)
        for config in offered_configs(module, device):
            yield partial(check_config, module, device, config, dtype, steps // 3)
    yield partial(check_gelu, device, dtype)
    yield partial(check_choices, device, dtype, steps)
    for scheme in ("int8", "int4", "fp8"):
        yield partial(check_quantize, device, dtype, scheme, 4 * steps)


def main(devices):
    failures = 0
    for device in devices:
        for dtype in [dtype for dtype in FLOATS[::-1] if has(device, dtype)]:
            cases = 0
            for cases, case in enumerate(sweep(device, dtype), 1):  # noqa: B007
                try:
                    case()
                except AssertionError as failure:
                    failures += 1
                    print(failure, flush=True)
            print(f"{device} {dtype}: {cases} cases", flush=True)
    return f"{failures} failed" if failures else None


if __name__ == "__main__":
    with rt.settings(tune_effort="off"):
        sys.exit(main(sys.argv[1:] or DEVICES) if HAS_ORACLE else "long double is too narrow here")
