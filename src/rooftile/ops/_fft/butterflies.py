"""Transforms of a few points, which are unrolled."""

from __future__ import annotations

import math

from rooftile.ops._fft.roots import Parts

# Correctly rounded, which `math.cos(2 * math.pi / 3)` is not. A constant's error is the same in
# every butterfly, so it adds up from stage to stage and does not average out.
_COSINES_AND_SINES = {
    3: [(-0.5, 0.8660254037844386)],
    5: [(0.30901699437494745, 0.9510565162951535), (-0.8090169943749475, 0.5877852522924731)],
    7: [
        (0.6234898018587335, 0.7818314824680298),
        (-0.2225209339563144, 0.9749279121818236),
        (-0.9009688679024191, 0.4338837391175581),
    ],
}


def butterfly(x: list[Parts]) -> list[Parts]:
    """Of 2, 3, 4, 5, 7 or 8 points."""
    if len(x) == 2:
        return [x[0] + x[1], x[0] - x[1]]
    if len(x) % 2:
        return _of_odd_count(x)
    pairs = zip(even_points(x), odd_points(x), strict=True)
    return [point for pair in pairs for point in pair]


def even_points(x: list[Parts]) -> list[Parts]:
    """Half of the butterfly of 4 or 8 points."""
    return butterfly([a + b for a, b in zip(x, x[len(x) // 2 :], strict=False)])


def odd_points(x: list[Parts]) -> list[Parts]:
    """The other half."""
    d = [a - b for a, b in zip(x, x[len(x) // 2 :], strict=False)]
    if len(d) == 2:
        return list(d[0].crossed(d[1]))
    (first, third), (a, b), half = d[0].crossed(d[2]), d[1].crossed(d[3]), math.sqrt(0.5)
    a, b = Parts(a.real + a.imag, a.imag - a.real), Parts(b.real - b.imag, b.real + b.imag)
    return [first.plus(a, half), third.plus(b, -half), first.plus(a, -half), third.plus(b, half)]


def _of_odd_count(x: list[Parts]) -> list[Parts]:
    """Points `j` and `-j` meet conjugate roots, which halves the products."""
    radix, half = len(x), range(1, len(x) // 2 + 1)
    known = _COSINES_AND_SINES[radix]
    circle = [(1.0, 0.0), *known, *[(cos, -sin) for cos, sin in known[::-1]]]
    sums, differences = {j: x[j] + x[-j] for j in half}, {j: x[j] - x[-j] for j in half}
    found = [sum(sums.values(), x[0])] * radix
    for k in half:
        cosines, sines = x[0], differences[1].scaled(circle[k][1])
        for j in half:
            cos, sin = circle[j * k % radix]
            cosines = cosines.plus(sums[j], cos)
            sines = sines.plus(differences[j], sin) if j > 1 else sines
        found[k], found[-k] = cosines.crossed(sines)
    return found
