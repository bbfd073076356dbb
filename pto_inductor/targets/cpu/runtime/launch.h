// How launch.py and scripts ask for launches.
#pragma once
#include "block.h"

namespace pto {

// What launch.py packs. The address and the size of each tensor follow, and then the scalars.
struct Request {
  const Program* program;
  void (*parallel)(void (*)(void*), void*, unsigned threads, unsigned flags);  // GOMP_parallel, or null
  i64 blocks, threads;
};

struct Call {
  const Request* request;
  const i64* addresses;  // of its tensors, in place of the request's; or null
};

// None of them may write what another touches. Returns null, or what went wrong.
const Failure* launch_together(const Call* calls, int count, i64 threads);

}  // namespace pto
