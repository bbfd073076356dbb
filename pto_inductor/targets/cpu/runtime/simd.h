// Native vectors, and all that differs between instruction sets.
//
// No system header is included: immintrin.h alone takes longer to parse than a kernel takes to build.
// Inline assembly stands in for intrinsics, because g++ and clang++ spell their builtins differently.
#pragma once

#define INLINE inline __attribute__((always_inline))
#define LAMBDA __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define NO_UNROLL _Pragma("GCC unroll 1")

#if defined(__AVX512F__)
#define VECTOR_BYTES 64
#define EACH_LANE(f) \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), f(15)
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#else
#define VECTOR_BYTES 16
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#if defined(__clang__)
#define SHUFFLE(a, b, f) __builtin_shufflevector(a, b, EACH_LANE(f))
#else
#define SHUFFLE(a, b, f) __builtin_shuffle(a, b, Ints{EACH_LANE(f)})
#endif

namespace pto {

using i8 = __INT8_TYPE__;
using i16 = __INT16_TYPE__;
using i32 = __INT32_TYPE__;
using i64 = __INT64_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using u32 = __UINT32_TYPE__;
using u64 = __UINT64_TYPE__;
struct half { u16 bits; };
struct bfloat { u16 bits; };

constexpr int LANES = VECTOR_BYTES / 4;
constexpr int CACHE_LINE = 64;
#if defined(BF16_DOT_PRODUCTS)
constexpr bool HAS_DOT_PRODUCTS = true;
#else
constexpr bool HAS_DOT_PRODUCTS = false;
#endif
constexpr float INF = __builtin_inff();

template <class T, int N> struct VectorOf { typedef T type __attribute__((vector_size(N * sizeof(T)))); };
template <class T, int N = LANES> using Vector = typename VectorOf<T, N>::type;
using Floats = Vector<float>;
using Ints = Vector<i32>;  // also a mask, with all or none of each lane's bits set
using Words = Vector<u32>;

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;

template <class T> constexpr INLINE T min(T a, T b) { return b < a ? b : a; }
template <class T> constexpr INLINE T max(T a, T b) { return a < b ? b : a; }
template <class T> INLINE T clamp(T x, T low, T high) { return min(max(x, low), high); }
template <class T> INLINE T round_up(T x, int unit) { return (x + unit - 1) / unit * unit; }

template <class T> INLINE T read(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}
template <class T> INLINE void write(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }
template <class To, class From> INLINE To bit_cast(From value) { return read<To>(&value); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Ints splat(i32 x) { return x + Ints{}; }
INLINE Words splat(u32 x) { return x + Words{}; }

#define LANE_NUMBER(i) i
#define EVEN_LANE(i) (2 * i)
#define ODD_LANE(i) (2 * i + 1)
INLINE Ints lane_numbers() { return Ints{EACH_LANE(LANE_NUMBER)}; }

// Lanes of 8 or 16 bits in memory, zero-extended to 32.
template <class T> INLINE Words load_widened(const void* from) {
  if constexpr (sizeof(T) == 4) return read<Words>(from);
#if defined(__AVX2__)
  struct Bytes { char bytes[LANES * sizeof(T)]; };
  Words wide;
  if constexpr (sizeof(T) == 2) asm("vpmovzxwd %1, %0" : "=v"(wide) : "m"(*(const Bytes*)from));
  else asm("vpmovzxbd %1, %0" : "=v"(wide) : "m"(*(const Bytes*)from));
  return wide;
#else
  if constexpr (sizeof(T) == 2) return __builtin_convertvector(read<Vector<u16>>(from), Words);
  else return __builtin_convertvector(read<Vector<u8>>(from), Words);
#endif
}

// Each byte, taken for a `From`, as a `To`.
template <class To, class From, class Bytes> INLINE Vector<To, sizeof(Bytes)> extended(Bytes bytes) {
#if defined(__AVX2__)
  Vector<To, sizeof(Bytes)> wide;
  if constexpr (sizeof(To) == 2 && same<From, i8>) asm("vpmovsxbw %1, %0" : "=v"(wide) : "vm"(bytes));
  else if constexpr (sizeof(To) == 2) asm("vpmovzxbw %1, %0" : "=v"(wide) : "vm"(bytes));
  else if constexpr (same<From, i8>) asm("vpmovsxbd %1, %0" : "=v"(wide) : "vm"(bytes));
  else asm("vpmovzxbd %1, %0" : "=v"(wide) : "vm"(bytes));
  return wide;
#else
  return __builtin_convertvector((Vector<From, sizeof(Bytes)>)bytes, Vector<To, sizeof(Bytes)>);
#endif
}

// The low byte of each half of each lane.
INLINE Vector<u16> narrowed_halves(Words x) {
  return (Vector<u16>)__builtin_convertvector((Vector<u16, 2 * LANES>)x, Vector<u8, 2 * LANES>);
}

// The low `sizeof(T)` bytes of each lane.
template <class T> INLINE auto narrowed(Words x) {
  if constexpr (sizeof(T) == 4) return x;
  else if constexpr (sizeof(T) == 2) return __builtin_convertvector(x, Vector<u16>);
  else return __builtin_convertvector(__builtin_convertvector(x, Vector<u16>), Vector<u8>);  // or g++ goes lane by lane
}

// 16-bit floats sit in the low half of a 32-bit lane. Narrowing rounds to nearest, ties to even.

INLINE Floats from_bfloat(Words x) { return (Floats)(x << 16); }
INLINE Floats load_bfloats(const void* from) {
#if VECTOR_BYTES == 32
  // One shuffle, where widening and shifting would take two turns of the same ports.
  constexpr Words PLACES = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                            0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  Floats wide;
  asm("vbroadcasti128 %1, %0" : "=x"(wide) : "m"(*(const char(*)[16])from));
  asm("vpshufb %1, %0, %0" : "+x"(wide) : "xm"(PLACES));
  return wide;
#else
  return from_bfloat(load_widened<u16>(from));
#endif
}
INLINE Words to_bfloat(Floats x) {
  Words bits = (Words)x, rounded = bits + 0x7fff + ((bits >> 16) & 1);
  return (x == x ? rounded : splat(0x7fc00000u)) >> 16;
}

#if defined(__AVX2__)
INLINE Floats from_packed_half(Vector<u16> x) {
  Floats wide;
  asm("vcvtph2ps %1, %0" : "=v"(wide) : "v"(x));
  return wide;
}
INLINE Vector<u16> to_packed_half(Floats x) {
  Vector<u16> narrow;
  asm("vcvtps2ph $0, %1, %0" : "=v"(narrow) : "v"(x));
  return narrow;
}
#elif defined(__aarch64__)
INLINE Floats from_packed_half(Vector<u16> x) {
  Floats wide;
  asm("fcvtl %0.4s, %1.4h" : "=w"(wide) : "w"(x));
  return wide;
}
INLINE Vector<u16> to_packed_half(Floats x) {
  Vector<u16> narrow;
  asm("fcvtn %0.4h, %1.4s" : "=w"(narrow) : "w"(x));
  return narrow;
}
#else
INLINE Floats from_packed_half(Vector<u16> packed) {
  Words x = __builtin_convertvector(packed, Words), magnitude = (x & 0x7fff) << 13;
  Words rebiased = (Words)((Floats)magnitude * 0x1p112f);  // exact for subnormals too
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : rebiased) | (x & 0x8000) << 16);
}
INLINE Vector<u16> to_packed_half(Floats x) {
  Words magnitude = (Words)x & 0x7fffffff;
  Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;  // the addition does the rounding
  Words normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
  Words special = magnitude > 0x7f800000 ? splat(0x7e00u) : splat(0x7c00u);
  Words bits = magnitude >= 0x47800000 ? special : magnitude < 0x38800000 ? subnormal : normal;
  return narrowed<u16>(bits | (((Words)x >> 16) & 0x8000));
}
#endif
INLINE Floats from_half(Words x) { return from_packed_half(narrowed<u16>(x)); }
INLINE Words to_half(Floats x) { return __builtin_convertvector(to_packed_half(x), Words); }

