// The micro-kernel: strips of a few rows pass over one panel, with their sums in registers.
#pragma once
#include "view.h"

namespace pto {

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int PANEL_VECTORS = 4;  // 24 sums in 32 registers
#else
constexpr int PANEL_VECTORS = 2;  // 12 sums in 16 registers
#endif
constexpr int PANEL = PANEL_VECTORS * LANES;
constexpr int STRIP = 6;
constexpr int REGISTER_ROW = 64;  // vector functions like rows of one register, so such tiles are read unpacked
constexpr int TURN = 4;           // steps along K in one turn of the innermost loop
constexpr int SEGMENTS = 4;       // of a strip, each with its own stream to prefetch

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
  bool pairs;  // each word of the operands holds two steps along K, in bf16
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

INLINE void add_pair_products(Floats& sum, Floats x, Floats y) {
#if defined(__AVX512F__) && BF16_DOT_PRODUCTS
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
#elif defined(__aarch64__) && BF16_DOT_PRODUCTS
  asm(".arch armv8.2-a+bf16\n\tbfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(x), "w"(y));
#else  // what they mean. With BF16_DOT_PRODUCTS=0, any processor can test the rest
  sum += from_bfloat((Words)x) * from_bfloat((Words)y);
  sum += from_bfloat((Words)x >> 16) * from_bfloat((Words)y >> 16);
#endif
}

// With a `B_STEP`, that and a stride of one in the left operand are built in. With 0, any strides will do.
template <int ROWS, int VECTORS, bool PAIRS, int B_STEP = 0, bool ALONG_ROWS = false>
NOINLINE void multiply_strips(Pass& pass, const float* a_strip, int strips, float* c, i64 pitch) {
  constexpr bool DOWN_COLUMNS = B_STEP && !ALONG_ROWS;
  // The processor's own prefetcher keeps up with one adjacent line for each step.
  constexpr int PREFETCHED_BYTES = B_STEP * 4 > CACHE_LINE ? VECTORS * VECTOR_BYTES : 0, BYTES_AHEAD = 1024;
  const i64 a_step = pass.a_step, b_step = B_STEP ? B_STEP : pass.b_step;
  const int segments = pass.ahead.runs ? SEGMENTS : 1, turns = pass.depth / (segments * TURN);
  i64 offsets[ROWS];
  UNROLL for (int r = 0; r < ROWS; r++) offsets[r] = DOWN_COLUMNS ? r : r * pass.a_row;
  for (; strips; strips--, a_strip += ROWS * pass.a_row) {
    const float *a = a_strip, *b = pass.b;
    Floats sums[ROWS][VECTORS];
    UNROLL for (int r = 0; r < ROWS; r++) UNROLL for (int v = 0; v < VECTORS; v++) sums[r][v] = Floats{};
    auto advance = [&](int steps) LAMBDA {
      UNROLL for (int k = 0; k < steps; k++, b += b_step) {
        Floats across[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) across[v] = read<Floats>(b + v * LANES);
        UNROLL for (int byte = 0; byte < PREFETCHED_BYTES; byte += 2 * CACHE_LINE) prefetch_l1(b, BYTES_AHEAD + byte);
        UNROLL for (int r = 0; r < ROWS; r++) {
          if (r && !DOWN_COLUMNS) offsets[r] = opaque(offsets[r]);
          Floats down = splat(a[offsets[r] + (ALONG_ROWS ? k : 0)]);
          UNROLL for (int v = 0; v < VECTORS; v++)
            if constexpr (PAIRS) add_pair_products(sums[r][v], down, across[v]);
            else add_product(sums[r][v], down, across[v]);
        }
        if (!ALONG_ROWS) a = opaque(a + a_step);
      }
      if (ALONG_ROWS) a = opaque(a + steps);
    };
    int left = pass.depth;
    if constexpr (B_STEP != 0) {
      NO_UNROLL for (int segment = 0; segment < segments; segment++) {
        Stream ahead = pass.ahead.take(turns, a);
        for (const float* end = b + turns * TURN * B_STEP; b != end; b = opaque(b)) {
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

template <int ROWS, int VECTORS, bool PAIRS> INLINE auto micro_kernel(const Pass& pass) {
  if constexpr (VECTORS == PANEL_VECTORS && ROWS > 1) {
    constexpr int IN_PLACE = PAIRS ? PANEL : REGISTER_ROW;  // pairs are always packed
    bool along_rows = pass.a_step == 1;
    if (pass.b_step == PANEL)
      return along_rows ? multiply_strips<ROWS, VECTORS, PAIRS, PANEL, true>
                        : multiply_strips<ROWS, VECTORS, PAIRS, PANEL>;
    if (pass.b_step == IN_PLACE)
      return along_rows ? multiply_strips<ROWS, VECTORS, PAIRS, IN_PLACE, true>
                        : multiply_strips<ROWS, VECTORS, PAIRS, IN_PLACE>;
  }
  return multiply_strips<ROWS, VECTORS, PAIRS>;
}

// Takes `strips` strips off the front of `a` and `c`.
template <int ROWS, int VECTORS>
INLINE void take_strips(Pass& pass, const float*& a, int strips, float*& c, i64 pitch) {
  auto multiply = pass.pairs ? micro_kernel<ROWS, VECTORS, HAS_DOT_PRODUCTS>(pass)
                             : micro_kernel<ROWS, VECTORS, false>(pass);
  if (strips) multiply(pass, a, strips, c, pitch);
  a += strips * ROWS * pass.a_row, c += strips * ROWS * pitch;
}

// Multiplies all rows by a panel of up to `VECTORS` whole vectors.
template <int VECTORS = PANEL_VECTORS>
void multiply_vectors(Pass& pass, const float* a, int rows, int vectors, float* c, i64 pitch) {
  if constexpr (VECTORS > 1)
    if (vectors < VECTORS) return multiply_vectors<VECTORS - 1>(pass, a, rows, vectors, c, pitch);
  if (rows > STRIP && rows % 2) {
    // One row alone takes as long as four. So the last strip starts a row early, and that row is put back.
    int last = rows % STRIP == 5 ? STRIP : 4, first = rows - last;
    float* shared = c + first * pitch;
    Floats kept[VECTORS];
    multiply_vectors<VECTORS>(pass, a, first + 1, vectors, c, pitch);
    UNROLL for (int v = 0; v < VECTORS; v++) kept[v] = read<Floats>(shared + v * LANES);
    multiply_vectors<VECTORS>(pass, a + first * pass.a_row, last, vectors, shared, pitch);
    UNROLL for (int v = 0; v < VECTORS; v++) write(shared + v * LANES, kept[v]);
    return;
  }
  // Eight rows go faster as four and four than as six and two.
  int whole = rows / STRIP - (rows > STRIP && rows % STRIP == 2), rest = rows - whole * STRIP;
  take_strips<STRIP, VECTORS>(pass, a, whole, c, pitch);
  take_strips<4, VECTORS>(pass, a, rest / 4, c, pitch);
  take_strips<1, VECTORS>(pass, a, rest % 4, c, pitch);
}

}  // namespace pto
