// What Tile ops are made of. A whole vector may be read at a tail, since buffers have slack, but never written.
#pragma once
#include "lanes.h"

namespace pto {

template <class T> INLINE Lanes<T> get(const T* from) {
  if constexpr (is_float<T>) return load_floats(from);
  else if constexpr (sizeof(T) == 1) return from_packed_bytes<T>(read<Vector<u8>>(from));
  else return decode<T>(load_widened<T>(from));
}

template <class T> INLINE void put_bits(T* to, Words bits, int count) { put_first(to, narrowed<T>(bits), count); }

template <class T> INLINE void put(T* to, Lanes<T> x, int count) {
  if constexpr (same<T, half>) put_first(to, to_packed_half(x), count);
  else put_bits(to, encode<T>(x), count);
}

// Two 4-bit elements share a byte, the first in its low bits. `col` and `count` are even.
template <class T> INLINE Lanes<T> get_nibbles(const void* row, int col) {
#define HALF_AS_FAR(i) (i / 2)
  Words bytes = load_widened<u8>((const u8*)row + col / 2);
  return decode<T>(SHUFFLE(bytes, bytes, HALF_AS_FAR) >> ((Words)lane_numbers() % 2 * 4));
}

INLINE void put_nibbles(void* row, int col, Words bits, int count) {
  Words bytes = SHUFFLE(bits, bits, EVEN_LANE) | SHUFFLE(bits, bits, ODD_LANE) << 4;
  put_bits((u8*)row + col / 2, bytes, min(count, LANES) / 2);
}

template <class T> INLINE Lanes<T> get_one(const T* from) { return splat(get(from)[0]); }

// A compare leaves one bit for each element, low bit first, from the start of the row.
INLINE Ints get_flags(const void* row, int col) {
  return ((splat(u32(read<u16>((const u8*)row + col / 8) >> col % 8)) >> (Words)lane_numbers()) & 1) != 0;
}

INLINE void put_flags(void* row, int col, Ints flags, int count) {
  Ints weights = flags & (lane_numbers() < count) & (splat(1) << lane_numbers());
  u32 bits = fold_lanes(weights, [](Ints a, Ints b) LAMBDA { return a | b; })[0];
  u8* to = (u8*)row + col / 8;
  to[0] = col % 8 ? to[0] | bits << col % 8 : bits;
  if (LANES > 8 && count > 8) to[1] = bits >> 8;
}

template <class T, class Combine>
INLINE Lanes<T> reduce_row(const T* row, int cols, Lanes<T> identity, Combine combine) {
  Lanes<T> total = identity;
  for (int c = 0; c < cols; c += LANES) total = combine(total, lane_numbers() < cols - c ? get(row + c) : identity);
  return fold_lanes(total, combine);
}

// The chip sums each register pairwise, and the registers one after another, rounding at every step.
inline Floats sum_of_halves(const half* row, int cols) {
  constexpr int PER_REGISTER = 128, PARTS = PER_REGISTER / LANES;
  auto add = [](Floats a, Floats b) LAMBDA { return from_packed_half(to_packed_half(a + b)); };
  Floats total = {}, parts[PARTS];
  for (int start = 0; start < cols; start += PER_REGISTER) {
    for (int i = 0, c = start; i < PARTS; i++, c += LANES) parts[i] = fold_lanes(load_floats(row + c, cols - c), add);
    for (int step = 1; step < PARTS; step *= 2)
      for (int i = 0; i < PARTS; i += 2 * step) parts[i] = add(parts[i], parts[i + step]);
    total = add(total, parts[0]);
  }
  return total;
}

// Rows become columns of 32-byte blocks, `pitch` blocks apart.
INLINE void to_fractals(char* to, int pitch, const char* from, int from_pitch, int rows, int row_bytes) {
  for (int r = 0; r < rows; r++)
    for (int at = 0; at < row_bytes; at += 32)
      __builtin_memcpy(to + at * pitch + r * 32, from + r * from_pitch + at, 32);
}

// What the FIX pipe does to an accumulator on its way out. `Scale` is one of the next two, and stores a vector.
template <bool RELU, class T, class Sum, class Scale>
NOINLINE void finish_product(T* to, i64 pitch, const Sum* from, int rows, int cols, Scale scale) {
  for (int r = 0; r < rows; r++)
    for (int c = 0; c < cols; c += LANES) {
      Lanes<Sum> x = get(from + r * cols + c);
      scale(to + r * pitch + c, RELU ? maximum(x, Lanes<Sum>{}) : x, c, cols - c);
    }
}

struct Unscaled {
  template <class T, class V> INLINE void operator()(T* to, V x, int, int count) const { put(to, x, count); }
};

// A word holds an fp32 factor, of which the chip keeps 19 bits, a 9-bit offset and whether codes are signed.
struct Quantiser {
  static constexpr int OFFSET_BIT = 37, SIGNED_BIT = 46;
  const u64* words;  // one for each column, or null
  u64 shared;

  static Quantiser of(u64 bits, bool is_signed) {
    return {nullptr, bits % (u64(1) << SIGNED_BIT) | u64(is_signed) << SIGNED_BIT};
  }

  template <class T, class V> INLINE void operator()(T* to, V x, int col, int count) const {
    Words low = splat(u32(shared)), high = splat(u32(shared >> 32));
    if (words) {
      Words first = read<Words>(words + col), second = read<Words>(words + col + LANES / 2);
      low = SHUFFLE(first, second, EVEN_LANE), high = SHUFFLE(first, second, ODD_LANE);
    }
    Floats scaled = rounded(__builtin_convertvector(x, Floats) * (Floats)(low & 0xffffe000));
    if constexpr (is_float<T>) {
      put_bits(to, convert<float, T, Round::RINT, false>(scaled), count);
    } else {
      auto clamped = [](Ints x, Ints least, int span) LAMBDA { return minimum(maximum(x, least), least + span); };
      Ints code = clamped(decode<i16>(convert<float, i16, Round::RINT, true>(scaled)), splat(-256), 511);
      code += (Ints)(high << (64 - OFFSET_BIT - 9)) >> (32 - 9);
      put_bits(to, (Words)clamped(code, ((high >> (SIGNED_BIT - 32) & 1) != 0) & -128, 255), count);
    }
  }
};

// `to` is global memory, so nothing past a tail may be read from it.
template <class T> NOINLINE void add_rows(T* to, i64 pitch, const T* from, int from_pitch, int rows, int cols) {
  for (int r = 0; r < rows; r++, to += pitch, from += from_pitch) {
    int c = 0;
    for (; c + LANES <= cols; c += LANES) put(to + c, get(to + c) + get(from + c), LANES);
    if (c == cols) continue;
    T tail[LANES] = {};
    copy_few(tail, to + c, (cols - c) * sizeof(T));
    put(to + c, get(tail) + get(from + c), cols - c);
  }
}

}  // namespace pto
