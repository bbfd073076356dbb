// A cube tile as a value: a few views that do not overlap. Moving one from buffer to buffer copies no element.
#pragma once
#include "pack.h"
#include "pool.h"

namespace pto {

struct Piece {
  View view;
  int row, col;
  Buffer* owner;  // null for global memory

  INLINE Rect rect() const { return {row, col, view.rows, view.cols}; }
  INLINE Piece transposed() const { return {view.transposed(), col, row, owner}; }
  INLINE Piece within(Rect part) const {
    return {view.part(part.row - row, part.col - col, part.rows, part.cols), part.row, part.col, owner};
  }
};

// A dense fp32 piece with undefined contents. The caller releases its owner.
inline Piece new_piece(Pool& pool, Rect where) {
  i64 pitch = round_up(where.cols, LANES) + (where.cols % 256 < LANES && where.cols >= 256 ? LANES : 0);
  Buffer* buffer = pool.take(where.rows * pitch * 4);
  return {{buffer->data, pitch, 1, where.rows, where.cols, Format::FLOAT}, where.row, where.col, buffer};
}

inline float* floats_of(const Piece& piece) { return (float*)piece.owner->data; }

// A copy of `piece` that does not change when its source does. It keeps the source's orientation.
inline Piece snapshot(Pool& pool, const Piece& piece) {
  if (piece.view.col_stride != 1) return snapshot(pool, piece.transposed()).transposed();
  Piece copy = new_piece(pool, piece.rect());
  pack(floats_of(copy), copy.view.row_stride, piece.view);
  return copy;
}

struct Matrix {
  static constexpr int MAX_PIECES = 8;
  int count;
  int pitch;
  bool foreign;                      // what no piece covers was written as a tile of another shape or type
  Piece pieces[4 * MAX_PIECES + 1];  // putting one more can cut each in four

  const Piece* begin() const { return pieces; }
  const Piece* end() const { return pieces + count; }

  void clear(Pool& pool) {
    for (const Piece& piece : *this) pool.release(piece.owner);
    count = 0;
  }

  bool covers(Rect part) const {
    int area = 0;
    for (const Piece& piece : *this)
      if (Rect shared = piece.rect() & part; !shared.empty()) area += shared.rows * shared.cols;
    return area == part.rows * part.cols;
  }

  void erase(Pool& pool, const Storage& storage, Rect hole) {
    if (count > MAX_PIECES) flatten(pool, storage);
    for (int i = count - 1; i >= 0; i--) {
      Piece piece = pieces[i];
      Rect all = piece.rect(), cut = all & hole;
      if (cut.empty()) continue;
      pieces[i] = pieces[--count];
      if (cut.rows == all.rows && cut.cols == all.cols) {
        pool.release(piece.owner);
        continue;
      }
      const Rect around[] = {{all.row, all.col, cut.row - all.row, all.cols},
                             {cut.bottom(), all.col, all.bottom() - cut.bottom(), all.cols},
                             {cut.row, all.col, cut.rows, cut.col - all.col},
                             {cut.row, cut.right(), cut.rows, all.right() - cut.right()}};
      for (Rect rest : around)
        if (!rest.empty()) append(piece.within(rest));
      pool.release(piece.owner);
    }
  }

  void put(Pool& pool, const Storage& storage, const Piece& piece) {
    erase(pool, storage, piece.rect());
    append(piece);
  }

  // Makes it one piece, with zeros where nothing was written.
  NOINLINE void flatten(Pool& pool, const Storage& storage) {
    Piece whole = new_piece(pool, {0, 0, storage.rows, storage.cols});
    __builtin_memset(floats_of(whole), 0, storage.rows * whole.view.row_stride * 4);
    for (const Piece& piece : *this) {
      Piece dense = new_piece(pool, piece.rect());
      pack(floats_of(dense), dense.view.row_stride, piece.view);
      for (int r = 0; r < piece.view.rows; r++)
        __builtin_memcpy((char*)whole.view.at(piece.row + r, piece.col), dense.view.at(r, 0), piece.view.cols * 4);
      pool.release(dense.owner);
    }
    clear(pool);
    pieces[count++] = whole;
  }

  // Where no other piece lies.
  void append(const Piece& piece) {
    Pool::retain(piece.owner);
    pieces[count++] = piece;
  }
};

}  // namespace pto
