// Memory for tiles and panels.
#pragma once
#include "simd.h"

extern "C" void* aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__) noexcept;
extern "C" int madvise(void*, __SIZE_TYPE__, int) noexcept;
extern "C" void free(void*) noexcept;

namespace pto {

struct OutOfMemory {};

// A large block asks for huge pages: scattered small ones miss the TLB, and crowd some sets of L2.
inline char* allocate(i64 bytes) {
  constexpr int HUGE_PAGE = 2 << 20, MADV_HUGEPAGE = 14;
  int unit = bytes >= HUGE_PAGE / 4 ? HUGE_PAGE : CACHE_LINE;
  void* memory = aligned_alloc(unit, round_up(bytes, unit));
  if (!memory) throw OutOfMemory();
#if defined(__linux__)
  if (unit == HUGE_PAGE) madvise(memory, round_up(bytes, unit), MADV_HUGEPAGE);
#endif
  return (char*)memory;
}

// Memory that is kept from one launch to the next, so that its pages stay mapped.
struct Scratch {
  char* data = nullptr;
  i64 bytes = 0;

  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(data); }
  // Growing loses the contents.
  char* reserve(i64 wanted) {
    if (wanted > bytes) {
      char* larger = allocate(wanted);
      free(data);
      data = larger, bytes = wanted;
    }
    return data;
  }
};

}  // namespace pto
