// The right operand is cut into panels a few vectors wide. Strips of a few rows of the left operand pass over
// one panel at a time, with their sums in registers. The left operand is read where it lies, by broadcasts.
#include "gemm.h"

namespace pto {
namespace {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int PANEL_VECTORS = 4;  // 24 sums in 32 registers
#else
constexpr int PANEL_VECTORS = 2;  // 12 sums in 16 registers
#endif
constexpr int PANEL = PANEL_VECTORS * LANES;
constexpr int STRIP = 6;
constexpr int MAX_DEPTH = 1024;  // keeps a panel in L2, and long sums accurate
constexpr int CHUNK = CACHE_LINE / 4;  // steps along K between two rounds of prefetching
constexpr int NARROW = 4;  // with this few rows or columns, a product is a set of dot products

// Brings a view into L2 a few lines at a time, while the panel before it is being multiplied.
struct Lookahead {
  const char* run = nullptr;
  i64 stride = 0, run_bytes = 0, done = 0, runs = 0;
  int lines_per_step = 0;

  Lookahead() = default;
  Lookahead(const View& view, i64 steps) {
    View rows = view.col_stride == 1 ? view : view.transposed();
    run = rows.data, runs = rows.rows;
    stride = rows.row_stride * size_of(view.format), run_bytes = rows.cols * size_of(view.format);
    lines_per_step = min<i64>(runs * run_bytes / CACHE_LINE / steps + 1, 8);
  }
  INLINE void step() {
    for (int i = 0; i < lines_per_step && runs; i++) {
      prefetch_l2(run, done);
      if ((done += CACHE_LINE) >= run_bytes) run = (const char*)((u64)run + stride), done = 0, runs--;
    }
  }
};

struct Pass {
  i64 a_row, a_step;  // the left operand's strides
  const float* b;
  i64 b_step;
  int depth;
  bool accumulate;
  Lookahead ahead;
};

template <int ROWS, int VECTORS> NOINLINE void multiply_strip(Pass& pass, const float* a, float* c, i64 pitch) {
  const i64 a_row = pass.a_row, a_step = pass.a_step, b_step = pass.b_step;
  const float* b = pass.b;
  Floats sums[ROWS][VECTORS];
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = Floats{};
  for (int left = pass.depth; left > 0; left -= CHUNK) {
    pass.ahead.step();
#ifndef NOPA
    if (a_step == 1) UNROLL for (int r = 0; r < ROWS; r++) prefetch_l2(a, (ROWS + r) * a_row * 4);
#endif
    _Pragma("GCC unroll 2") for (int k = min(left, CHUNK); k > 0; k--, a += a_step, b += b_step) {
      Floats across[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) across[v] = read<Floats>(b + v * LANES);
#ifdef PB
      UNROLL for (int v = 0; v < VECTORS; v += CHUNK / LANES) prefetch_l1(b + v * LANES, PB);
#endif
      UNROLL for (int r = 0; r < ROWS; r++) {
        Floats down = splat(a[r * a_row]);
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += down * across[v];
      }
    }
  }
  if (pass.accumulate)
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
      sums[r][v] += read<Floats>(c + r * pitch + v * LANES);
  UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++)
    write(c + r * pitch + v * LANES, sums[r][v]);
}

template <int VECTORS> void multiply_strips(Pass& pass, const float* a, int rows, float* c, i64 pitch) {
  while (rows > 0) {
    // Eight rows go faster as four and four than as six and two.
    int taken = rows >= STRIP && rows != 8 ? STRIP : rows >= 4 ? 4 : 1;
    if (taken == STRIP) multiply_strip<STRIP, VECTORS>(pass, a, c, pitch);
    else if (taken == 4) multiply_strip<4, VECTORS>(pass, a, c, pitch);
    else multiply_strip<1, VECTORS>(pass, a, c, pitch);
    a += taken * pass.a_row, c += taken * pitch, rows -= taken;
  }
}

void multiply_vectors(Pass pass, const float* a, int rows, int vectors, float* c, i64 pitch) {
  if (vectors & 2) {
    multiply_strips<2>(pass, a, rows, c, pitch);
    pass.b += 2 * LANES, c += 2 * LANES;
  }
  if (vectors & 1) multiply_strips<1>(pass, a, rows, c, pitch);
}

void multiply_panel(Pass& pass, const float* a, int rows, int cols, float* c, i64 pitch) {
  if (cols == PANEL) return multiply_strips<PANEL_VECTORS>(pass, a, rows, c, pitch);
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

View as_floats(PackCache& cache, const View& view) {
  if (view.format == Format::FLOAT) return view;
  if (view.col_stride != 1) return as_floats(cache, view.transposed()).transposed();
  i64 pitch = round_up(view.cols, LANES);
  if (pitch % 512 == 0) pitch += CHUNK;  // or a strip's rows would share one set of L1
  return {(const char*)cache.packed(view, pitch), pitch, 1, view.rows, view.cols, Format::FLOAT};
}

// Whether a panel is better read where it lies than packed.
bool is_ready(const View& panel, int rows) {
  if (panel.format != Format::FLOAT || panel.col_stride != 1 || panel.cols % LANES) return false;
  return rows <= 2 * STRIP || (panel.row_stride == panel.cols && (u64)panel.data % VECTOR_BYTES == 0);
}

void multiply_panels(Packs& packs, const View& left, const View& b, const Target& target, bool accumulate) {
  View a = as_floats(packs.left, left);
  int upper_rows = min(target.split, a.rows);
  i64 steps = i64(a.rows + STRIP - 1) / STRIP * ((a.cols + CHUNK - 1) / CHUNK);
  for (int col = 0; col < b.cols; col += PANEL) {
    View panel = b.part(0, col, b.rows, min(PANEL, b.cols - col));
    Pass pass{a.row_stride, a.col_stride, (const float*)panel.data, panel.row_stride, a.cols, accumulate};
    if (!is_ready(panel, a.rows)) {
      bool is_new = !packs.right.find(panel);
      pass.b_step = round_up(panel.cols, LANES);
      pass.b = packs.right.packed(panel, pass.b_step);
      // After the last panel, guess that the next product goes on where this one ends.
      if (b.constant && a.cols > 2 * PANEL && (is_new || col + PANEL < b.cols)) {
        View next = panel;
        next.data = (const char*)((u64)panel.data + PANEL * b.col_stride * size_of(b.format));
        if (const float* kept = packs.right.find(next)) next = {(const char*)kept, PANEL, 1, b.rows, PANEL};
#ifndef NOAH
        pass.ahead = Lookahead(next, steps);
#endif
      }
    }
    multiply_panel(pass, (const float*)a.data, upper_rows, panel.cols, target.at(0, col), target.pitch);
    if (upper_rows < a.rows)
      multiply_panel(pass, (const float*)a.at(upper_rows, 0), a.rows - upper_rows, panel.cols,
                     target.at(upper_rows, col), target.pitch);
  }
}

// Lane `i` of the result is the sum of all lanes of `parts[i]`.
template <int D = LANES / 2> INLINE Floats sum_each(Floats* parts) {
  UNROLL for (int i = 0; i < D; i++)
    parts[i] = SHUFFLE(parts[i], parts[i + D], UPPER_ROW) + SHUFFLE(parts[i], parts[i + D], LOWER_ROW);
  if constexpr (D > 1) return sum_each<D / 2>(parts);
  else return parts[0];
}

// Dot products of LANES / NARROW rows of `many` with the NARROW dense rows of `few`.
template <class T> INLINE Floats dot_products(const T* const* many, const float* few, int depth, i64 ahead) {
  constexpr int ROWS = LANES / NARROW;
  Floats sums[LANES];
  UNROLL for (int i = 0; i < LANES; i++) sums[i] = Floats{};
  const i64 pitch = round_up(depth, LANES);
  auto add = [&](int k, int count) LAMBDA {
    UNROLL for (int r = 0; r < ROWS; r++) {
      prefetch_l2(many[r] + k, ahead);
      Floats row = load_floats(many[r] + k, count);
      UNROLL for (int j = 0; j < NARROW; j++) sums[r * NARROW + j] += row * read<Floats>(few + j * pitch + k);
    }
  };
  int k = 0;
  for (; k + LANES <= depth; k += LANES) add(k, LANES);
  if (k < depth) add(k, depth - k);
  return sum_each(sums);
}

// `many @ few.T`, or its transpose. Both have K along their rows, and `many` is read once, unpacked.
void multiply_narrow(const View& many, const View& few, const Target& target, bool transposed, bool accumulate) {
  constexpr int ROWS = LANES / NARROW;
  alignas(CACHE_LINE) float dense[NARROW * MAX_DEPTH];
  const i64 pitch = round_up(few.cols, LANES), ahead = 16 * many.row_stride * size_of(many.format);
  pack(dense, pitch, few);
  __builtin_memset(dense + few.rows * pitch, 0, (NARROW - few.rows) * pitch * 4);
  for (int row = 0; row < many.rows; row += ROWS) {
    Floats sums;
    with_elements(many, [&](auto* data) LAMBDA {
      decltype(data) starts[ROWS];
      UNROLL for (int r = 0; r < ROWS; r++) starts[r] = data + min(row + r, many.rows - 1) * many.row_stride;
      sums = dot_products(starts, dense, many.cols, ahead);
    });
    for (int r = 0; r < min(ROWS, many.rows - row); r++)
      for (int j = 0; j < few.rows; j++) {
        float* to = transposed ? target.at(j, row + r) : target.at(row + r, j);
        *to = sums[r * NARROW + j] + (accumulate ? *to : 0);
      }
  }
}

}  // namespace

void multiply(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate) {
  FlushSubnormals flush;
  int slices = (a.cols + MAX_DEPTH - 1) / MAX_DEPTH, depth = round_up((a.cols + slices - 1) / slices, CHUNK);
  for (int k = 0; k < a.cols; k += depth, accumulate = true) {
    int taken = min(depth, a.cols - k);
    View left = a.part(0, k, a.rows, taken), right = b.part(k, 0, taken, b.cols);
    if (b.cols <= NARROW && a.col_stride == 1) multiply_narrow(left, right.transposed(), target, false, accumulate);
    else if (a.rows <= NARROW && b.row_stride == 1) multiply_narrow(right.transposed(), left, target, true, accumulate);
    else multiply_panels(packs, left, right, target, accumulate);
  }
}

}  // namespace pto
