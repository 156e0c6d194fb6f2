"""Derives the constants of the math functions, and writes them as a module.

    python tools/fit_polynomials.py > src/rooftile/ir/passes/math/coefficients.py

Each fit's greatest relative error, before any rounding in its evaluation, goes into a comment.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby

import mpmath as mp

mp.mp.dps = 50
PRECISION = {32: 24, 64: 53}
GRID = 400
LN2 = mp.log(2)
SLACK = mp.mpf("1.01")  # a rounded quotient may leave a remainder a little outside its interval


@dataclass(frozen=True)
class Fit:
    """A polynomial P near `target`, where an error in P(x) costs `weight(x)` times as much."""

    name: str
    meaning: str
    terms: dict[int, int]  # by the float's size
    interval: tuple[mp.mpf, mp.mpf]
    target: Callable
    weight: Callable


def of_root(function):
    return lambda z: function(mp.sqrt(z))


def around(radius):
    return -radius * SLACK, radius * SLACK


def squares(radius):
    return mp.mpf(0), (radius * SLACK) ** 2


def scaled_erfc(a):
    return (1 + 2 * a) * mp.exp(a * a) * mp.erfc(a)


def stirling_rest(a):
    return mp.loggamma(a) - (a - 0.5) * mp.log(a) + a - mp.log(2 * mp.pi) / 2


ATANH_RADIUS = 3 - 2 * mp.sqrt(2)  # of s = (m - 1) / (m + 1), for m within a factor √2 of 1

FITS = [
    Fit(
        "EXP",
        "exp(r) = 1 + r P(r)",
        {32: 5, 64: 11},
        around(LN2 / 2),
        lambda r: mp.expm1(r) / r,
        lambda r: abs(r) / mp.exp(r),
    ),
    Fit(
        "EXP2",
        "2**r = 1 + r P(r)",
        {32: 6, 64: 11},
        around(mp.mpf(0.5)),
        lambda r: mp.expm1(r * LN2) / r,
        lambda r: abs(r) / 2**r,
    ),
    Fit(
        "EXPM1",
        "expm1(r) = r + r² P(r)",
        {32: 5, 64: 11},
        around(LN2 / 2),
        lambda r: (mp.expm1(r) - r) / r**2,
        lambda r: r**2 / abs(mp.expm1(r)),
    ),
    Fit(
        "COTH",
        "r / tanh(r) = 1 + r² P(r²)",
        {32: 2, 64: 5},
        squares(LN2 / 4),
        of_root(lambda r: (r / mp.tanh(r) - 1) / r**2),
        of_root(lambda r: r * mp.tanh(r)),
    ),
    Fit(
        "LOG",
        "2 atanh(s) = 2s + s³ P(s²)",
        {32: 3, 64: 7},
        squares(ATANH_RADIUS),
        of_root(lambda s: 2 * (mp.atanh(s) - s) / s**3),
        of_root(lambda s: s**3 / (2 * mp.atanh(s))),
    ),
    Fit(
        "LONG_LOG",
        "3 atanh(s) = 3s + s³ + s⁵ P(s²)",
        {32: 3, 64: 7},
        squares(ATANH_RADIUS),
        of_root(lambda s: (3 * (mp.atanh(s) - s) - s**3) / s**5),
        of_root(lambda s: s**5 / (3 * mp.atanh(s))),
    ),
    Fit(
        "SIN",
        "sin(r) = r + r³ P(r²)",
        {32: 3, 64: 6},
        squares(mp.pi / 4),
        of_root(lambda r: (mp.sin(r) - r) / r**3),
        of_root(lambda r: r**3 / mp.sin(r)),
    ),
    Fit(
        "COS",
        "cos(r) = 1 + r² P(r²)",
        {32: 4, 64: 7},
        squares(mp.pi / 4),
        of_root(lambda r: (mp.cos(r) - 1) / r**2),
        of_root(lambda r: r**2 / mp.cos(r)),
    ),
    Fit(
        "ATAN",
        "atan(t) = t + t³ P(t²)",
        {32: 8, 64: 20},
        (mp.mpf(0), mp.mpf(1)),
        of_root(lambda t: (mp.atan(t) - t) / t**3),
        of_root(lambda t: t**3 / mp.atan(t)),
    ),
    Fit(
        "EXP2M1",
        "2**r - 1 = r P(r)",
        {32: 6},
        around(mp.mpf(0.5)),
        lambda r: mp.expm1(r * LN2) / r,
        lambda r: r / mp.expm1(r * LN2),
    ),
    Fit(
        "ERF",
        "erf(a) = 1 - 2**(a P(a)), up to 4",
        {32: 9},
        (mp.mpf(0), mp.mpf(4)),
        lambda a: mp.log(mp.erfc(a), 2) / a,
        lambda a: LN2 * a * (mp.erfc(a) + 1e-7) / mp.erf(a),  # the floor makes erf(4) round to 1
    ),
    Fit(
        "ERF_NEAR",
        "erf(a) = a + a P(a²), up to 1",
        {64: 12},
        (mp.mpf(0), mp.mpf(1)),
        of_root(lambda a: mp.erf(a) / a - 1),
        of_root(lambda a: a / mp.erf(a)),
    ),
    Fit(
        "ERF_FAR",
        "erf(1 + u) = 1 - 2**P(u), from 1 to 6",
        {64: 18},
        (mp.mpf(0), mp.mpf(5)),
        lambda u: mp.log(mp.erfc(1 + u), 2),
        lambda u: LN2 * mp.erfc(1 + u) / mp.erf(1 + u),
    ),
    Fit(
        "ERFC",
        "(1 + 2a) exp(a²) erfc(a) = 1 + P(q), q = (a - 3) / (a + 3), up to 28",
        {32: 11, 64: 24},
        (mp.mpf(-1), mp.mpf(25) / 31),
        lambda q: scaled_erfc(3 * (1 + q) / (1 - q)) - 1,
        lambda q: 1 / scaled_erfc(3 * (1 + q) / (1 - q)),
    ),
    Fit(
        "LGAMMA_ONE",
        "lgamma(1 + t) = t (t - 1) P(t)",
        {32: 12, 64: 27},
        around(mp.mpf(0.5)),
        lambda t: mp.loggamma(1 + t) / (t * (t - 1)),
        lambda t: t * (t - 1) / mp.loggamma(1 + t),
    ),
    Fit(
        "LGAMMA_TWO",
        "lgamma(2 + t) = t P(t)",
        {32: 9, 64: 18},
        around(mp.mpf(0.5)),
        lambda t: mp.loggamma(2 + t) / t,
        lambda t: t / mp.loggamma(2 + t),
    ),
    Fit(
        "STIRLING",
        "lgamma(a) = (a - ½) log a - a + log √(2π) + P(1 / a²) / a, from 7.5",
        {32: 2, 64: 6},
        squares(1 / mp.mpf(7.5)),
        of_root(lambda r: stirling_rest(1 / r) / r),
        of_root(lambda r: r / mp.loggamma(1 / r)),
    ),
]


def rounded(value, bits):
    with mp.workprec(bits):
        return +value


def chebyshev_points(low, high):
    angles = (mp.pi * (i + mp.mpf(0.5)) / GRID for i in range(GRID))
    return [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]


def peaks(errors, count):
    """The places of `count` large errors of alternating sign."""
    runs = groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    places = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(places) > count:
        places.pop(0 if abs(errors[places[0]]) < abs(errors[places[-1]]) else -1)
    return places


def minimax(rows, targets):
    """Remez's exchange: the c that makes the greatest |row · c - target| least, and that error."""
    count = len(rows[0]) + 1
    places = [(2 * i + 1) * GRID // (2 * count + 1) for i in range(count)]
    for _ in range(60):
        system = mp.matrix([[*rows[place], (-1) ** i] for i, place in enumerate(places)])
        *solution, level = mp.lu_solve(system, [targets[place] for place in places])
        errors = [mp.fdot(row, solution) - t for row, t in zip(rows, targets, strict=True)]
        worst = max(map(abs, errors))
        if worst < abs(level) * SLACK:
            return solution, worst
        places = peaks(errors, count)
    raise ArithmeticError("the exchange does not converge")


def polynomial(fit, size):
    """The coefficients, lowest first, and their error."""
    points = chebyshev_points(*fit.interval)
    weights = [fit.weight(x) for x in points]
    rows = [
        [w * x**k for k in range(fit.terms[size])] for x, w in zip(points, weights, strict=True)
    ]
    targets = [w * fit.target(x) for x, w in zip(points, weights, strict=True)]
    solution = [rounded(c, PRECISION[size]) for c in minimax(rows, targets)[0]]
    errors = (mp.fdot(row, solution) - t for row, t in zip(rows, targets, strict=True))
    return solution, max(map(abs, errors))


def pieces(value, widths):
    """Numbers of so many significant bits each, whose sum is nearest to `value`."""
    result = []
    for width in widths:
        result.append(rounded(value - sum(result), width))
    return result


def print_floats(name, meaning, by_size):
    print(f"\n# {meaning}\n{name}: Table = {{")
    for size, values in by_size.items():
        print(f"    {size}: (", *(f"        {float(v)!r}," for v in values), "    ),", sep="\n")
    print("}")


def print_pieces(name, meaning, value, widths):
    print_floats(name, meaning, {size: pieces(value, widths[size]) for size in widths})


def print_bits(name, meaning, value, words):
    with mp.workprec(64 * words + 64):
        digits = f"{int(mp.ldexp(value(), 64 * words)):0{16 * words}x}"
    print(f"\n# {meaning}\n{name} = (")
    print(*(f'    "{digits[i : i + 64]}"' for i in range(0, len(digits), 64)), ")", sep="\n")


def main():
    print('"""Written by tools/fit_polynomials.py. Polynomials start with their constant term."""')
    print("\nTable = dict[int, tuple[float, ...]]  # by the float's size in bits")
    for fit in FITS:
        fitted = {size: polynomial(fit, size) for size in fit.terms}
        errors = " and ".join(f"{float(error):.1e}" for _, error in fitted.values())
        coefficients = {size: solution for size, (solution, _) in fitted.items()}
        print_floats(fit.name, f"{fit.meaning}, within {errors}", coefficients)
    short = "as a sum whose leading terms are short, so that their multiples are exact"
    print_pieces("LN2", f"ln 2, {short}", LN2, {32: (16, 24), 64: (42, 53)})
    widths = {32: (14, 14, 14, 24), 64: (33, 33, 33, 53)}
    print_pieces("SHORT_HALF_PI", f"π/2, {short}", mp.pi / 2, widths)
    print_pieces("HALF_PI", "π/2, as a sum", mp.pi / 2, {32: [24] * 3, 64: [53] * 3})
    widths = {32: [24] * 2, 64: [53] * 2}
    print_pieces("LONG_LOG_SCALE", "2 / (3 ln 2), as a sum", 2 / (3 * LN2), widths)
    print_bits("TWO_OVER_PI", "The hexadecimal digits of 2/π", lambda: 2 / mp.pi, 20)
    print_bits("QUARTER_PI", "The hexadecimal digits of π/4", lambda: mp.pi / 4, 8)


if __name__ == "__main__":
    main()