// Copies fewer bytes than a vector holds, touching no others.
INLINE void copy_few(void* to, const void* from, int bytes) {
#if defined(__AVX512F__)
  Words scratch;
  asm volatile("vmovdqu8 (%2), %0%{%3%}%{z%}\n\tvmovdqu8 %0, (%1)%{%3%}"
               : "=&v"(scratch)
               : "r"(to), "r"(from), "Yk"((u64(1) << bytes) - 1)
               : "memory");
#else
  __builtin_memcpy(to, from, bytes);
#endif
}

template <class V> INLINE void put_first(void* to, V vector, int count) {
  if (count >= LANES) write(to, vector);
  else copy_few(to, &vector, count * (sizeof vector / LANES));
}

INLINE void copy_bytes(char* to, const char* from, i64 bytes) {
  i64 at = 0;
  for (; at + VECTOR_BYTES <= bytes; at += VECTOR_BYTES) write(to + at, read<Words>(from + at));
  if (at < bytes) copy_few(to + at, from + at, bytes - at);
}

// These two give `b` if either is NaN.
INLINE Floats max_or_second(Floats a, Floats b) {
#if defined(__AVX2__)
  Floats larger;
  asm("vmaxps %2, %1, %0" : "=v"(larger) : "v"(a), "v"(b));
  return larger;
#else
  return a > b ? a : b;
#endif
}
INLINE Floats min_or_second(Floats a, Floats b) {
#if defined(__AVX2__)
  Floats smaller;
  asm("vminps %2, %1, %0" : "=v"(smaller) : "v"(a), "v"(b));
  return smaller;
#else
  return a < b ? a : b;
#endif
}

