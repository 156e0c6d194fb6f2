"""What sets NVIDIA's C++ apart from that of another vendor's GPUs.

A dialect's prelude defines the names below, and the rest of the emitted code is common to CUDA and
HIP. It includes no header, since parsing one takes longer than compiling most kernels.

| Name | Meaning |
|---|---|
| `PLANE_DIM`, `Lanes` | the units in a plane, and an unsigned type with a bit for each |
| `ballot`, `shuffle_word`, `sync_plane` | plane operations among the lanes of a mask |
| `from_f16`, `to_f16`, `from_bf16`, `to_bf16` | casts between f32 and a narrow float's bits |
| `nanoseconds` | a clock |
| `min_f32`, `max_f32` | NaN if either side is |
| `fast_exp2` | of an f32. A denormal result may become 0 |
| `dot4_ss`, `dot4_us`, `dot4_uu` | the IR's dot products of packed bytes |
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Dialect:
    prelude: str
    by_value: str  # qualifies a struct parameter whose address is taken, so that it is not copied


CUDA = Dialect(
    prelude=r"""
constexpr int PLANE_DIM = 32;
typedef u32 Lanes;
DEVICE Lanes ballot(Lanes lanes, bool x) { return __ballot_sync(lanes, x); }
DEVICE u32 shuffle_word(Lanes lanes, u32 x, int lane) { return __shfl_sync(lanes, x, lane); }
DEVICE void sync_plane(Lanes lanes) { __syncwarp(lanes); }
DEVICE u64 nanoseconds() { u64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); return t; }
DEVICE f32 fast_exp2(f32 x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
DEVICE f32 from_f16(u16 x) { f32 y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
DEVICE u16 to_f16(f32 x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
DEVICE f32 from_bf16(u16 x) { return __uint_as_float((u32)x << 16); }
#define DOT4(name, types) DEVICE i32 name(i32 a, i32 b, i32 c) { \
  asm("dp4a." types " %0, %1, %2, %0;" : "+r"(c) : "r"(a), "r"(b)); return c; }
DOT4(dot4_ss, "s32.s32") DOT4(dot4_us, "u32.s32") DOT4(dot4_uu, "u32.u32")
#if __CUDA_ARCH__ >= 800
DEVICE u16 to_bf16(f32 x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
DEVICE f32 min_f32(f32 a, f32 b) { asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
DEVICE f32 max_f32(f32 a, f32 b) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b)); return a; }
#else
DEVICE u16 to_bf16(f32 x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
DEVICE f32 min_f32(f32 a, f32 b) { return a != a || b != b ? a + b : fminf(a, b); }
DEVICE f32 max_f32(f32 a, f32 b) { return a != a || b != b ? a + b : fmaxf(a, b); }
#endif
""",
    by_value="const __grid_constant__",
)
