// Packed parts of tensors that the user has declared constant. They last from launch to launch, for all threads.
#pragma once
#include "heap.h"
#include "view.h"

namespace pto {

// How many rows and columns of a view share one of a micro-kernel's words. Only those along K do.
struct Packing {
  int rows = 1, cols = 1;

  int lines_of(const View& view) const { return (view.rows + rows - 1) / rows; }
  int words_of(const View& view) const { return (view.cols + cols - 1) / cols; }
  bool is(Packing other) const { return rows == other.rows && cols == other.cols; }
};

INLINE u64 hash_of(const View& view, int bits) { return ((u64)view.data * 0x9e3779b97f4a7c15) >> (64 - bits); }

// One tensor. frozen.py allocates it, zeroed, and fills in the first three.
struct Frozen {
  struct alignas(CACHE_LINE) Copy {
    View view;
    Packing packing;
    Copy* next;
    Word* words() { return (Word*)(this + 1); }
  };
  static constexpr int BUCKET_BITS = 9;

  const char *begin, *end;
  i64 room;  // bytes that copies may still take
  Copy* buckets[1 << BUCKET_BITS];

  Word* find(const View& view, Packing packing) const {
    Copy* copy = __atomic_load_n(&buckets[hash_of(view, BUCKET_BITS)], __ATOMIC_ACQUIRE);
    while (copy && !(copy->view.is(view) && copy->packing.is(packing))) copy = copy->next;
    return copy ? copy->words() : nullptr;
  }

  // Null if there is no room. Two threads may each add the same copy, which does no harm.
  template <class Fill> Word* add(const View& view, Packing packing, i64 bytes, Fill fill) {
    if (__atomic_load_n(&room, __ATOMIC_RELAXED) < bytes) return nullptr;
    __atomic_fetch_sub(&room, bytes, __ATOMIC_RELAXED);
    Copy *copy = (Copy*)allocate(sizeof(Copy) + bytes), **bucket = &buckets[hash_of(view, BUCKET_BITS)];
    *copy = {view, packing, __atomic_load_n(bucket, __ATOMIC_RELAXED)};
    fill(copy->words());
    while (!__atomic_compare_exchange_n(bucket, &copy->next, copy, true, __ATOMIC_RELEASE, __ATOMIC_RELAXED)) {}
    return copy->words();
  }

  void free_copies() {
    for (Copy*& first : buckets)
      while (Copy* copy = first) first = copy->next, free(copy);
  }
};

// Those of the graph that is running, in the order of their addresses.
struct FrozenTensors {
  Frozen* const* tensors = nullptr;
  i64 count = 0;

  Frozen* holding(const View& view) const {
    i64 low = 0;
    for (i64 high = count; low < high;)
      if (i64 middle = (low + high) / 2; tensors[middle]->begin <= view.data) low = middle + 1;
      else high = middle;
    return low && view.constant && view.lines().end() <= tensors[low - 1]->end ? tensors[low - 1] : nullptr;
  }
};

}  // namespace pto
