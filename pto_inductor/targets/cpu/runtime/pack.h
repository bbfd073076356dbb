// Dense copies of matmul operands, and the cache that keeps them.
#pragma once
#include "heap.h"
#include "view.h"

namespace pto {

// Writes `view` as rows of fp32, or of PAIRS, that are `pitch` apart, padded with zeros to whole vectors.
void pack(float* to, i64 pitch, const View& view);

// `to` gets `cols` rows. Pitches count elements of `size` bytes. A whole vector may be read at a row's tail.
void transpose_tile(char* to, int to_pitch, const char* from, int from_pitch, int rows, int cols, int size);

// Finds the packed copy of a view. One thread owns it, and it forgets everything between launches.
//
// A first copy goes to a ring small enough to stay in L2. Only a view that comes back after that has been
// overwritten moves to the large ring, so operands that are used once never flush the processor's caches.
class PackCache {
 public:
  static constexpr int SMALL_BYTES = 512 << 10;
  static constexpr int STREAM_BYTES = 4 << 20;  // after this much without reuse, each copy overwrites the last

  void forget() { launch++, unused = 0; }

  const float* find(const View& view) const {
    const Entry& entry = entries[slot_of(view)];
    return is_for(entry, view) && entry.ring->holds(entry.position) ? entry.data : nullptr;
  }

  // The result lasts until the next call. For a constant view, `pitch` must follow from the view alone.
  // `of_many`: it is part of an operand that the small ring cannot hold.
  NOINLINE const float* packed(const View& view, i64 pitch, bool of_many = false) {
    if (const float* found = view.constant ? find(view) : nullptr) return unused = 0, found;
    i64 bytes = round_up(view.packed_rows() * pitch * 4, CACHE_LINE);
    float* data = (float*)(view.constant ? admit(view, bytes, of_many) : passing.reserve(bytes));
    pack(data, pitch, view);
    return data;
  }

 private:
  struct Ring {
    i64 capacity, head = 0;  // `head` counts all bytes ever handed out
    Scratch memory;

    bool holds(i64 position) const { return head - position <= capacity; }
    void restart() { head = round_up(head, capacity); }
    i64 take(i64 bytes) {
      if (head % capacity + bytes > capacity) restart();
      return (head += bytes) - bytes;
    }
  };
  struct Entry {
    View view;
    i64 launch, position, traffic;
    const Ring* ring;
    float* data;
  };
  static constexpr int ENTRY_BITS = 12;

  static u64 slot_of(const View& view) { return ((u64)view.data * 0x9e3779b97f4a7c15) >> (64 - ENTRY_BITS); }

  bool is_for(const Entry& entry, const View& view) const {
    const View& kept = entry.view;
    return entry.launch == launch && kept.data == view.data && kept.steps_like(view) && kept.rows == view.rows &&
           kept.cols == view.cols;
  }

  char* admit(const View& view, i64 bytes, bool of_many) {
    Entry& entry = entries[slot_of(view)];
    bool recurs = is_for(entry, view) && traffic - entry.traffic <= large.capacity;
    unused = recurs ? 0 : unused + bytes;
    bool is_stream = unused > STREAM_BYTES;
    Ring& ring = recurs || bytes > SMALL_BYTES || (of_many && !is_stream) ? large : small;
    if (is_stream) small.restart();
    if (bytes > ring.capacity) return passing.reserve(bytes);
    char* memory = ring.memory.reserve(ring.capacity);
    i64 position = ring.take(bytes);
    entry = {view, launch, position, traffic, &ring, (float*)(memory + position % ring.capacity)};
    traffic += bytes;
    return (char*)entry.data;
  }

  Ring small{SMALL_BYTES}, large{10 << 20};
  Scratch passing;  // for views that may change, which are never kept
  i64 launch = 1, traffic = 0;
  i64 unused = 0;  // bytes packed since a view last came back
  Entry entries[1 << ENTRY_BITS] = {};
};

}  // namespace pto
