"""The code generator on hand-built programs: against NumPy, the simulator and its own assembly."""

import re

import numpy as np
import pytest

from rooftile.backends.cpu import codegen
from rooftile.backends.cpu.codegen import plan
from rooftile.backends.cpu.machine import Machine
from rooftile.errors import CompileError, KernelError
from rooftile.ir import numerics
from rooftile.ir.messages import Field, Message, Site
from rooftile.ir.nodes import Buffer
from rooftile.ir.ops import ATOMICS, OPS
from rooftile.ir.printer import to_text
from rooftile.ir.types import DTYPES, Type, bf16, bool_, f16, f32, f64, i8, i32, i64, u16, u64
from tests.backends.cpu.lanes import agree, assembly, compiled
from tests.ir.programs import Sketch

EXACT = "add sub mul min max neg abs and or xor not shl shr mul_hi popcount clz div copysign "
EXACT += "sqrt floor ceil trunc rint fma eq ne lt le"
EDGES = [0, 1, -1, 2.5, -3.5, 7, 127, 128, -129, 255, 65536, 2**31, -(2**31), 2**32, 2.0**63, 1e30]


def awkward(dtype, count=53, seed=0):
    values = np.random.default_rng(seed).choice([*EDGES, np.nan, np.inf, -np.inf], count)
    values[:16] = np.arange(16) - 5  # a whole plane of small values takes the quick conversions
    with np.errstate(all="ignore"):
        return numerics.cast(values, dtype)


def report(s, kind, *args):
    fields = args[kind == "check" :]
    parts = [part for field in fields for part in (Field(field.dtype), " ")]
    s.program.messages.append(Message(tuple(parts), Site(())))
    s.effect(kind, *args, attr=len(s.program.messages) - 1)


def checked(s, buffer, *index):
    """The offset of an element, with the front end's checks."""
    for axis, at in enumerate(index):
        report(s, "check", s.in_range(at, s.leaf("extent", (buffer, axis))), at)
    if len(index) == 1:
        return index[0]
    return s.add(s.mul(index[0], s.leaf("stride", (buffer, 0))), index[1])


def saxpy(**geometry):
    s = Sketch(over_rank=1, **geometry)
    x, y, i = s.array(f32), s.array(f32), s.leaf("position", 0)
    scaled = s.mul(s.load(x, checked(s, x, i)), 2.0)
    s.store(y, checked(s, y, i), s.add(scaled, s.load(y, i)))
    return s.program


@pytest.mark.parametrize("dtype", [i8, u16, i32, u64, f32, f64])
def test_exact_ops_match_numpy_in_full_planes_and_in_the_tail(dtype):
    s, kinds = Sketch(over_rank=1), [k for k in EXACT.split() if dtype.kind in OPS[k].kinds]
    inputs, i = [awkward(dtype, seed=seed) for seed in range(3)], s.leaf("position", 0)
    operands = [s.load(s.array(dtype), i) for _ in inputs]
    with np.errstate(all="ignore"):
        expected = [OPS[kind].evaluate(*inputs[: OPS[kind].arity]) for kind in kinds]
    for kind in kinds:
        result = s.apply(kind, *operands[: OPS[kind].arity])
        s.store(s.array(result.dtype), i, result)
    outputs = [np.zeros_like(values) for values in expected]
    compiled(s.program)((53,), *inputs, *outputs)
    for kind, actual, wanted in zip(kinds, outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, err_msg=kind)


@pytest.mark.parametrize("source", [bool_, i8, i64, u64, f16, f32, f64])
def test_casts_match_their_definition(source):
    s, values = Sketch(over_rank=1), awkward(source)
    i = s.leaf("position", 0)
    value = s.load(s.array(source), i)
    for dtype in DTYPES:
        s.store(s.array(dtype), i, s.cast(value, dtype))
    outputs = [np.zeros(53, dtype.dtype) for dtype in DTYPES]
    compiled(s.program)((53,), values, *outputs)
    for dtype, actual in zip(DTYPES, outputs, strict=True):
        with np.errstate(all="ignore"):
            expected = numerics.cast(values, dtype)
        if dtype.is_narrow_float:
            actual, expected = actual.astype(f32), expected.astype(f32)
        np.testing.assert_array_equal(actual, expected, err_msg=dtype.name)


