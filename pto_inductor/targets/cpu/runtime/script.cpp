// Runs many launches in one call. script.py writes what this reads.
#include "block.h"

namespace pto {

extern "C" const Failure* pto_launch(const void* request, const i64* changes);

namespace {

enum class Kind : i64 { LAUNCH, APART, IN_RANGE, DISTINCT, RISING };

struct Region {
  i64 slot, offset, bytes;
};

// Its regions follow, and then a launch's request.
struct Step {
  Kind kind;
  i64 regions, request_bytes;
  i64 width, limit;  // of a table: the bytes of an entry, and the least that none may reach
};

// A negative entry comes out larger than any limit.
u64 entry(const char* table, i64 index, int width) {
  const char* at = table + index * width;
  return width == 8 ? read<u64>(at) : u64(i64(read<i32>(at)));
}

bool is_sound(const Step& step, const char* table, i64 count) {
  u64 largest = 0;
  for (i64 i = 0; i < count; i++) {
    const u64 value = entry(table, i, step.width);
    if (value >= u64(step.limit) || (step.kind == Kind::RISING && value < largest)) return false;
    for (i64 j = 0; step.kind == Kind::DISTINCT && value <= largest && j < i; j++)
      if (entry(table, j, step.width) == value) return false;
    largest = max(largest, value);
  }
  return true;
}

NOINLINE bool take(const Step& step, const i64* addresses, i64 threads) {
  const Region* regions = (const Region*)(&step + 1);
  i64* changes = (i64*)__builtin_alloca((1 + step.regions) * sizeof(i64));
  i64* starts = changes + 1;
  *changes = threads;
  for (int r = 0; r < step.regions; r++) starts[r] = addresses[regions[r].slot] + regions[r].offset;
  if (step.kind == Kind::LAUNCH) return !pto_launch(regions + step.regions, changes);
  if (step.kind == Kind::APART)
    return starts[0] >= starts[1] + regions[1].bytes || starts[1] >= starts[0] + regions[0].bytes;
  return is_sound(step, (const char*)starts[0], regions[0].bytes / step.width);
}

}  // namespace

// Returns how many steps it took before one failed. `given` has the threads, and then each slot's address.
EXPORT i64 pto_run_script(const char* script, i64 steps, const i64* given) {
  for (i64 taken = 0; taken < steps; taken++) {
    const Step& step = *(const Step*)script;
    if (!take(step, given + 1, given[0])) return taken;
    script += sizeof(Step) + step.regions * sizeof(Region) + step.request_bytes;
  }
  return steps;
}

}  // namespace pto
