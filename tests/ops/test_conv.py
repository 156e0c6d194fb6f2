"""`ops.conv` beside torch, in f64."""

import math
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import rooftile as rt
from rooftile import ops
from rooftile.ops import _conv
from rooftile.ops._conv import depthwise, implicit
from tests.devices import DEVICES
from tests.ops.matmul_cases import random

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

SOME_LAYOUTS = [("cpu", "first"), *[(device, "last") for device in DEVICES]]

unlisted = ops.conv.__wrapped__  # it passes on real arrays, where a recording passes stand-ins


@pytest.fixture(autouse=True)
def untuned():
    with rt.settings(tune_effort="off"):
        yield


def placed(values, device, layout):
    """The values on a device, among NaNs. Unless they are "spaced", those lie only at each end."""
    order = [0, *range(2, values.ndim), 1] if layout == "last" else list(range(values.ndim))
    stored = values.transpose(order)
    if layout == "spaced":
        shape, inner = [2 * n + 1 for n in stored.shape], (slice(-2, None, -2),) * stored.ndim
    else:
        shape, inner = [len(stored) + 2, *stored.shape[1:]], slice(1, -1)
    frame = np.full(shape, np.nan, values.dtype)
    frame[inner] = stored
    return rt.asarray(frame, device=device)[inner].transpose(*np.argsort(order).tolist())


def assert_convolution(result, x, weight, bias=None, **options):
    """Within the rounding of the sum, and one more for the result's own type."""
    convolve = getattr(torch.nn.functional, f"conv{weight.ndim - 2}d")
    given = [torch.from_numpy(a.astype("f8")) for a in (x, weight, bias) if a is not None]
    exact = convolve(*given, **options).numpy()
    size = convolve(*map(abs, given), **options).numpy()
    assert (result.shape, result.dtype) == (exact.shape, x.dtype)
    summing = np.finfo("f8" if x.dtype == "f8" else "f4").eps * (2 + math.sqrt(weight[0].size))
    own = ml_dtypes.finfo(x.dtype)
    bound = summing * size + float(own.eps) * np.abs(exact) + float(own.smallest_subnormal)
    assert (np.abs(result.astype("f8") - exact) <= bound).all()


def check(device, x_shape, weight_shape, layouts, dtype="f4", biased=True, **options):
    x, weight = random(x_shape, dtype, 1), random(weight_shape, dtype, 2)
    bias = random(weight_shape[:1], dtype, 3) if biased else None
    arrays = [placed(a, device, layout) for a, layout in zip((x, weight), layouts, strict=True)]
    result = ops.conv(*arrays, placed(bias, device, "spaced") if biased else None, **options)
    assert_convolution(result.numpy(), x, weight, bias, **options)


