"""The builder, the meaning of ops, the printer and the verifier."""

import math
from fractions import Fraction

import numpy as np
import pytest

from rooftile.errors import InternalError
from rooftile.ir import numerics
from rooftile.ir.nodes import Label
from rooftile.ir.printer import fingerprint
from rooftile.ir.rewriting import clone
from rooftile.ir.types import DTYPES, bool_, f32, f64, i8, i32, i64, u8, u32, u64
from rooftile.ir.verifier import verify
from tests.ir.programs import Sketch


@pytest.mark.parametrize(
    ("kind", "dtype", "operands", "expected"),
    [
        ("floordiv", i32, (-9, 4), -3),
        ("floordiv", i32, (-(2**31), -1), -(2**31)),
        ("mod", i32, (9, -4), -3),
        ("mod", i64, (9, 0), 0),
        ("shl", i32, (1, 32), 0),
        ("shr", i32, (-8, 40), -1),
        ("mul", u32, (4294967295, 2654435761), 1640531535),
        ("mul_hi", u64, (2**64 - 1, 2**64 - 1), 2**64 - 2),
        ("mul_hi", i64, (-1, 1), -1),
        ("mul_hi", i8, (-128, 127), -64),
        ("clz", i8, (1,), 7),
        ("popcount", i64, (-1,), 64),
        ("mod", f64, (-5.5, 2.0), 0.5),
        ("fma", f64, (1 + 2**-30, 1 - 2**-30, -1.0), -(2**-60)),
        ("not", bool_, (True,), False),
    ],
)
def test_constants_fold(kind, dtype, operands, expected):
    s = Sketch()
    assert s.apply(kind, *[s.const(x, dtype) for x in operands]).constant == expected


@pytest.mark.parametrize("dtype", [i8, u8, i32, i64, u64])
def test_floats_saturate_to_ints(dtype):
    low, high = dtype.bounds
    values = np.array([math.nan, -math.inf, -1e30, 2.9, high + 1.0, math.inf])
    assert numerics.cast(values, dtype).tolist() == [0, low, low, 2, high, high]


def test_f32_fma_rounds_once():
    a = np.float32(1 + 2**-12)  # its square lies halfway between two f32s
    for c in map(np.float32, (2**-80, -(2**-80))):
        result = numerics.fma(np.array(a), np.array(a), np.array(c))
        exact = Fraction(float(a)) ** 2 + Fraction(float(c))
        assert abs(Fraction(float(result)) - exact) < Fraction(1, 2**24)


@pytest.mark.parametrize("source", DTYPES)
def test_two_casts_merge_only_where_no_value_changes(source):
    samples = [0, 1, -1, 0.3, 200, 257, 2049.001, 70000, 2**24 + 1, -(2**31), 2**40 + 1, 2**63]
    with np.errstate(all="ignore"):
        values = numerics.cast(np.array(samples), source)
        for middle in DTYPES:
            for target in DTYPES:
                s = Sketch()
                x = s.number(source)
                result = s.cast(s.cast(x, middle), target)
                if result is x or result.args[0] is x:
                    twice = numerics.cast(numerics.cast(values, middle), target)
                    once = numerics.cast(values, target)
                    np.testing.assert_array_equal(once.astype(f64), twice.astype(f64))


def test_float_identities_keep_signed_zeros_and_nans():
    s = Sketch()
    x = s.number(f32)
    assert [op.kind for op in (s.add(x, 0.0), s.mul(x, 0.0), s.sub(x, x))] == ["add", "mul", "sub"]
    for value in (0.0, math.nan):
        assert s.const(value, f32) is not s.const(-value, f32)


def test_an_equal_op_is_reused_only_where_it_is_visible():
    s = Sketch()
    x = s.number()
    outer = s.add(x, 1)
    with s.when(s.lt(x, 0)):
        assert s.add(x, 1) is outer
        inner = s.add(x, 2)
    assert s.add(x, 2) is not inner


def storing(value, **geometry):
    s = Sketch(**geometry)
    s.store(s.array(f32), s.index(0), s.const(value, f32))
    return s.program


def test_fingerprints_differ_just_where_programs_do():
    programs = [storing(v) for v in (0.0, -0.0, math.nan, -math.nan)]
    programs += [storing(0.0, **{k: 2}) for k in ("plane_dim", "over_rank")]
    programs += [storing(0.0, fast_math=True), storing(0.0, index=i32)]
    assert len(set(map(fingerprint, programs))) == len(programs)
    assert fingerprint(clone(programs[0])) == fingerprint(storing(0.0))


def escaped_counter(s):
    with s.counting(0, 3, 1) as i:
        pass
    s.add(i, 1)


@pytest.mark.parametrize(
    ("build", "problem"),
    [
        (escaped_counter, "not visible"),
        (lambda s: s.leave(Label()), "inside its scope"),
        (lambda s: s.add(s.number(i32), s.number(i64)), "wrong types"),
        (lambda s: s.store(s.array(f32), s.index(0), s.number(f64)), "wrong types"),
        (lambda s: s.load(Sketch().array(f32), s.index(0)), "wrong types"),
        (lambda s: s.control("if", s.number()), "wrong types"),
    ],
)
def test_the_verifier_names_what_is_illegal(build, problem):
    s = Sketch()
    build(s)
    with pytest.raises(InternalError, match=problem):
        verify(s.program)
