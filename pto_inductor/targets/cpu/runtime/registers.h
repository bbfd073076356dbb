// What vector functions are made of. A 256-byte register is a few native vectors, its strips.
// A mask is a register too: each of its 256 bits is a byte, of 0 or 0xff.
#pragma once
#include "block.h"
#include "lanes.h"

namespace pto {

constexpr int REGISTER_BYTES = 256;
constexpr int STRIPS = REGISTER_BYTES / VECTOR_BYTES;
constexpr int GROUP = 4;  // strips whose instructions are interleaved, to hide their latency
using Register = Words[STRIPS];

#define EACH_STRIP UNROLL for (int s = 0; s < STRIPS; s++)

// Keeps the compiler from interleaving two groups, which would not fit the registers.
INLINE void end_group() {
  if constexpr (GROUP < STRIPS) asm volatile("");
}

template <class V> INLINE void write_group(char* to, const V (&strips)[GROUP]) {
  UNROLL for (int s = 0; s < GROUP; s++) write(to + s * sizeof(V), strips[s]);
}

// The same for words whose values fit a `T`, and are stored as that.
template <class T> INLINE void write_packed_group(char* to, const Words (&strips)[GROUP]) {
#if VECTOR_BYTES == 32
  // These instructions work on each half of a vector by itself.
  Words pairs[2];
  UNROLL for (int i = 0; i < 2; i++)
    asm("vpackusdw %2, %1, %0" : "=x"(pairs[i]) : "x"(strips[2 * i]), "x"(strips[2 * i + 1]));
  if constexpr (sizeof(T) == 2) {
    UNROLL for (int i = 0; i < 2; i++) asm("vpermq $0xd8, %0, %0" : "+x"(pairs[i]));
    write(to, pairs[0]), write(to + VECTOR_BYTES, pairs[1]);
  } else {
#define BY_EIGHTHS(i) (i % 2 * 4 + i / 2)
    asm("vpackuswb %1, %0, %0" : "+x"(pairs[0]) : "x"(pairs[1]));
    write(to, SHUFFLE(pairs[0], pairs[0], BY_EIGHTHS));
  }
#else
  UNROLL for (int s = 0; s < GROUP; s++) write(to + s * LANES * sizeof(T), narrowed<T>(strips[s]));
#endif
}

// The number, within its register, of the `SIZE`-byte lane at `byte` of each word of strip `s`.
template <int SIZE> INLINE Ints lanes_at(int s, int byte) {
  return lane_numbers() * (4 / SIZE) + (s * VECTOR_BYTES + byte) / SIZE;
}

INLINE Ints is_set(Words mask, int byte) { return (mask & (1u << 8 * byte)) != 0; }

template <int SIZE> INLINE Words repeat_first(const void* from) {
  u32 lane = 0;
  __builtin_memcpy(&lane, from, SIZE);
  return splat(lane * (SIZE == 1 ? 0x01010101u : SIZE == 2 ? 0x00010001u : 1u));
}

// A tile, as a vector function sees it. A load must start inside it, and a store must stay inside it.
struct Window {
  Block& block;
  char* data;
  i64 bytes;

  [[noreturn]] __attribute__((cold)) NOINLINE static void refuse(Block& block, int site, i64 offset, i64 bytes) {
    block.site = site;
    block.fail(Fault::BOUNDS, "byte {0} is misaligned, or the access runs outside its tile of {1} bytes", offset,
               bytes);
    __builtin_unreachable();
  }

  INLINE char* at(i64 offset, int width, int alignment, int site) const {
    if (offset < 0 || offset > bytes - width || offset % alignment) refuse(block, site, offset, bytes);
    return data + offset;
  }

  // For a store of all `width` bytes.
  INLINE char* whole(i64 offset, int width, int site) const { return at(offset, width, 32, site); }

  NOINLINE static void write_bytes(Window tile, i64 offset, const char* value, const char* keep, int count, int site) {
    for (int i = 0; i < count; i++)
      if (keep[i]) *tile.at(offset + i, 1, 1, site) = value[i];
  }

  // Stores the bytes of strip `s` that are set in `keep`.
  template <class V> INLINE void blend(i64 start, int s, V value, V keep, int site) const {
    if (start % 32) refuse(block, site, start, bytes);
    i64 offset = start + s * i64(sizeof(V));
    if (__builtin_expect(offset >= 0 && offset <= bytes - i64(sizeof(V)), true)) {
      write(data + offset, V((value & keep) | (read<V>(data + offset) & ~keep)));
    } else {
      V copies[] = {value, keep};
      write_bytes({block, data, bytes}, offset, (const char*)&copies[0], (const char*)&copies[1], sizeof(V), site);
    }
  }

