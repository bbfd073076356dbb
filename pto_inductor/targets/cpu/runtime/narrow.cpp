// Products with few rows or columns. Memory bounds them, so the large factor, `many`, is read once where it
// lies, a band of lines at a time, while the next band is fetched. Only the small one, `few`, is packed.
#include "gemm.h"
#include "micro.h"

namespace pto {
namespace {

constexpr int MOST_FEW = 16;
constexpr int SIDE = 4;                // vectors of `many` in the block of sums
constexpr int MOST_LINES = 32;         // of a band
constexpr int BAND_BYTES = 8 << 10;    // it stays in L1 while each group of `few` passes over it
constexpr int BYTES_AHEAD = 4 << 10;   // the least that hides memory's latency
constexpr int FEW_WORDS = 32 << 10;    // of a slice of K, which stay in L2
constexpr int MAX_DEPTH = 8 << 10;     // keeps long sums accurate

// One term, or a slice of its K.
struct Job {
  View lines;  // `many`, as it lies in memory
  View few;    // with K along its rows
  Word* sums;
  bool along;  // the lines run along K
  int band;    // lines at a time
};

// Walks through the bands of all jobs. After the last, it guesses that the next product goes on from there.
struct Cursor {
  const Job *job, *last;
  int line = 0;

  INLINE u64 address() const { return (u64)job->lines.data + line * stride(); }
  INLINE i64 stride() const { return job->lines.row_stride * size_of(job->lines.format); }
  INLINE int lines() const { return min(job->band, job->lines.rows - line); }
  INLINE void advance() {
    line += job->band;
    if (line >= job->lines.rows && job != last) job++, line = 0;
  }
};

// A band, and one group of the rows of `few`.
struct Pass {
  const char* data;
  i64 stride;  // in elements
  int lines, length;
  Packed few;
  Word* sums;
  i64 pitch;
  // The groups share out the fetching: each takes a part of every line of the band at `ahead`.
  u64 ahead;
  i64 ahead_stride;
  int groups;
};

// Copies the end of some lines, and fills up `padded_lines` of `padded_bytes` with zeros.
NOINLINE void pad(void* to, int padded_lines, int padded_bytes, const void* from, i64 stride, int lines, int bytes) {
  for (int at = 0; at < padded_lines * padded_bytes; at += VECTOR_BYTES) write((char*)to + at, Words{});
  for (int line = 0; line < lines; line++)
    copy_bytes((char*)to + line * padded_bytes, (const char*)from + line * stride, bytes);
}

// Lane `i` of the result is the sum of all lanes of the `i`th argument.
template <class V> INLINE V sum_each(V a, V b, V c, V d) {
#define FIRST_TWO(i) (i / 4 * 4 + i % 4 / 2 + i % 2 * LANES)
#define LAST_TWO(i) (FIRST_TWO(i) + 2)
  constexpr int D = 2;
  V ab = SHUFFLE(a, b, FIRST_TWO) + SHUFFLE(a, b, LAST_TWO), cd = SHUFFLE(c, d, FIRST_TWO) + SHUFFLE(c, d, LAST_TWO);
  V quads = SHUFFLE(ab, cd, UPPER_ROW) + SHUFFLE(ab, cd, LOWER_ROW);
  if constexpr (LANES == 4) return quads;
  else return fold_lanes<4>(quads, [](V x, V y) LAMBDA { return x + y; });
}

// For lines along K: the dot products of four at a time with each row of `few`.
template <class Kernel, class T, int FEW> NOINLINE void dot_lines(const Pass& pass) {
  using Sum = typename Kernel::Sum;
  // One row has too few sums to hide their latency, so it has a set for each half of a turn.
  constexpr int STEP = LANES * Kernel::STEPS, TURN = 2 * STEP, SETS = FEW == 1 ? 2 : 1;
  const int rest = pass.length % TURN, whole = pass.length - rest;
  const i64 few_pitch = pass.few.row_stride, ahead_stride = pass.ahead_stride;
  const i64 ahead_step = (TURN * sizeof(T) + pass.groups - 1) / pass.groups;
  for (int line = 0; line < pass.lines; line += SIDE) {
    const int lines = min(SIDE, pass.lines - line);
    const T* many = (const T*)pass.data + line * pass.stride;
    alignas(CACHE_LINE) T tail[SIDE][TURN];
    if (rest) pad(tail, SIDE, sizeof *tail, many + whole, pass.stride * sizeof(T), lines, rest * sizeof(T));
    i64 offsets[SIDE];
    UNROLL for (int i = 0; i < SIDE; i++) offsets[i] = min(i, lines - 1) * pass.stride;
    Sum sums[SETS][FEW][SIDE] = {};
    const Word* few = pass.few.data;
    u64 ahead = pass.ahead + line * ahead_stride;
    const T* end = many + whole;
    for (bool has_tail = rest;; has_tail = false) {
      for (; many != end; many = opaque(many + TURN), few = opaque(few + 2 * LANES)) {
        UNROLL for (int i = 0; i < SIDE; i++)
          UNROLL for (int byte = 0; byte < int(TURN * sizeof(T)); byte += CACHE_LINE)
            prefetch_l2((const void*)ahead, i * ahead_stride + byte);
        ahead = opaque(ahead + ahead_step);
        UNROLL for (int step = 0; step < 2; step++) {
          Words rows[FEW];
          UNROLL for (int f = 0; f < FEW; f++) rows[f] = read<Words>(few + f * few_pitch + step * LANES);
          UNROLL for (int i = 0; i < SIDE; i++) {
            Words x = Kernel::along(many + (i ? offsets[i] : 0) + step * STEP);
            UNROLL for (int f = 0; f < FEW; f++) Kernel::add_products(sums[step % SETS][f][i], x, rows[f]);
          }
        }
      }
      if (!has_tail) break;
      many = tail[0], end = many + TURN;
      UNROLL for (int i = 0; i < SIDE; i++) offsets[i] = i * TURN;
    }
    UNROLL for (int f = 0; f < FEW; f++) {
      Sum(&parts)[SIDE] = sums[0][f];
      if constexpr (SETS > 1) UNROLL for (int i = 0; i < SIDE; i++) parts[i] += sums[1][f][i];
      Sum total = (Sum)((Ints)sum_each(parts[0], parts[1], parts[2], parts[3]) & (lane_numbers() < lines));
      using Four = Vector<decltype(+total[0]), SIDE>;
      Word* to = pass.sums + f * pass.pitch + line;
      write(to, read<Four>(to) + Four{total[0], total[1], total[2], total[3]});
    }
  }
}

// For lines across K: their sum, weighted by each row of `few`, four vectors at a time.
template <class Kernel, class T, int FEW> NOINLINE void weigh_lines(const Pass& pass) {
  using Sum = typename Kernel::Sum;
  constexpr int WIDTH = SIDE * LANES, STEPS = Kernel::STEPS;
  const int depth = (pass.lines + STEPS - 1) / STEPS;
  const i64 few_pitch = pass.few.row_stride, few_step = pass.few.step, ahead_stride = pass.ahead_stride;
  const i64 ahead_step = (WIDTH * sizeof(T) + pass.groups - 1) / pass.groups;
  for (int col = 0; col < pass.length; col += WIDTH) {
    const int cols = min(WIDTH, pass.length - col);
    const T* many = (const T*)pass.data + col;
    i64 stride = pass.stride;
    alignas(CACHE_LINE) T tail[MOST_LINES][WIDTH];
    if (cols < WIDTH || pass.lines % STEPS) {
      pad(tail, depth * STEPS, sizeof *tail, many, stride * sizeof(T), pass.lines, cols * sizeof(T));
      many = tail[0], stride = WIDTH;
    }
    Sum sums[FEW][SIDE] = {};
    const Word* few = pass.few.data;
    u64 ahead = pass.ahead + col / WIDTH * ahead_step;
    NO_UNROLL for (int left = depth; left; left--, many += STEPS * stride, few = opaque(few + few_step)) {
      UNROLL for (int step = 0; step < STEPS; step++, ahead += ahead_stride)
        UNROLL for (int byte = 0; byte < int(WIDTH * sizeof(T)); byte += CACHE_LINE)
          prefetch_l2((const void*)ahead, byte);
      Words weights[FEW];
      UNROLL for (int f = 0; f < FEW; f++) weights[f] = splat(few[f * few_pitch]);
      UNROLL for (int i = 0; i < SIDE; i++) {
        Words x = Kernel::across(many + i * LANES, stride);
        UNROLL for (int f = 0; f < FEW; f++) Kernel::add_products(sums[f][i], x, weights[f]);
      }
    }
    if (cols < WIDTH)  // 0 times infinity must not reach the sums of another term
      UNROLL for (int i = 0; i < SIDE; i++)
        UNROLL for (int f = 0; f < FEW; f++) sums[f][i] = (Sum)((Ints)sums[f][i] & (lane_numbers() < cols - i * LANES));
    Word* to = pass.sums + col;
    UNROLL for (int f = 0; f < FEW; f++, to += pass.pitch)
      UNROLL for (int i = 0; i < SIDE; i++) write(to + i * LANES, read<Sum>(to + i * LANES) + sums[f][i]);
  }
}

using Routine = void (*)(const Pass&);

template <class Kernel, class T, int FEW = Kernel::FEW> INLINE Routine routine_for(const T* type, bool along, int few) {
  if constexpr (FEW > 1)
    if (few < FEW) return routine_for<Kernel, T, FEW - 1>(type, along, few);
  return along ? dot_lines<Kernel, T, FEW> : weigh_lines<Kernel, T, FEW>;
}

// The rows of `few`, cut into even groups that fit the registers. The first `larger` have one more.
struct Groups {
  int count, size, larger;
  Routine routines[2];

