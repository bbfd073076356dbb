// An accumulator as a value: a sum of products that is computed when it is read, straight into its destination.
// Steps along K over adjacent views join into one long product, whatever step the kernel chose.
#pragma once
#include "gemm.h"
#include "matrix.h"

namespace pto {

struct Term {
  Piece left, right;  // `left.row` and `right.col` say where the product lands
  bool overwrites;

  Rect rect() const { return {left.row, right.col, left.view.rows, right.view.cols}; }

  bool is_continued_by(const Term& next) const {
    const View &a = left.view, &b = right.view;
    return !next.overwrites && next.left.row == left.row && next.right.col == right.col &&
           next.left.view.rows == a.rows && next.right.view.cols == b.cols && next.left.owner == left.owner &&
           next.right.owner == right.owner && next.left.view.steps_like(a) && next.right.view.steps_like(b) &&
           next.left.view.data == a.at(0, a.cols) && next.right.view.data == b.at(b.rows, 0);
  }
};

struct Product {
  static constexpr int MAX_TERMS = 16;
  int count;
  int rows, cols;  // 0 until the first matmul
  Piece settled;   // what earlier terms came to, if it has an owner
  int area_read;
  Term terms[MAX_TERMS];

  void clear(Pool& pool) {
    drop_terms(pool);
    pool.release(settled.owner);
    settled.owner = nullptr, rows = cols = 0;
  }

  void add(Pool& pool, Packs& packs, const Term& term) {
    if (area_read) settle(pool, packs);
    // Joining moves a term ahead of later ones, which is safe: only the first term at a place overwrites it.
    for (int i = count - 1; i >= 0; i--)
      if (terms[i].is_continued_by(term)) {
        terms[i].left.view.cols += term.left.view.cols;
        terms[i].right.view.rows += term.right.view.rows;
        return;
      }
    if (count == MAX_TERMS) settle(pool, packs);
    Pool::retain(term.left.owner), Pool::retain(term.right.owner);
    terms[count++] = term;
  }

  void read(Pool& pool, Packs& packs, const Target& target, Rect part) {
    if (area_read + part.rows * part.cols > rows * cols) settle(pool, packs);  // never compute a part twice
    if (count) area_read += part.rows * part.cols;
    if (settled.owner)
      for (int r = 0; r < part.rows; r++)
        copy_bytes((char*)target.at(r, 0), settled.view.at(part.row + r, part.col), part.cols * 4);
    compute(packs, target, part);
  }

 private:
  NOINLINE void compute(Packs& packs, const Target& target, Rect part) const {
    for (int i = 0; i < count; i++) {
      const auto& [left, right, overwrites] = terms[i];
      Rect out = terms[i].rect() & part;
      if (out.empty()) continue;
      multiply(packs, left.view.part(out.row - left.row, 0, out.rows, left.view.cols),
               right.view.part(0, out.col - right.col, right.view.rows, out.cols),
               target.from(out.row - part.row, out.col - part.col), !overwrites);
    }
  }

  NOINLINE void settle(Pool& pool, Packs& packs) {
    if (!settled.owner) settled = new_piece(pool, {0, 0, rows, cols});
    compute(packs, {floats_of(settled), floats_of(settled), settled.view.row_stride, 0}, settled.rect());
    drop_terms(pool);
  }

  void drop_terms(Pool& pool) {
    for (int i = 0; i < count; i++) pool.release(terms[i].left.owner), pool.release(terms[i].right.owner);
    count = area_read = 0;
  }
};

}  // namespace pto