INLINE Floats square_root(Floats x) {
#if defined(__AVX2__)
  asm("vsqrtps %0, %0" : "+v"(x));
#else
  for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
#endif
  return x;
}

template <int D> INLINE void swap_blocks(Floats (&rows)[LANES]) {
#define UPPER_ROW(i) (i & D ? LANES + i - D : i)
#define LOWER_ROW(i) (i & D ? LANES + i : i + D)
  UNROLL for (int r = 0; r < LANES; r++) {
    if (r & D) continue;
    Floats upper = rows[r], lower = rows[r | D];
    rows[r] = SHUFFLE(upper, lower, UPPER_ROW);
    rows[r | D] = SHUFFLE(upper, lower, LOWER_ROW);
  }
  if constexpr (D > 1) swap_blocks<D / 2>(rows);
}
INLINE void transpose(Floats (&rows)[LANES]) { swap_blocks<LANES / 2>(rows); }

// Combines all lanes pairwise, and leaves the result in each.
template <int D = 1, class V, class Combine> INLINE V fold_lanes(V x, Combine combine) {
#define PARTNER(i) (i ^ D)
  x = combine(x, (V)SHUFFLE(x, x, PARTNER));
  if constexpr (2 * D < LANES) return fold_lanes<2 * D>(x, combine);
  else return x;
}

// Lane `i` of the result is the sum of all lanes of the `i`th argument.
template <class V> INLINE V sum_each(V a, V b, V c, V d) {
#define FIRST_TWO(i) (i / 4 * 4 + i % 4 / 2 + i % 2 * LANES)
#define LAST_TWO(i) (FIRST_TWO(i) + 2)
  constexpr int D = 2;
  V ab = SHUFFLE(a, b, FIRST_TWO) + SHUFFLE(a, b, LAST_TWO), cd = SHUFFLE(c, d, FIRST_TWO) + SHUFFLE(c, d, LAST_TWO);
  V quads = SHUFFLE(ab, cd, UPPER_ROW) + SHUFFLE(ab, cd, LOWER_ROW);
  if constexpr (LANES == 4) return quads;
  else return fold_lanes<4>(quads, [](V x, V y) LAMBDA { return x + y; });
}

INLINE void prefetch_l1(const void* base, i64 bytes = 0) { __builtin_prefetch((void*)((u64)base + bytes), 0, 3); }
INLINE void prefetch_l2(const void* base, i64 bytes = 0) { __builtin_prefetch((void*)((u64)base + bytes), 0, 2); }

// For a few streams from memory, `STREAM_LEAD` bytes ahead in each. Measured on Ice Lake and on Zen 3.
#if defined(__AVX512F__)
constexpr int STREAM_LEAD = 2048;
INLINE void prefetch_stream(const void* base, i64 bytes) { prefetch_l1(base, bytes); }
#else
constexpr int STREAM_LEAD = 768;
INLINE void prefetch_stream(const void* base, i64 bytes) { prefetch_l2(base, bytes); }
#endif

// While one lives, subnormal results become zero. On x86 each would cost a hundred cycles.
struct FlushSubnormals {
#if defined(__x86_64__)
  u32 saved = __builtin_ia32_stmxcsr();
  FlushSubnormals() { __builtin_ia32_ldmxcsr(saved | 0x8000); }
  ~FlushSubnormals() { __builtin_ia32_ldmxcsr(saved); }
#else
  ~FlushSubnormals() {}
#endif
};

}  // namespace pto
