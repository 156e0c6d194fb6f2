import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rooftile as rt
from rooftile.backends.sim.layout import ElementLayout
from rooftile.ir.builder import Builder
from rooftile.ir.nodes import Program, Slot
from tests.backends.sim.reports import fault


@pytest.mark.parametrize("space", ["shared", "local"])
def test_a_read_of_an_unwritten_element_names_it(space):
    @rt.kernel
    def gap(out: rt.Tensor, column: int):
        table = getattr(rt, space)((2, 3), rt.f32)
        table[1, 0] = 5
        out[0] = table[1, column]

    out = np.zeros(1)
    gap[1, 1](out, 0)
    assert out[0] == 5
    text = fault(gap[1, 1], out, 2)
    assert "unit 0 of cube 0 reads element [1, 2] of" in text
    assert f"uninitialised {space} memory" in text
    assert "out[0] = table[1, column]" in text


def test_each_cube_starts_with_unwritten_shared_memory_even_for_atomics():
    @rt.kernel
    def tally():
        total = rt.shared(1, rt.i32)
        if rt.unit_pos() == 0 and rt.cube_pos() != 2:
            total[0] = 0
        rt.sync_cube()
        rt.atomic_add(total, 0, 1)

    tally[2, 8]()
    text = fault(tally[3, 8])
    assert "unit 0 of cube 2 atomically updates element [0]" in text and "uninitialised" in text


def test_a_slot_that_some_units_have_not_set_cannot_be_read():
    program = Program("forgetful", cube_dim=(4, 1, 1), plane_dim=4)
    b, slot = Builder(program), Slot(rt.i64.scalar)
    with b.inside(b.control("if", b.apply("lt", b.leaf("lane"), b.index(3))).blocks[0]):
        b.set(slot, b.index(1))
    b.get(slot)
    text = fault(rt.device("sim")._load(program), (1, 1, 1))
    assert "unit 3 of cube 0 reads an uninitialised variable" in text


@rt.kernel(checked=False)
def poke(x: rt.Tensor, row: int, column: int):
    x[row, column] = 1


@pytest.mark.parametrize("index", [(3, 0), (0, 2), (-1, 0), (2, 5), (2**40, 0)])
def test_an_unchecked_kernel_touches_nothing_beside_or_between_the_elements(index):
    base = np.zeros((5, 4))
    text = fault(poke[1, 1], base[1:4, :2], *index, error=IndexError)
    assert "out of range for shape (3, 2)" in text and "x[row, column] = 1" in text
    assert not base.any()


def test_an_unchecked_read_past_shared_memory_does_not_reach_the_next_cube():
    @rt.kernel(checked=False)
    def past(out: rt.Tensor):
        row = rt.shared(4, rt.i32)
        row[rt.unit_pos()] = 1
        rt.sync_cube()
        out[rt.cube_pos(), rt.unit_pos()] = row[rt.unit_pos() + 1]

    text = fault(past[2, 4], np.zeros((2, 4)))
    assert "unit 3 of cube 0 reads element [4]" in text and "out of range" in text


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(-7, 7)), max_size=3))
def test_a_layout_knows_exactly_the_offsets_of_its_elements(axes):
    shape, strides = tuple(n for n, _ in axes), tuple(stride for _, stride in axes)
    layout = ElementLayout(shape, strides)
    elements = {int(np.dot(index, strides)) for index in itertools.product(*map(range, shape))}
    offsets = np.arange(-70, 70)
    assert set(offsets[~layout.outside(offsets - layout.least)].tolist()) == elements
    for offset in elements:
        assert np.dot(layout.index(offset - layout.least), strides) == offset


@rt.kernel
def double(x: rt.Tensor, out: rt.Tensor):
    row, column = rt.position()
    out[row, column] = x[row, column] * 2


def misaligned(values):
    array = np.zeros(values.nbytes + 1, np.uint8)[1:].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


@pytest.mark.parametrize("dtype", [rt.f32, rt.bf16, rt.i64])
@pytest.mark.parametrize(
    "view", [np.transpose, np.flip, misaligned, lambda x: np.broadcast_to(x[1], (4, 4))]
)
def test_arrays_may_have_any_strides(view, dtype):
    x = view(np.arange(16).reshape(4, 4).astype(dtype))
    out = misaligned(np.zeros((4, 8), dtype))[::-1, ::2]
    double.over((4, 4))(x, out)
    assert out.tolist() == (x * 2).tolist()


def test_empty_and_zero_dimensional_arrays_work():
    @rt.kernel
    def first_or(x: rt.Tensor, out: rt.Tensor):
        out[()] = x[0] if len(x) else rt.f64(-1)

    out = np.zeros(())
    first_or.over(1)(np.zeros(0), out)
    assert out == -1


def test_a_masked_vector_access_touches_only_its_elements():
    @rt.kernel
    def first_two(x: rt.Tensor, keep: rt.Tensor, out: rt.Tensor):
        mask = keep.load(0, 4)
        start = 2 * rt.position()
        out.store(start, x.load(start, 4, mask=mask, fill=0) + 1, mask=mask)

    out = np.zeros(6)
    first_two.over(3)(np.arange(6.0), np.array([True, True, False, False]), out)
    assert out.tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("atomic", "meaning"),
    [
        ("atomic_add", lambda old, new: old + new),
        ("atomic_min", min),
        ("atomic_xor", lambda old, new: old ^ new),
        ("atomic_exchange", lambda old, new: new),
    ],
)
def test_atomics_on_crowded_and_lonely_elements_act_in_unit_order(atomic, meaning):
    @rt.kernel
    def update(x: rt.Tensor, where: rt.Tensor, values: rt.Tensor):
        i = rt.position()
        values[i] = getattr(rt, atomic)(x, where[i], values[i])

    random = np.random.default_rng(2)
    where, values = np.minimum(random.geometric(0.3, 300), 19), random.integers(-99, 99, 300)
    expected, seen = [0] * 20, []
    for place, value in zip(where, values, strict=True):
        seen.append(expected[place])
        expected[place] = meaning(expected[place], value)
    x = np.zeros(20, np.int64)
    update.over(300)(x, where, values)
    assert x.tolist() == expected and values.tolist() == seen
