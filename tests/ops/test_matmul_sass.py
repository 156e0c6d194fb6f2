"""The preferred plans on matrix instructions, built to cubins and disassembled."""

import re

import pytest

import rooftile as rt
from rooftile.backends.cuda import toolkit
from rooftile.ops._matmul import tensor_plans, tuned
from rooftile.ops._matmul.kernels import PRODUCT
from rooftile.runtime import registry
from tests.ops.sass import count, loop_around
from tests.tile.primitives.cases import aligned

pytest.importorskip("cuda.bindings.nvrtc")


def build(architecture, dtype, size, turned=False, long=False):
    """The SASS of the likeliest plan for a cube of this size, which must build with no remark."""
    target = registry.target(f"cuda:{architecture}")
    a, b = aligned((size, size), dtype), aligned((size, size), dtype, turned)
    c = aligned((size, size), rt.i32 if dtype is rt.i8 else dtype)
    fit = tensor_plans.fit_of(a, b, target.properties, tf32=True)
    plan = tensor_plans.plans(tuned.problem_of(a, b, target.properties), fit)[0]
    launcher = PRODUCT[False][plan.partitioning(c.shape, size).all_dynamic()]
    run = plan.run if long else None
    code = launcher.compile(a, b, c, None, None, plan, run, False, target=f"cuda:{architecture}")
    log = toolkit.build(code.source, target.architecture)[1]
    assert " 0 bytes spill stores, 0 bytes spill loads" in log
    assert long or " 0 bytes stack frame" in log  # a long sum keeps its totals there
    assert not re.search(r"\(C75\d\d\)|warning", log), log  # such as wgmma being serialised
    return code.assembly, log


def assert_lean(opcodes):
    """A division shows as MUFU.RCP, and a mask as plain loads or many comparisons."""
    assert not [op for op in opcodes if re.match(r"MUFU|I2F|LDG\.|STG|LDL|STL|ATOM", op)]
    assert count(opcodes, "ISETP") <= 8


@pytest.mark.parametrize(
    ("architecture", "dtype", "turned", "instruction"),
    [
        ("sm_80", rt.bf16, False, "HMMA.16816.F32.BF16"),
        ("sm_80", rt.i8, True, "IMMA.16832.S8.S8"),
        ("sm_120", rt.f16, True, "HMMA.16816.F32"),
        ("sm_90a", rt.f32, False, "HMMA.1688.F32.TF32"),  # wgmma cannot turn b
    ],
)
def test_planes_run_mma_on_what_async_copies_bring(architecture, dtype, turned, instruction):
    sass, _ = build(architecture, dtype, 4096, turned)
    loop = loop_around(sass, instruction)
    assert count(loop, instruction) == 128 and count(loop, "BAR.SYNC") == 1
    assert count(loop, "LDGSTS.E.BYPASS.128") in (12, 16) and count(loop, "LDSM") >= 16
    assert_lean(loop)


@pytest.mark.parametrize(
    ("dtype", "size", "turned", "instruction", "store"),
    [
        (rt.bf16, 4096, False, "HGMMA.64x256x16.F32.BF16", "STG.E.128"),
        (rt.f16, 4104, True, "HGMMA.64x256x16.F32", "STG.E.128"),  # every axis overhangs
        (rt.f32, 4096, True, "HGMMA.64x256x8.F32.TF32", "STG.E.64"),
        (rt.i8, 4096, True, "IGMMA.64x256x32.S8.S8", "STG.E.64"),
    ],
)
def test_plane_groups_run_wgmma_on_what_bulk_copies_bring(dtype, size, turned, instruction, store):
    sass, log = build("sm_90a", dtype, size, turned)
    main, loading = loop_around(sass, instruction), loop_around(sass, "UTMALDG")
    assert count(main, instruction) == 4 and count(main, "WARPGROUP.DEPBAR") == 1
    assert not count(main, "BAR") + count(main, "UTMALDG") + count(main, "CALL")
    assert count(loading, "UTMALDG") and not count(loading, instruction) + count(loading, "CALL")
    assert_lean(main)
    assert_lean(loading)
    # The groups trade only the registers that the launch has given them: 8 * 232 + 4 * 40 fit.
    assert sass.count("USETMAXREG") == 2 and "Used 168 registers" in log
    assert store in sass and (size % 128 or sass.count("STG") == sass.count(store))


def test_a_long_sums_totals_stay_out_of_the_main_loop():
    sass, _ = build("sm_80", rt.bf16, 8192, long=True)
    assert_lean(loop_around(sass, "HMMA"))
