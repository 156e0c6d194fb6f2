"""Kernels that are right, and the same with one planted bug, which the simulator must name."""

import numpy as np
import pytest

import rooftile as rt
from rooftile.tile import primitives as hw
from tests.tile.primitives.cases import H100, having, small_ints


@rt.kernel
def copy_rows(x, out, bug: rt.Const):
    """Two batches of copies, each row of which is read by a unit of the other plane."""
    ring, i = hw.swizzled((2, 8, 32), rt.f32), rt.unit_pos()
    row, column = i // 8, i % 8 * 4
    for slot in range(2):
        start = column + (bug == "misaligned")
        hw.async_copy(ring[slot], (row, column), x, (8 * slot + row, start), count=30 - column)
        if bug != "no commit":
            hw.async_commit()
    for slot in rt.unroll(range(2)):
        if bug == "barrier first":
            rt.sync_cube()
        hw.async_wait(1 if bug == "too many pending" else 1 - slot)
        if bug not in ("no barrier", "barrier first"):
            rt.sync_cube()
        for j in range(4):
            out[8 * slot + 7 - row, column + j] = ring[slot][7 - row, column + j]
        if bug == "overwritten" and slot == 0:
            ring[1][row, column] = 0


def run_copy_rows(device, bug=None):
    x, out = small_ints((16, 32), "f4"), rt.zeros((16, 32), rt.f32, device)
    copy_rows[1, 64](rt.asarray(x, device=device), out, bug)
    return x, out.numpy()


@pytest.mark.parametrize("device", having("cp.async"))
def test_async_copies_arrive_with_zeros_past_their_count(device):
    x, out = run_copy_rows(device)
    assert (out[:, :30] == x[:, :30]).all() and not out[:, 30:].any()


@pytest.mark.parametrize(
    ("bug", "report"),
    [
        ("no commit", r"(?s)missing wait: .* reads .*ring\[slot\]\[7.*hw.async_copy.*async_commit"),
        ("too many pending", "missing wait: unit 0 of cube 0 reads element"),
        ("overwritten", "missing wait: unit 0 of cube 0 writes element"),
        ("no barrier", r"(?s)race in shared memory.*hw.async_copy"),
        ("barrier first", "race in shared memory"),
        ("misaligned", "misaligned address: x is read or written 1 elements past a multiple of 16"),
    ],
)
def test_a_bug_in_async_copies_is_reported(bug, report):
    with pytest.raises(rt.KernelError, match=report):
        run_copy_rows(H100, bug)


def test_a_misaligned_copy_is_reported_without_checks_too():
    @rt.kernel(checked=False)
    def fetch(x):
        hw.async_copy(hw.swizzled((8, 32), rt.f32), (0, 0), x, 1)

    with pytest.raises(rt.KernelError, match="unit 0 of cube 0 needs a multiple of 16 bytes in x"):
        fetch[1, 1](rt.zeros(8, rt.f32, H100))