  // A 32-byte block moves whole if any of its mask's bits is set.
  template <bool STORE>
  INLINE void move_blocks(i64 offset, i64 stride, Register& value, const Register& mask, int site) const {
    UNROLL for (int b = 0; b < REGISTER_BYTES / 32; b++) {
      const u64* bits = (const u64*)mask + 4 * b;
      char* held = (char*)value + 32 * b;
      if (!(bits[0] | bits[1] | bits[2] | bits[3])) {
        if (!STORE) __builtin_memset(held, 0, 32);
      } else if (STORE) {
        __builtin_memcpy(at(offset + b * stride * 32, 32, 32, site), held, 32);
      } else {
        __builtin_memcpy(held, at(offset + b * stride * 32, 1, 32, site), 32);
      }
    }
  }
};

// A tile that a vector function only stores to, and whose old bytes L1 may still refer to. It gets a new buffer,
// and the old bytes are copied only where the stores, which mostly ascend, leave gaps.
struct FreshWindow {
  Window tile;
  const char* old;
  mutable i64 done;  // bytes before this are right

  INLINE void keep_until(i64 end) const {
    end = min(end, tile.bytes);
    if (__builtin_expect(end > done, false)) __builtin_memcpy(tile.data + done, old + done, end - done), done = end;
  }
  INLINE void close() const { keep_until(tile.bytes); }

  INLINE char* whole(i64 offset, int width, int site) const {
    char* to = tile.whole(offset, width, site);
    keep_until(offset);
    done = max(done, offset + width);
    return to;
  }
  INLINE char* at(i64 offset, int width, int alignment, int site) const {
    keep_until(offset + width);
    return tile.at(offset, width, alignment, site);
  }
  template <class V> INLINE void blend(i64 start, int s, V value, V keep, int site) const {
    keep_until(start + STRIPS * sizeof(V));
    tile.blend(start, s, value, keep, site);
  }
  template <bool STORE>
  INLINE void move_blocks(i64 offset, i64 stride, Register& value, const Register& mask, int site) const {
    close();
    tile.move_blocks<STORE>(offset, stride, value, mask, site);
  }
};

// Where in global memory a tile with rows of `ROW_BYTES` is going, or will next come from.
template <int ROW_BYTES> struct Counterpart {
  const char* tensor;
  i64 start, pitch;

  INLINE void prefetch(u64 offset, int bytes) const {
    i64 at = start + offset / ROW_BYTES * pitch + offset % ROW_BYTES;
    UNROLL for (int line = 0; line < bytes; line += CACHE_LINE) prefetch_l2(tensor, at + line);
  }
};

template <class T, class Combine> INLINE Lanes<T> reduce_register(const Register& from, Combine combine) {
  Lanes<T> parts[STRIPS];
  EACH_STRIP parts[s] = decode<T>(from[s]);
  UNROLL for (int step = 1; step < STRIPS; step *= 2)
    UNROLL for (int s = 0; s < STRIPS; s += 2 * step) parts[s] = combine(parts[s], parts[s + step]);
  return fold_lanes(parts[0], combine);
}

// The first lane that holds `wanted`, or any NaN.
template <class T> INLINE Words first_lane_of(const Register& from, Lanes<T> wanted) {
  Register places;
  EACH_STRIP {
    Lanes<T> x = decode<T>(from[s]);
    places[s] = (Words)((x == wanted) | (x != x) ? lanes_at<4>(s, 0) : splat(REGISTER_BYTES));
  }
  return reduce_register<u32>(places, [](Words a, Words b) LAMBDA { return minimum(a, b); });
}

template <int... I> struct Indices {};
template <int N, int... I> struct IndicesBelow : IndicesBelow<N - 1, N - 1, I...> {};
template <int... I> struct IndicesBelow<0, I...> : Indices<I...> {};

// No pattern takes a strip's lanes from more than two vectors: those of its first lane and of its last.
template <class T, int S, class Source, int... I> INLINE Words pick_strip(const T* from, Source source, Indices<I...>) {
  constexpr int N = sizeof...(I), FIRST = max(source(S * N), 0) / N, LAST = max(source(S * N + N - 1), 0) / N;
  using V = Vector<T, N>;
  V first = read<V>(from + FIRST * N), last = read<V>(from + LAST * N);
#define PICKED(i) (max(source(S * N + i), 0) % N + (source(S * N + i) / N == FIRST ? 0 : N))
#if defined(__clang__)
  V picked = __builtin_shufflevector(first, last, PICKED(I)...);
#else
  constexpr V PLACES = {T(PICKED(I))...};
  V picked = __builtin_shuffle(first, last, PLACES);
#endif
  constexpr V KEPT = {T(source(S * N + I) < 0 ? 0 : -1)...};
  return (Words)(picked & KEPT);
}

// The lanes of `from` at `places`, which wrap around.
INLINE Words gather_strip(const Register& from, Words places) {
  Words picked;
  for (int i = 0; i < LANES; i++) picked[i] = read<u32>((const char*)from + places[i] * 4 % REGISTER_BYTES);
  return picked;
}

// Lane `i` of `to` is lane `source(i)` of `from`, or 0 if that is negative. `T` has the lanes' size.
template <class T, int S = 0, class Source> INLINE void pick_lanes(Register& to, const void* from, Source source) {
  to[S] = pick_strip<T, S>((const T*)from, source, IndicesBelow<VECTOR_BYTES / sizeof(T)>{});
  if constexpr (S + 1 < STRIPS) pick_lanes<T, S + 1>(to, from, source);
}

}  // namespace pto
