// Memory for tiles and panels.
#pragma once
#include "simd.h"

extern "C" void* aligned_alloc(__SIZE_TYPE__, __SIZE_TYPE__) noexcept;
extern "C" void free(void*) noexcept;

namespace pto {

struct OutOfMemory {};

inline char* allocate(i64 bytes) {
  void* memory = aligned_alloc(CACHE_LINE, round_up(bytes, CACHE_LINE));
  if (!memory) throw OutOfMemory();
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
