"""Seeded random products with packed and quantised weights, beside NumPy in f64.

python -m tests.ops.weight_products DEVICE FIRST LAST

A device of `cpu:64` or `cpu:16` is this processor, taken to have 32 vectors of so many bytes.
"""

import dataclasses
import sys
from contextlib import contextmanager
from typing import NamedTuple
from unittest import mock

import ml_dtypes
import numpy as np

import rooftile as rt
from rooftile import ops
from rooftile.backends.cpu import device as cpu
from tests.ops.matmul_cases import random, surrounded


class Case(NamedTuple):
    kind: str  # a scheme, or the weights' type
    rows: int
    terms: int
    columns: int
    packed: bool = True
    activations: str | None = None
    block: int = 32
    dtype: str = "f32"  # of the activations
    extra: str = ""  # any of: bias, epilogue, batches, left, strided, turned

    def __str__(self):
        return "-".join(map(str, self))


@rt.function
def leaky(v):
    return v if v > 0 else v / 4


def stands_for(q):
    """Read from the documented layout, and not by any op."""
    values, scales = q.values.numpy(), q.scales.numpy()
    if q.scheme == "int4":
        halves = np.stack([values << 4, values], -1).view(np.int8) >> 4
        values = halves.reshape(len(values), 2 * values.shape[1])[:, : q.length]
    return values.astype("f8") * scales[:, np.arange(q.length) // q.block]


def rounded_by_blocks(x):
    """What `activations="int8"` multiplies."""
    x, result = x.astype("f8" if x.dtype == "f8" else "f4"), np.empty(x.shape)
    for start in range(0, x.shape[-1], 32):
        part = x[..., start : start + 32]
        scale = np.float32(np.abs(part).max(-1, keepdims=True) / 127)
        result[..., start : start + 32] = np.rint(part / scale) * scale.astype("f8")
    return result


def weights_of(case, device):
    """As [terms, columns], and the same in f64. Turned ones have their blocks along the columns."""
    turned, shape = "turned" in case.extra, (case.columns, case.terms)
    if hasattr(rt, case.kind):
        exact = random(shape, getattr(rt, case.kind))
        given = surrounded(exact, device)[1]
        given = (ops.pack(given).T if turned else ops.pack(given.T)) if case.packed else given.T
        return given, exact.T.astype("f8")
    w = random(shape[::-1] if turned else shape, "f4")
    q = ops.quantize(rt.asarray(w, device), case.kind, case.block, search=case.kind != "fp8")
    given, exact = (q, stands_for(q)) if turned else (q.T, stands_for(q).T)
    return ops.pack(given) if case.packed else given, exact


def check(case, device):
    b, exact_b = weights_of(case, device)
    batches = (2,) * ("batches" in case.extra)
    x = random((*batches, case.rows, case.terms), getattr(rt, case.dtype), seed=1)
    a = surrounded(x, device, turned="strided" in case.extra)[1]
    frame, out = surrounded(np.zeros((*x.shape[:-1], case.columns), x.dtype), device)
    exact_a = rounded_by_blocks(x) if case.activations else x.astype("f8")
    expected, size = exact_a @ exact_b, np.abs(exact_a) @ np.abs(exact_b)
    options = {"activations": case.activations, "out_dtype": x.dtype}
    if "bias" in case.extra:
        bias = random(expected.shape[-1 if case.rows % 2 else 0 :], "f4", seed=2)
        bias = np.broadcast_to(bias, expected.shape) if "left" in case.extra else bias
        options["bias"], expected = rt.asarray(bias, device), expected + bias
        size = size + np.abs(bias)
    if "epilogue" in case.extra:
        options["epilogue"], expected = leaky, np.where(expected > 0, expected, expected / 4)
    if "left" in case.extra:
        order = *range(len(batches)), len(batches) + 1, len(batches)
        if "bias" in options:
            options["bias"] = options["bias"].transpose(*order)
        ops.matmul(b.T, a.transpose(*order), out=out.transpose(*order), **options)
    else:
        ops.matmul(a, b, out=out, **options)
    summed = np.finfo("f8" if case.kind == case.dtype == "f64" else "f4")
    bound = summed.eps * (3 + np.sqrt(case.terms)) * size
    rounded = ml_dtypes.finfo(x.dtype)
    bound += float(rounded.eps) * np.abs(expected) + float(rounded.smallest_subnormal)
    assert (np.abs(out.numpy().astype("f8") - expected) <= bound).all(), case
    assert np.isnan(frame.numpy().astype("f4")).sum() == frame.size - out.size, case


def random_case(seed, has_f64):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    kind = pick("int8", "int4", "int8", "int4", "fp8", "f32", "bf16", "f16", *["f64"] * has_f64)
    quantised = not hasattr(rt, kind)
    dtypes = (
        ("f32", "f32", "f32", "f16", "bf16", *["f64"] * has_f64) if quantised else ("f32", kind)
    )
    extras = "bias", "bias", "epilogue", "batches", "left", "strided", "turned"
    return Case(
        kind,
        pick(1, 1, 2, 3, 4, 5, 7, 9, 12, 17, 40, 200),
        pick(0, 1, 7, 32, 33, 40, 64, 96, 100, 129, 256, 288, 601),
        pick(1, 5, 16, 17, 48, 70, 150),
        packed=not quantised or pick(True, False),
        activations=pick(None, "int8") if "int" in kind else None,
        block=pick(32, 32, 32, 2, 4, 8, 16, 24, 40, 64, 96, 128, 1000),
        dtype="f64" if kind == "f64" else pick(*dtypes),
        extra=" ".join(extra for extra in extras if generator.random() < 0.2),
    )


@contextmanager
def on_device(name):
    """Gives the name of a real device."""
    if not name.startswith("cpu:"):
        yield name
        return
    sizes = {"vector_bytes": int(name[4:]), "vector_registers": 32}
    other = dataclasses.replace(rt.device("cpu").properties, **sizes)
    with mock.patch.object(cpu, "_properties", lambda *_: other):
        yield "cpu"


if __name__ == "__main__":
    from tests.vulkan import use_installed_driver

    use_installed_driver()
    with on_device(sys.argv[1]) as name, rt.settings(tune_effort="off"):
        for seed in range(int(sys.argv[2]), int(sys.argv[3])):
            check(random_case(seed, rt.f64 in rt.device(name).properties.dtypes), name)
    print("all agree")
