"""Facts that the primitives' handlers rely on, from NVIDIA's assembler and release notes."""

import re

import numpy as np
import pytest

import rooftile as rt
from rooftile.backends.cuda import tensor_maps, toolkit
from rooftile.backends.cuda.architectures import Architecture
from rooftile.ir import matrix
from rooftile.ir.nodes import Buffer
from rooftile.tile import primitives


@pytest.mark.parametrize("units", [256, 288, 384, 416, 640, 1024])
def test_units_start_with_the_registers_that_the_assembler_gives_them(units):
    pytest.importorskip("cuda.bindings.nvrtc")
    source = f"""extern "C" __global__ void __launch_bounds__({units}, 1) shed(int* x) {{
      asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
      *x = 1;
    }}"""
    log = toolkit.build(source, Architecture.named("sm_90a"))[1]
    assert matrix.entry_registers(units) == int(re.search(r"Used (\d+) registers", log)[1]) // 8 * 8


@pytest.mark.parametrize(
    ("capability", "span", "cleared"),
    [(100, 4096, 1 << 21), (120, 131071, 1 << 21), (120, 131072, 0), (90, 4096, 0)],
)
def test_small_maps_on_blackwell_lose_one_bit_of_their_second_word(capability, span, cleared):
    pytest.importorskip("cuda.bindings.driver")
    source = Buffer("x", "global", rt.u8)
    tiling = tensor_maps.MapTiling(source, (1, 0), (128, 8))
    fields = tiling.fields(capability, 0, (2, span - 2048), (2048, 1))
    assert ~fields.kept_bits == cleared


@pytest.mark.parametrize("target", ["sm_90a", "sm_120a"])
def test_a_bulk_copy_is_one_instruction_and_no_call(target):
    pytest.importorskip("cuda.bindings.nvrtc")

    @rt.kernel(checked=False)
    def fetch(x):
        stage, barriers = primitives.swizzled((8, 32), rt.f32), primitives.Barriers(1)
        barriers.init(0, 1)
        rt.sync_cube()
        barriers.arrive(0, expect_bytes=1024)
        primitives.bulk_copy(stage, x, (0, 0), barriers, 0)
        barriers.wait(0, 0)

    assembly = fetch[1, 1].compile(np.zeros((8, 32), "f4"), target=f"cuda:{target}").assembly
    assert "UTMALDG" in assembly and "CALL" not in assembly
