// The chip's arithmetic on one native vector. Every float type is computed as Floats, and every integer type
// as Ints or Words. `encode` then rounds or wraps the result to the element type.
#pragma once
#include "elements.h"

namespace pto {

// The value of the low bits of each lane.
template <class T> INLINE auto decode(Words bits) {
  constexpr int UNUSED = 32 - BITS<T>;
  if constexpr (same<T, float>) return (Floats)bits;
  else if constexpr (same<T, half>) return from_half(bits);
  else if constexpr (same<T, bfloat>) return from_bfloat(bits);
  else if constexpr (same<T, e8m0>) return from_e8m0(bits);
  else if constexpr (is_minifloat<T>) return from_minifloat<T>(bits);
  else if constexpr (is_signed<T>) return (Ints)(bits << UNUSED) >> UNUSED;
  else return bits & ALL_BITS<T>;
}
template <class T> using Lanes = decltype(decode<T>(Words{}));

template <class T> INLINE Words encode(Lanes<T> x) {
  if constexpr (same<T, half>) return to_half(x);
  else if constexpr (same<T, bfloat>) return to_bfloat(x);
  else return (Words)x & ALL_BITS<T>;
}

// A scalar operand, converted to the element type.
template <class T, class S> INLINE Lanes<T> broadcast(S scalar) {
  if constexpr (is_float<T>) return decode<T>(encode<T>(splat(float(scalar))));
  else return decode<T>(splat(u32(scalar)));
}

template <class T> INLINE Lanes<T> highest() {
  if constexpr (is_float<T>) return splat(INF);
  else return decode<T>(splat(ALL_BITS<T> >> is_signed<T>));
}
template <class T> INLINE Lanes<T> lowest() {
  if constexpr (is_float<T>) return splat(-INF);
  else return ~highest<T>() & (is_signed<T> ? -1 : 0);
}

// Keeps a product from being fused into what uses it: `x * scale - max` must be 0 for the largest `x`.
template <class V> INLINE V rounded(V x) {
#if defined(__x86_64__)
  asm("" : "+v"(x));
#elif defined(__aarch64__)
  asm("" : "+w"(x));
#else
  asm("" : "+m"(x));
#endif
  return x;
}

template <class V> INLINE V maximum(V a, V b) { return a > b ? a : b; }
template <class V> INLINE V minimum(V a, V b) { return a < b ? a : b; }
// These pass NaN on. The test is of `b`, so a running maximum in `a` waits for one instruction only.
#if defined(__AVX512F__)
#define UNLESS_NAN(instruction)                                                                     \
  u16 is_number;                                                                                    \
  asm("vcmpordps %1, %1, %0" : "=Yk"(is_number) : "v"(b));                                          \
  asm(instruction " %1, %0, %0%{%2%}" : "+v"(b) : "v"(a), "Yk"(is_number)); \
  return b
INLINE Floats maximum(Floats a, Floats b) { UNLESS_NAN("vmaxps"); }
INLINE Floats minimum(Floats a, Floats b) { UNLESS_NAN("vminps"); }
#else
INLINE Floats maximum(Floats a, Floats b) { return (Floats)((Ints)max_or_second(b, a) | (b != b)); }
INLINE Floats minimum(Floats a, Floats b) { return (Floats)((Ints)min_or_second(b, a) | (b != b)); }
#endif

template <class V> INLINE V absolute(V x) { return x < 0 ? -x : x; }
INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats with_sign_of(Floats magnitude, Floats x) { return (Floats)((Words)magnitude | ((Words)x & 0x80000000)); }

// Lanes beyond a tail hold anything, so no divisor may trap.
INLINE Floats divide(Floats a, Floats b) { return a / b; }
INLINE Words divide(Words a, Words b) { return b == 0 ? b : a / (b == 0 ? b + 1 : b); }
INLINE Ints divide(Ints a, Ints b) {
  Ints size = (Ints)divide((Words)absolute(a), (Words)absolute(b));
  return (a ^ b) < 0 ? -size : size;
}

template <class V, class N> INLINE V shift_left(V x, N n) {
  return (V)((Words)n < 32 ? (Words)x << ((Words)n & 31) : Words{});
}
template <class V, class N> INLINE V shift_right(V x, N n) { return (Words)n < 32 ? x >> (V)(n & 31) : x >> 31 >> 1; }

constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;

// Within 3 ulp. Below exp(-87) it gives 0, so no subnormal number slows down what follows.
INLINE Floats exponential(Floats x) {
  // Adding this leaves round(x / ln 2) + 126 in the low bits: the exponent field of half the scale.
  constexpr float SHIFT = 0x1.8p23f + 126;
  x = min_or_second(splat(88.8f), max_or_second(splat(-87.5f), x));
  Floats shifted = x * 0x1.715476p0f + SHIFT, n = shifted - SHIFT;
#if defined(__FMA__) || defined(__aarch64__)
  Floats r = x - n * (LN2_HIGH + LN2_LOW);
#else
  Floats r = x - n * LN2_HIGH - n * LN2_LOW;
#endif
  // A minimax fit of 2 exp(r) for |r| <= ln(2) / 2.
  Floats doubled = r * 0x1.0fa80ep-6f + 0x1.573a86p-4f;
  doubled = doubled * r + 0x1.555a6cp-2f;
  doubled = doubled * r + 0x1.fffdc4p-1f;
  doubled = doubled * r + 0x1.fffff6p0f;
  doubled = doubled * r + 2;
  return doubled * (Floats)((Words)shifted << 23);
}

// For a softmax, whose large weights have small arguments. The rounding of x / ln 2 adds |x| ulp of error.
INLINE Floats exponential_of_difference(Floats x) {
#if defined(__AVX512F__)
  Floats power = x * 0x1.715476p0f, f, result;
  u16 is_normal;
  asm("vreduceps $9, %1, %0" : "=v"(f) : "v"(power));  // what is left after rounding down
  asm("vcmpnltps %2, %1, %0" : "=Yk"(is_normal) : "v"(power), "v"(splat(-125.5f)));
  // A minimax fit of 2 ** f for 0 <= f < 1.
  Floats p = f * 0x1.e97502p-10f + 0x1.277852p-7f;
  p = (((p * f + 0x1.c91ce6p-5f) * f + 0x1.ebdb56p-3f) * f + 0x1.62e4bap-1f) * f + 1;
  asm("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(result) : "v"(p), "v"(power), "Yk"(is_normal));
  return result;
#else
  return exponential(x);
#endif
}

INLINE Floats logarithm(Floats x) {
  Ints tiny = x < 0x1p-126f, bits = (Ints)(tiny ? x * 0x1p23f : x);
  Ints power = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa from sqrt(1/2) to sqrt(2)
  Floats f = (Floats)((Words)bits - ((Words)power << 23)) - 1;
  Floats n = __builtin_convertvector(power - (tiny & 23), Floats);
  // ln(1 + f) = 2 atanh(s), and 2 s = f - s f.
  Floats s = f / (f + 2), z = s * s;
  Floats series = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
  Floats finite = n * LN2_HIGH + (f - (s * (f - series) - n * LN2_LOW));
  return x > 0 ? (x < INF ? finite : x) : x == 0 ? splat(-INF) : splat(__builtin_nanf(""));
}

// Conversions.

enum class Round { RINT, ROUND, FLOOR, CEIL, TRUNC, ODD };

// Whether a magnitude that lies `excess` above one number, and `gap` below the next, rounds up.
template <Round MODE, class V> INLINE Ints rounds_up(V excess, V gap, Ints lower_is_odd, Ints negative) {
  if constexpr (MODE == Round::RINT) return (excess + excess > gap) | ((excess + excess == gap) & lower_is_odd);
  else if constexpr (MODE == Round::ROUND) return excess + excess >= gap;
  else if constexpr (MODE == Round::TRUNC) return Ints{};
  else return (excess > 0) & (MODE == Round::FLOOR ? negative : MODE == Round::CEIL ? ~negative : ~lower_is_odd);
}

template <Round MODE> INLINE Floats whole(Floats x) {
  Floats size = absolute(x);
  if constexpr (MODE == Round::RINT) return size < 0x1p23f ? with_sign_of(rounded(size) + 0x1p23f - 0x1p23f, x) : x;
  Ints has_fraction = size < 0x1p23f, lower = __builtin_convertvector(has_fraction ? size : Floats{}, Ints);
  Ints up = rounds_up<MODE>(size - __builtin_convertvector(lower, Floats), splat(1.f), (lower & 1) != 0, x < 0);
  return has_fraction ? with_sign_of(__builtin_convertvector(lower - up, Floats), x) : x;
}

template <Round MODE> INLINE Floats int_to_float(Ints x) {
  if constexpr (MODE == Round::RINT) return __builtin_convertvector(x, Floats);
  Words size = (Words)absolute(x), top = size >> 24;
  Words lost = top == 0 ? top : ((Words)__builtin_convertvector((Ints)top, Floats) >> 23) - 126;
  Words kept = size >> lost, gap = splat(1u) << lost;
  Ints up = rounds_up<MODE>(size & (gap - 1), gap, (kept & 1) != 0, x < 0);
  Floats result = __builtin_convertvector((Ints)kept - up, Floats) * __builtin_convertvector((Ints)gap, Floats);
  return x < 0 ? -result : result;
}

template <class To, Round MODE, bool SATURATE> INLINE Words float_to_narrow(Floats x) {
  constexpr float LARGEST = same<To, half> ? 65504.f : 0x1.fep127f;
  if constexpr (SATURATE) x = x == x ? min_or_second(max_or_second(x, splat(-LARGEST)), splat(LARGEST)) : Floats{};
  if constexpr (MODE == Round::RINT) return encode<To>(x);
  // The lowest bit moves a tie away from zero, and changes no other result.
  if constexpr (MODE == Round::ROUND) return encode<To>(absolute(x) < INF ? (Floats)((Words)x | 1) : x);
  Words nearest = encode<To>(x), lower = nearest + (Words)(absolute(decode<To>(nearest)) > absolute(x));
  Floats excess = absolute(x - decode<To>(lower));
  return lower - (Words)rounds_up<MODE>(excess, excess, (lower & 1) != 0, x < 0);
}

template <class To, Round MODE, bool SATURATE> INLINE Words float_to_minifloat(Floats x) {
  constexpr int FRACTION = To::fraction_bits, LEAST = 128 - To::bias;  // fp32's exponent field of the least normal
  constexpr u32 NAN_CODE = SATURATE || BITS<To> == 4 ? 0 : 0x7f, LIMIT = To::largest + (NAN_CODE != 0);
  Floats size = min_or_second(absolute(x), splat(0x1p20f));
  Ints exponent = maximum((Ints)size >> 23, splat(LEAST));
  Floats units = size * (Floats)((254 + FRACTION - exponent) << 23);  // of the last place
  Ints count = __builtin_convertvector(units, Ints);
  count -= rounds_up<MODE>(units - __builtin_convertvector(count, Floats), splat(1.f), (count & 1) != 0, x < 0);
  Words code = minimum((Words)(((exponent - LEAST) << FRACTION) + count), splat(LIMIT));
  return x == x ? code | ((Words)x >> (32 - BITS<To>) & To::sign) : splat(NAN_CODE);
}

template <Round MODE, bool SATURATE> INLINE Words float_to_e8m0(Floats x) {
  // Half a step separates the two lowest codes, and the highest from what overflows.
  Ints size = (Ints)absolute(x), code = size >> 23, excess = (size & 0x7fffff) - ((code == 0) & 0x400000);
  Ints gap = (code == 0) | (code == 254) ? splat(0x400000) : splat(0x800000);
  code = minimum(code - rounds_up<MODE>(excess, gap, (code & 1) != 0, x < 0), splat(SATURATE ? 254 : 255));
  return (Words)(SATURATE ? code & (x == x) : code);
}

template <class To, Round MODE, bool SATURATE> INLINE Words float_to_integer(Floats x) {
  x = x == x ? whole<MODE>(x) : Floats{};
  if constexpr (SATURATE) {
    Floats low = __builtin_convertvector(lowest<To>(), Floats), high = __builtin_convertvector(highest<To>(), Floats);
    Ints inside = __builtin_convertvector(x < high ? max_or_second(x, low) : low, Ints);
    return (Words)(x < high ? inside : (Ints)highest<To>()) & ALL_BITS<To>;
  }
  // Wraps, as if by way of a saturated 64-bit integer.
  Floats rest = x - whole<Round::RINT>(x * 0x1p-32f) * 0x1p32f;
  Ints wrapped = __builtin_convertvector(absolute(rest) < 0x1p31f ? rest : splat(-0x1p31f), Ints);
  return (Words)(absolute(x) < 0x1p63f ? wrapped : x > 0) & ALL_BITS<To>;
}

// The bits of `x` as a `To`. Saturation clamps overflow, infinity too, and turns NaN into 0.
template <class From, class To, Round MODE, bool SATURATE> INLINE Words convert(Lanes<From> x) {
  if constexpr (!is_float<From> && is_float<To>) {
    constexpr Round EXACT_OR_MODE = sizeof(From) < 4 ? Round::RINT : MODE;
    return convert<float, To, MODE, SATURATE>(int_to_float<EXACT_OR_MODE>((Ints)x));
  } else if constexpr (same<To, float>) {
    return (Words)x;
  } else if constexpr (same<To, e8m0>) {
    return float_to_e8m0<MODE, SATURATE>(x);
  } else if constexpr (is_minifloat<To>) {
    return float_to_minifloat<To, MODE, SATURATE>(x);
  } else if constexpr (is_float<To>) {
    return float_to_narrow<To, MODE, SATURATE>(x);
  } else if constexpr (is_float<From>) {
    return float_to_integer<To, MODE, SATURATE>(x);
  } else {
    if constexpr (SATURATE && is_signed<From>) x = maximum(x, (Ints)lowest<To>());
    if constexpr (SATURATE && sizeof(To) < 4) x = minimum(x, (Lanes<From>)highest<To>());
    return (Words)x & ALL_BITS<To>;
  }
}

}  // namespace pto
