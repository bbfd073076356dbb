// Parts of cube tiles, and the copies that are made of them.
#pragma once
#include "pack.h"
#include "pool.h"
#include "tiles.h"

namespace pto {

constexpr int MX_GROUP = 32;

struct Piece {
  View view;
  int row, col;
  Buffer* owner;  // null for global memory

  INLINE Rect rect() const { return {row, col, view.rows, view.cols}; }
  INLINE Piece transposed() const { return {view.transposed(), col, row, owner}; }
  INLINE Piece within(Rect part) const {
    return {view.part(part.row - row, part.col - col, part.rows, part.cols), part.row, part.col, owner};
  }
  INLINE char* writable(int at_row, int at_col) const { return (char*)view.at(at_row, at_col); }
};

// A dense piece with undefined contents, in rows of whole vectors and whole blocks. The caller releases its owner.
inline Piece new_piece(Pool& pool, Rect where, Format format) {
  constexpr int GRAIN = max(VECTOR_BYTES, 32);
  i64 bytes = where.cols * size_of(format), pitch = round_up(bytes, GRAIN);
  if (bytes >= 1024 && bytes % 1024 < GRAIN) pitch += GRAIN;  // or its rows would share sets of L1
  Buffer* buffer = pool.take(where.rows * pitch);
  return {{buffer->data, pitch / size_of(format), 1, where.rows, where.cols, format}, where.row, where.col, buffer};
}

// Each number of a 4-bit float is one of E4M3 too.
template <class T> void unpack_nibbles(const Piece& to, const View& from) {
  for (int r = 0; r < from.rows; r++)
    for (int c = 0; c < from.cols; c += LANES) {
      u8 padded[LANES];
      const char* bytes = from.at(r, c / 2);
      if (int left = (from.cols - c + 1) / 2; left < LANES) copy_few(padded, bytes, left), bytes = (const char*)padded;
      Words bits = (Words)get_nibbles<T>(bytes, 0), size = bits & 0x7fffffff;
      Words code = (size == 0 ? size : (size >> 20) - ((127 - e4m3::bias) << 3)) | bits >> 31 << 7;
      write(to.writable(r, c), narrowed<u8>(code));
    }
}

// A copy of `piece` that does not change when its source does. It keeps the source's orientation.
NOINLINE inline Piece snapshot(Pool& pool, const Piece& piece) {
  const View& from = piece.view;
  if (from.is_turned()) return snapshot(pool, piece.transposed()).transposed();
  Piece copy = new_piece(pool, piece.rect(), is_four_bits(from.format) ? Format::E4M3 : from.format);
  if (is_four_bits(from.format)) {
    (from.format == Format::E2M1 ? unpack_nibbles<e2m1> : unpack_nibbles<e1m2>)(copy, from);
    return copy;
  }
  const i64 bytes = from.cols * size_of(from.format), padded = round_up(bytes, VECTOR_BYTES);
  const char* end = from.end();
  for (int r = 0; r < from.rows; r++)
    copy_bytes(copy.writable(r, 0), from.at(r, 0), from.at(r, 0) + padded <= end ? padded : bytes);
  return copy;
}

// The same in fp32.
inline Piece widened(Pool& pool, const Piece& piece) {
  if (piece.view.is_turned()) return widened(pool, piece.transposed()).transposed();
  Piece copy = new_piece(pool, piece.rect(), Format::FLOAT);
  pack((Word*)copy.writable(0, 0), copy.view.row_stride, piece.view);
  return copy;
}

// The same, times its MX scales. K runs along the rows of both.
NOINLINE inline Piece scaled(Pool& pool, const Piece& codes, const View& scales) {
  const Piece copy = widened(pool, codes);
  const int rows = copy.view.rows, cols = copy.view.cols;
  auto scale_at = [&](int r, int k) LAMBDA { return u32(u8(scales.at(r, k / (2 * MX_GROUP))[k / MX_GROUP % 2])); };
  for (int r = 0; r < rows; r += copy.view.is_turned() ? LANES : 1)
    for (int k = 0; k < cols; k += MX_GROUP) {
      Words powers = splat(scale_at(r, k));
      if (copy.view.is_turned())
        for (int i = 1; i < min(LANES, rows - r); i++) powers[i] = scale_at(r + i, k);
      const Floats factors = from_e8m0(powers);
      for (int c = k; c < min(k + MX_GROUP, cols); c += copy.view.is_turned() ? 1 : LANES)
        write(copy.writable(r, c), read<Floats>(copy.view.at(r, c)) * factors);
    }
  return copy;
}

// Writes `piece` into the dense `whole`, where it lies.
inline void paste(const Piece& whole, const Piece& piece) {
  const View& from = piece.view;
  const int size = size_of(from.format), run = from.is_turned() ? 1 : from.cols;
  for (int r = 0; r < from.rows; r++)
    for (int c = 0; c < from.cols; c += run)
      __builtin_memcpy(whole.writable(piece.row + r, piece.col + c), from.at(r, c), run * size);
}

}  // namespace pto
