// Deals out blocks to threads. Neighbouring blocks share operands or continue a stream of weights, so each thread
// goes through a stretch of them. One that runs out takes the far half of what another has left.
#pragma once
#include "simd.h"

namespace pto {

class Shares {
 public:
  struct Share {
    u64 stretch;             // its first block, and above that its end. launch.py sees that they fit
    char apart[CACHE_LINE];  // from the next thread's
  };

  Shares(void* room, i64 threads, i64 blocks) : shares((Share*)room), threads(threads) {
    for (i64 t = 0; t < threads; t++)
      shares[t].stretch = joined((blocks * t + threads - 1) / threads, (blocks * (t + 1) + threads - 1) / threads);
  }

  bool take(i64 thread, i64& block) {
    u64& own = shares[thread].stretch;
    for (u64 seen = load(own); first_of(seen) < end_of(seen);)
      if (replace(own, seen, seen + 1)) return block = first_of(seen), true;
    for (i64 other = thread + 1; other < thread + threads; other++) {
      u64& theirs = shares[other % threads].stretch;
      for (u64 seen = load(theirs); first_of(seen) < end_of(seen);) {
        block = (first_of(seen) + end_of(seen)) / 2;
        if (!replace(theirs, seen, joined(first_of(seen), block))) continue;
        __atomic_store_n(&own, joined(block + 1, end_of(seen)), __ATOMIC_RELAXED);
        return true;
      }
    }
    return false;
  }

 private:
  static u64 joined(u64 first, u64 end) { return first | end << 32; }
  static i64 first_of(u64 stretch) { return u32(stretch); }
  static i64 end_of(u64 stretch) { return stretch >> 32; }
  static u64 load(const u64& stretch) { return __atomic_load_n(&stretch, __ATOMIC_RELAXED); }
  // If it fails, `seen` becomes what is there.
  static bool replace(u64& stretch, u64& seen, u64 wanted) {
    return __atomic_compare_exchange_n(&stretch, &seen, wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
  }

  Share* shares;
  i64 threads;
};

}  // namespace pto
