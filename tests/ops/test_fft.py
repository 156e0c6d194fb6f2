"""The Fourier transforms, beside NumPy's meaning and SciPy's error."""

import numpy as np
import pytest
import torch

import rooftile as rt
from rooftile import ops
from rooftile.ops._fft import cpu_plans, roots
from rooftile.runtime.observe import observe
from tests.ops import fourier_cases
from tests.ops.fourier_cases import KINDS, assert_accurate, signal
from tests.ops.streaming import BF16, on_every_device, untuned  # noqa: F401

on_every_kind = pytest.mark.parametrize("kind", KINDS)


def check(kind, shape, part=np.float32, axis=-1, device="cpu"):
    """`shape` is that of the signal, and not of its half spectrum."""
    n, shape = shape[axis], list(shape)
    shape[axis] = n // 2 + 1 if kind == "irfft" else n
    x = signal(shape, kind, part, n)
    assert_accurate(kind, x, getattr(ops, kind)(rt.asarray(x, device), n, axis), n, axis)


@on_every_kind
def test_every_short_length(kind):
    for n in range(1, 36):
        check(kind, (11, n))


@pytest.mark.parametrize(("kind", "part"), [*((kind, "f4") for kind in KINDS), ("ifft", "f8")])
def test_each_way_to_take_a_length(kind, part):
    short_primes = 103, 107, 2 * 131, 2 * 307, 131 * 13, 1009
    for n in (
        512,
        1000,
        4096,
        44100,
        2310,
        3**8,
        131 * 131,
        10007,
        2 * 10007,
        1 << 16,
        *short_primes,
    ):
        check(kind, (1 + 9 * (n < 5000), n), part)
    for n in (64, 1024, 1009):
        check(kind, (n,), part)
    for shape in ((256, 300), (75, 9), (2 * 131, 16)):
        check(kind, shape, part, axis=0)


@pytest.mark.parametrize("kind", ["ifft", "rfft"])
def test_a_line_too_long_for_two_phases(kind, monkeypatch):
    monkeypatch.setattr(cpu_plans, "longest", lambda properties: 32)
    check(kind, (2, 2 * 3 * 5 * 7 * 64))
    check(kind, (15 * 15 * 15, 9), axis=0)
    x = signal((720, 9), kind, np.float32).T
    assert_accurate(kind, x, getattr(ops, kind)(x))


def test_roots_from_64_bit_ints(monkeypatch):
    monkeypatch.setattr(roots, "_LONGEST_IN_32_BITS", 0)
    check("fft", (1, 1013))


@on_every_device
def test_on_every_device(device):
    for n in (1, 6, 64, 360, 77, 1024):
        check("fft", (3, n), device=device)


def test_each_way_on_a_gpu():
    for n in (131, 131 * 8, 1 << 13, 2053):
        check("fft", (2, n), device="sim")
    check("ifft", (60, 37), np.float64, axis=0, device="sim")
    for n in (50, 214):
        check("rfft", (3, n), device="sim")
    for n in (2 * 307, 51):
        check("irfft", (5, n), device="sim")


@pytest.mark.parametrize("seed", range(16))
def test_random_lengths_and_layouts(seed):
    fourier_cases.check("cpu", seed, most=400, parts=[np.float32])


@on_every_kind
@pytest.mark.parametrize(("given", "n"), [(9, 16), (8, 21), (21, 8), (20, 7), (1, 4), (1501, 4096)])
def test_n_crops_or_pads(kind, given, n):
    x = signal((9, given), kind, np.float32)
    assert_accurate(kind, x, getattr(ops, kind)(x, n), n)


@on_every_kind
def test_types_are_numpys(kind):
    for dtype in (np.bool_, np.int16, np.float16, np.float32, np.float64):
        x = (np.arange(12) % 5).astype(dtype)
        got, want = getattr(ops, kind)(x), getattr(np.fft, kind)(x.astype(np.float64))
        assert got.dtype == getattr(np.fft, kind)(x).dtype
        np.testing.assert_allclose(got, want, atol=30 * np.finfo(got.dtype).eps)


def test_bf16_is_computed_as_f32():
    x = signal((16,), "rfft", BF16)
    assert_accurate("rfft", x.astype(np.float32), ops.rfft(x))


@pytest.mark.parametrize("n", [16, 17, 131, 262, 8192, 6561])
def test_the_ends_of_a_half_spectrum_are_real(n):
    spectrum = ops.rfft(signal((n,), "rfft", np.float32))
    ends = [0] if n % 2 else [0, -1]
    assert not spectrum.imag[ends].any()
    plain = ops.irfft(spectrum, n)
    spectrum.imag[ends] = np.nan
    np.testing.assert_array_equal(ops.irfft(spectrum, n), plain)


@pytest.mark.parametrize("n", [16, 8192])
def test_a_spectrum_that_just_fits_does_not_overflow(n):
    x = np.zeros(n, np.float32)
    x[0] = 3e38
    np.testing.assert_allclose(ops.rfft(x), 3e38, rtol=1e-6)


