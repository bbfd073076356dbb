// The right operand is cut into panels a few vectors wide. The left operand is read by broadcasts, mostly where
// it lies. This file chooses what is packed and in which order, and strips.h does the arithmetic.
#include "gemm.h"

#include "strips.h"

namespace pto {
namespace {

constexpr int MAX_DEPTH = 1024;  // keeps a panel in L2, and long sums accurate
constexpr int DEEP_FROM = 288;   // from this K on, operands are taken to come from beyond L2
constexpr int LINE_FLOATS = CACHE_LINE / 4;
constexpr int NARROW = 4;        // with this few rows or columns, a product is bound by memory

void multiply_panel(Pass& pass, const float* a, int rows, int cols, float* c, i64 pitch) {
  if (cols % LANES == 0) return multiply_vectors(pass, a, rows, cols / LANES, c, pitch);
  // A last, partial vector must not touch what lies beside the target.
  constexpr int BAND = 4 * STRIP;
  alignas(CACHE_LINE) float band[BAND][PANEL];
  for (int row = 0; row < rows; row += BAND) {
    int taken = min(BAND, rows - row), padded = round_up(cols, LANES);
    if (pass.accumulate) pack(band[0], PANEL, {(char*)(c + row * pitch), pitch, 1, taken, cols, Format::FLOAT});
    multiply_panel(pass, a + row * pass.a_row, taken, padded, band[0], PANEL);
    for (int r = 0; r < taken; r++) copy_bytes((char*)(c + (row + r) * pitch), (char*)band[r], cols * 4);
  }
}

// Rows a large power of two apart would share a few sets of L1.
INLINE i64 spread_pitch(int cols) { return round_up(cols, LANES) + (round_up(cols, LANES) % 128 ? 0 : LINE_FLOATS); }

// The left operand as words that each hold two steps along K.
View broadcastable_pairs(PackCache& cache, const View& view) {
  int depth = (view.cols + 1) / 2;
  if (view.col_stride == 1 && (view.cols | view.row_stride | (u64)view.data / 2) % 2 == 0)
    return {view.data, view.row_stride / 2, 1, view.rows, depth, Format::FLOAT};
  i64 pitch = spread_pitch(view.rows);
  return {(const char*)cache.packed(view.transposed().in_pairs(), pitch), 1, pitch, view.rows, depth, Format::FLOAT};
}

// The left operand as fp32, in place unless its rows or columns lie so far apart that they crowd the caches.
View broadcastable(PackCache& cache, const View& view, int uses) {
  bool turned = view.col_stride != 1;
  View rows = turned ? view.transposed() : view;
  bool scattered = rows.row_stride > 2 * rows.cols && (turned || rows.cols < DEEP_FROM);
  if (view.format == Format::FLOAT && !(scattered && view.constant && uses >= PANEL)) return view;
  i64 pitch = spread_pitch(rows.cols);
  View dense{(const char*)cache.packed(rows, pitch), pitch, 1, rows.rows, rows.cols, Format::FLOAT};
  return turned ? dense.transposed() : dense;
}

// Whether a panel is better read where it lies than packed.
bool is_ready(const View& panel, int rows) {
  if (panel.format != Format::FLOAT || panel.col_stride != 1 || panel.cols % LANES) return false;
  bool is_dense = panel.row_stride == panel.cols || panel.row_stride == REGISTER_ROW;
  return rows <= 2 * STRIP || (is_dense && (u64)panel.data % VECTOR_BYTES == 0);
}

NOINLINE void multiply_panels(Packs& packs, const View& left, const View& right, const Target& target,
                              bool accumulate) {
  bool pairs = HAS_DOT_PRODUCTS && left.format == Format::BFLOAT && right.format == Format::BFLOAT;
  View a = pairs ? broadcastable_pairs(packs.left, left) : broadcastable(packs.left, left, right.cols);
  View b = pairs ? right.in_pairs() : right;
  int upper_rows = min(target.split, a.rows);
  for (int col = 0; col < b.cols; col += PANEL) {
    View panel = b.part(0, col, b.rows, min(PANEL, b.cols - col));
    Pass pass{a.row_stride, a.col_stride, (const float*)panel.data, panel.row_stride, a.cols, accumulate, pairs};
    if (!is_ready(panel, a.rows)) {
      bool is_new = !packs.right.find(panel), is_last = col + PANEL >= b.cols;
      pass.b_step = round_up(panel.cols, LANES);
      pass.b = packs.right.packed(panel, pass.b_step, a.cols * b.cols * 4 > PackCache::SMALL_BYTES);
      // After the last panel, guess that the next product goes on where this one ends.
      if (b.constant && a.cols >= DEEP_FROM && (is_new || !is_last)) {
        View next = panel;
        next.data = (const char*)((u64)panel.data + PANEL * b.col_stride * size_of(b.format));
        if (const float* kept = packs.right.find(next)) next = {(const char*)kept, PANEL, 1, a.cols, PANEL};
        pass.ahead = Lookahead(next);
      }
    }
    if (upper_rows) multiply_panel(pass, (const float*)a.data, upper_rows, panel.cols, target.at(0, col), target.pitch);
    if (upper_rows < a.rows)
      multiply_panel(pass, (const float*)a.at(upper_rows, 0), a.rows - upper_rows, panel.cols,
                     target.at(upper_rows, col), target.pitch);
  }
}

// Where all panels fit L2, a band of rows passes over each of them while it too is there.
void multiply_bands(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate) {
  constexpr int BAND = 16 * STRIP;
  bool panels_stay = b.constant && b.cols > PANEL && b.rows * b.cols * 4 <= PackCache::SMALL_BYTES;
  if (!panels_stay || a.cols < DEEP_FROM) return multiply_panels(packs, a, b, target, accumulate);
  for (int row = 0, rows; row < a.rows; row += rows) {
    rows = (row < target.split ? min(target.split, a.rows) : a.rows) - row;
    if (rows > BAND + BAND / 4) rows = BAND;  // a few more rows are not worth a band of their own
    multiply_panels(packs, a.part(row, 0, rows, a.cols), b, target.from(row, 0), accumulate);
  }
}

// Lane `i` of the result is the sum of all lanes of `parts[i]`.
template <int D = LANES / 2> INLINE Floats sum_each(Floats* parts) {
  UNROLL for (int i = 0; i < D; i++)
    parts[i] = SHUFFLE(parts[i], parts[i + D], UPPER_ROW) + SHUFFLE(parts[i], parts[i + D], LOWER_ROW);
  if constexpr (D > 1) return sum_each<D / 2>(parts);
  else return parts[0];
}

// Dot products of a few rows of `many` with the NARROW dense rows of `few`: LANES of them.
INLINE Floats dot_products(const View& many, int first, const float* few, i64 pitch) {
  constexpr int ROWS = LANES / NARROW, ROWS_AHEAD = 16;
  const float* rows[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) rows[r] =
      (const float*)many.data + min(first + r, many.rows - 1) * many.row_stride;
  Floats sums[LANES];
  UNROLL for (int i = 0; i < LANES; i++) sums[i] = Floats{};
  for (int k = 0; k < many.cols; k += LANES)
    UNROLL for (int r = 0; r < ROWS; r++) {
      prefetch_l2(rows[r] + k, ROWS_AHEAD * many.row_stride * 4);
      Floats row = read<Floats>(rows[r] + k);
      UNROLL for (int j = 0; j < NARROW; j++) sums[r * NARROW + j] += row * read<Floats>(few + j * pitch + k);
    }
  return sum_each(sums);
}

// `many @ few.T`, or its transpose. Both have K along their rows, and `many` is read once.
NOINLINE void multiply_narrow(Packs& packs, View many, const View& few, const Target& target, bool transposed,
                              bool accumulate) {
  constexpr int ROWS = LANES / NARROW, BAND = 32;
  alignas(CACHE_LINE) float dense[NARROW * MAX_DEPTH];
  const int pitch = round_up(few.cols, LANES);
  pack(dense, pitch, few);
  __builtin_memset(dense + few.rows * pitch, 0, (NARROW - few.rows) * pitch * 4);
  many.constant = false;  // it is not worth keeping
  for (int start = 0; start < many.rows; start += BAND) {
    View band = many.part(start, 0, min(BAND, many.rows - start), many.cols);
    if (band.format != Format::FLOAT || band.cols != pitch)
      band = {(const char*)packs.left.packed(band, pitch), pitch, 1, band.rows, pitch, Format::FLOAT};
    for (int row = 0; row < band.rows; row += ROWS) {
      alignas(CACHE_LINE) float sums[ROWS][NARROW];
      write(sums, dot_products(band, row, dense, pitch));
      for (int r = 0; r < min(ROWS, band.rows - row); r++)
        for (int j = 0; j < few.rows; j++) {
          float* to = transposed ? target.at(j, start + row + r) : target.at(start + row + r, j);
          *to = sums[r][j] + (accumulate ? *to : 0);
        }
    }
  }
}

// A few columns from a column-major left operand: as the transposed product, it is read once, along its memory.
void multiply_turned(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate) {
  constexpr int WIDTH = 256, DEPTH = 32;
  alignas(CACHE_LINE) float turned[NARROW][WIDTH];
  for (int row = 0; row < a.rows; row += WIDTH) {
    int rows = min(WIDTH, a.rows - row);
    for (int k = 0; k < a.cols; k += DEPTH) {
      int depth = min(DEPTH, a.cols - k);
      View many = a.part(row, k, rows, depth).transposed();
      many.constant = false;  // it is not worth keeping
      multiply_panels(packs, b.part(k, 0, depth, b.cols).transposed(), many, {turned[0], turned[0], WIDTH, 0}, k);
    }
    for (int r = 0; r < rows; r++) {
      float* to = target.at(row + r, 0);
      for (int j = 0; j < b.cols; j++) to[j] = turned[j][r] + (accumulate ? to[j] : 0);
    }
  }
}

}  // namespace

void multiply(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate) {
  FlushSubnormals flush;
  int slices = (a.cols + MAX_DEPTH - 1) / MAX_DEPTH, depth = round_up((a.cols + slices - 1) / slices, LINE_FLOATS);
  for (int k = 0; k < a.cols; k += depth, accumulate = true) {
    int taken = min(depth, a.cols - k);
    View left = a.part(0, k, a.rows, taken), right = b.part(k, 0, taken, b.cols);
    if (b.cols <= NARROW && a.col_stride == 1)
      multiply_narrow(packs, left, right.transposed(), target, false, accumulate);
    else if (b.cols <= NARROW) multiply_turned(packs, left, right, target, accumulate);
    else if (a.rows <= NARROW && b.row_stride == 1)
      multiply_narrow(packs, right.transposed(), left, target, true, accumulate);
    else multiply_bands(packs, left, right, target, accumulate);
  }
}

}  // namespace pto
