// What takes the place of a deferred vector function's loads and stores.
#pragma once
#include "registers.h"

namespace pto {

// A tile with rows of `ROW_BYTES`, for loads of `WIDTH` bytes. If its load is still deferred, they read the tensor.
template <int ROW_BYTES, int WIDTH> struct SourceWindow {
  Window tile;
  Buffer* buffer;
  Source source;
  u64 whole = source.row_bytes / WIDTH * WIDTH;  // of a row, as far as such loads stay within the source
  // The row that was read last: its first byte in the tile, and what to add to such a byte's offset.
  mutable u64 start = 0, here = (u64)source.data, ahead = source.ahead;

  INLINE SourceWindow(Block& block, Buffer* buffer, i64 bytes)
      : tile{block, buffer->data, bytes}, buffer(buffer),
        source(buffer->deferred ? buffer->deferred->source
                                : Source{buffer->data, ROW_BYTES, int(bytes / ROW_BYTES), ROW_BYTES, (u64)buffer->data}) {}

  INLINE const char* at(u64 offset, int width, int alignment, int site) const {
    if (__builtin_expect(offset - start >= whole || offset % WIDTH, false)) {
      if (offset / ROW_BYTES >= u64(source.rows) || offset % ROW_BYTES >= whole || offset % WIDTH)
        return in_tile(tile.block, buffer, tile.bytes, offset, width, alignment, site);
      const u64 row = offset / ROW_BYTES;
      start = row * ROW_BYTES;
      here = (u64)source.data + row * source.pitch - start, ahead = source.ahead_of(row) - start;
    }
    UNROLL for (int byte = 0; byte < WIDTH; byte += CACHE_LINE) prefetch_l2((const void*)ahead, offset + byte);
    return (const char*)(here + offset);
  }

  __attribute__((cold)) NOINLINE static const char* in_tile(Block& block, Buffer* buffer, i64 bytes, i64 offset,
                                                            int width, int alignment, int site) {
    block.force(buffer);
    return Window{block, buffer->data, bytes}.at(offset, width, alignment, site);
  }
};

// Veltkamp's rounding, in half the instructions of the usual one. From 2**111 up it gives NaN.
INLINE Floats bfloat_or_nan(Floats x) {
  Floats exact = rounded(x), spread = rounded(exact * 65537.f);
  return spread + (exact - spread);
}

// Sums the products of one row with what would be stored, in a tile of `T` with rows of `ROW_BYTES`. The stores
// must fill one line after another, in order. With `PAIRS`, some come as even and odd elements.
template <class T, int ROW_BYTES, bool PAIRS> class Dots {
 public:
  using Split = float[2][PAIRS ? ROW_BYTES / sizeof(T) / 2 : 1];  // the row's even and odd elements

  INLINE Dots(const DotRequest& request, Split& split)
      : request(request), row(request.row), split(split), length(request.length) {
    for (int i = 0; PAIRS && i + 2 * LANES <= length; i += 2 * LANES) {
      Floats first = read<Floats>(row + i), second = read<Floats>(row + i + LANES);
      write(split[0] + i / 2, SHUFFLE(first, second, EVEN_LANE));
      write(split[1] + i / 2, SHUFFLE(first, second, ODD_LANE));
    }
  }

  // Whether a store is the next of this line. Then `column` is where it starts.
  template <int BYTES> INLINE bool claim(i64 offset, i64& column) {
    column = done, done += BYTES / sizeof(T);
    return offset == start + column * i64(sizeof(T)) && done <= length;
  }
  INLINE void add(i64 column, int s, Floats x) { add(s, x, row + column); }
  INLINE void add(i64 column, int s, Floats even, Floats odd) {
    add(s, even, split[0] + u64(column) / 2), add(s, odd, split[1] + u64(column) / 2);
  }

  // After the stores of a run. Returns whether all is well so far.
  INLINE bool proceed() {
    if (__builtin_expect(done != length, true)) return true;
    if (start >= request.lines * ROW_BYTES) return false;
    Floats total = {};
    UNROLL for (int s = 0; s < GROUP; s++) total += sums[s], sums[s] = Floats{};
    const float sum = fold_lanes(total, [](Floats a, Floats b) LAMBDA { return a + b; })[0];
    request.sums[u64(start) / ROW_BYTES] = sum;
    start += ROW_BYTES, done = 0;
    return sum == sum;  // or `bfloat_or_nan` may be to blame
  }
  INLINE bool is_complete() const { return start == request.lines * ROW_BYTES && !done; }

 private:
  INLINE void add(int s, Floats x, const float* factors) { sums[s % GROUP] += x * read<Floats>(factors + s * LANES); }

  const DotRequest& request;
  const float* const row;
  Split& split;
  const i64 length;
  i64 start = 0, done = 0;  // the line's first byte, and how many of its elements have come
  Floats sums[GROUP] = {};
};

}  // namespace pto
