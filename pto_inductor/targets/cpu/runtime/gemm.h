// Matrix multiplication, with sums in fp32, or in int32 for int8.
#pragma once
#include "block.h"
#include "lookahead.h"
#include "pack.h"

namespace pto {

struct Packs {
  PackCache left, right, rows;  // the last holds those of a `DotRequest`, and knows which weights come back
  FrozenTensors frozen;
  Forecast forecast;
  Successors successors;
  const Block* block;
  Scratch turned_sums, narrow_sums, narrow_jobs, narrow_row, dots;

  // For the block's current statement, which may touch three things.
  enum Touched { COPIED, LEFT, RIGHT };
  void note(Touched touched, const View& view) { forecast.note((block->site * 3 + block->core) * 3 + touched, view); }
};

// `left @ right`, which lands at `row` and `col` of a product.
struct Factors {
  View left, right;
  int row, col;
};

// `target = a @ b`, or `target += a @ b`.
void multiply(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate);

// Whether a product of `rows` by `cols`, of which this is a typical term, is one for `multiply_narrow`.
bool is_narrow(const Factors& term, int rows, int cols);

// The sum of all terms, for a product with few rows or few columns. The larger factors are read once, unpacked.
void multiply_narrow(Packs& packs, const Factors* terms, int count, const Target& target, int rows, int cols,
                     bool accumulate);

// Adds a bias to each of `rows` rows.
void add_row(Packs& packs, const View& bias, const Target& target, int rows);

}  // namespace pto
