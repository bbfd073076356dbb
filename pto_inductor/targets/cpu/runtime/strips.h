// Strips of a few rows pass over one panel, with their sums in registers. `Kernel` is one of micro.h.
#pragma once
#include "lookahead.h"

namespace pto {

constexpr int SHORT_STRIP = 4;    // rows. Fewer cannot hide the latency of their sums
constexpr int REGISTER_ROW = 64;  // vector functions like rows of one register, so such tiles are read unpacked
constexpr int TURN = 4;           // steps along K in one turn of the innermost loop
constexpr int SEGMENTS = 4;       // of a strip, each with its own stream to prefetch
constexpr int LONG_STRIP = 256;   // steps. In a shorter one, one stream is enough for a forecast

struct Pass {
  i64 a_row, a_step;  // the left operand's strides
  const Word* b;
  i64 b_step;
  int depth;
  bool accumulate;
  Forecast& forecast;
  Lookahead ahead;  // the next panel, which comes first
  i64 gap;          // if not 0, that is only its first part, and the others lie this far apart

  // With nothing left to fetch, it stays at `idle`.
  INLINE Stream take(int turns, const void* idle) {
    return !ahead.is_done() ? ahead.take(turns) : !forecast.is_done() ? forecast.take(turns) : Stream{(u64)idle, 0};
  }
};

// With a `B_STEP`, that and a stride of one in the left operand are built in. With 0, any strides will do.
template <class Kernel, int ROWS, int VECTORS, int B_STEP = 0, bool ALONG_ROWS = false>
NOINLINE void multiply_strips(Pass& pass, const Word* a_strip, int strips, Word* c, i64 pitch) {
  using Sum = typename Kernel::Sum;
  constexpr bool DOWN_COLUMNS = B_STEP && !ALONG_ROWS;
  // The processor's own prefetcher keeps up with one adjacent line for each step.
  constexpr int PREFETCHED_BYTES = B_STEP * 4 > CACHE_LINE ? VECTORS * VECTOR_BYTES : 0, BYTES_AHEAD = 1024;
  // Intel's processors fetch a strip's short rows late. Where those lie end to end, the next strip is one stream.
  constexpr int BELOW_BYTES = ALONG_ROWS && LANES == 16 ? ROWS * TURN * sizeof(Word) : 0;
  const i64 a_step = pass.a_step, b_step = B_STEP ? B_STEP : pass.b_step;
  const bool fetches = pass.ahead.runs || (pass.depth >= LONG_STRIP && !pass.forecast.is_done());
  const int segments = fetches ? SEGMENTS : 1, turns = pass.depth / (segments * TURN);
  i64 offsets[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) offsets[r] = DOWN_COLUMNS ? r : r * pass.a_row;
  for (; strips; strips--, a_strip += ROWS * pass.a_row) {
    const Word *a = a_strip, *b = pass.b;
    Sum sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = Sum{};
    auto advance = [&](int steps) LAMBDA {
      UNROLL for (int k = 0; k < steps; k++, b += b_step) {
        Words across[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) across[v] = read<Words>(b + v * LANES);
        UNROLL for (int byte = 0; byte < PREFETCHED_BYTES; byte += 2 * CACHE_LINE) prefetch_l1(b, BYTES_AHEAD + byte);
        UNROLL for (int r = 0; r < ROWS; r++) {
          if (r && !DOWN_COLUMNS) offsets[r] = opaque(offsets[r]);
          Words down = splat(a[offsets[r] + (ALONG_ROWS ? k : 0)]);
          UNROLL for (int v = 0; v < VECTORS; v++) Kernel::add_products(sums[r][v], down, across[v]);
        }
        if (!ALONG_ROWS) a = opaque(a + a_step);
      }
      if (ALONG_ROWS) a = opaque(a + steps);
    };
    int left = pass.depth;
    if constexpr (B_STEP != 0) {
      Stream below{u64(a + ROWS * pass.a_row), pass.a_row == pass.depth ? BELOW_BYTES / 2 : 0};
      NO_UNROLL for (int segment = 0; segment < segments; segment++) {
        Stream ahead = pass.take(turns, a);
        const Word* end = b + turns * TURN * B_STEP;
        if constexpr (ALONG_ROWS && Kernel::PANEL_LINES > 1)
          for (const i64 gap = pass.gap; gap && b != end; b = opaque(b)) {
            UNROLL for (int i = 1; i < Kernel::PANEL_LINES; i++) prefetch_l2((const void*)ahead.at, i * gap);
            ahead.prefetch();
            advance(TURN);
          }
        for (; b != end; b = opaque(b)) {
          ahead.prefetch();
          if (BELOW_BYTES) below.prefetch(), below.prefetch();
          advance(TURN);
        }
      }
      left -= turns * segments * TURN;
    }
    NO_UNROLL for (; left; left--) advance(1);
    if (pass.accumulate) {
      const Word* old = c;
      UNROLL for (int r = 0; r < ROWS; r++, old = opaque(old + pitch))
        UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] += read<Sum>(old + v * LANES);
    }
    UNROLL for (int r = 0; r < ROWS; r++, c = opaque(c + pitch))
      UNROLL for (int v = 0; v < VECTORS; v++) write(c + v * LANES, sums[r][v]);
  }
}