@pytest.mark.parametrize("index", [i32, i64])
def test_each_element_is_visited_once_across_tasks(index):
    x = np.arange(10_007, dtype=np.float32)
    y = np.ones(10_020, np.float32)
    compiled(saxpy(index=index))((10_007,), x, y)
    assert y.tolist() == [*(2 * x + 1), *[1] * 13]


def test_a_failed_check_names_the_first_bad_index_and_touches_nothing_past_the_end():
    base = np.zeros(100, np.float32)
    with pytest.raises(KernelError, match=r"^70 "):
        compiled(saxpy())((100,), np.ones(100, np.float32), base[:70])
    assert not base[70:].any()


@pytest.mark.parametrize("shape", [(3, 2), (300, 71), (1, 5000)])
def test_a_transpose_covers_its_tiles(shape):
    s = Sketch(over_rank=2)
    x, out, i, j = s.array(i32, 2), s.array(i32, 2), s.leaf("position", 0), s.leaf("position", 1)
    s.store(out, checked(s, out, i, j), s.load(x, checked(s, x, j, i)))
    source = np.arange(np.prod(shape), dtype=np.int32).reshape(shape[::-1])
    result = np.zeros(shape, np.int32)
    compiled(s.program)(shape, source, result)
    np.testing.assert_array_equal(result, source.T)


def test_positions_of_four_axes_come_in_row_major_order():
    s, shape = Sketch(over_rank=4), (3, 5, 7, 43)
    flat = s.index(0)
    for axis, extent in enumerate(shape):
        flat = s.add(s.mul(flat, extent), s.leaf("position", axis))
    s.store(s.array(i64), flat, flat)
    result = np.zeros(np.prod(shape), np.int64)
    compiled(s.program)(shape, result)
    assert result.tolist() == list(range(len(result)))


def test_misaligned_elements_are_read_and_written():
    s = Sketch(over_rank=1)
    x, at = s.array(f32, alignment=1), s.mul(s.leaf("position", 0), 4)
    s.store(x, at, s.add(s.load(x, at), 1.0))
    values = np.zeros(4 * 37 + 1, np.uint8)[1:].view(np.float32)
    compiled(s.program)((37,), values)
    assert values.tolist() == [1] * 37


def test_a_counter_near_the_end_of_its_type_does_not_wrap_into_range():
    s = Sketch(cube_dim=(8, 1, 1), plane_dim=8)
    out, stop, passes = s.array(i64), s.number(i32), s.variable(s.index(0))
    start = s.add(s.cast(s.unit(), i32), s.sub(stop, 30))
    with s.counting(start, stop, s.const(16, i32)):
        s.set(passes, s.add(s.get(passes), 1))
    s.store(out, s.unit(), s.get(passes))
    result = np.zeros(8, np.int64)
    compiled(s.program)((1, 1, 1), result, 2**31 - 1)
    assert result.tolist() == [2] * 8


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("dtype", [i8, u64, bf16, f32])
def test_atomics_apply_in_lane_order_and_give_the_old_value(dtype, space):
    s = Sketch(cube_dim=(8, 1, 1), plane_dim=8)
    unit, value = s.unit(), s.load(s.array(dtype), s.unit())
    hows = [how for how in ATOMICS if dtype.is_int or how not in ("and", "or", "xor")]
    hows.remove("replace")  # which is a race on the simulator
    for how in hows:
        out = s.array(dtype)
        target = out if space == "global" else Buffer("cell", "shared", dtype, (9,))
        s.store(target, s.index(8), s.const(3, dtype))
        operands = [s.const(3, dtype), value][how != "cas" :]
        with s.when(s.ne(unit, 2)):
            old = s.effect("atomic", s.index(8), *operands, type=value.type, attr=(target, how))
            s.store(out, unit, old)
    values = numerics.cast(np.array([5, -2, 9, 1, 7, -6, 2, 4]), dtype)
    outputs = [np.zeros(9, dtype.dtype) for _ in hows]
    compiled(s.program)((1, 1, 1), values, *outputs)
    for how, actual in zip(hows, outputs, strict=True):
        history = np.array([3], dtype.dtype)
        for item in np.delete(values, 2)[:-1, None]:
            if how == "cas":
                new = item if history[-1] == 3 else history[-1:]
            else:
                new = item if how == "exchange" else OPS[how].evaluate(history[-1:], item)
            history = np.append(history, new)
        assert np.delete(actual[:8], 2).tolist() == history.tolist(), how


