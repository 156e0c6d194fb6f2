"""Our layouts, against a table that tools/print_cute_layouts.cpp printed from NVIDIA's headers.

The kernels take the table's word for where each element lies, so on a GPU they check the table too.
"""

import re
from pathlib import Path

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.sim.matrices import described
from rooftile.ir import matrix
from rooftile.tile import primitives
from tests.tile.primitives.cases import H100, having, small_ints

LINES = Path(__file__).with_name("cute_layouts.txt").read_text().splitlines()
CUTE = {line.split(":")[0]: np.array(line.split(":")[1].split(), np.int64) for line in LINES}
STAGES = [("bf16", False), ("bf16", True), ("tf32", False), ("i8", False), ("f8e4m3", False)]


def by_unit(values, name, units=32):
    """What each unit holds of a matrix."""
    return np.ascontiguousarray(values.ravel("F")[CUTE[name].reshape(units, -1)])


@rt.kernel
def one_mma(lhs, rhs, sums, kind: rt.Const):
    i = rt.lane()
    total = primitives.mma(kind, lhs.load((i, 0), 4), rhs.load((i, 0), 2), sums.load((i, 0), 4))
    sums.store((i, 0), total)


@pytest.mark.parametrize("device", having("mma.f16"))
@pytest.mark.parametrize("kind", matrix.KINDS)
def test_mma_has_nvidias_fragments(device, kind):
    given, wide = matrix.KINDS[kind]
    depth = 32 // given.itemsize
    a, b = small_ints((16, depth), given), small_ints((8, depth), given, 1)
    c = small_ints((16, 8), wide, 2)
    held = [by_unit(a, f"mma {kind} lhs").view("u4"), by_unit(b, f"mma {kind} rhs").view("u4")]
    lhs, rhs, sums = (rt.asarray(x, device=device) for x in (*held, by_unit(c, f"mma {kind} sums")))
    one_mma[1, 32](lhs, rhs, sums, kind)
    assert (
        sums.numpy() == by_unit(c + a.astype("f8") @ b.astype("f8").T, f"mma {kind} sums")
    ).all()


@rt.kernel
def one_load(named, out, transposed: rt.Const):
    stage, i = primitives.swizzled((32, 64), rt.u16), rt.lane()
    for column in range(8):
        stage[i, 16 + column] = named[i, column]
    rt.sync_cube()
    out.store((i, 0), primitives.load_matrices(stage, (i, 16), transposed))


@pytest.mark.parametrize("device", having("ldmatrix"))
@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_deals_out_halves_as_nvidias_does(device, transposed):
    name = "ldmatrix" + " transposed" * transposed
    named = rt.asarray(CUTE[f"{name} named"].reshape(32, 8).astype("u2"), device=device)
    out = rt.zeros((32, 4), rt.u32, device)
    one_load[1, 32](named, out, transposed)
    assert (out.numpy().view("u2").ravel() == CUTE[f"{name} received"]).all()


