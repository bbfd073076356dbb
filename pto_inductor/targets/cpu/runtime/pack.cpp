#include "pack.h"

namespace pto {
namespace {

template <class T> void pack_rows(float* to, i64 pitch, const T* from, i64 stride, int rows, int cols) {
  if (stride == cols && pitch == cols) {
    const T* end = from + rows * pitch;
    _Pragma("GCC unroll 4") for (; from != end; from += LANES, to += LANES) write(to, load_floats(from));
    return;
  }
  constexpr int ROWS_AHEAD = 8;  // short rows far apart defeat the processor's own prefetcher
  for (int r = 0; r < rows; r++, to += pitch, from += stride) {
    int c = 0;
    for (; c + LANES <= cols; c += LANES) {
      prefetch_l1(from + c, ROWS_AHEAD * stride * sizeof(T));
      write(to + c, load_floats(from + c));
    }
    if (c < cols) write(to + c, load_floats(from + c, cols - c));
  }
}

// Transposes one square, of which `rows` by `cols` is wanted.
template <class T> INLINE void pack_square(float* to, i64 pitch, const T* from, i64 stride, int rows, int cols) {
  Floats square[LANES];
  if (rows >= LANES && cols >= LANES) {
    UNROLL for (int c = 0; c < LANES; c++) square[c] = load_floats(from + c * stride);
    transpose(square);
    UNROLL for (int r = 0; r < LANES; r++) write(to + r * pitch, square[r]);
    return;
  }
  NO_UNROLL for (int c = 0; c < LANES; c++) square[c] = c < cols ? load_floats(from + c * stride, rows) : Floats{};
  for (int r = 0; r < min(rows, LANES); r++)
    NO_UNROLL for (int c = 0; c < LANES; c++) to[r * pitch + c] = square[c][r];
}

template <class T> void pack_columns(float* to, i64 pitch, const T* from, i64 stride, int rows, int cols) {
  for (int c = 0; c < cols; c += LANES)
    for (int r = 0; r < rows; r += LANES)
      pack_square(to + r * pitch + c, pitch, from + c * stride + r, stride, rows - r, cols - c);
}

// The first `count` elements as words, then zeros.
INLINE Floats load_pairs(const bfloat* from, int count) {
  if (count >= 2 * LANES) return read<Floats>(from);
  Floats padded = {};
  copy_few(&padded, from, count * sizeof(bfloat));
  return padded;
}

// Interleaves each two rows. An odd last one is paired with zeros.
void pack_row_pairs(float* to, i64 pitch, const bfloat* from, i64 stride, int rows, int cols) {
  for (int r = 0; r < rows; r += 2, to += pitch, from += 2 * stride)
    for (int c = 0; c < cols; c += LANES) {
      Words high = r + 1 < rows ? (Words)load_floats(from + stride + c, cols - c) : Words{};
      write(to + c, (Words)load_floats(from + c, cols - c) >> 16 | high);
    }
}

// Along a column the pairs are adjacent already, so this transposes words.
void pack_column_pairs(float* to, i64 pitch, const bfloat* from, i64 stride, int rows, int cols) {
  for (int c = 0; c < cols; c += LANES)
    for (int r = 0; r < rows; r += 2 * LANES) {
      Floats square[LANES], turned[LANES];
      UNROLL for (int i = 0; i < LANES; i++) {
        const bfloat* column = from + min(c + i, cols - 1) * stride + r;
        square[i] = c + i < cols ? load_pairs(column, rows - r) : Floats{};
      }
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) turned[i] = square[i];
      for (int i = 0; i < min(LANES, (rows - r + 1) / 2); i++) write(to + (r / 2 + i) * pitch + c, turned[i]);
    }
}

template <class T> void transpose_as(T* to, int to_pitch, const T* from, int from_pitch, int rows, int cols) {
  for (int r = 0; r < rows; r += LANES)
    for (int c = 0; c < cols; c += LANES) {
      Floats square[LANES], turned[LANES];
      UNROLL for (int i = 0; i < LANES; i++) square[i] =
          (Floats)load_widened<T>(from + min(r + i, rows - 1) * from_pitch + c);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) turned[i] = square[i];
      for (int i = 0; i < min(LANES, cols - c); i++)
        put_first(to + (c + i) * to_pitch + r, narrowed<T>((Words)turned[i]), rows - r);
    }
}

}  // namespace

void transpose_tile(char* to, int to_pitch, const char* from, int from_pitch, int rows, int cols, int size) {
  if (size == 4) transpose_as((u32*)to, to_pitch, (const u32*)from, from_pitch, rows, cols);
  else if (size == 2) transpose_as((u16*)to, to_pitch, (const u16*)from, from_pitch, rows, cols);
  else transpose_as((u8*)to, to_pitch, (const u8*)from, from_pitch, rows, cols);
}

// Every view has a stride of one along its rows or its columns, since the chip loads nothing else.
void pack(float* to, i64 pitch, const View& view) {
  if constexpr (HAS_DOT_PRODUCTS)
    if (auto* from = (const bfloat*)view.data; view.format == Format::PAIRS)
      return view.col_stride == 1 ? pack_row_pairs(to, pitch, from, view.row_stride, view.rows, view.cols)
                                  : pack_column_pairs(to, pitch, from, view.col_stride, view.rows, view.cols);
  with_elements(view, [&](auto* from) {
    if (view.col_stride == 1) pack_rows(to, pitch, from, view.row_stride, view.rows, view.cols);
    else pack_columns(to, pitch, from, view.col_stride, view.rows, view.cols);
  });
}

}  // namespace pto
