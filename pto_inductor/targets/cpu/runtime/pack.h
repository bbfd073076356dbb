// Dense copies of matmul operands, and the cache that keeps them.
#pragma once
#include "frozen.h"

namespace pto {

// A factor that a micro-kernel reads by broadcasts.
struct Packed {
  const Word* data;
  i64 row_stride, step;  // across K, and along it
};

// Writes `view` as rows of words that are `pitch` apart, padded with zeros to whole vectors. Floats with a word
// each become fp32.
void pack(Word* to, i64 pitch, const View& view, Packing = {});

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

  Word* find(const View& view, Packing packing) const {
    const Entry& entry = entries[slot_of(view)];
    return is_for(entry, view, packing) && entry.ring->holds(entry.position) ? entry.data : nullptr;
  }

  // The result lasts until the next call. For a constant view, `pitch` must follow from the view and its packing.
  // `of_many`: it is part of an operand that the small ring cannot hold.
  NOINLINE Word* packed(const View& view, Packing packing, i64 pitch, bool of_many = false) {
    if (Word* found = view.constant ? find(view, packing) : nullptr) return unused = 0, found;
    i64 bytes = round_up(packing.lines_of(view) * pitch * sizeof(Word), CACHE_LINE);
    Word* data = (Word*)(view.constant ? admit(view, packing, bytes, of_many) : passing.reserve(bytes));
    pack(data, pitch, view, packing);
    return data;
  }

  // Whether it was asked about this view before. A cache that is used so finds no copy of the view.
  bool has_met(const View& view) {
    constexpr Packing NONE{0, 0};
    Entry& entry = entries[slot_of(view)];
    if (is_for(entry, view, NONE)) return true;
    entry = {view, NONE, launch};
    return false;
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
    Packing packing;
    i64 launch, position, traffic;
    const Ring* ring;
    Word* data;
  };
  static constexpr int ENTRY_BITS = 12;

  static u64 slot_of(const View& view) { return hash_of(view, ENTRY_BITS); }

  bool is_for(const Entry& entry, const View& view, Packing packing) const {
    return entry.launch == launch && entry.view.is(view) && entry.packing.is(packing);
  }

  char* admit(const View& view, Packing packing, i64 bytes, bool of_many) {
    Entry& entry = entries[slot_of(view)];
    bool recurs = is_for(entry, view, packing) && traffic - entry.traffic <= large.capacity;
    unused = recurs ? 0 : unused + bytes;
    bool is_stream = unused > STREAM_BYTES;
    Ring& ring = recurs || bytes > SMALL_BYTES || (of_many && !is_stream) ? large : small;
    if (is_stream) small.restart();
    if (bytes > ring.capacity) return passing.reserve(bytes);
    char* memory = ring.memory.reserve(ring.capacity);
    i64 position = ring.take(bytes);
    entry = {view, packing, launch, position, traffic, &ring, (Word*)(memory + position % ring.capacity)};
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
