import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.sim.tracing import trace
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Buffer, Program
from tests.backends.sim.reports import fault


def test_the_h100_has_its_own_limits():
    plain, h100 = rt.device("sim").properties, rt.device("sim:h100").properties
    assert (plain.shared_bytes, plain.plane_dims) == (48 * 1024, (4, 8, 16, 32, 64))
    assert (h100.shared_bytes, h100.plane_dims, h100.cores) == (227 * 1024, (32,), 132)


def test_an_unknown_simulator_is_refused_with_the_known_ones():
    with pytest.raises(rt.DeviceError, match="sim and sim:h100"):
        rt.device("sim:abacus")


@pytest.mark.parametrize("plane_dim", [4, 32, 64])
def test_plane_ops_act_on_the_active_lanes_even_of_a_partial_plane(plane_dim):
    @rt.kernel(plane_dim=plane_dim)
    def cooperate(x: rt.Tensor, out: rt.Tensor):
        unit = rt.unit_pos()
        value = x[unit]
        if value % 3:
            out[unit, 0] = rt.plane_sum(value)
            out[unit, 1] = rt.plane_min(value)
            out[unit, 2] = rt.plane_exclusive_sum(value)
            out[unit, 3] = rt.popcount(rt.plane_ballot(True))
        out[unit, 4] = rt.plane_shuffle_xor(value, 1)

    x, out = np.random.default_rng(3).integers(1, 99, 70), np.zeros((70, 5), np.int64)
    cooperate[1, 70](x, out)
    for unit, value in enumerate(x):
        start = unit - unit % plane_dim
        active = [v for v in x[start : start + plane_dim] if v % 3]
        before = sum(v for v in x[start:unit] if v % 3)
        together = [sum(active), min(active), before, len(active)] if value % 3 else [0] * 4
        assert out[unit].tolist() == [*together, x[unit ^ 1]]


def test_a_range_ends_where_its_counter_would_overflow():
    @rt.kernel
    def trips(out: rt.Tensor, start: int, stop: int, step: int):
        for _ in range(start, stop, step):
            out[0] += 1

    for bounds in [(2**63 - 9, 2**63 - 1, 5), (2**63 - 1, -(2**63), -(2**63)), (3, 3, 1)]:
        out = np.zeros(1)
        trips.over(1)(out, *bounds)
        assert out[0] == len(range(*bounds))


def test_prints_come_in_unit_order_and_before_a_fault(capsys):
    @rt.kernel
    def chatty():
        for k in range(rt.unit_pos() + 1):
            print(rt.cube_pos(), rt.unit_pos(), k)
        assert rt.cube_pos() == 0, "too far"

    assert "too far" in fault(chatty[2, 2], error=AssertionError)
    assert capsys.readouterr().out.splitlines() == [
        f"{cube} {unit} {k}" for cube in range(2) for unit in range(2) for k in range(unit + 1)
    ]


def test_the_trace_shows_which_planes_touch_which_memory():
    @rt.kernel
    def roles(x: rt.Tensor, out: rt.Tensor):
        stage = rt.shared(32, x.dtype)
        if rt.plane_pos() == 2:
            stage[rt.lane()] = x[rt.lane()]
        rt.sync_cube()
        if rt.plane_pos() < 2:
            out[rt.unit_pos()] = stage[rt.lane()]

    with trace() as events:
        roles[1, 96](np.ones(32), np.zeros(64))
    accesses = [
        (op.kind, op.attr.space, planes) for op, planes in events if op.kind in ("load", "store")
    ]
    assert accesses == [
        ("load", "global", {2}),
        ("store", "shared", {2}),
        ("load", "shared", {0, 1}),
        ("store", "global", {0, 1}),
    ]


def test_vectors_whose_elements_are_all_alike_keep_their_width():
    program = Program("vectors", [out := Buffer("out", "global", rt.i64, unit_strides=(True,))])
    program.over_rank = 1
    b = Builder(program)
    i = b.leaf("position", 0)
    mixed = b.permute(b.splat(i, 2), b.pack([b.index(7), b.apply("neg", i)]), [3, 0, 2, 1])
    b.store(out, b.apply("mul", i, b.index(5)), mixed)
    total = b.pure("reduce", rt.i64.scalar, b.splat(b.extract(mixed, 1), 3), attr="add")
    b.store(out, b.apply("add", b.apply("mul", i, b.index(5)), b.index(4)), total)
    result = np.zeros(15, np.int64)
    rt.device("sim")._load(program)((3,), result)
    assert result.reshape(3, 5).tolist() == [[-i, i, 7, i, 3 * i] for i in range(3)]