template <class Kernel, int ROWS, int VECTORS> INLINE auto strips_for(const Pass& pass) {
  if constexpr (VECTORS == Kernel::VECTORS && ROWS > 1) {
    constexpr int PANEL = Kernel::PANEL, IN_PLACE = Kernel::STEPS == 1 ? REGISTER_ROW : PANEL;  // only fp32 ever is
    bool along_rows = pass.a_step == 1;
    if (pass.b_step == PANEL)
      return along_rows ? multiply_strips<Kernel, ROWS, VECTORS, PANEL, true>
                        : multiply_strips<Kernel, ROWS, VECTORS, PANEL>;
    if (pass.b_step == IN_PLACE)
      return along_rows ? multiply_strips<Kernel, ROWS, VECTORS, IN_PLACE, true>
                        : multiply_strips<Kernel, ROWS, VECTORS, IN_PLACE>;
  }
  return multiply_strips<Kernel, ROWS, VECTORS>;
}

// Takes `strips` strips off the front of `a` and `c`.
template <class Kernel, int ROWS, int VECTORS>
INLINE void take_strips(Pass& pass, const Word*& a, int strips, Word*& c, i64 pitch) {
  if (strips) strips_for<Kernel, ROWS, VECTORS>(pass)(pass, a, strips, c, pitch);
  a += strips * ROWS * pass.a_row, c += strips * ROWS * pitch;
}

// Multiplies all rows by a panel of up to `VECTORS` whole vectors.
template <class Kernel, int VECTORS = Kernel::VECTORS>
void multiply_vectors(Pass& pass, const Word* a, int rows, int vectors, Word* c, i64 pitch) {
  constexpr int ROWS = Kernel::ROWS;
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return multiply_vectors<Kernel, VECTORS - 1>(pass, a, rows, vectors, c, pitch);
  if (rows > ROWS && rows % 2) {
    // One row alone takes as long as four. So the last strip starts a row early, and that row is put back.
    int last = rows % ROWS == ROWS - 1 ? ROWS : SHORT_STRIP, first = rows - last;
    Word* shared = c + first * pitch;
    Words kept[VECTORS];
    multiply_vectors<Kernel, VECTORS>(pass, a, first + 1, vectors, c, pitch);
    UNROLL for (int v = 0; v < VECTORS; v++) kept[v] = read<Words>(shared + v * LANES);
    multiply_vectors<Kernel, VECTORS>(pass, a + first * pass.a_row, last, vectors, shared, pitch);
    UNROLL for (int v = 0; v < VECTORS; v++) write(shared + v * LANES, kept[v]);
    return;
  }
  // Eight rows go faster as four and four than as six and two.
  int whole = rows / ROWS - (rows > ROWS && rows % ROWS == 2), rest = rows - whole * ROWS;
  take_strips<Kernel, ROWS, VECTORS>(pass, a, whole, c, pitch);
  take_strips<Kernel, SHORT_STRIP, VECTORS>(pass, a, rest / SHORT_STRIP, c, pitch);
  take_strips<Kernel, 1, VECTORS>(pass, a, rest % SHORT_STRIP, c, pitch);
}

}  // namespace pto
