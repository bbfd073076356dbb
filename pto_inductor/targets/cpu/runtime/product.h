// An accumulator as a value: a sum of products that is computed when it is read, straight into its destination.
// Steps along K over adjacent views join into one long product, whatever step the kernel chose.
#pragma once
#include "gemm.h"
#include "matrix.h"

namespace pto {

struct Term {
  Piece left, right;  // `left.row` and `right.col` say where the product lands
  bool overwrites;

  // It has no K: its one row is added to every row.
  static Term bias(const Piece& row, int rows) { return {{{nullptr, 0, 0, rows, 0}}, row, false}; }
  bool is_bias() const { return !left.view.cols; }

  Rect rect() const { return {left.row, right.col, left.view.rows, right.view.cols}; }

  // Given that the right factor of `next` starts where this one's ends.
  bool is_continued_by(const Term& next) const {
    const View &a = left.view, &b = right.view;
    return !next.overwrites && !is_bias() && next.left.view.data == a.at(0, a.cols) && next.left.row == left.row &&
           next.right.col == right.col && next.left.view.rows == a.rows && next.right.view.cols == b.cols &&
           next.left.owner == left.owner && next.right.owner == right.owner && next.left.view.steps_like(a) &&
           next.right.view.steps_like(b);
  }
};

struct Product {
  static constexpr int MAX_TERMS = 2 * Matrix::MAX_PIECES;
  static constexpr int MAX_HELD = 512 << 10;  // bytes of buffers that wait for the product, and should stay in L2
  int count;
  int rows, cols;  // 0 until the first matmul
  Piece settled;   // what earlier terms came to, if it has an owner
  int area_read;
  int held;
  int joined;  // the term that grew last. A step over many pieces goes on to the one after it
  const char* ends[MAX_TERMS];  // of the right factors
  Term terms[MAX_TERMS];

  void clear(Pool& pool) {
    drop_terms(pool);
    pool.release(settled.owner);
    settled.owner = nullptr, rows = cols = 0;
  }

  void add(Pool& pool, Packs& packs, const Term& term) {
    if (area_read) settle(pool, packs);
    const char* end = term.right.view.at(term.right.view.rows, 0);
    // Joining moves a term ahead of later ones, which is safe: only the first term at a place overwrites it.
    for (int left = count, i = joined; left; left--) {
      if (++i >= count) i = 0;
      if (ends[i] != term.right.view.data || !terms[i].is_continued_by(term)) continue;
      terms[i].left.view.cols += term.left.view.cols;
      terms[i].right.view.rows += term.right.view.rows;
      ends[i] = end, joined = i;
      return;
    }
    if (count == MAX_TERMS || held > MAX_HELD) settle(pool, packs);
    hold(term.left.owner, count ? terms[count - 1].left.owner : nullptr);
    hold(term.right.owner, count ? terms[count - 1].right.owner : nullptr);
    ends[count] = end, terms[count] = term, joined = count++;
  }

  void read(Pool& pool, Packs& packs, const Target& target, Rect part) {
    if (area_read + part.rows * part.cols > rows * cols) settle(pool, packs);  // never compute a part twice
    if (count) area_read += part.rows * part.cols;
    if (settled.owner)
      for (int r = 0; r < part.rows; r++)
        copy_bytes((char*)target.at(r, 0), settled.view.at(part.row + r, part.col), part.cols * 4);
    compute(pool, packs, target, part);
  }

  // Computes the terms now, and lets go of their buffers.
  NOINLINE void settle(Pool& pool, Packs& packs) {
    if (!settled.owner) {
      settled = new_piece(pool, {0, 0, rows, cols}, Format::FLOAT);
      __builtin_memset(settled.owner->data, 0, rows * settled.view.row_stride * sizeof(Word));
    }
    Word* sums = (Word*)settled.owner->data;
    compute(pool, packs, {sums, sums, settled.view.row_stride, 0}, settled.rect());
    drop_terms(pool);
  }

