// What a matmul fetches into L2 while it computes, since memory is idle then.
#pragma once
#include "micro.h"

namespace pto {

// One address for each turn of the innermost loop, which prefetches it.
struct Stream {
  u64 at;
  i64 step;
  INLINE void prefetch() { prefetch_l2((const void*)at), at += step; }
};

// Cuts a view into streams.
struct Lookahead {
  u64 start = 0;
  i64 stride = 0;
  int runs = 0, run_bytes = 0, run = 0, done = 0, short_step = 0;

  Lookahead() = default;
  // `in_pairs` trusts the processor to complete each pair of cache lines, which takes half as many turns.
  explicit Lookahead(const View& view, bool in_pairs = true) : short_step(in_pairs ? 2 * CACHE_LINE : CACHE_LINE) {
    View rows = view.lines();
    start = (u64)rows.data, stride = rows.row_stride * size_of(view.format);
    runs = rows.rows, run_bytes = rows.cols * size_of(view.format);
    if (stride == run_bytes) run_bytes *= runs, runs = 1;
  }

  Lookahead(const Word* copy, int words) : Lookahead({(const char*)copy, words, 1, 1, words, Format::FLOAT}) {}

  INLINE bool is_done() const { return run >= runs; }

  // Cuts each run into parts, and returns their bytes.
  INLINE i64 keep_first_of(int parts) { return run_bytes /= parts; }

  // Goes along a long run, or down a column of short ones.
  INLINE Stream take(int turns) {
    bool along = run_bytes > Singles::PANEL * 4;
    Stream stream{start + run * stride + done, along ? CACHE_LINE : stride};
    done += along ? turns * CACHE_LINE : short_step;
    if (done >= run_bytes) done = 0, run += along ? 1 : turns;
    return stream;
  }
};

// Remembers which frozen copy a thread went on to, from each. A model's next call goes the same way, also from
// one launch to the next. A copy may be freed at any time, so its address is only ever prefetched.
class Successors {
 public:
  Lookahead after(const Word* copy, i64 words) {
    Entry& entry = entries[(u64)copy * 0x9e3779b97f4a7c15 >> (64 - ENTRY_BITS)];
    if (last != &entry) last->next = copy, last->words = words, last = &entry;
    if (entry.copy != copy) entry = {copy};
    return entry.next ? Lookahead(entry.next, entry.words) : Lookahead();
  }

 private:
  struct Entry {
    const Word *copy, *next;
    i64 words;
  };
  static constexpr int ENTRY_BITS = 14;

  Entry entries[1 << ENTRY_BITS] = {};
  Entry* last = entries;
};

// Guesses which parts of its tensors a kernel will copy or pack next, from where each of its statements has been.
class Forecast {
 public:
  void forget() { launch++, first = end = 0; }

  // `statement` is any number that tells it from the others.
  void note(u64 statement, View view) {
    const i64 bytes = i64(view.rows) * view.cols * size_of(view.format);
    if (bytes < LEAST_BYTES || bytes > MOST_BYTES) return;
    Path& path = paths[statement % PATHS];
    if (path.launch != launch) return void(path = {launch, (u64)view.data});
    const i64 step = path.follow((u64)view.data);
    if (!step) return;
    view.data = (const char*)(path.last + step);
    first += end - first == QUEUED;  // the oldest guess is probably too late
    queue[end++ % QUEUED] = Lookahead(view, false);
  }

  INLINE bool is_done() const { return first == end; }
  INLINE Stream take(int turns) {
    Lookahead& oldest = queue[first % QUEUED];
    const Stream stream = oldest.take(turns);
    first += oldest.is_done();
    return stream;
  }

 private:
  static constexpr int PATHS = 251, QUEUED = 8, LEAST_BYTES = 2 << 10, MOST_BYTES = 128 << 10;

  // Two nested loops: some equal steps, and then a jump.
  struct Path {
    i64 launch;
    u64 last;
    i64 step, jump;
    int steps, period;

    // Returns the next step.
    i64 follow(u64 address) {
      const i64 taken = address - last;
      last = address;
      if (taken == step) steps++;
      else if (steps) jump = taken, period = steps, steps = 0;
      else step = taken, steps = 1;
      return period && steps == period ? jump : step;
    }
  };

  i64 launch = 1;
  u64 first = 0, end = 0;
  Path paths[PATHS] = {};
  Lookahead queue[QUEUED];
};

}  // namespace pto
