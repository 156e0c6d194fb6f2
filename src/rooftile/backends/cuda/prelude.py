"""The C++ that kernels call, in any dialect. A kernel's source has only the parts that it uses."""

TYPES = r"""typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;
#define DEVICE static __device__ __forceinline__
"""

BASICS = r"""
template <class T> DEVICE T read_bytes(const void* from) {
  T x;
  memcpy(&x, from, sizeof x);
  return x;
}
template <class T> DEVICE void write_bytes(void* to, T x) { memcpy(to, &x, sizeof x); }
template <class To, class From> DEVICE To bit_cast(From x) { return read_bytes<To>(&x); }
DEVICE f64 min_f64(f64 a, f64 b) { return a != a || b != b ? a + b : fmin(a, b); }
DEVICE f64 max_f64(f64 a, f64 b) { return a != a || b != b ? a + b : fmax(a, b); }
"""

# A whole plane takes a logarithmic number of steps. Any other set of lanes is walked in order.
PLANES = r"""
template <class T> DEVICE T shuffle(Lanes lanes, T x, int lane) {
  u64 bits = 0;
  memcpy(&bits, &x, sizeof x);
  const u64 high = sizeof x > 4 ? shuffle_word(lanes, (u32)(bits >> 32), lane) : 0;
  bits = high << 32 | shuffle_word(lanes, (u32)bits, lane);
  return read_bytes<T>(&bits);
}
DEVICE int first_lane(Lanes lanes) { return __ffsll((i64)lanes) - 1; }
template <class T, class F> DEVICE T plane_reduce(Lanes lanes, T x, F combine) {
  if (lanes == (Lanes)-1) {
    const int lane = threadIdx.x % PLANE_DIM;
#pragma unroll
    for (int distance = PLANE_DIM / 2; distance; distance /= 2)
      x = combine(x, shuffle(lanes, x, lane ^ distance));
    return x;
  }
  T total = shuffle(lanes, x, first_lane(lanes));
  for (Lanes rest = lanes & (lanes - 1); rest; rest &= rest - 1)
    total = combine(total, shuffle(lanes, x, first_lane(rest)));
  return total;
}
template <class T, class F> DEVICE T plane_scan(Lanes lanes, T x, bool inclusive, F add) {
  const int lane = threadIdx.x % PLANE_DIM;
  if (lanes == (Lanes)-1) {
#pragma unroll
    for (int distance = 1; distance < PLANE_DIM; distance *= 2) {
      const T below = shuffle(lanes, x, (lane - distance) & (PLANE_DIM - 1));
      if (lane >= distance) x = add(below, x);
    }
    if (inclusive) return x;
    const T below = shuffle(lanes, x, (lane - 1) & (PLANE_DIM - 1));
    return lane ? below : (T)0;
  }
  T total = 0;
  for (Lanes rest = lanes; rest; rest &= rest - 1) {
    const T other = shuffle(lanes, x, first_lane(rest));
    if (first_lane(rest) < lane + inclusive) total = rest == lanes ? other : add(total, other);
  }
  return total;
}
"""

# Hardware compares and swaps whole words, so a narrower element is swapped inside its word.
ATOMICS = r"""
template <class Word, class T, class F> DEVICE T atomic_update(T* element, F update) {
  const u32 within = (u64)element % sizeof(Word);
  Word* const word = (Word*)((char*)element - within);
  const Word field = (Word)-1 >> 8 * (sizeof(Word) - sizeof(T)) << 8 * within;
  for (Word seen = *(volatile Word*)word;;) {
    Word bits = seen >> 8 * within;
    const T old = read_bytes<T>(&bits);
    write_bytes<T>(&bits, update(old));
    const Word wanted = (seen & ~field) | (bits << 8 * within & field);
    if (wanted == seen) return old;
    const Word found = atomicCAS(word, seen, wanted);
    if (found == seen) return old;
    seen = found;
  }
}
// The instruction flushes denormals, which can only matter beside a tiny addend.
DEVICE f32 atomic_add_f32(f32* element, f32 x) {
  if (fabsf(x) >= 0x1p-100f) return atomicAdd(element, x);
  return atomic_update<u32>(element, [=](f32 old) { return old + x; });
}
"""