@rt.kernel
def gram(x, out, bug: rt.Const):
    """A loader and a plane group pass one stage back and forth: out = x @ x[:8].T."""
    stage, barriers = hw.swizzled((64, 64), rt.f16), hw.Barriers(2)
    full, empty, steps = 0, 1, rt.cdiv(x.shape[1], 64)
    if rt.unit_pos() == 0:
        barriers.init(full, 1)
        barriers.init(empty, 96 if bug == "arrivals" else 128)
    if bug != "unseen init":
        rt.sync_cube()
    if rt.unit_pos() == 128:
        for step in range(steps):
            if bug != "no empty wait":
                barriers.wait(empty, step - 1)
            barriers.arrive(full, {"few bytes": 0, "many bytes": 8208}.get(bug, 8192))
            hw.bulk_copy(stage, x, (0, 64 * step), barriers, full)
    elif rt.unit_pos() < (96 if bug == "three planes" else 128):
        sums = rt.local(4, rt.f32)
        sums.store(0, rt.vector(0.0, 4))
        for step in range(steps):
            barriers.wait(full, 0 if bug == "stale phase" else step)
            if bug != "no group fence":
                hw.group_fence()
            for k in rt.unroll(range(0, 64, 16)):
                hw.group_mma("f16", sums, stage, (0, k), stage, (0, k))
            hw.group_commit()
            if bug == "early release":
                barriers.arrive(empty)
            if bug == "early read":
                out[0, 0] = sums[0]
            hw.group_wait(1 if bug == "still reading" else 0)
            if bug != "early release":
                barriers.arrive(empty)
        row, column = rt.plane_pos() * 16 + rt.lane() // 4, rt.lane() % 4 * 2
        for i in rt.unroll(range(4)):
            out[row + i // 2 * 8, column + i % 2] = sums[i]


def run_gram(device, bug=None):
    x, out = small_ints((61, 152), "f2"), rt.zeros((64, 8), rt.f32, device)
    gram[1, 160](rt.asarray(x, device=device), out, bug)
    return x.astype("f8"), out.numpy()


@pytest.mark.parametrize("device", having("wgmma.f16"))
def test_bulk_copies_feed_a_plane_group_with_zeros_past_the_edge(device):
    x, out = run_gram(device)
    assert (out[:61] == x @ x[:8].T).all() and not out[61:].any()


@pytest.mark.parametrize(
    ("bug", "report"),
    [
        ("unseen init", "race in shared memory, on element .* of the barriers"),
        ("no empty wait", "arrives at a barrier that has had all 1 arrivals"),
        ("few bytes", r"(?s)missing wait: .* reads .*`bulk_copy` may still"),
        ("many bytes", r"(?s)deadlock.*phase 0 of a barrier, which lacks 0 arrivals and 16 bytes"),
        ("stale phase", r"missing wait|race in shared memory|deadlock"),
        ("arrivals", "race in shared memory"),
        ("three planes", "divergent `group_fence` in cube 0: it is reached by units 0-95"),
        ("no group fence", r"(?s)missing fence: .* of sums.*Call group_fence"),
        ("early read", r"(?s)missing wait: .* reads element \[0\] of sums.*group_wait"),
        ("early release", r"(?s)race in shared memory.*hw.group_mma.*hw.bulk_copy"),
        ("still reading", r"(?s)missing wait: unit 128 .* writes .*`group_mma` may still"),
    ],
)
def test_a_bug_in_a_pipeline_is_reported(bug, report):
    with pytest.raises(rt.KernelError, match=report):
        run_gram(H100, bug)


@rt.kernel
def ones(out, fenced: rt.Const):
    stage, sums = hw.swizzled((64, 64), rt.f16), rt.local(4, rt.f32)
    sums.store(0, rt.vector(0.0, 4))
    if fenced == "before":
        hw.fence_shared()
    for column in range(8):
        stage[rt.unit_pos() // 2, rt.unit_pos() % 2 * 8 + column] = 1
    if fenced == "after" or (fenced == "in one plane" and rt.plane_pos() == 0):
        hw.fence_shared()
    rt.sync_cube()
    hw.group_fence()
    hw.group_mma("f16", sums, stage, (0, 0), stage, (0, 0))
    hw.group_commit()
    hw.group_wait()
    out[rt.unit_pos()] = sums[3]


def test_plain_stores_need_their_own_units_fence_before_a_plane_group_reads_them():
    out = rt.zeros(128, rt.f32, H100)
    ones[1, 128](out, "after")
    assert (out.numpy() == 16).all()
    for fenced in ("before", "in one plane", "never"):
        with pytest.raises(rt.KernelError, match=r"(?s)missing fence: .*fence_shared"):
            ones[1, 128](out, fenced)


@rt.kernel
def refill(x, out, fenced: rt.Const):
    stage, full = hw.swizzled((8, 32), rt.f32), hw.Barriers(1)
    if rt.unit_pos() == 0:
        full.init(0, 1)
    for step in range(2):
        rt.sync_cube()
        if rt.unit_pos() == 0:
            if fenced == "by the copier":
                hw.fence_shared()
            full.arrive(0, 1024)
            hw.bulk_copy(stage, x, (8 * step, 0), full, 0)
        full.wait(0, step)
        if fenced == "too early":
            hw.fence_shared()
        out[step, rt.lane()] = stage[0, rt.lane()]
        if fenced == "by the readers":
            hw.fence_shared()


def test_plain_reads_need_a_fence_before_a_bulk_copy_overwrites_them():
    x = small_ints((16, 32), "f4")
    for fenced in ("by the readers", "by the copier"):
        out = rt.zeros((2, 32), rt.f32, H100)
        refill[1, 32](rt.asarray(x, device=H100), out, fenced)
        assert (out.numpy() == x[::8]).all()
    for fenced in ("too early", "never"):
        with pytest.raises(rt.KernelError, match=r"missing fence: .* may still be reading"):
            refill[1, 32](rt.asarray(x, device=H100), out, fenced)


@rt.kernel
def trade(out, kept: rt.Const, wanted: rt.Const):
    if rt.plane_pos() < 8:
        hw.set_registers(wanted)
    else:
        hw.set_registers(kept)
    out[rt.unit_pos()] = 1


def test_registers_come_only_from_what_other_groups_give_up():
    out = rt.zeros(384, rt.i32, H100)
    trade[1, 384](out, 40, 232)
    assert out.numpy().all()
    with pytest.raises(rt.KernelError, match=r"(?s)deadlock.*waiting for 240 registers each"):
        trade[1, 384](out, 40, 240)


def test_a_part_of_a_plane_cannot_run_mma():
    @rt.kernel
    def half(out):
        if rt.lane() < 16:
            word = rt.u32(0)
            out[rt.lane()] = hw.mma("i8", [word] * 4, [word] * 2, [rt.i32(0)] * 4)[0]

    with pytest.raises(rt.KernelError, match=r"divergent `mma` in cube 0: .* units 0-15"):
        half[1, 32](rt.zeros(32, rt.i32, H100))


def test_a_misaligned_array_is_not_copied_in_bulk():
    x = rt.asarray(np.zeros((64, 68), "f2"), device=H100)
    with pytest.raises(rt.LaunchError, match=r"x cannot be copied in bulk: .* multiples of 16"):
        gram[1, 160](x, rt.zeros((64, 8), rt.f32, H100), None)


@pytest.mark.parametrize(
    ("kernel", "units", "target", "lacks"),
    [
        (copy_rows, 64, "sim", "simulated GPU has no cp.async, which cuda:sm_80 .* use plain"),
        (copy_rows, 64, "cuda:sm_75", "sm_75 has no cp.async"),
        (gram, 160, "cpu", "has no mbarrier, .* use rt.sync_cube"),
        (gram, 160, "cuda:sm_80", "sm_80 has no tma, which cuda:sm_90 and later"),
        (gram, 160, "cuda:sm_120", "sm_120 has no wgmma, which cuda:sm_90a .* use planes"),
    ],
)
def test_a_device_that_lacks_a_primitive_names_it_and_the_remedy(kernel, units, target, lacks):
    x = np.zeros((64, 64), "f2" if kernel is gram else "f4")
    with pytest.raises(rt.CompileError, match=lacks):
        kernel[1, units].compile(x, np.zeros((64, 64), "f4"), None, target=target)


@pytest.mark.parametrize("kernel", [copy_rows, gram])
def test_the_checked_kernels_build_to_cubins(kernel):
    pytest.importorskip("cuda.bindings.nvrtc")
    x, out = np.zeros((64, 64), "f2" if kernel is gram else "f4"), np.zeros((64, 64), "f4")
    code = kernel[1, 160 if kernel is gram else 64].compile(x, out, None, target="cuda:sm_90a")
    assert ("HGMMA.64x8x16.F32" if kernel is gram else "LDGSTS") in code.assembly
