#include "pack.h"

#include "micro.h"

namespace pto {
namespace {

// A view's lines, as lines of a micro-kernel's words. With `ALONG` they run along K.
template <class Kernel, class T, bool ALONG> struct Reader {
  static constexpr int WIDE = ALONG ? Kernel::STEPS : 1, DEEP = ALONG ? 1 : Kernel::STEPS;  // a word's elements
  const T *data, *end;
  i64 stride;
  int rows, cols;

  explicit Reader(const View& lines)
      : data((const T*)lines.data), end((const T*)lines.end()), stride(lines.row_stride), rows(lines.rows),
        cols(lines.cols) {}

  INLINE int lines() const { return (rows + DEEP - 1) / DEEP; }
  INLINE int words() const { return (cols + WIDE - 1) / WIDE; }
  INLINE const T* at(int line, int word) const { return data + line * DEEP * stride + word * WIDE; }
  INLINE bool is_whole(int line, int word) const { return (line + 1) * DEEP <= rows && (word + LANES) * WIDE <= cols; }

  static INLINE Words whole(const T* from, i64 stride) {
    if constexpr (ALONG) return Kernel::along(from);
    else return Kernel::across(from, stride);
  }

  // With zeros for what lies outside.
  INLINE Words ragged(int line, int word) const {
    if constexpr (Kernel::STEPS == 1)
      if (line < rows && at(line, word + LANES) <= end)
        return whole(at(line, word), stride) & (Words)(lane_numbers() < cols - word);
    return line < lines() ? copied(line, word) : Words{};
  }

  NOINLINE Words copied(int line, int word) const {
    T padded[DEEP][LANES * WIDE] = {};
    for (int r = 0; r < min(DEEP, rows - line * DEEP); r++)
      copy_bytes((char*)padded[r], (const char*)(at(line, word) + r * stride),
                 min(LANES * WIDE, cols - word * WIDE) * sizeof(T));
    return whole(padded[0], LANES * WIDE);
  }
};

template <class Reader> NOINLINE void pack_straight(Word* to, i64 pitch, const View& lines) {
  constexpr int ROWS_AHEAD = 8;  // short rows far apart defeat the processor's own prefetcher
  const Reader from(lines);
  const i64 stride = from.stride, ahead = ROWS_AHEAD * stride * sizeof *from.data;
  const int whole_lines = from.rows / Reader::DEEP, whole_words = from.cols / Reader::WIDE / LANES * LANES;
  if (Reader::DEEP * Reader::WIDE == 1 && stride == whole_words && pitch == stride && from.cols == stride) {
    const auto* end = from.end;
    _Pragma("GCC unroll 4") for (auto* at = from.data; at != end; at += LANES, to += LANES)
      write(to, Reader::whole(at, 0));
    return;
  }
  for (int line = 0; line < from.lines(); line++, to += pitch) {
    int word = 0;
    for (auto* at = from.at(line, 0); line < whole_lines && word < whole_words; word += LANES) {
      UNROLL for (int r = 0; r < Reader::DEEP; r++) prefetch_l1(at + r * stride, ahead);
      write(to + word, Reader::whole(at, stride));
      at += LANES * Reader::WIDE;
    }
    for (; word < from.words(); word += LANES) write(to + word, from.ragged(line, word));
  }
}

NOINLINE void write_turned(Word* to, i64 pitch, const Floats* lines, int count) {
  Floats square[LANES];
  UNROLL for (int i = 0; i < LANES; i++) square[i] = lines[i];
  transpose(square);
  UNROLL for (int i = 0; i < LANES; i++)
    if (i < count) write(to + i * pitch, square[i]);
}

template <class Reader> NOINLINE void pack_turned(Word* to, i64 pitch, const View& lines) {
  const Reader from(lines);
  const i64 stride = from.stride;
  for (int line = 0; line < from.lines(); line += LANES)
    for (int word = 0; word < from.words(); word += LANES) {
      Word* corner = to + word * pitch + line;
      if (from.is_whole(line + LANES - 1, word)) {
        Floats square[LANES];
        const auto* first = from.at(line, word);
        UNROLL for (int i = 0; i < LANES; i++) {
          if (LANES == 16) prefetch_l1(corner + (LANES + i) * pitch);  // the next stores. Each is a whole cache line
          else prefetch_l1(first, (LANES + i) * Reader::DEEP * stride * sizeof *first);
          square[i] = (Floats)Reader::whole(first + i * Reader::DEEP * stride, stride);
        }
        transpose(square);
        UNROLL for (int i = 0; i < LANES; i++) write(corner + i * pitch, square[i]);
      } else {
        Floats square[LANES];
        NO_UNROLL for (int i = 0; i < LANES; i++) square[i] = (Floats)from.ragged(line + i, word);
        write_turned(corner, pitch, square, from.words() - word);
      }
    }
}

template <class Kernel, class T> INLINE void pack_as(Word* to, i64 pitch, const View& view, Packing packing, const T*) {
  using Along = Reader<Kernel, T, true>;
  using Across = Reader<Kernel, T, Kernel::STEPS == 1>;  // with one step to a word they are alike
  if (view.is_turned()) (packing.rows > 1 ? pack_turned<Along> : pack_turned<Across>)(to, pitch, view.transposed());
  else (packing.cols > 1 ? pack_straight<Along> : pack_straight<Across>)(to, pitch, view);
}

template <class T> void transpose_as(T* to, int to_pitch, const T* from, int from_pitch, int rows, int cols) {
  for (int r = 0; r < rows; r += LANES)
    for (int c = 0; c < cols; c += LANES) {
      Floats square[LANES], turned[LANES];
      UNROLL for (int i = 0; i < LANES; i++) square[i] =
          (Floats)load_widened<T>(from + min(r + i, rows - 1) * from_pitch + c);
      transpose(square);
      UNROLL for (int i = 0; i < LANES; i++) turned[i] = square[i];
      for (int i = 0; i < min(LANES, cols - c); i++)
        put_first(to + (c + i) * to_pitch + r, narrowed<T>((Words)turned[i]), rows - r);
    }
}

}  // namespace

void transpose_tile(char* to, int to_pitch, const char* from, int from_pitch, int rows, int cols, int size) {
  if (size == 4) transpose_as((u32*)to, to_pitch, (const u32*)from, from_pitch, rows, cols);
  else if (size == 2) transpose_as((u16*)to, to_pitch, (const u16*)from, from_pitch, rows, cols);
  else transpose_as((u8*)to, to_pitch, (const u8*)from, from_pitch, rows, cols);
}

void pack(Word* to, i64 pitch, const View& view, Packing packing) {
  if (view.format == Format::INT8) return pack_as<Integers>(to, pitch, view, packing, (const i8*)nullptr);
  if constexpr (HAS_DOT_PRODUCTS)
    if (packing.rows * packing.cols > 1) return pack_as<BfloatPairs>(to, pitch, view, packing, (const bfloat*)nullptr);
  with_float_type(view.format, [&](auto* type) LAMBDA { pack_as<Singles>(to, pitch, view, packing, type); });
}

}  // namespace pto
