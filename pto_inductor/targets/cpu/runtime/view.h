// Strided matrices somewhere in memory.
#pragma once
#include "elements.h"

namespace pto {

// The low four bits are the size of an element.
enum class Format : u8 {
  FLOAT = 0x04,
  HALF = 0x02,
  BFLOAT = 0x12,
  INT8 = 0x01,
  E4M3 = 0x11,
  E5M2 = 0x21,
  INT32 = 0x14,        // a bias
  MX_SCALES = 0x22,    // two that are neighbours along K
  QUANTISERS = 0x08,   // the words of a scale tile
  E2M1 = 0x31,         // strides of these two count bytes. They become E4M3 as they enter L1
  E1M2 = 0x41,
};

INLINE int size_of(Format format) { return u8(format) & 15; }
INLINE bool is_four_bits(Format format) { return format == Format::E2M1 || format == Format::E1M2; }

// One of the two strides is 1, since the chip loads nothing else.
struct View {
  const char* data;
  i64 row_stride, col_stride;  // in elements
  int rows, cols;
  Format format;
  bool constant;  // nothing changes these bytes until the launch ends

  INLINE const char* at(i64 row, i64 col) const {
    return data + (row * row_stride + col * col_stride) * size_of(format);
  }
  INLINE View part(int row, int col, int part_rows, int part_cols) const {
    return {at(row, col), row_stride, col_stride, part_rows, part_cols, format, constant};
  }
  INLINE View transposed() const { return {data, col_stride, row_stride, cols, rows, format, constant}; }
  INLINE bool is_turned() const { return col_stride != 1; }
  // The same elements, in rows that run along memory.
  INLINE View lines() const { return is_turned() ? transposed() : *this; }
  // Of such rows. A whole vector may be read at any element, if it ends by here.
  INLINE const char* end() const { return at(row_stride < 0 ? 0 : rows - 1, cols); }
  bool is(const View& other) const {
    return data == other.data && steps_like(other) && rows == other.rows && cols == other.cols;
  }
  bool steps_like(const View& other) const {
    return row_stride == other.row_stride && col_stride == other.col_stride && format == other.format;
  }
};

// A sum, in fp32 or int32, or what a micro-kernel reads of a factor.
using Word = u32;

// Where a product goes. Rows from `split` on go to `lower`, so that two vector cores can share one pass.
struct Target {
  Word *upper, *lower;
  i64 pitch;
  int split;

  Word* at(int row, int col) const {
    return (row < split ? upper + row * pitch : lower + (row - split) * pitch) + col;
  }
  Target from(int row, int col) const {
    return {at(row, col), row < split ? lower + col : at(row, col), pitch, max(split - row, 0)};
  }
};

// Calls `action` with a null pointer to the type of a factor's elements, which are floats.
template <class Action> INLINE void with_float_type(Format format, Action action) {
  if (format == Format::FLOAT) action((const float*)nullptr);
  else if (format == Format::HALF) action((const half*)nullptr);
  else if (format == Format::BFLOAT) action((const bfloat*)nullptr);
  else if (format == Format::E4M3) action((const e4m3*)nullptr);
  else action((const e5m2*)nullptr);
}

}  // namespace pto
