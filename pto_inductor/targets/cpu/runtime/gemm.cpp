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
constexpr int DEEP_FROM = 288;
constexpr int TURN = 4;               // steps along K in one turn of the innermost loop
constexpr int SEGMENTS = 4;
constexpr int PANEL_AHEAD = 1024;
constexpr int CHUNK = CACHE_LINE / 4;
constexpr int NARROW = 4;  // with this few rows or columns, a product is a set of dot products

// One address for each turn of the innermost loop, which prefetches it into L2.
struct Stream {
  u64 at;
  i64 step;
  INLINE void prefetch() { prefetch_l2((const void*)at), at += step; }
};

// Cuts the next panel into streams, one for each segment of a strip, to be fetched while this one is multiplied.
struct Lookahead {
  u64 start = 0;
  i64 stride = 0;
  int runs = 0, run_bytes = 0, run = 0, done = 0;

  Lookahead() = default;
  explicit Lookahead(const View& view) {
    View rows = view.col_stride == 1 ? view : view.transposed();
    start = (u64)rows.data, stride = rows.row_stride * size_of(view.format);
    runs = rows.rows, run_bytes = rows.cols * size_of(view.format);
    if (stride == run_bytes) run_bytes *= runs, runs = 1;
  }

  // Goes along a long run, or down a column of short ones. With nothing left, it stays at `idle`.
  INLINE Stream take(int turns, const void* idle) {
    if (run >= runs) return {(u64)idle, 0};
    bool along = run_bytes > PANEL * 4;
    Stream stream{start + run * stride + done, along ? CACHE_LINE : stride};
    done += along ? turns * CACHE_LINE : 2 * CACHE_LINE;  // the processor completes a pair of lines
    if (done >= run_bytes) done = 0, run += along ? 1 : turns;
    return stream;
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

// Hides where a value came from, or g++ would compute with it in ways that cost more instructions.
template <class T> INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Left to itself, g++ moves sums from register to register.
INLINE void add_product(Floats& sum, Floats x, Floats y) {
#if defined(__FMA__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#else
  sum += x * y;
#endif
}

// What is known about the strides. The first two also have a packed panel, and are the ones that matter.
enum class Strides { ALONG_ROWS, DOWN_COLUMNS, ANY };

template <int ROWS, int VECTORS, Strides KNOWN>
NOINLINE void multiply_strips(Pass& pass, const float* a_strip, int strips, float* c, i64 pitch) {
  const i64 a_step = KNOWN == Strides::ALONG_ROWS ? 1 : pass.a_step;
  const i64 b_step = KNOWN == Strides::ANY ? pass.b_step : PANEL;
  const int segments = pass.ahead.runs ? SEGMENTS : 1, turns = pass.depth / (segments * TURN);
  i64 offsets[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) offsets[r] = KNOWN == Strides::DOWN_COLUMNS ? r : r * pass.a_row;
  for (; strips; strips--, a_strip += ROWS * pass.a_row) {
    const float *a = a_strip, *b = pass.b;
    Floats sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = Floats{};
    auto advance = [&](int steps) LAMBDA {
      UNROLL for (int k = 0; k < steps; k++, b += b_step) {
        Floats across[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) across[v] = read<Floats>(b + v * LANES);
        UNROLL for (int byte = 0; byte < VECTORS * VECTOR_BYTES; byte += 2 * CACHE_LINE) prefetch_l1(b, PANEL_AHEAD + byte);
        UNROLL for (int r = 0; r < ROWS; r++) {
          if (r && KNOWN != Strides::DOWN_COLUMNS) offsets[r] = opaque(offsets[r]);
          Floats down = splat(a[offsets[r] + (KNOWN == Strides::ALONG_ROWS ? k : 0)]);
          UNROLL for (int v = 0; v < VECTORS; v++) add_product(sums[r][v], down, across[v]);
        }
        if (KNOWN != Strides::ALONG_ROWS) a = opaque(a + a_step);
      }
      if (KNOWN == Strides::ALONG_ROWS) a = opaque(a + steps);
    };
    int left = pass.depth;
    if constexpr (KNOWN != Strides::ANY) {
      NO_UNROLL for (int segment = 0; segment < segments; segment++) {
        Stream ahead = pass.ahead.take(turns, a);
        for (const float* end = b + turns * TURN * PANEL; b != end; b = opaque(b)) {
          ahead.prefetch();
          advance(TURN);
        }
      }
      left -= turns * segments * TURN;
    }
    NO_UNROLL for (; left; left--) advance(1);
    if (pass.accumulate) {
      const float* old = c;
      UNROLL for (int r = 0; r < ROWS; r++, old = opaque(old + pitch))
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += read<Floats>(old + v * LANES);
    }
    UNROLL for (int r = 0; r < ROWS; r++, c = opaque(c + pitch))
      UNROLL for (int v = 0; v < VECTORS; v++) write(c + v * LANES, sums[r][v]);
  }
}

// Takes `strips` strips off the front of `a` and `c`.
template <int ROWS, int VECTORS> INLINE void take_strips(Pass& pass, const float*& a, int strips, float*& c, i64 pitch) {
  auto multiply = multiply_strips<ROWS, VECTORS, Strides::ANY>;
  if constexpr (VECTORS == PANEL_VECTORS && ROWS > 1) {
    if (pass.b_step == PANEL && pass.a_step == 1) multiply = multiply_strips<ROWS, VECTORS, Strides::ALONG_ROWS>;
    else if (pass.b_step == PANEL) multiply = multiply_strips<ROWS, VECTORS, Strides::DOWN_COLUMNS>;
  }
  if (strips) multiply(pass, a, strips, c, pitch);
  a += strips * ROWS * pass.a_row, c += strips * ROWS * pitch;
}

template <int VECTORS> void multiply_rows(Pass& pass, const float* a, int rows, float* c, i64 pitch) {
  // Eight rows go faster as four and four than as six and two.
  int whole = rows / STRIP - (rows > STRIP && rows % STRIP / 2 == 1), rest = rows - whole * STRIP;
  take_strips<STRIP, VECTORS>(pass, a, whole, c, pitch);
  take_strips<4, VECTORS>(pass, a, rest / 4, c, pitch);
  take_strips<1, VECTORS>(pass, a, rest % 4, c, pitch);
}

void multiply_vectors(Pass pass, const float* a, int rows, int vectors, float* c, i64 pitch) {
  if (vectors & 2) {
    multiply_rows<2>(pass, a, rows, c, pitch);
    pass.b += 2 * LANES, c += 2 * LANES;
  }
  if (vectors & 1) multiply_rows<1>(pass, a, rows, c, pitch);
}

void multiply_panel(Pass& pass, const float* a, int rows, int cols, float* c, i64 pitch) {
  if (cols == PANEL) return multiply_rows<PANEL_VECTORS>(pass, a, rows, c, pitch);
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

// The left operand as fp32, in place unless its rows or columns lie so far apart that they crowd the caches.
View broadcastable(PackCache& cache, const View& view, int uses) {
  bool turned = view.col_stride != 1;
  View rows = turned ? view.transposed() : view;
  bool scattered = rows.row_stride > 2 * rows.cols && (turned || rows.cols < DEEP_FROM);
  if (view.format == Format::FLOAT && !(scattered && view.constant && uses >= PANEL)) return view;
  i64 pitch = round_up(rows.cols, LANES);
  if (pitch % (turned ? 128 : 512) == 0) pitch += CHUNK;  // or they would share a few sets of L1
  View dense{(const char*)cache.packed(rows, pitch), pitch, 1, rows.rows, rows.cols, Format::FLOAT};
  return turned ? dense.transposed() : dense;
}

// Whether a panel is better read where it lies than packed.
bool is_ready(const View& panel, int rows) {
  if (panel.format != Format::FLOAT || panel.col_stride != 1 || panel.cols % LANES) return false;
  return rows <= 2 * STRIP || (panel.row_stride == panel.cols && (u64)panel.data % VECTOR_BYTES == 0);
}

NOINLINE void multiply_panels(Packs& packs, const View& left, const View& b, const Target& target, bool accumulate) {
  View a = broadcastable(packs.left, left, b.cols);
  int upper_rows = min(target.split, a.rows);
  for (int col = 0; col < b.cols; col += PANEL) {
    View panel = b.part(0, col, b.rows, min(PANEL, b.cols - col));
    Pass pass{a.row_stride, a.col_stride, (const float*)panel.data, panel.row_stride, a.cols, accumulate};
    if (!is_ready(panel, a.rows)) {
      bool is_new = !packs.right.find(panel), is_last = col + PANEL >= b.cols;
      pass.b_step = round_up(panel.cols, LANES);
      pass.b = packs.right.packed(panel, pass.b_step, b.rows * b.cols * 4 > PackCache::SMALL_BYTES);
      // After the last panel, guess that the next product goes on where this one ends.
      if (b.constant && a.cols >= DEEP_FROM && (is_new || !is_last)) {
        View next = panel;
        next.data = (const char*)((u64)panel.data + PANEL * b.col_stride * size_of(b.format));
        if (const float* kept = packs.right.find(next)) next = {(const char*)kept, PANEL, 1, b.rows, PANEL};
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
    rows = min(BAND, (row < target.split ? min(target.split, a.rows) : a.rows) - row);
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
  UNROLL for (int r = 0; r < ROWS; r++) rows[r] = (const float*)many.data + min(first + r, many.rows - 1) * many.row_stride;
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
NOINLINE void multiply_narrow(Packs& packs, View many, const View& few, const Target& target, bool transposed, bool accumulate) {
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
  int slices = (a.cols + MAX_DEPTH - 1) / MAX_DEPTH, depth = round_up((a.cols + slices - 1) / slices, CHUNK);
  for (int k = 0; k < a.cols; k += depth, accumulate = true) {
    int taken = min(depth, a.cols - k);
    View left = a.part(0, k, a.rows, taken), right = b.part(k, 0, taken, b.cols);
    if (b.cols <= NARROW && a.col_stride == 1) multiply_narrow(packs, left, right.transposed(), target, false, accumulate);
    else if (b.cols <= NARROW) multiply_turned(packs, left, right, target, accumulate);
    else if (a.rows <= NARROW && b.row_stride == 1) multiply_narrow(packs, right.transposed(), left, target, true, accumulate);
    else multiply_bands(packs, left, right, target, accumulate);
  }
}

}  // namespace pto
