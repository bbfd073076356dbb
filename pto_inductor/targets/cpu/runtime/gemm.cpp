// The right operand is cut into panels a few vectors wide. The left operand is read by broadcasts, mostly where
// it lies. This file chooses what is packed and in which order, and strips.h does the arithmetic.
#include "gemm.h"

#include "strips.h"

namespace pto {
namespace {

constexpr int MAX_DEPTH = 1024;  // keeps a panel in L2, and long sums accurate
constexpr int DEEP_FROM = 288;   // from this K on, operands are taken to come from beyond L2
constexpr int MOST_TURNED_ROWS = 128;  // see `multiply_turned`
constexpr int FEW_STRIPS = 7;    // so few have too few turns to fetch a wide panel one cache line at a time
constexpr int LINE_WORDS = CACHE_LINE / sizeof(Word);

template <class Kernel> void multiply_panel(Pass& pass, const Word* a, int rows, int cols, Word* c, i64 pitch) {
  if (cols % LANES == 0) return multiply_vectors<Kernel>(pass, a, rows, cols / LANES, c, pitch);
  // A last, partial vector must not touch what lies beside the target.
  constexpr int BAND = 4 * Kernel::ROWS, PANEL = Kernel::PANEL;
  alignas(CACHE_LINE) Word band[BAND][PANEL];
  for (int row = 0; row < rows; row += BAND) {
    int taken = min(BAND, rows - row), padded = round_up(cols, LANES);
    if (pass.accumulate) pack(band[0], PANEL, {(char*)(c + row * pitch), pitch, 1, taken, cols, Format::FLOAT});
    multiply_panel<Kernel>(pass, a + row * pass.a_row, taken, padded, band[0], PANEL);
    for (int r = 0; r < taken; r++) copy_bytes((char*)(c + (row + r) * pitch), (char*)band[r], cols * 4);
  }
}

// Rows a large power of two apart would share a few sets of L1.
INLINE i64 spread_pitch(int cols) { return round_up(cols, LANES) + (round_up(cols, LANES) % 128 ? 0 : LINE_WORDS); }

// The left operand's words, in place unless its rows or columns lie so far apart that they crowd the caches.
template <class Kernel> Packed broadcastable(Packs& packs, const View& view, int uses) {
  constexpr int STEPS = Kernel::STEPS;
  // A strip that runs down many long rows would take a new cache line at every step.
  const bool is_worth_turning = view.is_turned() && view.constant && view.cols >= DEEP_FROM && uses >= REGISTER_ROW;
  bool turned = view.is_turned() && !is_worth_turning;
  View lines = turned ? view.transposed() : view;
  bool scattered = lines.row_stride > 2 * lines.cols && (turned || lines.cols < DEEP_FROM);
  if (Kernel::is_native(view.format) && !is_worth_turning && !(scattered && view.constant && uses >= Kernel::PANEL)) {
    if (STEPS == 1) return {(const Word*)view.data, view.row_stride, view.col_stride};
    if (!turned && (view.cols | view.row_stride) % STEPS == 0 && (u64)view.data % sizeof(Word) == 0)
      return {(const Word*)view.data, view.row_stride / STEPS, 1};
  }
  Packing packing = turned ? Packing{STEPS, 1} : Packing{1, STEPS};
  i64 pitch = spread_pitch(packing.words_of(lines));
  if (view.constant && !packs.left.find(lines, packing)) packs.note(Packs::LEFT, lines);
  const Word* words = packs.left.packed(lines, packing, pitch);
  return turned ? Packed{words, 1, pitch} : Packed{words, pitch, 1};
}

// Whether a panel is better read where it lies than packed.
template <class Kernel> bool is_ready(const View& panel, int rows) {
  if (panel.format != Format::FLOAT || panel.is_turned() || panel.cols % LANES) return false;
  bool is_dense = panel.row_stride == panel.cols || panel.row_stride == REGISTER_ROW;
  return rows <= 2 * Kernel::ROWS || (is_dense && (u64)panel.data % VECTOR_BYTES == 0);
}

// A slice of a product along K.
struct Slice {
  View left, right;
  Target target;
  bool accumulate;
  View after;             // what the product, or probably the next one, goes on with on the right
  bool is_only_use;       // of the right factor
  Lookahead* left_ahead;  // if there is one, it is fetched meanwhile, and not the next panel
};

// Finds or makes the packed copy of the panel at `col`, and starts on the next one's memory.
INLINE void pack_panel(Packs& packs, Pass& pass, const Slice& slice, int col, View panel, Packing packing) {
  pass.b_step = round_up(panel.cols, LANES);
  const i64 words = pass.depth * pass.b_step;
  if (Frozen* frozen = packs.frozen.holding(panel)) {
    auto fill = [&](Word* to) LAMBDA { pack(to, pass.b_step, panel, packing); };
    if ((pass.b = frozen->find(panel, packing)) || (pass.b = frozen->add(panel, packing, words * sizeof(Word), fill))) {
      pass.ahead = packs.successors.after(pass.b, words);
      return;
    }
  }
  const View& b = slice.right;
  const bool is_new = !packs.right.find(panel, packing), is_last = col + panel.cols == b.cols;
  View next = is_last ? slice.after : b.part(0, col + panel.cols, b.rows, 0);
  next.cols = panel.cols;
  panel.constant &= !slice.is_only_use;  // then each copy takes the last one's place, which is still in L2
  pass.b = packs.right.packed(panel, packing, pass.b_step, pass.depth * b.cols * sizeof(Word) > PackCache::SMALL_BYTES);
  if (!b.constant || (is_last && !is_new)) return;
  if (pass.depth >= DEEP_FROM) {
    const Word* next_copy = packs.right.find(next, packing);
    pass.ahead = next_copy ? Lookahead(next_copy, words) : Lookahead(next);
  } else if (is_new && !col) {
    packs.note(Packs::RIGHT, b);
  }
}

template <class Kernel> NOINLINE void multiply_panels(Packs& packs, const Slice& slice) {
  const auto& [left, b, target, accumulate, after, is_only_use, left_ahead] = slice;
  constexpr int PANEL = Kernel::PANEL;
  constexpr Packing PACKING{Kernel::STEPS, 1};
  const Packed a = broadcastable<Kernel>(packs, left, b.cols);
  const int rows = left.rows, upper_rows = min(target.split, rows), depth = PACKING.lines_of(b);
  for (int col = 0; col < b.cols; col += PANEL) {
    View panel = b.part(0, col, b.rows, min(PANEL, b.cols - col));
    Pass pass{a.row_stride, a.step, (const Word*)panel.data, panel.row_stride, depth, accumulate, packs.forecast};
    if (!is_ready<Kernel>(panel, rows)) pack_panel(packs, pass, slice, col, panel, PACKING);
    if (left_ahead) pass.ahead = *left_ahead;
    else if (rows <= FEW_STRIPS * Kernel::ROWS && a.step == 1) pass.gap = pass.ahead.keep_first_of(Kernel::PANEL_LINES);
    if (upper_rows) multiply_panel<Kernel>(pass, a.data, upper_rows, panel.cols, target.at(0, col), target.pitch);
    if (upper_rows < rows)
      multiply_panel<Kernel>(pass, a.data + upper_rows * a.row_stride, rows - upper_rows, panel.cols,
                             target.at(upper_rows, col), target.pitch);
    if (left_ahead) *left_ahead = pass.ahead;
  }
}

// Weights that come back, for more rows, are worth packing after all.
bool is_better_turned(Packs& packs, const View& a, const View& b) {
  const bool is_flat = a.rows <= MOST_TURNED_ROWS && a.cols >= 2 * MOST_TURNED_ROWS && b.cols > a.rows;
  return is_flat && a.constant && b.constant && b.is_turned() && !packs.frozen.holding(b) && !packs.rows.has_met(b);
}

// For a few dozen rows, packing weights that lie along K takes as long as multiplying them. So this computes the
// transposed product, in which they are read by broadcasts, and turns that.
NOINLINE void multiply_turned(Packs& packs, const Slice& slice) {
  const View &a = slice.left, &b = slice.right;
  const Target& target = slice.target;
  constexpr int BAND = 2 * Singles::ROWS * LANES / 4;
  const View lines = b.transposed();
  const int pitch = round_up(a.rows, LANES);
  Word* sums = (Word*)packs.turned_sums.reserve((BAND + LANES) * pitch * sizeof(Word));
  for (int first = 0; first < lines.rows; first += BAND) {
    const int count = min(BAND, lines.rows - first);
    const View band = lines.part(first, 0, count, lines.cols);
    View next = band;
    next.data = (const char*)((u64)band.data + count * band.row_stride * size_of(band.format));
    Lookahead ahead(next);
    multiply_panels<Singles>(packs, {band, a.transposed(), {sums, sums, pitch, count}, false, {}, false, &ahead});
    for (int col = 0; col < count; col += LANES)
      for (int row = 0; row < a.rows; row += LANES) {
        Floats square[LANES];
        UNROLL for (int i = 0; i < LANES; i++) square[i] = read<Floats>(sums + (col + i) * pitch + row);
        transpose(square);
        for (int i = 0; i < min(LANES, a.rows - row); i++) {
          float* to = (float*)target.at(row + i, first + col);
          if (count - col >= LANES) write(to, slice.accumulate ? read<Floats>(to) + square[i] : square[i]);
          else for (int c = 0; c < count - col; c++) to[c] = slice.accumulate ? to[c] + square[i][c] : square[i][c];
        }
      }
  }
}

// Where all panels fit L2, a band of rows passes over each of them while it too is there.
template <class Kernel> void multiply_bands(Packs& packs, const Slice& slice) {
  const View &a = slice.left, &b = slice.right;
  const Target& target = slice.target;
  constexpr int BAND = 16 * Kernel::ROWS;
  int depth = a.cols / Kernel::STEPS;
  bool panels_stay = b.constant && b.cols > Kernel::PANEL && depth * b.cols * 4 <= PackCache::SMALL_BYTES;
  if (!panels_stay || depth < DEEP_FROM) return multiply_panels<Kernel>(packs, slice);
  for (int row = 0, rows; row < a.rows; row += rows) {
    rows = (row < target.split ? min(target.split, a.rows) : a.rows) - row;
    if (rows > BAND + BAND / 4) rows = BAND;  // a few more rows are not worth a band of their own
    const View band = a.part(row, 0, rows, a.cols);
    multiply_panels<Kernel>(packs, {band, b, target.from(row, 0), slice.accumulate, slice.after});
  }
}

// Whether a tensor has no rows but those of this view, so that none are left to come back for the same weights.
bool has_all_rows(const Packs& packs, const View& view) {
  if (view.is_turned()) return view.constant && view.rows == view.col_stride;
  const Tensor* tensor = packs.block->tensor_at(view.data);
  return tensor && view.rows * view.row_stride * size_of(view.format) >= tensor->bytes;
}

template <class T> void add_to_rows(const T* bias, int cols, const Target& target, int rows) {
  for (int r = 0; r < rows; r++) {
    T* to = (T*)target.at(r, 0);
    int c = 0;
    for (; c + LANES <= cols; c += LANES) write(to + c, read<Vector<T>>(to + c) + read<Vector<T>>(bias + c));
    for (; c < cols; c++) to[c] += bias[c];
  }
}

}  // namespace

void multiply(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate) {
  FlushSubnormals flush;
  auto* multiply_slice = a.format == Format::INT8 ? multiply_bands<Integers> : multiply_bands<Singles>;
  if constexpr (HAS_DOT_PRODUCTS)
    if (a.format == Format::BFLOAT && b.format == Format::BFLOAT) multiply_slice = multiply_bands<BfloatPairs>;
  if (multiply_slice == multiply_bands<Singles> && is_better_turned(packs, a, b)) multiply_slice = multiply_turned;
  const bool is_only_use = has_all_rows(packs, a);
  int slices = (a.cols + MAX_DEPTH - 1) / MAX_DEPTH, depth = round_up((a.cols + slices - 1) / slices, LINE_WORDS);
  for (int k = 0; k < a.cols; k += depth, accumulate = true) {
    const int taken = min(depth, a.cols - k), rest = a.cols - k - taken;
    const View left = a.part(0, k, a.rows, taken), right = b.part(k, 0, taken, b.cols);
    const View after = rest ? b.part(k + taken, 0, min(depth, rest), 0) : b.part(0, b.cols, min(depth, a.cols), 0);
    multiply_slice(packs, {left, right, target, accumulate, after, is_only_use});
  }
}

void add_row(Packs& packs, const View& bias, const Target& target, int rows) {
  if (bias.format == Format::INT32) add_to_rows((const i32*)bias.data, bias.cols, target, rows);
  else add_to_rows((const float*)packs.right.packed(bias, {}, round_up(bias.cols, LANES)), bias.cols, target, rows);
}

}  // namespace pto
