#include "pack.h"

namespace pto {
namespace {

template <class T> void pack_rows(float* to, i64 pitch, const T* from, i64 stride, int rows, int cols) {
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

}  // namespace

// Every view has a stride of one along its rows or its columns, since the chip loads nothing else.
void pack(float* to, i64 pitch, const View& view) {
  with_elements(view, [&](auto* from) {
    if (view.col_stride == 1) pack_rows(to, pitch, from, view.row_stride, view.rows, view.cols);
    else pack_columns(to, pitch, from, view.col_stride, view.rows, view.cols);
  });
}

}  // namespace pto
