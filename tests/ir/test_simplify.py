import sys

import numpy as np
import pytest

from rooftile.ir.nodes import Slot
from rooftile.ir.passes.pipeline import Lowering, lower
from rooftile.ir.printer import to_text
from rooftile.ir.types import i64
from tests.ir.programs import Sketch, kinds, run

ONE_CUBE = (1, 1, 1)


@pytest.fixture
def s():
    return Sketch()


def lowered(s):
    return lower(s.program, Lowering())


def test_a_slot_that_only_feeds_itself_is_dropped_with_its_loop(s):
    total = s.variable(s.index(0))
    with s.counting(0, s.number(), 1) as i:
        s.set(total, s.add(s.get(total), i))
    assert kinds(lowered(s)) == []


def test_a_branch_that_only_picks_a_value_becomes_one_op(s):
    out, x, y = s.array(i64), s.number(), s.number()
    best = s.variable(x)
    with s.when(s.lt(x, y)):
        s.set(best, y)
    s.store(out, s.index(0), s.get(best))
    assert kinds(lowered(s)) == ["max", "store"]


def test_a_load_stays_behind_its_branch(s):
    x, i = s.array(i64), s.number()
    value = s.variable(s.index(7))
    with s.when(s.in_range(i, 1)):
        s.set(value, s.load(x, i))
    s.store(x, s.index(0), s.get(value))
    assert run(lowered(s), ONE_CUBE, np.array([1]), 10**9) == [[7]]


def test_a_slot_that_may_be_unset_is_not_read_early(s):
    out, x, slot = s.array(i64), s.number(), Slot(i64.scalar)
    with s.when(s.lt(x, 0)):
        s.set(slot, s.neg(x))
    with s.when(s.lt(x, -5)):
        s.store(out, s.index(0), s.get(slot))
    assert "select" not in kinds(lowered(s))


def test_a_value_of_the_last_iteration_is_not_taken_for_this_ones(s):
    out, previous = s.array(i64), Slot(i64.scalar)
    with s.counting(0, 3, 1) as i:
        square = s.mul(i, i)
        with s.when(s.lt(0, i)):
            s.store(out, i, s.get(previous))
        s.set(previous, square)
    assert run(lowered(s), ONE_CUBE, np.full(3, 9)) == [[9, 0, 1]]


def test_an_early_return_needs_no_scope(s):
    out = s.array(i64)
    with s.scope() as label:
        with s.when(s.lt(s.number(), 0)):
            s.leave(label)
        s.store(out, s.index(0), s.index(1))
        s.leave(label)
    assert kinds(lowered(s)) == ["lt", "if", "store"]


def test_lowering_leaves_its_input_alone(s):
    s.store(s.array(i64), s.index(0), s.floordiv(s.get(s.variable(s.number())), 3))
    before = to_text(s.program)
    assert to_text(lowered(s)) != before
    assert to_text(s.program) == before


def elif_chain(length):
    s = Sketch()
    out, x = s.array(i64), s.number()
    block = s.block
    for case in range(length):
        with s.inside(block):
            found, block = s.control("if", s.eq(x, case)).blocks
        with s.inside(found):
            s.store(out, s.index(0), s.floordiv(s.mul(x, 10), 3))
    return s


def checked_steps(length):
    s = Sketch()
    x, i = s.array(i64), s.leaf("cube", 0)
    total = s.variable(i)
    for step in range(length):
        i = s.min(s.add(i, 1), s.load(x, s.index(step)))
        s.check(s.in_range(i, s.leaf("extent", (x, 0))))
        with s.when(s.lt(i, s.get(total))):
            s.set(total, s.add(s.get(total), s.mod(i, 7)))
    s.store(x, s.index(0), s.get(total))
    return s


def test_deep_nesting_is_lowered():
    assert run(lowered(elif_chain(250)), ONE_CUBE, np.array([0]), 249) == [[830]]


def calls_to_lower(s):
    calls = []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        lowered(s)
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("make", [elif_chain, checked_steps])
def test_work_grows_in_step_with_length(make):
    assert calls_to_lower(make(200)) < 13 * calls_to_lower(make(20))
