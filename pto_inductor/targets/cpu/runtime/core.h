// The base of a kernel's generated cores, and the loop that runs a block's three in turn on one thread.
#pragma once
#include "affine.h"
#include "tiles.h"

namespace pto {

struct Shape {
  int rows, cols;
};

struct Slot {
  int storage, offset;
  Shape initial;
};

// What the cores of one block share. Core 0 is the cube, and 1 and 2 are the vector cores.
struct Signals {
  static constexpr int IDS = 16, LIMIT = 15;
  static constexpr i64 FINISHED = __INT64_MAX__;
  u8 pending[3][3][IDS];  // by receiver, sender and id
  i64 stages_passed[3];
  i64 progress;
};

struct Core {
  Block& block;
  Signals& signals;
  int number;
  i64 block_idx, subblock_idx, subblock_num;
  int resume_at = 0;

  int half_index() const { return number == 2; }

  void require(bool holds, Fault fault, const char* message, i64 a = 0, i64 b = 0, i64 c = 0) const {
    if (__builtin_expect(holds, true)) return;
    block.fail(fault, message, a, b, c);
    __builtin_unreachable();
  }

  // Scalars.

  i64 position(i64 index, i64 length) const {
    require(u64(index) < u64(length), Fault::BOUNDS, "index {0} is outside a length of {1}", index, length);
    return index;
  }
  template <class T> T quotient(T a, T b) const {
    require(b, Fault::INVALID, "integer division by zero");
    return T(-1) < 0 && b == T(-1) ? -a : a / b;
  }
  template <class T> T remainder(T a, T b) const { return a - quotient(a, b) * b; }
  template <class T> T floor_div(T a, T b) const {
    const T q = quotient(a, b);
    return q - ((a < 0) != (b < 0) && q * b != a);
  }
  template <class T> T floor_mod(T a, T b) const { return a - floor_div(a, b) * b; }
  static float float_floor_mod(float a, float b) {
    const float r = __builtin_fmodf(a, b);
    return r == 0 ? __builtin_copysignf(0, b) : (r < 0) != (b < 0) ? r + b : r;
  }
  static float float_floor_div(float a, float b) {
    const float r = __builtin_fmodf(a, b);
    return b == 0 ? a / b : __builtin_roundf((a - r) / b) - (r != 0 && (r < 0) != (b < 0));
  }
  static i64 truncated(float x) { return __builtin_fabsf(x) < 0x1p63f ? i64(x) : 0; }

  // Tiles and tensors.

  NOINLINE Shape fitted(i64 rows, i64 cols, Shape tile) const {
    require(rows <= tile.rows && cols <= tile.cols, Fault::BOUNDS, "a valid shape of [{0}, {1}] does not fit its tile",
            rows, cols);
    require(rows > 0 && cols > 0, Fault::REFUSED, "a valid shape of [{0}, {1}] is empty", rows, cols);
    return {int(rows), int(cols)};
  }
  // The bytes of these two may not have been written yet.
  Buffer* buffer_of(Slot slot) const { return block.bytes[slot.storage][half_index()]; }
  char* lending(Slot slot, int core) const { return block.bytes[slot.storage][core]->data + slot.offset; }
  char* reading(Slot slot, int core) const {
    if (Buffer* buffer = block.bytes[slot.storage][core]; buffer->deferred) block.force(buffer);
    return lending(slot, core);
  }
  // The first `overwritten` bytes of the slot will be written without being read.
  NOINLINE char* writing(Slot slot, int core, i64 overwritten = 0) const {
    unshared(slot, core, overwritten);
    return reading(slot, core);
  }
  NOINLINE FreshWindow renewing(Slot slot, int core, i64 bytes) const {
    const char* old = unshared(slot, core, bytes);
    return {{block, reading(slot, core), bytes}, old ? old + slot.offset : nullptr, old ? 0 : bytes};
  }
  const char* unshared(Slot slot, int core, i64 overwritten) const {
    reading(slot, core);
    if (block.bytes[slot.storage][core]->users == 1) return nullptr;
    return block.unshare({slot.storage, core}, slot.offset, slot.offset + overwritten);
  }

