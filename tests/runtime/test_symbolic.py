"""Arithmetic on a graph's numbers, as the native interpreter repeats it, against CPython's."""

import math
import operator
import random

import numpy as np
import pytest

import rooftile as rt

BINARY = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.truediv),
    *(operator.lt, operator.le, operator.eq, operator.and_, min, max, rt.cdiv),
    *(operator.or_, np.maximum),
]
UNARY = [operator.neg, abs, int, float, bool, math.floor, np.float32, np.int64, np.int8, complex]
NUMBERS = [0, 1, -1, 2, 3, 7, -8, 64, 2**31, 2**53 + 1, 2**62, -(2**63), 0.0, -0.0, 0.1, 2.5, 1e300]


def evaluate(program, *numbers):
    values = list(numbers)
    for function, *operands in program:
        values.append(function(*[values[x] if type(x) is int else x[0] for x in operands]))
    return values[3:]


def outcome(function, numbers):
    try:
        return [(type(x), repr(x)) for x in function(*numbers)]
    except (ArithmeticError, TypeError, ValueError) as error:
        return type(error)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(3))
def test_random_expressions(seed):
    chance = random.Random(seed)
    for _ in range(20):
        program = []
        for known in range(3, chance.randint(4, 8)):
            count = chance.choice([1, 2, 2, 2])
            operands = [
                chance.randrange(known) if chance.random() < 0.7 else (chance.choice(NUMBERS),)
                for _ in range(count)
            ]
            program.append((chance.choice(UNARY if count == 1 else BINARY), *operands))

        def plain(*numbers, program=tuple(program)):
            return evaluate(program, *numbers)

        graph = rt.graph(plain)
        for _ in range(25):
            numbers = [chance.choice([chance.randint(-9, 9), *NUMBERS[:12:3]]) for _ in range(2)]
            numbers.append(
                chance.choice([chance.uniform(-3, 3), math.nan, math.inf, *NUMBERS[12:]])
            )
            assert outcome(graph, numbers) == outcome(plain, numbers), (program, numbers)


@pytest.mark.parametrize(
    ("formula", "kind"),
    [
        (lambda n: 1 / (1 - 0.9**n) * n**-0.5 + 2**-n + (n | 64), int),
        (lambda t: (t % 2.0, t // 3, -1j * t, np.exp(1j * t), np.float32(2) * t), float),
        (lambda t: -t * t**2 if t > 0 else t, np.float32),
        (lambda n: (n // 2, n + 1 if n else 0, n < 99, n * np.uint8(2)), np.int32),
        (lambda z: z * z - 1, complex),
    ],
)
def test_arithmetic_with_no_native_step_needs_no_new_recording(formula, kind):
    runs = []
    graph = rt.graph(lambda x: runs.append(1) or formula(x))
    for n in range(1, 20):
        assert repr(graph(kind(n))) == repr(formula(kind(n)))
    assert len(runs) == 1
