// Products with few rows or columns. Memory bounds them, so the large factor, `many`, is read once where it
// lies, a band of lines at a time, while the next band is fetched. Only the small one, `few`, is packed.
#include "gemm.h"
#include "micro.h"

namespace pto {
namespace {

constexpr int MOST_FEW = 16;
constexpr int SIDE = 4;                // vectors of `many` in the block of sums
constexpr int STREAMS = 8;             // lines side by side, where they run across K
constexpr int MOST_LINES = 32;         // of a band
constexpr int BAND_BYTES = 8 << 10;    // it stays in L1 while each group of `few` passes over it
constexpr int BYTES_AHEAD = 4 << 10;   // the least that hides memory's latency
constexpr int FEW_WORDS = 32 << 10;    // of a slice of K, which stay in L2
constexpr int MAX_DEPTH = 8 << 10;     // keeps long sums accurate

// Lines that are read side by side, and `turns` more after each of them.
struct Band {
  const char* data;
  i64 gap, stride;  // bytes to the line beside, and to the line after
  int side, turns;
};

// One term, or a slice of its K. The processor fetches several long streams faster than one, so the lines of a
// band lie far apart where they can.
struct Job {
  View lines;  // `many`, as it lies in memory
  View few;    // with K along its rows
  Word* sums;
  bool along;  // the lines run along K
  int side, spacing, turns;
  int step, span;  // a band starts at every `step`th line, of the first `span`

  Job(const View& many, const View& few, Word* sums)
      : lines(many.lines()), few(few), sums(sums), along(!many.is_turned()) {
    const int fitting = BAND_BYTES / (lines.cols * size_of(lines.format));
    const bool is_stream = lines.row_stride == lines.cols && lines.rows >= 8 * STREAMS && lines.format != Format::INT8;
    if (along || is_stream) {
      side = along ? SIDE : STREAMS, span = spacing = (lines.rows + side - 1) / side;
      step = turns = along ? max(fitting / SIDE, 1) : 1;
    } else {
      step = side = clamp(fitting / SIDE * SIDE, STREAMS, MOST_LINES), span = lines.rows, spacing = turns = 1;
    }
  }

  // Widening both halves of a word where they lie takes two thirds of the instructions.
  INLINE bool in_pairs() const {
    return along && few.rows == 1 && !few.is_turned() && lines.format == Format::BFLOAT && few.format == Format::BFLOAT;
  }
  INLINE i64 stride() const { return lines.row_stride * size_of(lines.format); }
  INLINE Band band(int line) const {
    const i64 stride = this->stride();
    int taken = side;
    if (line + (side - 1) * spacing >= lines.rows) taken = (lines.rows - line + spacing - 1) / spacing;
    return {(const char*)((u64)lines.data + line * stride), spacing * stride, stride, taken, min(turns, span - line)};
  }
};

// Walks through the bands of all jobs, and then stays at the last.
struct Cursor {
  const Job *job, *last;
  int line = 0;

