// Matrix multiplication with fp32 sums.
#pragma once
#include "pack.h"

namespace pto {

struct Packs {
  PackCache left, right;
};

// `target = a @ b`, or `target += a @ b`.
void multiply(Packs& packs, const View& a, const View& b, const Target& target, bool accumulate);

}  // namespace pto
