import itertools

import numpy as np
import pytest

from rooftile.ir.analyses.intervals import INTERVALS
from rooftile.ir.ops import OPS
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.ir.types import f32, i32, i64, u8
from tests.ir.programs import Sketch, kinds


@pytest.fixture
def s():
    return Sketch(cube_dim=(128, 1, 1), plane_dim=32)


def length(s):
    return s.leaf("extent", (s.array(f32), 0))


def is_proved(s, condition):
    """Whether a check of `condition`, made here, is gone once `s` is complete."""
    s.check(condition)
    message = len(s.program.messages) - 1
    return lambda: all(
        op.kind != "check" or op.attr != message for op in lower(s.program, Lowering()).body.walk()
    )


@pytest.mark.parametrize("kind", [kind for kind in INTERVALS if OPS[kind].kinds])
def test_an_interval_holds_every_result(kind):
    spans = list(itertools.combinations_with_replacement([-7, -1, 0, 1, 2, 9], 2))
    for operands in itertools.product(spans, repeat=OPS[kind].arity):
        if bounds := INTERVALS[kind](*operands):
            with np.errstate(all="ignore"):
                results = OPS[kind].evaluate(*np.ix_(*[range(a, b + 1) for a, b in operands]))
            assert bounds[0] <= results.min() <= results.max() <= bounds[1], operands


@pytest.mark.parametrize(("shift", "proved"), [(-1, False), (0, True), (1, False)])
@pytest.mark.parametrize("backwards", [False, True])
def test_a_counter_lies_within_its_bounds(s, backwards, shift, proved):
    n = length(s)
    with s.counting(*((s.sub(n, 1), -1, -1) if backwards else (0, n, 1))) as j:
        gone = is_proved(s, s.in_range(s.add(j, shift), n))
    assert gone() == proved


@pytest.mark.parametrize(("shift", "proved"), [(-2, False), (-1, True), (1, True), (2, False)])
def test_a_stencil_guard_covers_the_neighbours(s, shift, proved):
    n, i = length(s), s.number()
    inside = s.variable(s.lt(0, i))
    with s.when(s.get(inside)):
        s.set(inside, s.lt(i, s.sub(n, 1)))
    with s.when(s.get(inside)):
        gone = is_proved(s, s.in_range(s.add(i, shift), n))
    assert gone() == proved


@pytest.mark.parametrize(("half", "proved"), [(1, True), (64, True), (65, False)])
def test_a_tree_reduction_stays_in_its_shared_array(s, half, proved):
    with s.when(s.lt(s.unit(), half)):
        gone = is_proved(s, s.in_range(s.add(s.unit(), half), 128))
    assert gone() == proved


def test_an_early_exit_guards_the_rest_of_its_scope_only(s):
    n, i = length(s), s.add(s.mul(s.leaf("cube", 0), 128), s.unit())
    with s.scope() as label:
        for _ in range(6):  # too many to turn into else branches
            with s.when(s.or_(s.le(n, i), s.eq(s.number(), 0))):
                s.leave(label)
        inside = is_proved(s, s.in_range(i, n))
    after = is_proved(s, s.in_range(i, n))
    assert (inside(), after()) == (True, False)


def test_a_remainder_is_in_range_once_the_divisor_is_positive(s):
    n, i = length(s), s.number()
    with s.when(s.ne(n, 0)):
        guarded = is_proved(s, s.in_range(s.mod(i, n), n))
    bare = is_proved(s, s.in_range(s.mod(i, n), n))
    assert (guarded(), bare()) == (True, False)


@pytest.mark.parametrize(("last", "proved"), [(7, True), (8, False)])
def test_whole_tiles_fit(s, last, proved):
    n = length(s)
    with s.counting(0, s.floordiv(n, 8), 1) as tile:
        by_tile = is_proved(s, s.in_range(s.add(s.mul(tile, 8), last), n))
    with s.counting(0, s.mul(s.floordiv(n, 8), 8), 8) as start:
        by_step = is_proved(s, s.in_range(s.add(start, last), n))
    assert by_tile() == by_step() == proved


def test_a_clipped_tile_fits(s):
    n = length(s)
    with s.counting(0, n, 64) as start, s.counting(0, s.min(s.sub(n, start), 64), 1) as j:
        gone = is_proved(s, s.in_range(s.add(start, j), n))
    assert gone()


def test_earlier_checks_hold(s):
    n, m, i = length(s), length(s), s.number()
    first = is_proved(s, s.in_range(i, n))
    again = is_proved(s, s.in_range(i, n))
    s.check(s.eq(n, m))
    other = is_proved(s, s.in_range(i, m))
    assert (first(), again(), other()) == (False, True, True)


def test_a_position_is_below_its_extent():
    s = Sketch(over_rank=2)
    own = is_proved(s, s.in_range(s.leaf("position", 1), s.leaf("grid", 1)))
    other = is_proved(s, s.in_range(s.leaf("position", 1), s.leaf("grid", 0)))
    assert (own(), other()) == (True, False)


@pytest.mark.parametrize("dtype", [u8, i32, i64])
def test_a_sum_that_may_wrap_is_not_assumed_to_grow(s, dtype):
    x = s.number(dtype)
    assert not is_proved(s, s.lt(x, s.add(x, 1)))()


def test_a_32_bit_flat_index_may_wrap_below_zero():
    s = Sketch(index=i32)
    assert not is_proved(s, s.le(0, s.mul(s.leaf("cube", 0), 128)))()


def test_loops_that_run_once_or_never_disappear(s):
    out = s.array(i64)
    with s.counting(s.unit(), 128, 128) as i:
        s.store(out, i, i)
    with s.counting(s.unit(), 0, 1) as i:
        s.store(out, i, i)
    assert kinds(lower(s.program, Lowering())) == ["mul", "add", "store"]


@pytest.mark.parametrize(("step", "proved"), [(128, True), (-1, False)])
def test_a_while_counter_that_only_grows_stays_above_zero(s, step, proved):
    n, i = length(s), s.variable(s.unit())
    with s.scope() as label, s.inside(s.control("loop").blocks[0]):
        with s.when(s.le(n, s.get(i))):
            s.leave(label)
        gone = is_proved(s, s.in_range(s.get(i), n))
        s.set(i, s.add(s.get(i), step))
    assert gone() == proved


@pytest.mark.parametrize(("first", "proved"), [(64, True), (128, False)])
def test_a_halving_distance_stays_below_its_start(s, first, proved):
    half = s.variable(s.index(first))
    with s.scope() as label, s.inside(s.control("loop").blocks[0]):
        with s.when(s.le(s.get(half), 0)):
            s.leave(label)
        with s.when(s.lt(s.unit(), s.get(half))):
            gone = is_proved(s, s.in_range(s.add(s.unit(), s.get(half)), 128))
        s.set(half, s.floordiv(s.get(half), 2))
    assert gone() == proved