  INLINE Band band() const { return job->band(line); }
  INLINE bool advance() {
    if (line + job->step < job->span) line += job->step;
    else if (job != last) job++, line = 0;
    else return false;
    return true;
  }
};

// A band, and one group of the rows of `few`.
struct Pass {
  Band band;
  int length;
  int spacing, lines_left;  // of `dot_lines`
  Packed few;
  Word* sums;
  i64 pitch;
  Band ahead;  // the groups share out its fetching: each takes a part of every line
  int groups;
};

// Copies the end of some lines, and fills up `padded_lines` of `padded_bytes` with zeros.
NOINLINE void pad(void* to, int padded_lines, int padded_bytes, const void* from, i64 stride, int lines, int bytes) {
  for (int at = 0; at < padded_lines * padded_bytes; at += VECTOR_BYTES) write((char*)to + at, Words{});
  for (int line = 0; line < lines; line++)
    copy_bytes((char*)to + line * padded_bytes, (const char*)from + line * stride, bytes);
}

// For lines along K: the dot products of four at a time with each row of `few`.
template <class Kernel, class T, int FEW> NOINLINE void dot_lines(const Pass& pass) {
  using Sum = typename Kernel::Sum;
  // One row has too few sums to hide their latency, so it has a set for each half of a turn.
  constexpr int STEP = LANES * Kernel::STEPS, TURN = 2 * STEP, SETS = FEW == 1 ? 2 : 1;
  const int rest = pass.length % TURN, whole = (pass.length - rest) * sizeof(T);
  const i64 few_pitch = pass.few.row_stride * sizeof(Word), ahead_gap = pass.ahead.gap;
  const i64 ahead_step = (TURN * sizeof(T) + pass.groups - 1) / pass.groups;
  const i64 spacing = pass.spacing;
  for (int line = 0, lines = pass.band.side; line < pass.band.turns; line++) {
    lines -= line + (lines - 1) * spacing >= pass.lines_left;
    const char* many = pass.band.data + line * pass.band.stride;
    alignas(CACHE_LINE) T tail[SIDE][TURN];
    if (rest) pad(tail, SIDE, sizeof *tail, many + whole, pass.band.gap, lines, rest * sizeof(T));
    // With a line missing, the first is read in its place.
    i64 offsets[SIDE];
    UNROLL for (int i = 0; i < SIDE; i++) offsets[i] = i < lines ? i * pass.band.gap : 0;
    Sum sums[SETS][FEW][SIDE] = {};
    const char* few = (const char*)pass.few.data;
    auto turn = [&]() LAMBDA {
      UNROLL for (int step = 0; step < 2; step++) {
        Words rows[FEW];
        UNROLL for (int f = 0; f < FEW; f++) rows[f] = read<Words>(few + f * few_pitch + step * VECTOR_BYTES);
        UNROLL for (int i = 0; i < SIDE; i++) {
          if (i) offsets[i] = opaque(offsets[i]);
          Words x = Kernel::along((const T*)(many + offsets[i]) + step * STEP);
          UNROLL for (int f = 0; f < FEW; f++) Kernel::add_products(sums[step % SETS][f][i], x, rows[f]);
        }
      }
      many = opaque(many + TURN * sizeof(T)), few = opaque(few + 2 * VECTOR_BYTES);
    };
    u64 ahead = (u64)pass.ahead.data + line * pass.ahead.stride;
    NO_UNROLL for (const char* end = many + whole; many != end; ahead = opaque(ahead + ahead_step)) {
      UNROLL for (int i = 0; i < SIDE; i++)
        UNROLL for (int byte = 0; byte < int(TURN * sizeof(T)); byte += CACHE_LINE)
          prefetch_stream((const void*)ahead, i * ahead_gap + byte);
      turn();
    }
    if (rest) {
      many = (const char*)tail;
      UNROLL for (int i = 0; i < SIDE; i++) offsets[i] = i * sizeof *tail;
      turn();
    }
    UNROLL for (int f = 0; f < FEW; f++) {
      Sum(&parts)[SIDE] = sums[0][f];
      if constexpr (SETS > 1) UNROLL for (int i = 0; i < SIDE; i++) parts[i] += sums[1][f][i];
      const Sum total = sum_each(parts[0], parts[1], parts[2], parts[3]);
      auto* to = (decltype(+total[0])*)pass.sums + f * pass.pitch + line;
      auto add = [&](int i) LAMBDA { to[i * spacing] += total[i]; };
      if (lines == SIDE) add(0), add(1), add(2), add(3);
      else NO_UNROLL for (int i = 0; i < lines; i++) add(i);
    }
  }
}

// For lines across K: their sum, weighted by each row of `few`, four vectors at a time.
template <class Kernel, class T, int FEW> NOINLINE void weigh_lines(const Pass& pass) {
  using Sum = typename Kernel::Sum;
  constexpr int WIDTH = SIDE * LANES, STEPS = Kernel::STEPS;
  const int lines = pass.band.side, depth = (lines + STEPS - 1) / STEPS;
  const i64 few_pitch = pass.few.row_stride, few_step = pass.few.step, ahead_gap = pass.ahead.gap;
  const i64 ahead_step = (WIDTH * sizeof(T) + pass.groups - 1) / pass.groups;
  for (int col = 0; col < pass.length; col += WIDTH) {
    const int cols = min(WIDTH, pass.length - col);
    const T* many = (const T*)pass.band.data + col;
    i64 stride = pass.band.gap >> __builtin_ctz(sizeof(T));
    alignas(CACHE_LINE) T tail[MOST_LINES][WIDTH];
    if (cols < WIDTH || lines % STEPS) {
      pad(tail, depth * STEPS, sizeof *tail, many, pass.band.gap, lines, cols * sizeof(T));
      many = tail[0], stride = WIDTH;
    }
    Sum sums[FEW][SIDE] = {};
    const Word* few = pass.few.data;
    u64 ahead = (u64)pass.ahead.data + col / WIDTH * ahead_step;
    NO_UNROLL for (int left = depth; left; left--, many += STEPS * stride, few = opaque(few + few_step)) {
      UNROLL for (int step = 0; step < STEPS; step++, ahead += ahead_gap)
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
Packed pack_few(Packs& packs, const Job& job, int steps) {
  if (job.in_pairs()) {
    const int bytes = job.few.cols * sizeof(bfloat), padded = round_up(bytes, 2 * VECTOR_BYTES);
    char* row = packs.narrow_row.reserve(padded);
    pad(row, 1, padded, job.few.data, 0, 1, bytes);
    return {(const Word*)row, 0, 1};
  }
  if (!job.along && job.few.format == Format::FLOAT)
    return {(const Word*)job.few.data, job.few.row_stride, job.few.col_stride};
  bool turned = !job.along && job.few.is_turned();
  View lines = turned ? job.few.transposed() : job.few;
  Packing packing = turned ? Packing{steps, 1} : Packing{1, steps};
  int words = round_up(packing.words_of(lines), LANES), pitch = words + LANES;
  lines.constant = false;  // it is not worth keeping
  Word* packed = packs.left.packed(lines, packing, pitch);
  if (turned) return {packed, 1, pitch};
  for (int row = 0; row < lines.rows; row++) write(packed + row * pitch + words, Words{});
  return {packed, pitch, 1};
}

// Looking up a page of memory takes as long as reading it, so all of them are asked for at once.
void touch_pages(const Job* first, const Job* last) {
  constexpr int PAGE_BYTES = 4096, MOST_LINES_TOUCHED = 64;
  for (const Job* job = first; job <= last && job->lines.rows <= MOST_LINES_TOUCHED; job++)
    for (i64 byte = 0; byte < job->lines.rows * job->stride(); byte += max<i64>(job->stride(), PAGE_BYTES))
      prefetch_l2(job->lines.data, byte), prefetch_l2(job->lines.data, byte + CACHE_LINE);
}

// There is room for one more job after the last.
void run_jobs(Packs& packs, const Job* first, Job* last, i64 pitch) {
  // Guess that a later product goes on where this one ends, unless this one comes from pages.
  const bool goes_on = first == last && last->lines.constant;
  last[1] = *last, last[1].lines.data = (const char*)((u64)last->lines.data + last->lines.rows * last->stride());
  Cursor ahead{first, last + goes_on};
  if (first != last && first->lines.constant) touch_pages(first, last);
  for (i64 fetched = 0; fetched < BYTES_AHEAD;) {
    const Band band = ahead.band();
    const i64 bytes = ahead.job->lines.cols * size_of(ahead.job->lines.format);
    for (int turn = 0; turn < band.turns && bytes < BYTES_AHEAD; turn++)
      for (int i = 0; i < band.side; i++)
        for (i64 byte = 0; byte < bytes; byte += CACHE_LINE)
          prefetch_l2(band.data, turn * band.stride + i * band.gap + byte);
    fetched += ahead.advance() ? band.turns * band.side * bytes : BYTES_AHEAD;
  }
  const bool is_integer = first->lines.format == Format::INT8;
  const int steps = is_integer ? Integers::STEPS : 1;
  Packed few;
  Groups groups;
  for (const Job* job = first; job <= last; job++) {
    const View& lines = job->lines;
    // Terms that come from the pages of one tile have much in common.
    bool is_alike = job != first && job->along == job[-1].along && job->few.rows == job[-1].few.rows &&
                    lines.format == job[-1].lines.format && job->in_pairs() == job[-1].in_pairs();
    if (!is_alike || !job->few.is(job[-1].few)) few = pack_few(packs, *job, steps);
    if (job->in_pairs()) groups = {1, 1, 0, {dot_lines<BfloatPairs, bfloat, 1>}};
    else if (!is_alike && is_integer) groups = Groups::of<Integers>((const i8*)nullptr, *job);
    else if (!is_alike)
      with_float_type(lines.format, [&](auto* type) LAMBDA { groups = Groups::of<Singles>(type, *job); });
    const int share = lines.cols * size_of(lines.format) / groups.count;
    // A band ahead of long lines would leave L1, and lines that follow one another are one long line.
    const bool is_unbroken = first == last && lines.row_stride == lines.cols;
    const bool is_long = job->along && groups.count == 1 && (share >= BYTES_AHEAD || is_unbroken);
    for (int line = 0; line < job->span; line += job->step, ahead.advance()) {
      Pass pass{job->band(line), lines.cols, job->spacing, lines.rows - line, few, job->sums, pitch, ahead.band(),
                groups.count};
      if (is_long) pass.ahead = pass.band, pass.ahead.data += STREAM_LEAD;
      if (job->along) pass.sums += line;
      else pass.few.data += line / steps * few.step, pass.few.step *= job->spacing;
      for (int group = 0; group < groups.count; group++, pass.ahead.data += share) {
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
  if (turned) {
    const int upper_rows = min(target.split, rows);
    for (int c = 0; c < cols; c++, sums += pitch)
      for (int first = 0, end = upper_rows; first < rows; first = end, end = rows) {
        T* to = (T*)target.at(first, c);
        const i64 step = target.pitch;
        if (accumulate) for (int r = first; r < end; r++, to += step) *to += sums[r];
        else _Pragma("GCC unroll 4") for (int r = first; r < end; r++, to += step) *to = sums[r];
      }
    return;
  }
  for (int r = 0; r < rows; r++, sums += pitch) {
    T* to = (T*)target.at(r, 0);
    int c = 0;
    for (; c + LANES <= cols; c += LANES)
      write(to + c, read<Vector<T>>(sums + c) + (accumulate ? read<Vector<T>>(to + c) : Vector<T>{}));
    for (; c < cols; c++) to[c] = sums[c] + (accumulate ? to[c] : 0);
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
  Job *jobs = (Job*)packs.narrow_jobs.reserve((slices + 1) * sizeof(Job)), *end = jobs;
  for (const Factors* term = terms; term != terms + count; term++) {
    View large = turned ? term->left : term->right.transposed(), small = turned ? term->right.transposed() : term->left;
    Word* corner = sums + (turned ? term->col * pitch + term->row : term->row * pitch + term->col);
    for (int k = 0; k < large.cols; k += slice) {
      int depth = min(slice, large.cols - k);
      *end++ = Job(large.part(0, k, large.rows, depth), small.part(0, k, small.rows, depth), corner);
    }
  }
  run_jobs(packs, jobs, end - 1, pitch);
  if (terms->left.format == Format::INT8) deliver((const i32*)sums, pitch, turned, target, rows, cols, accumulate);
  else deliver((const float*)sums, pitch, turned, target, rows, cols, accumulate);
}

}  // namespace pto
