// Strided matrices somewhere in memory.
#pragma once
#include "elements.h"

namespace pto {

// PAIRS is bf16 that stays so when it is packed: each word holds a column's elements from two rows.
enum class Format : u8 { FLOAT, HALF, BFLOAT, PAIRS };

INLINE int size_of(Format format) { return format == Format::FLOAT ? 4 : 2; }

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
  INLINE View in_pairs() const { return {data, row_stride, col_stride, rows, cols, Format::PAIRS, constant}; }
  INLINE int packed_rows() const { return format == Format::PAIRS ? (rows + 1) / 2 : rows; }
  bool steps_like(const View& other) const {
    return row_stride == other.row_stride && col_stride == other.col_stride && format == other.format;
  }
};

// Where a product goes. Rows from `split` on go to `lower`, so that two vector cores can share one pass.
struct Target {
  float *upper, *lower;
  i64 pitch;
  int split;

  float* at(int row, int col) const {
    return (row < split ? upper + row * pitch : lower + (row - split) * pitch) + col;
  }
  Target from(int row, int col) const {
    return {at(row, col), row < split ? lower + col : at(row, col), pitch, max(split - row, 0)};
  }
};

// Calls `action` with the view's data as a pointer to its element type.
template <class Action> INLINE void with_elements(const View& view, Action action) {
  if (view.format == Format::FLOAT) action((const float*)view.data);
  else if (view.format == Format::HALF) action((const half*)view.data);
  else action((const bfloat*)view.data);
}

}  // namespace pto