@rt.kernel
def one_group_mma(a, b, out, kind: rt.Const, turned: rt.Const):
    lhs, rhs = (primitives.swizzled((64, 128 // x.dtype.itemsize), x.dtype) for x in (a, b))
    depth, sums = 32 // a.dtype.itemsize, rt.local(8, out.dtype)
    if (i := rt.unit_pos()) < 64:
        for k in range(depth):
            at = (depth + k, i) if turned else (i, depth + k)
            lhs[at], rhs[at] = a[i, k], b[i % 16, k]
    sums.store(0, out.load((i, 0), 8))
    primitives.fence_shared()
    rt.sync_cube()
    corner = (depth, 0) if turned else (0, depth)
    primitives.group_fence()
    primitives.group_mma(kind, sums, lhs, corner, rhs, corner, (turned, turned))
    primitives.group_commit()
    primitives.group_wait()
    out.store((i, 0), sums.load(0, 8))


@pytest.mark.parametrize("device", having("wgmma.f16"))
@pytest.mark.parametrize(("kind", "turned"), [*STAGES, ("f16", False)])
def test_wgmma_has_nvidias_sums(device, kind, turned):
    given, wide = matrix.KINDS[kind]
    depth = 32 // given.itemsize
    a, b = small_ints((64, depth), given), small_ints((16, depth), given, 1)
    c = small_ints((64, 16), wide, 2)
    x, y, out = (rt.asarray(v, device=device) for v in (a, b, by_unit(c, "wgmma sums", 128)))
    one_group_mma[1, 128](x, y, out, kind, turned)
    assert (out.numpy() == by_unit(c + a.astype("f8") @ b.astype("f8").T, "wgmma sums", 128)).all()


@rt.kernel
def group_mma_on_registers(held, b, out, kind: rt.Const):
    rhs, i = primitives.swizzled((16, 128 // b.dtype.itemsize), b.dtype), rt.unit_pos()
    words, sums = rt.local(8, rt.u32), rt.local(8, out.dtype)
    if i < 16:
        for k in range(b.shape[1]):
            rhs[i, k] = b[i, k]
    primitives.fence_shared()
    rt.sync_cube()
    words.store(4, held.load((i, 0), 4))
    sums.store(0, out.load((i, 0), 8))
    primitives.group_fence()
    primitives.group_mma(kind, sums, words, 4, rhs, (0, 0))
    primitives.group_commit()
    primitives.group_wait()
    out.store((i, 0), sums.load(0, 8))


@pytest.mark.parametrize("device", having("wgmma.f16"))
@pytest.mark.parametrize("kind", ["bf16", "tf32", "i8", "f8e4m3"])
def test_wgmma_takes_nvidias_fragments_from_registers(device, kind):
    given, wide = matrix.KINDS[kind]
    depth = 32 // given.itemsize
    a, b = small_ints((64, depth), given), small_ints((16, depth), given, 1)
    held, zeros = by_unit(a, f"wgmma {kind} lhs", 128).view("u4"), np.zeros((128, 8), wide)
    x, y, out = (rt.asarray(v, device=device) for v in (held, b, zeros))
    group_mma_on_registers[1, 128](x, y, out, kind)
    assert (out.numpy() == by_unit(a.astype("f8") @ b.astype("f8").T, "wgmma sums", 128)).all()


@rt.kernel
def offsets(out, dtype: rt.Const):
    stage = primitives.swizzled((128, 256 // dtype.itemsize), dtype)
    row, chunk = rt.unit_pos() // 16, rt.unit_pos() % 16
    out[rt.unit_pos()] = stage._offset((row, chunk * 16 // dtype.itemsize)) * dtype.itemsize


@pytest.mark.parametrize(("kind", "turned"), STAGES)
def test_stages_and_bulk_copies_have_nvidias_swizzle(kind, turned):
    expected, out = CUTE[f"stage {kind}{' transposed' * turned}"], rt.zeros(256, rt.i64, H100)
    offsets[1, 256](out, matrix.KINDS[kind][0])
    assert (out.numpy() == expected).all()
    assert (matrix.swizzle(np.arange(0, 2048, 16)) == expected.reshape(16, 16)[:, :8].ravel()).all()


@rt.kernel
def four_steps(kind: rt.Const, turned: rt.Const):
    given, wide = matrix.KINDS[kind]
    stage, sums = primitives.swizzled((128, 256 // given.itemsize), given), rt.local(64, wide)
    for step in rt.unroll((0, 1, 3, 6)):
        order, k = -1 if turned else 1, step * 32 // given.itemsize
        at = (64, k)[::order], (0, k)[::order]
        primitives.group_mma(kind, sums, stage, at[0], stage, at[1], (turned, turned))


@pytest.mark.parametrize(("kind", "turned"), STAGES)
def test_the_emitted_descriptors_are_nvidias_and_the_simulator_reads_them_alike(kind, turned):
    pytest.importorskip("cuda.bindings.nvrtc")
    source = four_steps[1, 128].compile(kind, turned, target="cuda:sm_90a").source
    form = r'"l"\((\w+)ull << 32 .*?\(i\d+\)(\d+) \* (\d)\) >> 4 & 0x3fff\) \+ (\w+)u\)'
    found = [[int(number, 0) for number in each] for each in re.findall(form, source)]
    for step, lhs, rhs in zip((0, 1, 3, 6), found[::2], found[1::2], strict=True):
        name = f"{kind}{' transposed' * turned} {step}"
        (descriptor,), (_, start, size, _) = CUTE[f"descriptor {name}"], rhs
        assert lhs[0] << 32 | lhs[3] == rhs[0] << 32 | rhs[3] == descriptor
        assert lhs[1] * size == CUTE[f"start {name}"][0]
        rows, steps = 9 * np.arange(15)[:, None], np.arange(4) * (32 // size - 1) // 3
        places = matrix.swizzle(start * size + described(descriptor, turned, size, rows, steps))
        assert (places.ravel() == CUTE[f"operand {name}"]).all()
