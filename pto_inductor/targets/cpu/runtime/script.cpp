// Runs many launches in one call. script.py writes what this reads.
#include "launch.h"

namespace pto {

namespace {

enum class Kind : i64 { LAUNCH, APART, IN_RANGE, DISTINCT, RISING, ARITHMETIC };

struct Region {
  i64 slot, offset, bytes;
};

// Its regions follow, and then its request.
struct Step {
  Kind kind;
  i64 regions, request_bytes;
  i64 width, limit;  // of a table: the bytes of an entry, and the least that none may reach
  i64 beside;        // of a launch: how many of the next steps are launches that run together with it

  const Region* first_region() const { return (const Region*)(this + 1); }
  const void* request() const { return first_region() + regions; }
  const Step* next() const { return (const Step*)((const char*)request() + request_bytes); }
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

enum class Op : i64 {
  CONST, INDEX, LOAD, CAST, WHERE, NEG, ABS, NOT, ADD, SUB, MUL, DIV,
  MAXIMUM, MINIMUM, AND, OR, XOR, SHIFT_LEFT, SHIFT_RIGHT, LT, LE, GT, GE, EQ, NE
};

struct Instruction {
  Op op;
  i64 bits, is_signed, args[3];

  int bytes() const { return (bits + 7) / 8; }
  i64 wrapped(u64 value) const {
    value <<= 64 - bits;
    return is_signed ? i64(value) >> (64 - bits) : i64(value >> (64 - bits));
  }
};

// Its instructions follow, and then each element's offset in each region.
struct Arithmetic {
  i64 instructions, elements;
};

u64 apply(Op op, i64 a, i64 b, i64 c) {
  switch (op) {
    case Op::WHERE: return a ? b : c;
    case Op::NEG: return -u64(a);
    case Op::ABS: return a < 0 ? -u64(a) : a;
    case Op::NOT: return ~a;
    case Op::ADD: return u64(a) + b;
    case Op::SUB: return u64(a) - b;
    case Op::MUL: return u64(a) * b;
    case Op::DIV: return a / b;  // lowering divides by neither 0 nor -1
    case Op::MAXIMUM: return max(a, b);
    case Op::MINIMUM: return min(a, b);
    case Op::AND: return a & b;
    case Op::OR: return a | b;
    case Op::XOR: return a ^ b;
    case Op::SHIFT_LEFT: return u64(b) < 64 ? u64(a) << b : 0;
    case Op::SHIFT_RIGHT: return a >> min<u64>(b, 63);
    case Op::LT: return a < b;
    case Op::LE: return a <= b;
    case Op::GT: return a > b;
    case Op::GE: return a >= b;
    case Op::EQ: return a == b;
    case Op::NE: return a != b;
    default: return a;  // a cast only wraps
  }
}

void compute(const Arithmetic& work, const i64* starts, i64 regions) {
  const Instruction* formula = (const Instruction*)(&work + 1);
  const i64* offsets = (const i64*)(formula + work.instructions);
  i64* values = (i64*)__builtin_alloca((work.instructions + work.elements) * sizeof(i64));
  i64* results = values + work.instructions;  // stored last, since a copy's two sides may overlap
  const i64 last = work.instructions - 1;
  for (i64 e = 0; e < work.elements; e++) {
    for (i64 i = 0; i <= last; i++) {
      const auto [a, b, c] = formula[i].args;
      const Op op = formula[i].op;
      u64 value = op == Op::CONST ? a : op == Op::INDEX ? e : 0;
      if (op == Op::LOAD) __builtin_memcpy(&value, (char*)starts[a] + offsets[e * regions + a], formula[i].bytes());
      if (op > Op::LOAD) value = apply(op, values[a], values[b], values[c]);
      values[i] = formula[i].wrapped(value);
    }
    results[e] = values[last];
  }
  for (i64 e = 0, to = regions - 1; e < work.elements; e++)
    __builtin_memcpy((char*)starts[to] + offsets[e * regions + to], results + e, formula[last].bytes());
}

void locate(i64* starts, const Step& step, const i64* addresses) {
  const Region* regions = step.first_region();
  for (int r = 0; r < step.regions; r++) starts[r] = addresses[regions[r].slot] + regions[r].offset;
}

NOINLINE bool launch(const Step* step, const i64* addresses, i64 threads) {
  const int count = 1 + step->beside;
  Call* calls = (Call*)__builtin_alloca(count * sizeof(Call));
  for (int i = 0; i < count; i++, step = step->next()) {
    i64* starts = (i64*)__builtin_alloca(step->regions * sizeof(i64));
    locate(starts, *step, addresses);
    calls[i] = {(const Request*)step->request(), starts};
  }
  return !launch_together(calls, count, threads);
}

NOINLINE bool take(const Step& step, const i64* addresses, i64 threads) {
  if (step.kind == Kind::LAUNCH) return launch(&step, addresses, threads);
  const Region* regions = step.first_region();
  i64* starts = (i64*)__builtin_alloca(step.regions * sizeof(i64));
  locate(starts, step, addresses);
  if (step.kind == Kind::ARITHMETIC) {
    compute(*(const Arithmetic*)step.request(), starts, step.regions);
    return true;
  }
  if (step.kind == Kind::APART)
    return starts[0] >= starts[1] + regions[1].bytes || starts[1] >= starts[0] + regions[0].bytes;
  return is_sound(step, (const char*)starts[0], regions[0].bytes / step.width);
}

}  // namespace

// Returns how many steps it took before one failed. `given` has the threads, and then each slot's address.
EXPORT i64 pto_run_script(const Step* step, i64 steps, const i64* given) {
  for (i64 taken = 0; taken < steps;) {
    if (!take(*step, given + 1, given[0])) return taken;
    for (const i64 end = taken + 1 + step->beside; taken < end; taken++) step = step->next();
  }
  return steps;
}

}  // namespace pto
