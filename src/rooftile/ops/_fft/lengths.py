"""What a length means for the stages: its factors, its padding, and an estimate of its cost."""

from __future__ import annotations

import math

# Beyond it, Bluestein's algorithm is faster, and has less than twice the error of a plain sum.
GREATEST_RADIX = 103
_SHORT_PRIME = 300

# Costs count a CPU's instructions. These are a stage's, for each point.
_TURNED = {3: 19, 5: 22, 7: 28, 8: 19}
_LAST = {8: 13, 4: 10, 2: 8}
_PRODUCT = 12  # with a table
_STAGE = 60  # to begin one


def primes(length: int) -> list[int]:
    """Its factors, from the least up."""
    found, prime = [], 2
    while prime * prime <= length:
        if length % prime:
            prime += 1 if prime == 2 else 2
        else:
            found.append(prime)
            length //= prime
    return [*found, length] if length > 1 else found


def divisors(length: int) -> list[int]:
    found = {1}
    for prime in primes(length):
        found |= {prime * divisor for divisor in found}
    return sorted(found)


def radices(length: int) -> list[int]:
    """Those of the stages, but for the order of the odd ones."""
    factors = primes(length)
    eights, twos = divmod(factors.count(2), 3)
    return [*(prime for prime in factors if prime > 2), *[8] * eights, *[1 << twos] * (twos > 0)]


def padded(length: int) -> int:
    """What the stages transform: the line itself, or a convolution of about twice its length."""
    if length <= GREATEST_RADIX or primes(length)[-1] <= GREATEST_RADIX:
        return length
    least = 2 * length - 2  # the two ends of the chirp's response are equal, and may share a point
    lengths = [odd << ((least - 1) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25)]
    return min(lengths, key=lambda n: cost(n) + 2 * n * _PRODUCT)


def fits(length: int, longest: int) -> bool:
    return length <= longest and padded(length) <= longest


def is_better_split(length: int) -> bool:
    """Whether a convolution should cover only the large factor, for its cost and its error."""
    return padded(length) != length and length >= 8 * primes(length)[-1]


def is_paired(length: int) -> bool:
    """Whether a real line is taken as half as many complex numbers.

    That doubles the speed. But with a short convolution, its error is nearly twice a plain sum's.
    """
    half = length // 2
    is_short = (
        padded(half) != half and not is_better_split(half) and primes(half)[-1] < _SHORT_PRIME
    )
    return length % 2 == 0 and not is_short


def cost(length: int) -> int:
    """Of the stages of one line."""
    if (longer := padded(length)) != length:
        return 2 * cost(longer) + (2 * length + longer) * _PRODUCT
    found = radices(length)
    last = [_LAST[found.pop()]] if found and found[-1] in _LAST else []
    others = [_TURNED.get(radix, 50 + 5 * radix) for radix in found]
    return sum(length * each + _STAGE for each in others + last)


def steps(length: int) -> int:
    """The points that the stages of one line go through, in all."""
    longer = padded(length)
    return longer * (len(radices(longer)) or 1) * (1 if longer == length else 2)


def even_side(length: int, longest: int) -> float:
    """The side of a cube with that volume, and the fewest sides that are not over `longest`."""
    sides = 2
    while longest**sides < length:
        sides += 1
    return math.pow(length, 1 / sides)