@pytest.mark.parametrize("bins", [1, 256, 4097])
def test_a_histogram_is_exact_with_and_without_private_totals(bins):
    s = Sketch(over_rank=1)
    keys, counts = s.array(i64), s.array(i32)
    at = checked(s, counts, s.load(keys, s.leaf("position", 0)))
    s.effect("atomic", at, s.const(1, i32), type=i32.scalar, attr=(counts, "add"))
    values = np.random.default_rng(0).integers(0, bins, 200_003)
    result = np.full(bins, 10, np.int32)
    compiled(s.program)(values.shape, values, result)
    np.testing.assert_array_equal(result, np.bincount(values) + 10)


def test_a_unit_sees_its_own_atomic_through_an_alias():
    s = Sketch(over_rank=1)
    counts, alias, out = s.array(i32), s.array(i32), s.array(i32)
    i = s.leaf("position", 0)
    s.effect("atomic", i, s.const(1, i32), type=i32.scalar, attr=(counts, "add"))
    s.store(out, i, s.load(alias, i))
    memory, result = np.zeros(20, np.int32), np.zeros(20, np.int32)
    compiled(s.program)((20,), memory, memory, result)
    assert result.tolist() == [1] * 20


@pytest.mark.parametrize("plane_dim", [1, 2, 8, 64])
def test_plane_ops_see_only_the_lanes_that_are_on(plane_dim):
    s = Sketch(cube_dim=(2 * plane_dim, 1, 1), plane_dim=plane_dim)
    x, unit = s.array(f32), s.unit()
    value = s.load(x, unit)
    partner = s.and_(s.xor(s.leaf("lane"), 1), plane_dim - 1)
    results = [
        s.effect("plane_shuffle", value, at, type=value.type) for at in (partner, s.index(0))
    ]
    for result in results:
        s.store(s.array(f32), unit, result)
    with s.when(s.lt(value, 5.0)):
        for kind, attr in [("plane_reduce", "max"), ("plane_reduce", "add"), ("plane_scan", False)]:
            s.store(s.array(f32), unit, s.effect(kind, value, type=value.type, attr=attr))
        s.store(s.array(u64), unit, s.effect("plane_ballot", s.lt(value, 1.0), type=u64.scalar))
    values = np.random.default_rng(plane_dim).integers(-9, 9, 2 * plane_dim).astype(np.float32)
    outputs = [np.zeros(2 * plane_dim, param.dtype.dtype) for param in s.program.params[1:]]
    agree(s.program, (1, 1, 1), values, *outputs)


@pytest.mark.parametrize("cooperates", [False, True])
@pytest.mark.parametrize("stride", [1, 3])
def test_a_units_own_vectors_work_in_planes_of_many_units(cooperates, stride):
    s = Sketch(cube_dim=(12, 1, 1), plane_dim=8)
    x, out, unit = s.array(f32), s.array(f32), s.unit()
    mask = s.lt(s.pack([s.index(i) for i in range(5)]), s.splat(s.leaf("lane"), 5))
    vector = s.load(x, s.mul(unit, 15), 5, s.index(stride), mask)
    total = s.pure("reduce", f32.scalar, vector, attr="add")
    if cooperates:
        total = s.effect("plane_reduce", total, type=total.type, attr="add")
    s.store(out, s.mul(unit, 15), s.add(vector, s.splat(total, 5)), s.index(stride), mask)
    agree(s.program, (1, 1, 1), np.arange(180, dtype=np.float32), np.zeros(180, np.float32))


def column_times_rows():
    """Each unit sums `x[j, 0] * x[i, 1]` over `j`, reading its own element in every pass."""
    s = Sketch(over_rank=1)
    x, out, i, total = s.array(f32, 2), s.array(f32), s.leaf("position", 0), s.const(0, f32)
    slot = s.variable(total)
    with s.counting(s.number(), s.number(), 1) as j:
        a, b = (s.load(x, checked(s, x, row, s.index(k))) for k, row in enumerate((j, i)))
        s.set(slot, s.add(s.get(slot), s.mul(a, b)))
    s.store(out, i, s.get(slot))
    return s.program


def test_a_load_taken_out_of_a_loop_faults_only_as_it_would_have_inside():
    launch, out = compiled(column_times_rows()), np.ones(30, np.float32)
    x = np.arange(40, dtype=np.float32).reshape(20, 2)
    launch((30,), x, out, 5, 5)
    assert not out.any()
    launch((20,), x, out, 0, 20)
    assert out[:20].tolist() == (x[:, 0].sum() * x[:, 1]).tolist()
    with pytest.raises(KernelError, match=r"^-1 "):
        launch((30,), x[:0], out, -1, 5)


