"""Facts that the primitives' handlers rely on, from NVIDIA's assembler and release notes."""

import re

import pytest

from rooftile.backends.cuda import tensor_maps, toolkit
from rooftile.backends.cuda.architectures import Architecture
from rooftile.ir import matrix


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
    words = memoryview(tensor_maps.mended(b"\xff" * 128, capability, span)).cast("Q")
    assert [2**64 - 1 - word for word in words] == [0, cleared, *[0] * 14]