  // The two versions of a vector function that is to write `slot`.
  template <class Store, class Multiply, int N>
  void defer(Slot slot, Store store, Multiply multiply, const Slot (&inputs)[N]) const {
    struct Both {
      Store store;
      Multiply multiply;
    };
    Buffer* buffers[N];
    for (int i = 0; i < N; i++) buffers[i] = buffer_of(inputs[i]);
    Deferred& call = block.defer({slot.storage, half_index()}, buffers, N, sizeof(Both));
    write(call.closure, Both{store, multiply});
    call.store = [](const void* both, char* to, const char* old) { ((const Both*)both)->store(to, old); };
    call.multiply = [](const void* both, const DotRequest& request) { return ((const Both*)both)->multiply(request); };
  }

  // With `may_merge`, a copy may run over whole rows of the next axis out.
  NOINLINE void check_axis(int axis, i64 offset, i64 extent, i64 size, bool may_merge) const {
    if (may_merge && !offset && size > 0 && extent % size == 0) return;
    require(offset >= 0 && offset <= size - extent, Fault::BOUNDS,
            "it reaches element {1} along axis {0} of a tensor, whose size there is {2}", axis,
            offset < 0 ? offset : offset + extent - 1, size);
  }
  // The address of `runs` runs of bytes, `pitch` apart, which must all lie inside the tensor.
  NOINLINE char* locate(int tensor, i64 offset, i64 pitch, i64 runs, i64 run_bytes) const {
    __int128 last = offset + __int128(pitch) * (runs - 1), low = min<__int128>(offset, last);
    __int128 high = max<__int128>(offset, last) + run_bytes;
    require(low >= 0 && high <= block.tensors[tensor].bytes, Fault::BOUNDS,
            "it reaches byte {0} of a tensor of {1} bytes", low < 0 ? low : high - 1, block.tensors[tensor].bytes);
    return block.tensors[tensor].data + offset;
  }

  // Synchronisation. `others` has a bit for each core.

  NOINLINE void signal(int others, i64 id) {
    position(id, Signals::IDS);
    for (int other = 0; other < 3; other++)
      if (others >> other & 1)
        require(++signals.pending[other][number][id] <= Signals::LIMIT, Fault::REFUSED,
                "event {0} may be set more often than its counter can hold", id);
    signals.progress++;
  }
  NOINLINE bool consume(int others, i64 id) {
    position(id, Signals::IDS);
    for (int other = 0; other < 3; other++)
      if (others >> other & 1 && !signals.pending[number][other][id]) return false;
    for (int other = 0; other < 3; other++) signals.pending[number][other][id] -= others >> other & 1;
    signals.progress++;
    return true;
  }
  void pass_stage() { signals.stages_passed[number]++, signals.progress++; }
  bool all_passed_stage() const {
    const i64* passed = signals.stages_passed;
    return min(passed[0], min(passed[1], passed[2])) >= passed[number];
  }
};

// Atomic stores take turns. One lock is enough, since it is held only for the additions.
struct AtomicStore {
  static inline bool taken;
  AtomicStore() {
    while (__atomic_exchange_n(&taken, true, __ATOMIC_ACQUIRE))
      while (__atomic_load_n(&taken, __ATOMIC_RELAXED)) {}
  }
  ~AtomicStore() { __atomic_store_n(&taken, false, __ATOMIC_RELEASE); }
};

// A core's `resume` runs until it must wait, and returns whether it has finished.
template <class Cube, class VectorCore, bool HAS_CUBE, int VECTOR_CORES> void run_block(Block& block) {
  Signals signals = {};
  const i64 first = block.index * VECTOR_CORES;
  Cube cube{{block, signals, 0, block.index, 0, 1}};
  VectorCore vectors[2] = {{{block, signals, 1, first, 0, VECTOR_CORES}},
                           {{block, signals, 2, first + 1, 1, VECTOR_CORES}}};
  int running = HAS_CUBE + VECTOR_CORES;
  if (!HAS_CUBE) signals.stages_passed[0] = Signals::FINISHED;
  for (int absent = VECTOR_CORES; absent < 2; absent++) signals.stages_passed[1 + absent] = Signals::FINISHED;
  while (running) {
    i64 before = signals.progress, waiting_at = 0;
    NO_UNROLL for (int number = 0; number < 3; number++) {
      if (signals.stages_passed[number] == Signals::FINISHED) continue;
      block.core = number;
      if (number ? vectors[number - 1].resume() : cube.resume())
        signals.stages_passed[number] = Signals::FINISHED, signals.progress++, running--;
      else waiting_at = block.site;
    }
    block.site = waiting_at;
    // On the chip a wait holds only one pipe, so the kernel may yet be right.
    cube.require(signals.progress != before, Fault::REFUSED, "every core waits for an event");
  }
}

}  // namespace pto
