// CUDA's built-ins for the host. It follows the emitted typedefs, in place of NVIDIA's dialect.
#include "units.h"
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define memcpy __builtin_memcpy
#define UNARY(name) extern "C" f64 name(f64); extern "C" f32 name##f(f32);
UNARY(sqrt) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(fabs) UNARY(exp) UNARY(exp2)
UNARY(log) UNARY(log2) UNARY(tanh) UNARY(erf) UNARY(sin) UNARY(cos)
extern "C" f64 fma(f64, f64, f64), copysign(f64, f64), fmin(f64, f64), fmax(f64, f64);
extern "C" f32 fmaf(f32, f32, f32), copysignf(f32, f32);
DEVICE f64 rsqrt(f64 x) { return 1 / sqrt(x); }
DEVICE f32 rsqrtf(f32 x) { return 1 / sqrtf(x); }

struct __align__(8) uint2 { u32 x, y; };
struct __align__(16) uint4 { u32 x, y, z, w; };
DEVICE uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
DEVICE uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
DEVICE int __popc(u32 x) { return __builtin_popcount(x); }
DEVICE int __popcll(u64 x) { return __builtin_popcountll(x); }
DEVICE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
DEVICE int __clzll(i64 x) { return x ? __builtin_clzll(x) : 64; }
DEVICE f32 __fmul_rn(f32 a, f32 b) { return a * b; }
DEVICE f64 __dmul_rn(f64 a, f64 b) { return a * b; }
DEVICE int __ffsll(i64 x) { return __builtin_ffsll(x); }
DEVICE i64 __mul64hi(i64 a, i64 b) { return (__int128)a * b >> 64; }
DEVICE u64 __umul64hi(u64 a, u64 b) { return (unsigned __int128)a * b >> 64; }
DEVICE void __syncthreads() { meet_cube(); }
DEVICE int __syncthreads_or(int x) { return meet_team(0, 0, x); }
DEVICE u32 __cvta_generic_to_shared(char* p) { return p - cube_memory; }

#define ATOMIC(name, result) \
  template <class T> DEVICE T name(T* p, T x) { let_others_run(); const T old = *p; *p = result; return old; }
ATOMIC(atomicAdd, old + x) ATOMIC(atomicExch, x) ATOMIC(atomicMin, x < old ? x : old)
ATOMIC(atomicMax, x < old ? old : x) ATOMIC(atomicAnd, old & x) ATOMIC(atomicOr, old | x)
ATOMIC(atomicXor, old ^ x)
DEVICE f32 flushed(f32 x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
DEVICE f32 atomicAdd(f32* p, f32 x) { const f32 old = *p; *p = flushed(flushed(old) + flushed(x)); return old; }
template <class T> DEVICE T atomicCAS(T* p, T expected, T x) {
  let_others_run();
  const T old = *p;
  if (old == expected) *p = x;
  return old;
}

constexpr int PLANE_DIM = 32;
typedef u32 Lanes;
DEVICE Lanes ballot(Lanes lanes, bool x) {
  const u32* words = meet_lanes(lanes, x);
  Lanes votes = 0;
  for (int i = 0; i < 32; ++i) votes |= words[i] << i;
  return votes;
}
DEVICE u32 shuffle_word(Lanes lanes, u32 x, int lane) { return meet_lanes(lanes, x)[lane & 31]; }
DEVICE void sync_plane(Lanes lanes) { meet_lanes(lanes, 0); }
DEVICE f32 fast_exp2(f32 x) { return flushed(exp2f(x)); }
DEVICE f32 from_f16(u16 x) { return __builtin_bit_cast(_Float16, x); }
DEVICE u16 to_f16(f32 x) { return __builtin_bit_cast(u16, (_Float16)x); }
DEVICE f32 from_bf16(u16 x) { return __builtin_bit_cast(f32, (u32)x << 16); }
DEVICE u16 to_bf16(f32 x) {
  const u32 bits = __builtin_bit_cast(u32, x), rest = bits & 0xffff;
  return x != x ? 0x7fff : (bits >> 16) + (rest > 0x8000 || (rest == 0x8000 && bits >> 16 & 1));
}
DEVICE f32 min_f32(f32 a, f32 b) { return a < b || a != a ? a : b; }
DEVICE f32 max_f32(f32 a, f32 b) { return a > b || a != a ? a : b; }
#define DOT4(name, A, B) DEVICE i32 name(i32 a, i32 b, i32 c) { \
  u32 sum = c; for (int at = 0; at < 32; at += 8) sum += (A)(a >> at) * (B)(b >> at); return sum; }
DOT4(dot4_ss, i8, i8) DOT4(dot4_us, u8, i8) DOT4(dot4_uu, u8, u8)