 private:
  void hold(Buffer* owner, const Buffer* counted) {
    Pool::retain(owner);
    if (owner && owner != counted) held += 1 << owner->size_class;
  }

  static INLINE void add_floats(float* to, const float* from, int count) {
    int i = 0;
    for (; i + LANES <= count; i += LANES) write(to + i, pto::read<Floats>(to + i) + pto::read<Floats>(from + i));
    for (; i < count; i++) to[i] += from[i];
  }

  // For a product with one row or column, whose large factor is a tile that has not been made. Computes `sums`
  // without it, if it can.
  static bool multiply_deferred(Pool& pool, Packs& packs, const Factors& factors, const Term& term, bool turned,
                                float* sums) {
    Buffer* owner = (turned ? term.left : term.right).owner;
    View many = turned ? factors.left : factors.right.transposed();
    View row = turned ? factors.right.transposed() : factors.left;
    if (!owner || !owner->deferred || many.data != owner->data || many.is_turned()) return false;
    pool.force((turned ? term.right : term.left).owner);
    const int length = round_up(row.cols, LANES);
    const bool is_known = row.constant && packs.rows.find(row, {});
    Word* words = packs.rows.packed(row, {}, 3 * length);
    if (!is_known) words[length] = 0;
    return owner->deferred && pool.multiply(owner, {(const float*)words, sums, many.rows, many.cols, words + length});
  }

  // `target` holds that part of `settled`, if there is one.
  NOINLINE void compute(Pool& pool, Packs& packs, const Target& target, Rect part) const {
    Factors products[MAX_TERMS];
    bool overwrites[MAX_TERMS];
    int found = 0;
    const bool is_thin = held && min(part.rows, part.cols) == 1;
    // The sums of the deferred terms, and behind them room for those of one term.
    const int length = is_thin * max(part.rows, part.cols);
    float *dots = (float*)packs.dots.reserve(2 * length * sizeof(float)), *own = dots + length;
    bool has_dots = false;
    for (const Term* term = terms; term != terms + count; term++)
      if (Rect out = term->rect() & part; !out.empty() && !term->is_bias()) {
        const Piece &left = term->left, &right = term->right;
        const Factors factors{left.view.part(out.row - left.row, 0, out.rows, left.view.cols),
                              right.view.part(0, out.col - right.col, right.view.rows, out.cols), out.row - part.row,
                              out.col - part.col};
        if (is_thin && multiply_deferred(pool, packs, factors, *term, part.cols < part.rows, own)) {
          if (!has_dots) __builtin_memset(dots, 0, length * sizeof(float)), has_dots = true;
          add_floats(dots + factors.row + factors.col, own, out.rows * out.cols);
        } else {
          pool.force(left.owner), pool.force(right.owner);
          overwrites[found] = term->overwrites, products[found++] = factors;
        }
      }
    if (found && is_narrow(*products, part.rows, part.cols))
      multiply_narrow(packs, products, found, target, part.rows, part.cols, settled.owner);
    else
      for (int i = 0; i < found; i++)
        multiply(packs, products[i].left, products[i].right, target.from(products[i].row, products[i].col),
                 !overwrites[i]);
    for (int r = 0; has_dots && r < part.rows; r++) {
      if (!found && !settled.owner) __builtin_memset(target.at(r, 0), 0, part.cols * sizeof(float));
      add_floats((float*)target.at(r, 0), dots + r, part.cols);
    }
    for (const Term* term = terms; term != terms + count; term++)
      if (Rect out = term->rect() & part; term->is_bias() && !out.empty())
        add_row(packs, term->right.within({0, out.col, 1, out.cols}).view,
                target.from(out.row - part.row, out.col - part.col), out.rows);
  }

  void drop_terms(Pool& pool) {
    for (int i = 0; i < count; i++) pool.release(terms[i].left.owner), pool.release(terms[i].right.owner);
    count = area_read = held = 0;
  }
};

}  // namespace pto