@on_every_kind
def test_a_line_owes_nothing_to_its_neighbours(kind):
    x = signal((19, 30), kind, np.float32)
    plain = getattr(ops, kind)(x)
    x[::2] = np.nan
    np.testing.assert_array_equal(getattr(ops, kind)(x)[1::2], plain[1::2])


@pytest.mark.parametrize("shape", [(300, 200), (3, 1 << 14), (1 << 16,)])
def test_the_bits_do_not_depend_on_the_threads(shape):
    x, found = signal(shape, "fft", np.float32), []
    for threads in (1, 2, 5):
        with rt.settings(threads=threads):
            found.append(ops.fft(x))
    assert np.array_equal(found[0], found[1]) and np.array_equal(found[0], found[2])


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_no_lines_or_no_points(device):
    none = rt.asarray(np.ones((0, 8), np.float32), device)
    assert [getattr(ops, kind)(none).shape for kind in KINDS] == [(0, 8), (0, 8), (0, 5), (0, 14)]
    assert ops.fft(none, 3, axis=0).numpy().tolist() == [[0] * 8] * 3


@pytest.mark.parametrize("n", [48, 4096, 10007])
def test_out_may_be_strided_or_x_itself(n):
    x = signal((9, n), "fft", np.float32)
    want, around = ops.fft(x), np.zeros((9, 2 * n + 1), np.complex64)
    assert ops.fft(x, out=around[::-1, 1::2]).base is around
    assert np.array_equal(around[::-1, 1::2], want) and not around[:, ::2].any()
    assert ops.fft(x, out=x) is x and np.array_equal(x, want)


def test_packed_records_and_broadcasts():
    x, records = signal((9, 20), "fft", np.float32), np.zeros((2, 9, 20), "u1, c8")
    records["f1"][0] = x
    assert_accurate("fft", x, ops.fft(records["f1"][0], out=records.copy()["f1"][1]))
    for same in (np.broadcast_to(x[0], x.shape), np.broadcast_to(x[:, :1], x.shape)):
        assert_accurate("fft", same, ops.fft(same))


def test_torch_gets_tensors():
    x = torch.from_numpy(signal((5, 24), "rfft", np.float32))
    for _ in range(2):
        spectrum = ops.rfft(x)
        torch.testing.assert_close(spectrum, torch.fft.rfft(x))
        torch.testing.assert_close(ops.irfft(spectrum), x)


def test_a_graph_follows_its_sizes():
    def plain(x, n):
        return ops.irfft(ops.ifft(ops.fft(ops.rfft(x, n), axis=0), axis=0), n)

    graph = rt.graph(plain)
    for rows, n in ((8, 12), (9, 12), (10, 12), (10, 12), (10, 15), (8, 12)):
        x = signal((rows, n), "rfft", np.float32, rows)
        np.testing.assert_allclose(graph(x, n), x, atol=2e-6)


def test_a_list_serves_any_count_of_lines():
    x = signal((700, 96), "fft", np.float32)
    for count in (1, 2, 3, 5, 8, 9, 40, 41, 300, 700, 699, 7, 2):
        assert_accurate("fft", x[:count], ops.fft(x[:count]))


def test_lengths_share_their_kernels():
    programs = set()
    with observe(lambda launch, run: programs.add(id(launch.program))):
        for shape in ((9, 64), (9, 100), (1, 4096), (2, 30030)):
            ops.fft(np.ones(shape, np.complex64))
            ops.ifft(np.ones(shape, np.float32), axis=0)
    assert len(programs) == 2


def test_it_compiles_for_cuda():
    kernels = ops.fft.compile(np.ones((4, 100), np.complex64), target="cuda:sm_80")
    assert all("__global__" in kernel.source for kernel in kernels) and len(kernels) == 2


X = np.ones((3, 4), np.complex64)
REFUSALS = {
    "fft: axis 2 is out of range": lambda out: ops.fft(X, axis=2, out=out),
    "ifft: axis -1 is out of range for 0 axes": lambda out: ops.ifft(X[0, 0, ...], out=out),
    "fft: axis must be an int": lambda out: ops.fft(X, axis=None, out=out),
    "fft: n is 0, but must be at least 1": lambda out: ops.fft(X, 0, out=out),
    "irfft: n is -4": lambda out: ops.irfft(X, -4, out=out),
    "fft: n must be an int, not 4.0": lambda out: ops.fft(X, 4.0, out=out),
    "fft: axis 1 has too few elements": lambda out: ops.fft(X[:, :0], out=out),
    "irfft: axis 1 has too few elements": lambda out: ops.irfft(X[:, :1], out=out),
    "rfft: x is complex64: convert it": lambda out: ops.rfft(X, 6, out=out),
    "fft: argument 'x' must be an array": lambda out: ops.fft([1, 2], out=out),
    "fft: out is complex64 .* must be complex128": lambda out: ops.fft(X.astype("c16"), out=out),
    "ifft: out overlaps x": lambda out: ops.ifft(out[::-1], out=out),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_bad_argument_is_refused_and_nothing_is_written(message):
    out = np.full((3, 4), 7, np.complex64)
    with pytest.raises(rt.LaunchError, match=message):
        REFUSALS[message](out)
    assert (out == 7).all()
