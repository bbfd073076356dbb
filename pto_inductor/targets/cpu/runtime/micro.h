// The micro-kernels of each instruction set. All else in a matmul is written once, for this interface:
//
//   Sum             a vector of sums
//   STEPS           how many steps along K one word of a factor holds
//   is_native       whether a format's elements, lying along K, are such words already
//   along           a vector of words from adjacent elements along K
//   across          the same from `STEPS` rows, which run across K
//   add_products    adds to each sum the dot product of two words
//   ROWS, VECTORS   the block of sums that a wide product keeps in registers
//   FEW             the rows of such a block in a narrow product, whose other side is always four
#pragma once
#include "view.h"

namespace pto {

template <int BLOCK_ROWS, int BLOCK_VECTORS, int NARROW_ROWS> struct RegisterBlock {
  static constexpr int ROWS = BLOCK_ROWS, VECTORS = BLOCK_VECTORS, FEW = NARROW_ROWS, PANEL = VECTORS * LANES;
  static constexpr int PANEL_LINES = max(VECTORS * VECTOR_BYTES / CACHE_LINE, 1);  // for one step along K
};

#if defined(__AVX512F__) || defined(__aarch64__)  // 32 registers
using FloatBlock = RegisterBlock<6, 4, 4>;
using IntegerBlock = RegisterBlock<6, 4, 4>;
#elif defined(__AVX2__)  // 16, of which integers need one for a product
using FloatBlock = RegisterBlock<6, 2, 3>;
using IntegerBlock = RegisterBlock<6, 2, 2>;
#else
using FloatBlock = RegisterBlock<6, 2, 2>;
using IntegerBlock = RegisterBlock<4, 2, 2>;
#endif

// The instructions are volatile assembly, since g++ left to itself moves sums from register to register.

// Any float type, widened to fp32.
struct Singles : FloatBlock {
  using Sum = Floats;
  static constexpr int STEPS = 1;
  static bool is_native(Format format) { return format == Format::FLOAT; }

  template <class T> static INLINE Words along(const T* from) { return (Words)load_floats(from); }
  template <class T> static INLINE Words across(const T* from, i64) { return along(from); }
  static INLINE void add_products(Sum& sum, Words x, Words y) {
#if defined(__FMA__)
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#else
    sum += (Floats)x * (Floats)y;
#endif
  }
};

// A wide product uses it only if `HAS_DOT_PRODUCTS`.
struct BfloatPairs : FloatBlock {
  using Sum = Floats;
  static constexpr int STEPS = 2;
  static bool is_native(Format) { return true; }

  static INLINE Words along(const bfloat* from) { return read<Words>(from); }
  static INLINE Words across(const bfloat* from, i64 stride) {
    return load_widened<u16>(from) | (Words)load_floats(from + stride);
  }
  static INLINE void add_products(Sum& sum, Words x, Words y) {
#if defined(__AVX512F__) && BF16_DOT_PRODUCTS
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#elif defined(__aarch64__) && BF16_DOT_PRODUCTS
    asm(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(x), "w"(y));
#else  // what they mean. With BF16_DOT_PRODUCTS=0, any processor can test the rest
    sum += from_bfloat(x) * from_bfloat(y);
    sum += (Floats)(x & 0xffff0000) * (Floats)(y & 0xffff0000);
#endif
  }
};

#if defined(__aarch64__) && INT_DOT_PRODUCTS

// int8, four to a word.
struct Integers : IntegerBlock {
  using Sum = Ints;
  static constexpr int STEPS = 4;
  static bool is_native(Format) { return true; }

  static INLINE Words along(const i8* from) { return read<Words>(from); }
  static INLINE Words across(const i8* from, i64 stride) {
    Words quads = {};
    UNROLL for (int step = 0; step < STEPS; step++) quads |= load_widened<u8>(from + step * stride) << 8 * step;
    return quads;
  }
  static INLINE void add_products(Sum& sum, Words x, Words y) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(x), "w"(y));
  }
};

#else

// int8, widened to pairs of int16. x86's products of bytes take one factor unsigned, and some saturate.
struct Integers : IntegerBlock {
  using Sum = Ints;
  static constexpr int STEPS = 2;
  static bool is_native(Format) { return false; }

  static INLINE Words along(const i8* from) { return (Words)extended<i16, i8>(read<Vector<u8, 2 * LANES>>(from)); }
  static INLINE Words across(const i8* from, i64 stride) {
    Ints low = extended<i32, i8>(read<Vector<u8>>(from));
    return ((Words)low & 0xffff) | (Words)extended<i32, i8>(read<Vector<u8>>(from + stride)) << 16;
  }
  static INLINE void add_products(Sum& sum, Words x, Words y) {
#if defined(__AVX512F__) && INT_DOT_PRODUCTS
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#elif defined(__AVX2__)
    Ints products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(x), "v"(y));
#else
    sum += ((Ints)(x << 16) >> 16) * ((Ints)(y << 16) >> 16) + ((Ints)x >> 16) * ((Ints)y >> 16);
#endif
  }
};

#endif

// Hides where a value came from, or g++ would compute with it in ways that cost more instructions.
template <class T> INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

}  // namespace pto
