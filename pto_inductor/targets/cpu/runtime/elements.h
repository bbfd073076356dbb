// The element types, and how a native vector of each is read from memory.
#pragma once
#include "simd.h"

namespace pto {

struct i4 { u8 bits; };
struct e8m0 { u8 bits; };  // a power of two, with no sign

// A float of at most a byte. Magnitudes above the code `LARGEST` are not finite.
template <int EXPONENT_BITS, int FRACTION_BITS, int BIAS, u32 LARGEST> struct Minifloat {
  static constexpr int exponent_bits = EXPONENT_BITS, fraction_bits = FRACTION_BITS, bias = BIAS;
  static constexpr u32 largest = LARGEST, sign = 1 << (EXPONENT_BITS + FRACTION_BITS);
  u8 bits;
};
using e4m3 = Minifloat<4, 3, 7, 0x7e>;
using e5m2 = Minifloat<5, 2, 15, 0x7b>;
using e2m1 = Minifloat<2, 1, 1, 7>;
using e1m2 = Minifloat<1, 2, 1, 7>;

template <class T> constexpr bool is_minifloat = same<T, e4m3> || same<T, e5m2> || same<T, e2m1> || same<T, e1m2>;
template <class T>
constexpr bool is_float = same<T, float> || same<T, half> || same<T, bfloat> || same<T, e8m0> || is_minifloat<T>;
template <class T> constexpr bool is_signed = same<T, i4> || same<T, i8> || same<T, i16> || same<T, i32>;
template <class T> constexpr int BITS = same<T, i4> || same<T, e2m1> || same<T, e1m2> ? 4 : 8 * sizeof(T);
template <class T> constexpr u32 ALL_BITS = ~0u >> (32 - BITS<T>);

constexpr float power_of_two(int n) { return n ? (n < 0 ? 0.5f : 2.f) * power_of_two(n < 0 ? n + 1 : n - 1) : 1; }

template <class T> INLINE Floats from_minifloat(Words code) {
  Ints size = (Ints)(code & (T::sign - 1));
  Floats normal = (Floats)((size << (23 - T::fraction_bits)) + ((127 - T::bias) << 23));
  Floats subnormal = __builtin_convertvector(size, Floats) * power_of_two(1 - T::bias - T::fraction_bits);
  Words bits = (Words)(size < (1 << T::fraction_bits) ? subnormal : normal);
  if constexpr (same<T, e4m3>) bits |= (Words)(size > i32(T::largest));
  if constexpr (same<T, e5m2>) bits |= (Words)(size > i32(T::largest)) & 0x7f800000;
  return (Floats)(bits | (code & T::sign) << (32 - BITS<T>));
}

INLINE Floats from_e8m0(Words code) {
  code &= 0xff;
  return (Floats)(code << 23 | ((Words)((code == 0) | (code == 0xff)) & 0x400000));
}

// Both 8-bit floats fit an fp16, which most processors can widen.
template <class T> INLINE auto from_packed_bytes(Vector<u8> codes) {
  if constexpr (same<T, e5m2>) {
    return from_packed_half((Vector<u16>)extended<i16, i8>(codes) << 8);
  } else if constexpr (same<T, e4m3>) {
    // The sign lands in the exponent's top bit too. That is cleared, or set where the code is NaN's.
    Vector<u16> bits = (Vector<u16>)extended<i16, i8>(codes) << 7;
    return from_packed_half(bits ^ ((bits + 0x80) & 0x4000)) * 256.f;
  } else if constexpr (same<T, e8m0>) {
    return from_e8m0(extended<u32, u8>(codes));
  } else if constexpr (same<T, i8>) {
    return extended<i32, i8>(codes);
  } else {
    return extended<u32, u8>(codes);
  }
}

template <class T> INLINE Floats load_floats(const T* from) {
  if constexpr (same<T, half>) return from_packed_half(read<Vector<u16>>(from));
  else if constexpr (same<T, bfloat>) return load_bfloats(from);
  else if constexpr (sizeof(T) == 1) return from_packed_bytes<T>(read<Vector<u8>>(from));
  else return read<Floats>(from);
}

// The first `count` elements, then zeros.
template <class T> INLINE Floats load_floats(const T* from, int count) {
  if (count >= LANES) return load_floats(from);
  T padded[LANES] = {};
  if (count > 0) copy_few(padded, from, count * sizeof(T));
  return load_floats(padded);
}

}  // namespace pto