@pytest.mark.parametrize(
    ("device", "seed"),
    [(device, seed) for device in DEVICES for seed in range(12 if device == "cpu" else 8)],
)
def test_random_convolutions_match_torch(device, seed):
    draw = np.random.default_rng(seed)
    rank, layout = 1 + seed % 3, ("first", "last", "spaced")[seed // 3 % 3]
    taps, stride, dilation = draw.integers(1, [[5], [4], [3]], (3, rank)).tolist()
    padding = draw.integers(0, 4, rank).tolist()
    if seed % 5 == 4:
        stride, padding = 1, "same"
    image = [
        (n - 1) * d + int(draw.integers(1, 24 // rank)) for n, d in zip(taps, dilation, strict=True)
    ]
    groups, channels, outputs = draw.integers([1, 2, 1], [4, 12, 20]).tolist()
    if seed % 4 == 3:
        groups, channels, outputs = 5 * groups, 1, 1 + outputs % 3
    dtypes = [
        t for t in (rt.f32, rt.f16, rt.bf16, rt.f64) if t in rt.device(device).properties.dtypes
    ]
    check(
        device,
        (int(draw.integers(1, 4)), groups * channels, *image),
        (groups * outputs, channels, *taps),
        (layout, draw.choice(["first", "last", "spaced"])),
        dtypes[draw.integers(len(dtypes))].dtype,
        biased=seed % 2,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


@pytest.mark.parametrize(
    ("layouts", "stride"), [(("first", "first"), 2), (("first", "last"), 1), (("last", "first"), 1)]
)
def test_steps_may_end_inside_a_tap_and_vectors_inside_a_row(layouts, stride):
    for channels, height, width in ((67, 7, 7), (99, 17, 3), (65, 3, 19), (113, 5, 11)):
        shapes = (2, channels, height, width), (19, channels, 3, 3)
        check("cpu", *shapes, layouts, padding=1, stride=stride)


@pytest.mark.parametrize(
    ("device", "layout"), [("cpu", "first"), ("cpu", "last"), ("sim", "first")]
)
def test_every_plan_is_right(device, layout, monkeypatch):
    seen, tuned = [], implicit.implicit_matmul
    monkeypatch.setattr(_conv, "implicit_matmul", lambda *args: seen.append(args))
    x = random((1, 30, 17, 15) if device == "cpu" else (1, 30, 5, 7), "f4")
    weight = random((70 if device == "cpu" else 9, 30, 3, 3), "f4", 1)
    result = unlisted(placed(x, device, layout), placed(weight, device, layout), padding=1)
    image, _, weights, sums, _, sizes, window, last, *_ = seen[0]
    configs = implicit._configs(image, weights, sums, sizes, window, last)
    assert len(configs) > 1
    for config in configs:
        result[...] = np.nan
        tuned(*seen[0], **config)
        assert_convolution(result.numpy(), x, weight, padding=1)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_every_depthwise_config_is_right(layout, monkeypatch):
    seen = []
    monkeypatch.setattr(_conv, "depthwise_conv", lambda *args: seen.append(args))
    x, weight = random((2, 11, 13, 21), "f4"), random((11, 1, 3, 3), "f4", 1)
    result = unlisted(placed(x, "cpu", layout), weight, padding=1, groups=11)
    for config in depthwise._configs(result, layout == "last"):
        result[...] = np.nan
        depthwise.depthwise_conv(*seen[0], **config)
        assert_convolution(result.numpy(), x, weight, padding=1, groups=11)


def test_windows_are_tuned_apart_and_no_matrix_of_patches_is_made():
    x, weight = random((1, 8, 64, 64), "f4"), random((8, 8, 5, 5), "f4", 1)
    out = np.empty_like(x)
    with rt.settings(tune_effort="minimal"):
        for options in ({"padding": 2}, {"padding": 4, "dilation": 2}):
            assert_convolution(ops.conv(x, weight, out=out, **options), x, weight, **options)
        tracemalloc.start()
        ops.conv(x, weight, out=out, padding=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < x.nbytes / 4


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("last", [False, True])
def test_the_result_has_the_kind_and_layout_of_x(batch, last):
    x, weight = random((*batch, 5, 6, 7), "f4"), random((9, 5, 2, 2), "f4", 1)
    if last:
        x = np.moveaxis(np.moveaxis(x, -3, -1).copy(), -1, -3)
    result = ops.conv(torch.from_numpy(x), weight, padding="valid")
    assert (result.movedim(-3, -1) if last else result).is_contiguous()
    assert_convolution(result.numpy(), x, weight)
    assert ops.conv(x, weight).strides == result.numpy().strides


@pytest.mark.parametrize(("device", "layout"), SOME_LAYOUTS)
def test_out_may_have_any_strides_and_only_it_is_written(device, layout):
    x, weight = random((2, 5, 6, 7), "f4"), random((9, 5, 2, 2), "f4", 1)
    frame = rt.zeros((2, 9, 7, 8), rt.f32, device)
    out = frame[:, :, 1:-1, -2:0:-1]
    assert ops.conv(placed(x, device, layout), placed(weight, device, layout), out=out) is out
    assert_convolution(out.numpy(), x, weight)
    assert np.count_nonzero(frame.numpy()) == out.size


@pytest.mark.parametrize(("device", "layout"), SOME_LAYOUTS)
def test_empty_axes_give_nothing_or_the_bias(device, layout):
    bias = np.arange(6, dtype="f4")

    def run(x_shape, weight_shape):
        x, weight = (placed(np.ones(s, "f4"), device, layout) for s in (x_shape, weight_shape))
        return ops.conv(
            x, weight, rt.asarray(bias[: len(weight)], device=device), padding=2
        ).numpy()

    assert run((0, 3, 5), (6, 3, 2)).shape == (0, 6, 8)
    assert run((2, 3, 5), (0, 3, 2)).shape == (2, 0, 8)
    for x_shape, length in (((2, 0, 5), 8), ((2, 3, 0), 3), ((2, 1, 0), 3)):
        expected = np.broadcast_to(bias[:, None], (2, 6, length))
        np.testing.assert_array_equal(run(x_shape, (6, x_shape[1], 2)), expected, strict=True)


@pytest.mark.parametrize("layout", ["first", "last"])
def test_a_nan_reaches_only_the_windows_that_hold_it(layout):
    x, weight = random((2, 5, 6, 7), "f4"), random((9, 5, 2, 2), "f4", 1)
    x[1, 2, 3, 6] = np.nan
    expected = np.zeros((2, 9, 5, 6), bool)
    expected[1, :, 2:4, 5] = True
    assert (np.isnan(ops.conv(placed(x, "cpu", layout), weight).numpy()) == expected).all()


def test_broadcast_and_misaligned_arrays_are_read_as_they_are():
    x = np.broadcast_to(random((1, 1, 21), "f4"), (2, 3, 21))
    weight = np.zeros(4 * 5 * 3 * 4 + 1, "u1")[1:].view("f4").reshape(5, 3, 4)
    weight[...] = random(weight.shape, "f4", 1)
    assert_convolution(ops.conv(x, weight, stride=2), x, weight, stride=2)
    assert_convolution(ops.conv(weight, x[..., :2], stride=2), weight, x[..., :2], stride=2)


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": ones(4, 6)}, "weight must have 3 to 5 axes"),
        ({"x": ones(6, 5)}, "x must have 4 axes, as weight does, or 3 for one image"),
        ({"x": ones(1, 6, 5, 5, dtype="f8")}, "x is f64 and weight is f32"),
        ({"x": ones(1, 6, 5, 5, dtype="i4")}, "x is i32: convert it"),
        ({"groups": 4}, r"6 channels of x do not divide into 4 groups \(x has shape \(1, 6, 5, 5"),
        ({"groups": 3}, "4 outputs of weight do not divide into 3 groups"),
        ({"groups": 2}, "x has 3 channels in each of 2 groups, but weight takes 6"),
        ({"groups": 0}, "groups is 0"),
        ({"groups": 1.0}, "groups must be an int"),
        ({"bias": ones(5)}, r"bias must have shape \(4,\)"),
        ({"bias": ones(4, dtype="f8")}, "bias is f64"),
        ({"stride": 0}, "stride is 0, but must be at least 1"),
        ({"stride": 2**31}, r"below 2\*\*31"),
        ({"stride": (1, 1, 1)}, "one for each of 2 axes"),
        ({"dilation": (1, 1.5)}, "dilation must be an int, not 1.5"),
        ({"padding": -1}, "padding is -1, but must be at least 0"),
        ({"padding": "full"}, "not 'full'"),
        ({"padding": "same", "stride": 2}, "needs a stride of 1"),
        ({"dilation": 3}, r"spans \(7, 7\), more than the padded image's \(5, 5\)"),
        ({"weight": ones(4, 6, 0, 3)}, "must not be empty"),
        ({"padding": 1}, r"out is f32 of shape \(1, 4, 3, 3\), but must be f32 of shape \(1, 4, 5"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, message):
    out = ones(1, 4, 3, 3)
    with pytest.raises(rt.LaunchError, match=f"^conv: .*{message}"):
        ops.conv(**{"x": ones(1, 6, 5, 5), "weight": ones(4, 6, 3, 3), "out": out} | change)
    assert (out == 1).all()


def test_out_may_not_be_x():
    x = ones(1, 4, 5)
    with pytest.raises(rt.LaunchError, match="out overlaps x"):
        ops.conv(x, ones(4, 4, 3), padding=1, out=x)


def test_a_pointwise_convolution_is_stored_as_a_convolution():
    """As released stores have it, so that they serve it under `frozen`."""
    x, weight = np.ones((1, 8, 5, 5), "f4"), np.ones((8, 8, 1, 1), "f4")
    assert ops.conv.explain(x, weight).function == "implicit_matmul"
