from rooftile.ir.analyses.uniformity import Agreement, analyze, divergent_barriers
from rooftile.ir.nodes import Buffer
from rooftile.ir.types import i64
from tests.ir.programs import Sketch


def cube():
    return Sketch(cube_dim=(32, 1, 1), plane_dim=8)


def test_a_value_takes_the_level_of_its_least_uniform_operand():
    s = cube()
    x = s.array(i64)
    by_cube, by_plane, by_unit = (
        s.load(x, at) for at in (s.leaf("cube", 0), s.leaf("plane"), s.unit())
    )
    mixed = s.add(by_cube, by_plane)
    total = s.effect("plane_reduce", by_unit, type=by_unit.type, attr="add")
    own = s.load(Buffer("own", "local", i64, (1,)), s.index(0))
    values = analyze(s.program).values
    assert [values[op] for op in (by_cube, mixed, total, by_unit, own)] == [0, 1, 1, 2, 2]


def test_unit_pos_is_per_plane_only_against_whole_planes():
    s = cube()
    tests = [s.lt(s.unit(), 16), s.floordiv(s.unit(), 8), s.lt(s.unit(), 12)]
    values = analyze(s.program).values
    assert [values[op] for op in tests] == [Agreement.PLANE, Agreement.PLANE, Agreement.VARYING]


def test_a_counter_varies_only_if_it_is_read_after_units_leave_at_different_times():
    s = cube()
    inner, outer = s.variable(s.index(0)), s.variable(s.index(0))
    with s.scope() as label, s.inside(s.control("loop").blocks[0]):
        for slot in (inner, outer):
            s.set(slot, s.add(s.get(slot), 1))
        with s.when(s.lt(s.unit(), s.get(inner))):
            s.leave(label)
    s.get(outer)
    slots = analyze(s.program).slots
    assert (slots[inner], slots[outer]) == (Agreement.CUBE, Agreement.VARYING)


def test_a_slot_that_some_passes_of_a_loop_skip_varies():
    s = cube()
    seen = s.variable(s.index(0))
    with s.counting(0, 4, 1) as counter, s.when(s.lt(s.unit(), counter)):
        s.set(seen, s.add(s.get(seen), 1))
    assert analyze(s.program).slots[seen] is Agreement.VARYING


def test_a_late_break_makes_an_earlier_barrier_in_the_loop_divergent():
    s = cube()
    with s.scope() as label, s.counting(0, 4, 1):
        inside = s.effect("sync_cube")
        with s.when(s.eq(s.unit(), 3)):
            s.leave(label)
    s.effect("sync_cube")
    assert divergent_barriers(s.program) == [inside]


def test_a_break_on_one_side_of_a_uniform_branch_leaves_the_other_side_whole():
    s = cube()
    with s.scope() as label:
        then, otherwise = s.control("if", s.eq(s.leaf("cube", 0), 0)).blocks
        with s.inside(then), s.when(s.eq(s.unit(), 3)):
            s.leave(label)
        with s.inside(otherwise):
            s.effect("sync_cube")
        after = s.effect("sync_cube")
    assert divergent_barriers(s.program) == [after]


def test_a_branch_by_plane_allows_a_plane_barrier_but_no_cube_barrier():
    s = cube()
    with s.when(s.eq(s.leaf("plane"), 0)):
        s.effect("sync_plane")
        whole = s.effect("sync_cube")
    assert divergent_barriers(s.program) == [whole]
