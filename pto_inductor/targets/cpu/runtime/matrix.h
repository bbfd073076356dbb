// A cube tile as a value: a few views that do not overlap. Moving one from buffer to buffer copies no element.
#pragma once
#include "pieces.h"

namespace pto {

struct Matrix {
  static constexpr int MAX_PIECES = 64;  // a tile of keys may come from as many pages
  int count;
  int pitch;
  bool foreign;                      // what no piece covers was written as a tile of another shape or type
  int bottom;                        // no piece reaches below this row
  int replaced;                      // the piece that was put last. A tile is mostly filled as it was before
  Piece pieces[4 * MAX_PIECES + 1];  // putting one more can cut each in four

  const Piece* begin() const { return pieces; }
  const Piece* end() const { return pieces + count; }

  void clear(Pool& pool) {
    for (const Piece& piece : *this) pool.release(piece.owner);
    count = bottom = 0;
  }

  bool covers(Rect part) const {
    int area = 0;
    for (const Piece& piece : *this)
      if (Rect shared = piece.rect() & part; !shared.empty()) area += shared.rows * shared.cols;
    return area == part.rows * part.cols;
  }

  void erase(Pool& pool, const Storage& storage, Rect hole) {
    if (count > MAX_PIECES) flatten(pool, storage);
    for (int i = hole.row < bottom ? count - 1 : -1; i >= 0; i--) {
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
    for (int left = piece.row < bottom ? count : 0; left; left--) {
      if (++replaced >= count) replaced = 0;
      if (Piece& old = pieces[replaced]; old.rect() == piece.rect()) {
        Pool::retain(piece.owner), pool.release(old.owner);
        old = piece;
        return;
      }
    }
    erase(pool, storage, piece.rect());
    append(piece);
  }

  // Makes it one piece, with zeros where nothing was written.
  NOINLINE void flatten(Pool& pool, const Storage& storage) {
    const bool turned = count && pieces->view.is_turned();
    const Rect all{0, 0, storage.rows, storage.cols};
    Piece whole = new_piece(pool, turned ? all.transposed() : all, storage.format);
    __builtin_memset(whole.owner->data, 0, whole.view.at(whole.view.rows, 0) - whole.view.data);
    for (const Piece& piece : *this) {
      pool.force(piece.owner);
      bool is_alike = piece.view.format == storage.format;  // only a bias can be narrower than its tile
      Piece alike = is_alike ? piece : widened(pool, piece);
      paste(whole, turned ? alike.transposed() : alike);
      if (!is_alike) pool.release(alike.owner);
    }
    clear(pool);
    append(turned ? whole.transposed() : whole);
    pool.release(whole.owner);
  }

  // Where no other piece lies.
  void append(const Piece& piece) {
    Pool::retain(piece.owner);
    bottom = max(bottom, piece.rect().bottom());
    replaced = count, pieces[count++] = piece;
  }
};

}  // namespace pto
