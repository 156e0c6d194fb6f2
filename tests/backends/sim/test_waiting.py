import numpy as np
import pytest

import rooftile as rt
from tests.backends.sim.reports import fault


def test_a_barrier_in_a_branch_names_the_units_on_each_side():
    @rt.kernel
    def lopsided(limits: rt.Tensor):
        if rt.unit_pos() < limits[rt.cube_pos()]:
            rt.sync_cube()  # the only one
        limits[rt.cube_pos()]

    lopsided[2, 40](np.array([40, 0]))
    text = fault(lopsided[2, 40], np.array([40, 33]))
    assert "divergent barrier in cube 1" in text and "# the only one" in text
    assert "reached by units 0-32" in text and "not by units 33-39" in text


def test_a_barrier_after_some_units_returned_is_divergent():
    @rt.kernel
    def ragged(x: rt.Tensor):
        if rt.unit_pos() >= len(x):
            return
        rt.sync_cube()

    assert "not by units 5-63, which returned" in fault(ragged[1, 64], np.zeros(5))


def test_two_barriers_do_not_stand_in_for_each_other():
    @rt.kernel
    def either():
        if rt.plane_pos() == 0:
            rt.sync_cube()  # one
        else:
            rt.sync_cube()  # another

    text = fault(either[1, 64])
    assert "divergent barrier" in text and "# one" in text and "# another" in text


def test_units_must_not_leave_a_loop_with_a_barrier_at_different_times():
    @rt.kernel
    def uneven(x: rt.Tensor):
        for _ in range(rt.unit_pos(), len(x), 8):
            rt.sync_cube()

    uneven[1, 8](np.zeros(16))
    assert "not by units 3-7" in fault(uneven[1, 8], np.zeros(19))


def test_sync_plane_needs_its_whole_plane_but_no_other():
    @rt.kernel
    def some(limit: int):
        if rt.unit_pos() < limit:
            rt.sync_plane()

    some[1, 40](32)
    some[1, 40](40)
    assert "`sync_plane` is reached by units 32-34" in fault(some[1, 40], 35)


@rt.kernel
def handshake(flags: rt.Tensor, out: rt.Tensor, setter: int):
    cube, unit = rt.cube_pos(), rt.unit_pos()
    spins = 0
    if unit == 0:
        while rt.atomic_add(flags, cube, 0) == 0:
            spins += 1
    if unit == setter:
        rt.atomic_exchange(flags, cube, 1)
    out[cube, unit] = spins >= 0
    rt.sync_cube()
    if unit == 0:
        out[cube, 0] += out[cube, 63]


def test_a_plane_may_wait_for_another_and_meet_it_at_a_barrier_afterwards():
    out = np.zeros((3, 64), np.int32)
    handshake[3, 64](np.array([0, 1, 0], np.int32), out, 40)
    assert out[:, 0].tolist() == [2, 2, 2] and out[:, 1:].all()


@pytest.mark.parametrize("setter", [1, 64])
def test_a_flag_that_nobody_or_only_a_lockstep_neighbour_sets_is_a_deadlock(setter):
    text = fault(handshake[2, 64], np.array([1, 0], np.int32), np.zeros((2, 64), np.int32), setter)
    assert "deadlock in cube 1" in text and "Unit 0: spinning on flags" in text
    assert "while rt.atomic_add(flags, cube, 0) == 0:" in text


def test_planes_can_take_many_turns():
    @rt.kernel
    def take_turns(turn: rt.Tensor):
        if rt.lane() == 0:
            for round in range(20):
                mine = 3 * round + 2 - rt.plane_pos()
                while rt.atomic_cas(turn, rt.cube_pos(), mine, mine + 1) != mine:
                    pass

    turn = np.zeros(2, np.int32)
    take_turns[2, 96](turn)
    assert turn.tolist() == [60, 60]


def test_a_cube_that_waits_for_a_later_one_is_a_deadlock():
    @rt.kernel
    def wait_for_last(flag: rt.Tensor):
        if rt.cube_pos() == 0:
            while rt.atomic_add(flag, 0, 0) == 0:
                pass
        else:
            rt.atomic_add(flag, 0, 1)

    assert "deadlock in cube 0" in fault(wait_for_last[2, 1], np.zeros(1, np.int32))


def test_a_forgotten_increment_is_found_although_a_total_keeps_growing():
    @rt.kernel
    def endless(x: rt.Tensor, out: rt.Tensor):
        i = 0
        while i < len(x):
            out[0] += x[i]

    text = fault(endless.over(1), np.ones(3), np.zeros(1))
    assert "never ends" in text and "out[0] += x[i]" in text


def test_a_loop_that_cycles_is_found_and_a_long_one_is_left_alone():
    @rt.kernel
    def walk(out: rt.Tensor, modulus: int):
        k = 1
        while k != 0:
            k = (k + 2) % modulus
            out[0] += 1

    out = np.zeros(1)
    walk.over(1)(out, 2001)
    assert out[0] == 1000
    assert "never ends" in fault(walk.over(1), out, 74)


@rt.kernel
def drain(x: rt.Tensor, alias: rt.Tensor):
    while x[0] > 0:
        alias[0] -= 1


def test_a_loop_that_counts_in_memory_alone_ends():
    x = np.array([50])
    drain.over(1)(x, x)
    assert x[0] == 0


def test_counting_in_another_array_does_not_hide_a_spin():
    x, other = np.array([[50], [0]])
    assert "spinning on x" in fault(drain.over(1), x, other)
