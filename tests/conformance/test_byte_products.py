"""`rt.dot4`, and the bitcasts of vectors that feed it."""

import itertools

import numpy as np
import pytest

import rooftile as rt

SIGNS = list(itertools.product((np.int8, np.uint8), repeat=2))
WORDS = {np.int8: np.int32, np.uint8: np.uint32}


def some_bytes(seed, count, dtype):
    """Rows of four. The first ones pair the extremes, where 16-bit sums would saturate."""
    found = np.random.default_rng(seed).integers(0, 256, (count, 4), np.uint8)
    found[:9] = np.array([128, 255, 127], np.uint8)[np.arange(9) // 3**seed % 3, None]
    return found.view(dtype)


def expected(a, b, c):
    return ((a.astype(np.int64) * b).sum(1) + c).astype(np.int32)


@rt.kernel
def on_words(a, b, c, out):
    i = rt.position()
    out[i] = rt.dot4(a[i], b[i], c[i])


@rt.kernel
def on_vectors(a, b, width: rt.Const[int], out):
    at = rt.position() * width
    sums = rt.dot4(a.load(4 * at, 4 * width), b.load(4 * at, 4 * width), 7)
    if width == 1:
        out[at] = sums
    else:
        out.store(at, sums)


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_dot4_is_exact_for_every_sign_and_wraps(on, left, right):
    a, b = some_bytes(0, 60, left), some_bytes(1, 60, right)
    c = np.resize(np.int32([0, 2**31 - 1, -(2**31), 5]), 60)
    words = a.view(WORDS[left])[:, 0], b.view(WORDS[right])[:, 0]
    got = on.result(on_words.over(60), *words, c, shape=60)
    assert got.tolist() == rt.dot4(*words, c).tolist() == expected(a, b, c).tolist()


@pytest.mark.parametrize(("width", "signs"), list(zip((1, 3, 10, 20), SIGNS, strict=True)))
def test_a_vector_of_bytes_gives_a_sum_for_each_four(on, width, signs):
    a, b = some_bytes(0, 60, signs[0]), some_bytes(1, 60, signs[1])
    got = on.result(on_vectors.over(60 // width), a.ravel(), b.ravel(), width, shape=60)
    assert got.tolist() == rt.dot4(a.ravel(), b.ravel(), 7).tolist() == expected(a, b, 7).tolist()


@pytest.mark.parametrize("target", [rt.u8, rt.i16, rt.f32], ids=str)
def test_a_vector_is_bitcast_as_numpy_views_it(on, target):
    @rt.kernel
    def recut(x, out):
        out.store(0, rt.bitcast(x.load(0, 6), target))

    x = np.float16([1, -2.5, 3, 1000, 0.1, -7])
    wanted = x.view(target.dtype)
    got = on.result(recut.over(1), x, shape=wanted.shape, dtype=target.dtype)
    assert got.tolist() == wanted.tolist()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda v: rt.dot4(v[0], v[1]), "a vector of i8 or u8, not i8"),
        (lambda v: rt.dot4(rt.f32(v), 1), "not f32"),
        (lambda v: rt.dot4(v[:6], v[:6]), "6 i8 is not a whole number of i32"),
        (lambda v: rt.dot4(v, v, 0.5), "adds to an i32, not to f"),
        (lambda v: rt.dot4(v, 2**31), "does not fit i32"),
    ],
)
def test_other_operands_are_refused(function, message):
    @rt.kernel
    def wrong(x, function):
        function(x.load(0, 8))

    with pytest.raises(rt.CompileError, match=message):
        wrong.over(1)(np.zeros(8, np.int8), function)