def test_print_runs_once_for_each_lane_that_is_on(capsys):
    s = Sketch(cube_dim=(11, 1, 1), plane_dim=8)
    with s.when(s.eq(s.and_(s.unit(), 3), 1)):
        report(s, "print", s.unit(), s.cast(s.unit(), f32))
    compiled(s.program)((1, 1, 1))
    assert capsys.readouterr().out.split() == ["1", "1.0", "5", "5.0", "9", "9.0"]


def test_a_divergent_barrier_is_refused_with_a_remedy():
    s = Sketch(cube_dim=(16, 1, 1), plane_dim=8)
    with s.when(s.lt(s.unit(), 3)):
        s.effect("sync_cube")
    with pytest.raises(CompileError, match=r"may not reach this sync_cube.*Move the barrier"):
        codegen.emit(s.program, Machine.host())


def test_emitting_leaves_the_program_as_it_was():
    s = Sketch(cube_dim=(16, 2, 1), plane_dim=8)
    s.store(s.array(i64), s.mod(s.unit(), 16), s.floordiv(s.unit(), 16))
    before = to_text(s.program)
    codegen.emit(s.program, Machine.host())
    assert to_text(s.program) == before


@pytest.mark.parametrize(
    ("target", "fused"),
    [
        ("avx2", r"vfn?madd\d+ps.*ymm"),
        ("avx512", r"vfn?madd\d+ps.*zmm"),
        ("neon", r"fmla\s+v\d+\.4s"),
    ],
)
def test_a_branching_kernel_with_math_becomes_vector_instructions(target, fused, monkeypatch):
    monkeypatch.setattr(plan, "FORCED", plan.Forced(scalar_edges=False))  # the last few units too
    s = Sketch(over_rank=1)
    x, out, i = s.array(f32), s.array(i32), s.leaf("position", 0)
    value = s.load(x, checked(s, x, i))
    with s.when(s.lt(value, 3.0)):
        s.store(out, checked(s, out, i), s.cast(s.exp(value), i32))
    text = assembly(s.program, target)
    assert re.search(fused, text)
    assert not re.search(r"gather|cvttss2si|expf|fcvtzs\s+w", text)


def test_a_register_tile_stays_in_registers():
    s, row = Sketch(), Type(f32, 8)
    a, b, c = s.array(f32), s.array(f32), s.array(f32)
    tile = {(i, j): s.variable(s.const(0, row)) for i in range(6) for j in range(2)}
    with s.counting(0, s.number(), 1) as k:
        right = [s.load(b, s.add(s.mul(k, 16), 8 * j), 8) for j in range(2)]
        for (i, j), slot in tile.items():
            left = s.splat(s.load(a, s.add(s.mul(k, 6), i)), 8)
            s.set(slot, s.fma(left, right[j], s.get(slot)))
    for (i, j), slot in tile.items():
        s.store(c, s.index(16 * i + 8 * j), s.get(slot))
    text = assembly(s.program, "avx2")
    assert text.count("vfmadd") == 12
    assert not re.search(r"ymm.*%rsp|%rsp.*ymm", text)


def pair_products(width):
    s = Sketch()
    a, b = (s.load(s.array(i32), s.index(0), width) for _ in range(2))
    s.store(s.array(i32), s.index(0), s.dot2(a, b))
    return s.program


@pytest.mark.parametrize("width", [0, 2, 3, 4, 8, 32])
def test_dot2_sums_the_products_of_signed_halves(width):
    halves = np.random.default_rng(0).integers(-(2**15), 2**15, (2, max(width, 1), 2), np.int16)
    halves[:, 1:2] = -(2**15)  # the one case that wraps
    expected = halves.astype(np.int64).prod(0).sum(1).astype(np.int32)
    (a, b), out = halves.view(np.int32)[..., 0], np.zeros_like(expected)
    compiled(pair_products(width))((1, 1, 1), a, b, out)
    assert out.tolist() == numerics.dot2(a, b).tolist() == expected.tolist()


@pytest.mark.parametrize(("target", "count"), [("avx2", 4), ("avx512", 2), ("neon", 0)])
def test_dot2_is_one_instruction_for_each_x86_register(target, count):
    assert assembly(pair_products(32), target).count("pmaddwd") == count
