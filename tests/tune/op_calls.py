"""A call of each tuned function behind the ops, on arrays that `put` has placed on a device."""

import numpy as np

import rooftile as rt
from rooftile import ops


@rt.function
def halve(v):
    return v / 2


@rt.function
def larger(a, b):
    return a if a > b else b


def data(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def op_calls(put, rows):
    """The larger `rows`, the larger the arrays. Most have several candidates from 256 on."""
    x, w, square = put(data(rows, 256)), put(data(256)), put(data(256, 256))
    heads, image = put(data(2, rows, 32)), put(data(1, 8, rows // 8, 32))
    filters, own_filters = put(data(16, 8, 3, 3)), put(data(8, 1, 3, 3))
    out = put(data(rows, 256))
    return {
        "matmul": lambda: ops.matmul(x, square),
        "attention": lambda: ops.attention(heads, heads, heads, causal=True),
        "conv": lambda: ops.conv(image, filters, padding=1),
        "depthwise conv": lambda: ops.conv(image, own_filters, groups=8),
        "sum": lambda: ops.sum(x, 1),
        "cumsum": lambda: ops.cumsum(x, 1),
        "topk": lambda: ops.topk(x, 3),
        "softmax": lambda: ops.softmax(x),
        "layer_norm": lambda: ops.layer_norm(x, w, w),
        "gelu": lambda: ops.gelu(x, "tanh"),
        "quantize": lambda: ops.dequantize(ops.quantize(x, "int8")),
        "uniform": lambda: ops.uniform((rows, 256), seed=1, out=out),
    }


def variants():
    """The other ops, which share those functions, and other kinds of argument."""
    x, square = data(256, 256), data(256, 256)
    reductions = "prod mean var max min argmax argmin logsumexp".split()
    return {name: lambda name=name: getattr(ops, name)(x / 9, 1) for name in reductions} | {
        "reduce": lambda: ops.reduce(x, larger, -np.inf, 1),
        "log_softmax": lambda: ops.log_softmax(x.T),
        "rms_norm": lambda: ops.rms_norm(x),
        "normal": lambda: ops.normal((256, 256), seed=1),
        "decoding": lambda: ops.attention(data(2, 1, 32), data(2, 64, 32), data(2, 64, 32)),
        "matvec": lambda: ops.matmul(x[0], square.T),
        "epilogue": lambda: ops.matmul(x[:64], square, bias=x[0], epilogue=halve),
        "quantised matmul": lambda: ops.matmul(x[:1], ops.quantize(square, "int4").T),
    }
