"""Integer arithmetic, vectors and `over`, as emitters get them."""

import itertools
import math

import numpy as np
import pytest

from rooftile.ir.ops import OPS
from rooftile.ir.passes.math.lowering import FLOORED, FORMULAS
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.ir.types import f32, f64, i8, i32, i64, u8, u32, u64
from rooftile.ir.verifier import verify
from tests.ir.programs import Sketch, kinds, run


def lowered(s, **options):
    program = lower(s.program, Lowering(**options))
    verify(program)
    return program


def edges(dtype):
    low, high = dtype.bounds
    values = {low, low + 1, -9, -4, -1, 0, 1, 3, 4, 9, dtype.bits - 1, dtype.bits, high - 1, high}
    return sorted(filter(dtype.holds, values))


@pytest.mark.parametrize("dtype", [i8, u8, i32, u32, i64, u64])
@pytest.mark.parametrize("kind", ["floordiv", "mod", "shl", "shr"])
def test_division_and_shifts_match_numpy_at_the_edges(kind, dtype):
    values = np.array(edges(dtype), dtype.dtype)
    s = Sketch(over_rank=1)
    x, out, i = s.array(dtype), s.array(dtype), s.leaf("position", 0)
    for column, y in enumerate(edges(dtype)):
        at = s.mul(s.add(s.mul(i, len(values)), column), 2)
        s.store(out, at, s.apply(kind, s.load(x, i), s.const(y, dtype)))
        s.store(out, s.add(at, 1), s.apply(kind, s.load(x, i), s.load(x, s.index(column))))
    program = lowered(s)
    with np.errstate(all="ignore"):
        expected = OPS[kind].evaluate(values[:, None], values).repeat(2)
    assert kind not in kinds(program)
    assert run(program, (len(values),), values, np.zeros_like(expected))[1] == expected.tolist()


def test_small_operands_are_divided_and_converted_in_32_bits():
    s = Sketch(cube_dim=(128, 1, 1), plane_dim=32)
    s.store(s.array(f32), s.unit(), s.cast(s.floordiv(s.unit(), 12), f32))
    ops = list(lowered(s).body.walk())
    assert [op.dtype for op in ops if op.kind == "div_trunc"] == [u32]
    assert [op.args[0].dtype for op in ops if op.dtype is f32] == [i32]
    assert not any(op.kind == "select" for op in ops)


@pytest.mark.parametrize("value", [-(2**62), -(2**50) - 1, -1, 0, 2**50 + 1, 2**62 - 1])
def test_ints_of_up_to_51_bits_convert_exactly(value):
    s = Sketch()
    s.store(s.array(f64), s.index(0), s.cast(s.shr(s.number(), 13), f64))
    assert run(lowered(s), (1, 1, 1), np.ones(1), value) == [[value >> 13]]


def test_a_masked_strided_vector_touches_only_its_elements():
    s = Sketch()
    x, out = s.array(f32), s.array(f32)
    mask = s.lt(s.pack([s.index(j) for j in range(4)]), s.splat(s.number(), 4))
    loaded = s.load(x, s.index(1), 4, s.index(2), mask)
    s.store(out, s.index(0), s.add(loaded, 1.0), mask=mask)
    s.store(out, s.index(4), s.pure("reduce", f32.scalar, loaded, attr="add"))
    program = lowered(s, split_vectors=True)
    assert not any(op.type.width for op in program.body.walk())
    assert run(program, (1, 1, 1), np.arange(4, dtype="f"), np.zeros(5, "f"), 2)[1] == [
        2,
        4,
        0,
        0,
        4,
    ]


@pytest.mark.parametrize(
    ("alignment", "column", "widths"),
    [(16, 4, [4, 2]), (16, 2, [2, 2, 2]), (8, 4, [2, 2, 2]), (16, 1, [0] * 6), (4, 4, [0] * 6)],
)
def test_an_access_stays_as_wide_as_its_alignment_allows(alignment, column, widths):
    s = Sketch()
    x, out = s.array(f32, 2, alignment), s.array(f32, 2, alignment)
    offset = s.add(s.mul(s.leaf("cube", 0), s.leaf("stride", (x, 0))), column)
    s.store(out, offset, s.neg(s.load(x, offset, 6)))
    program = lowered(s, split_vectors=True, wide_access_bytes=16)
    assert [op.type.width for op in program.body.walk() if op.kind == "load"] == widths
    assert [op.args[2].type.width for op in program.body.walk() if op.kind == "store"] == widths
    source, expected = np.arange(24, dtype="f").reshape(2, 12), np.zeros((2, 12), "f")
    expected[:, column : column + 6] = -source[:, column : column + 6]
    assert run(program, (2, 1, 1), source, np.zeros_like(source))[1] == expected.tolist()


@pytest.mark.parametrize("index", [i32, i64])
@pytest.mark.parametrize("shape", [(1,), (130,), (7, 19), (3, 1, 5, 11)])
def test_a_flattened_launch_visits_each_position_once(shape, index):
    s = Sketch(over_rank=len(shape), index=index, plane_dim=8)
    out, flat, digits = s.array(index), s.index(0), s.index(1)
    for axis in range(len(shape)):
        flat = s.add(s.mul(flat, s.leaf("grid", axis)), s.leaf("position", axis))
        digits = s.add(s.mul(digits, 100), s.leaf("position", axis))
    s.store(out, flat, s.add(s.load(out, flat), digits))
    expected = [
        sum(p * 100**place for place, p in enumerate((*position[::-1], 1)))
        for position in itertools.product(*map(range, shape))
    ]
    zeros = np.zeros(math.prod(shape), index.dtype)
    assert run(lowered(s, flatten_over=20), (3, 4, 1), zeros, *shape) == [expected]


@pytest.mark.parametrize("kind", [*FORMULAS, *FLOORED])
def test_a_math_function_is_expanded_unless_the_target_has_it(kind):
    s = Sketch()
    s.store(s.array(f32), s.index(0), s.apply(kind, *[s.number(f32)] * OPS[kind].arity))
    assert kind not in kinds(lowered(s))
    assert kinds(lowered(s, native_math=frozenset({kind}))) == [kind, "store"]