  template <class Kernel, class T> static INLINE Groups of(const T* type, const Job& job) {
    int count = (job.few.rows + Kernel::FEW - 1) / Kernel::FEW, size = job.few.rows / count;
    return {count, size, job.few.rows % count,
            {routine_for<Kernel>(type, job.along, size), routine_for<Kernel>(type, job.along, size + 1)}};
  }
};

// `dot_lines` needs rows along K, with zeros up to a whole turn. `weigh_lines` takes any strides.
Packed pack_few(PackCache& cache, const Job& job, int steps) {
  if (!job.along && job.few.format == Format::FLOAT)
    return {(const Word*)job.few.data, job.few.row_stride, job.few.col_stride};
  bool turned = !job.along && job.few.is_turned();
  View lines = turned ? job.few.transposed() : job.few;
  Packing packing = turned ? Packing{steps, 1} : Packing{1, steps};
  int words = round_up(packing.words_of(lines), LANES), pitch = words + LANES;
  lines.constant = false;  // it is not worth keeping
  Word* packed = cache.packed(lines, packing, pitch);
  if (turned) return {packed, 1, pitch};
  for (int row = 0; row < lines.rows; row++) write(packed + row * pitch + words, Words{});
  return {packed, pitch, 1};
}

void run_jobs(PackCache& cache, const Job* first, const Job* last, i64 pitch) {
  Cursor ahead{first, last};
  for (i64 fetched = 0; fetched < BYTES_AHEAD; ahead.advance()) {
    i64 bytes = ahead.job->lines.cols * size_of(ahead.job->lines.format);
    for (int line = 0; line < ahead.lines() && bytes < BYTES_AHEAD; line++)
      for (i64 byte = 0; byte < bytes; byte += CACHE_LINE)
        prefetch_l2((const void*)ahead.address(), line * ahead.stride() + byte);
    fetched += max(ahead.lines(), SIDE) * max<i64>(bytes, CACHE_LINE);
  }
  const bool is_integer = first->lines.format == Format::INT8;
  const int steps = is_integer ? Integers::STEPS : 1;
  Packed few;
  Groups groups;
  for (const Job* job = first; job <= last; job++) {
    const View& lines = job->lines;
    // Terms that come from the pages of one tile have much in common.
    bool is_alike = job != first && job->along == job[-1].along && job->few.rows == job[-1].few.rows &&
                    lines.format == job[-1].lines.format;
    if (!is_alike || !job->few.is(job[-1].few)) few = pack_few(cache, *job, steps);
    if (!is_alike && is_integer) groups = Groups::of<Integers>((const i8*)nullptr, *job);
    else if (!is_alike)
      with_float_type(lines.format, [&](auto* type) LAMBDA { groups = Groups::of<Singles>(type, *job); });
    const int share = lines.cols * size_of(lines.format) / groups.count;
    for (int line = 0; line < lines.rows; line += job->band, ahead.advance()) {
      Pass pass{lines.at(line, 0), lines.row_stride, min(job->band, lines.rows - line), lines.cols, few, job->sums,
                pitch, ahead.address(), ahead.stride(), groups.count};
      if (job->along) pass.sums += line;
      else pass.few.data += line / steps * few.step;
      for (int group = 0; group < groups.count; group++, pass.ahead += share) {
        bool is_larger = group < groups.larger;
        groups.routines[is_larger](pass);
        pass.few.data += (groups.size + is_larger) * few.row_stride, pass.sums += (groups.size + is_larger) * pitch;
      }
    }
  }
}

// `sums` has a row for each row of the target, or with `turned`, for each column.
template <class T>
void deliver(const T* sums, i64 pitch, bool turned, const Target& target, int rows, int cols, bool accumulate) {
  for (int r = 0; r < rows; r++) {
    T* to = (T*)target.at(r, 0);
    const T* from = sums + (turned ? r : r * pitch);
    int c = 0;
    for (; !turned && c + LANES <= cols; c += LANES)
      write(to + c, read<Vector<T>>(from + c) + (accumulate ? read<Vector<T>>(to + c) : Vector<T>{}));
    for (i64 step = turned ? pitch : 1; c < cols; c++) to[c] = from[c * step] + (accumulate ? to[c] : 0);
  }
}

}  // namespace

bool is_narrow(const Factors& term, int rows, int cols) {
  // A short dot product spends most of its time on adding up its lanes.
  bool along = !(cols < rows ? term.left : term.right.transposed()).is_turned();
  return min(rows, cols) <= (along && term.left.cols < 8 * LANES ? SIDE : MOST_FEW);
}

void multiply_narrow(Packs& packs, const Factors* terms, int count, const Target& target, int rows, int cols,
                     bool accumulate) {
  FlushSubnormals flush;
  const bool turned = cols < rows;
  const int few = min(rows, cols), slice = min(MAX_DEPTH, FEW_WORDS / few / 256 * 256);
  const i64 pitch = round_up(max(rows, cols), LANES) + SIDE * LANES;
  Word* sums = (Word*)packs.narrow_sums.reserve(few * pitch * sizeof(Word));
  __builtin_memset(sums, 0, few * pitch * sizeof(Word));

  int slices = 0;
  for (int t = 0; t < count; t++) slices += terms[t].left.cols <= slice ? 1 : terms[t].left.cols / slice + 1;
  Job *jobs = (Job*)packs.narrow_jobs.reserve(slices * sizeof(Job)), *end = jobs;
  for (const Factors* term = terms; term != terms + count; term++) {
    View large = turned ? term->left : term->right.transposed(), small = turned ? term->right.transposed() : term->left;
    Word* corner = sums + (turned ? term->col * pitch + term->row : term->row * pitch + term->col);
    for (int k = 0; k < large.cols; k += slice) {
      int depth = min(slice, large.cols - k), least = large.is_turned() ? 2 * SIDE : SIDE;
      View lines = large.part(0, k, large.rows, depth).lines();
      int band = clamp(BAND_BYTES / (lines.cols * size_of(lines.format)) / SIDE * SIDE, least, MOST_LINES);
      *end++ = {lines, small.part(0, k, small.rows, depth), corner, !large.is_turned(), band};
    }
  }
  run_jobs(packs.left, jobs, end - 1, pitch);
  if (terms->left.format == Format::INT8) deliver((const i32*)sums, pitch, turned, target, rows, cols, accumulate);
  else deliver((const float*)sums, pitch, turned, target, rows, cols, accumulate);
}

}  // namespace pto
