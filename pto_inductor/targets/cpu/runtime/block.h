// What a kernel's library and the runtime's know of each other. They share no symbol, only these types.
#pragma once
#include "view.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace pto {

// launch.py numbers these alike. REFUSED: only the simulator can say what the chip would do.
enum class Fault : i64 { NONE, BOUNDS, INVALID, REFUSED, MEMORY };

struct Failure {
  Fault fault;
  const char* message;  // a Python format string over `values`
  i64 site;             // the statement's number
  i64 values[3];
};

struct Tensor {
  char* data;
  i64 bytes;
  bool constant;
};

// Counted, so that a cube tile can refer to a vector core's bytes. Whoever writes a shared one gets another.
struct Buffer {
  char* data;
  int users, size_class;
  Buffer* next_free;
  struct Deferred* deferred;  // what will write the bytes, if they are not there yet
};

// The dot product of `row` with each of a tile's first `lines` rows.
struct DotRequest {
  const float* row;
  float* sums;
  int lines, length;
  Word* notes;  // twice as long as the row, and kept with it. The first word is 0 until something is noted
};

// Rows of a tensor that nothing changes.
struct Source {
  static constexpr int STREAMS = 4;  // the processor fetches several that lie far apart faster than one
  const char* data;
  i64 pitch;
  int rows, row_bytes;
  u64 ahead;  // as many rows, to be fetched while these are read. They take turns among the streams
  i64 ahead_pitch, stream_gap;

  INLINE u64 ahead_of(u64 row) const { return ahead + row % STREAMS * stream_gap + row / STREAMS * ahead_pitch; }
};

// A call of a vector function that has not run, which holds on to all that it reads; or a load into a tile.
struct Deferred {
  static constexpr int MOST_INPUTS = 6;
  void (*store)(const void* closure, char* to, const char* old);
  bool (*multiply)(const void* closure, const DotRequest&);  // false if its stores are not just those elements
  void* closure;
  Buffer* memory;  // that this and the closure lie in
  Buffer* old;     // the tile's bytes before the call
  Buffer* inputs[MOST_INPUTS];
  int lines, length;  // all that a call stores, once `multiply` has shown that; or the rows of a load's tile, and their bytes
  Source source;      // of a load, which has no functions, and no `old` if it fills its tile
};

// The contents of one or more slots. storage.py decides which slots share one, and its kind.
struct Storage {
  enum Kind { BYTES, MATRIX, PRODUCT } kind;
  int begin, end;        // where it lies in its buffer on the chip
  int first, last;       // the storages that overlap it are among these
  int rows, cols;         // of a MATRIX or a PRODUCT, as an NZ tile
  int fractal_cols;
  Format format;         // of a MATRIX
};

struct Place {
  int storage;
  int core;     // which vector core's; 0 for the cube's
  bool turned;  // the slot is ZN: it sees its storage transposed
};

struct Rect {
  int row, col, rows, cols;

  int bottom() const { return row + rows; }
  int right() const { return col + cols; }
  bool empty() const { return rows <= 0 || cols <= 0; }
  INLINE bool operator==(const Rect& other) const {
    return row == other.row && col == other.col && rows == other.rows && cols == other.cols;
  }
  INLINE Rect transposed() const { return {col, row, cols, rows}; }
  INLINE Rect operator&(const Rect& other) const {
    int top = max(row, other.row), left = max(col, other.col);
    return {top, left, min(bottom(), other.bottom()) - top, min(right(), other.right()) - left};
  }
};

// Guesses where a tile's next load will start: a few steps along the rows of a tensor, then one down them.
struct Habit {
  u64 last = 0;
  i64 pitch = 0, along = 0, down = 0;
  int steps = 0, period = 0;
  bool repeats = false;  // whether the last two steps down were alike

  INLINE void follow(const char* address, i64 row_pitch) {
    const i64 step = (u64)address - last;
    last = (u64)address, pitch = row_pitch;
    if (step > 0 && step < pitch) along = step, steps++;
    else repeats = step == down, down = step, period = steps, steps = 0;
  }
  INLINE i64 next_step() const { return repeats && steps == period ? down : along; }

  // Of the last load. Short runs come slowly from memory. So where the steps cover whole rows, each fetches its
  // share of the next rows down, which lie in one piece.
  INLINE Source source(int rows, int row_bytes) const {
    const char* data = (const char*)last;
    const i64 share = rows / Source::STREAMS;
    if (!repeats || (period && along != row_bytes) || (period + 1) * i64(row_bytes) < pitch)
      return {data, pitch, rows, row_bytes, last + next_step(), pitch, share * pitch};
    const u64 next_rows = last + i64(period - steps) * row_bytes + down;
    return {data, pitch, rows, row_bytes, next_rows + steps * share * row_bytes, row_bytes, share * pitch};
  }
};

// One thread's model of a block's buffers.
//
// A `pitch` is the distance between fractal columns that the chip would use. The runtime lays nothing out in
// fractals: it only refuses to go on where a reader's pitch is not the writer's, which scrambles a tile.
class Block {
 public:
  const i64* scalars;
  const Tensor* tensors;
  i64 tensor_count, index, count;
  i64 site, core;  // that is running
  Buffer* (*bytes)[2];  // by storage and core
  Habit (*habits)[2];   // likewise

  // Null for the runtime's own memory.
  const Tensor* tensor_at(const char* address) const {
    for (const Tensor* tensor = tensors; tensor != tensors + tensor_count; tensor++)
      if (u64(address - tensor->data) < u64(tensor->bytes)) return tensor;
    return nullptr;
  }

  [[noreturn]] virtual void fail(Fault, const char* message, i64 = 0, i64 = 0, i64 = 0) = 0;

  // Replaces a shared buffer by a copy. Bytes from `begin` to `end` are about to be overwritten.
  // Returns the old bytes, which last until the next `borrow` or `defer`; or null, if it kept the buffer.
  virtual const char* unshare(Place, i64 begin, i64 end) = 0;
  // Replaces a buffer by one that a call will write. The caller fills in the functions and the closure.
  virtual Deferred& defer(Place, Buffer* const* inputs, int count, int closure_bytes) = 0;
  virtual void defer_load(Place, const Source&, int rows, int row_bytes) = 0;
  virtual void force(Buffer*) = 0;
  virtual void copy_rows(char* to, i64 to_pitch, const char* from, i64 from_pitch, int rows, i64 row_bytes) = 0;
  virtual void transpose(char* to, int to_pitch, const char* from, int from_pitch, int rows, int cols, int size) = 0;

  // Three ways to fill part of a MATRIX: from global memory, from row-major BYTES, and from NZ ones.
  virtual void load(Place to, int offset, const View& from) = 0;  // `offset` is in bytes of the storage
  virtual void borrow(Place to, int pitch, Place owner, const View& from) = 0;
  virtual void gather(Place to, Rect where, const char* from, int from_pitch, Format) = 0;
  virtual void move(Place to, int row, int col, int pitch, Place from, Rect part, int from_pitch) = 0;

  // These record a product, and compute nothing until it is read.
  virtual void multiply(Place to, Place left, Place right, int m, int k, int n, bool accumulate) = 0;
  virtual void multiply_scaled(Place to, Place left, Place right, Place left_scales, Place right_scales, int m, int k,
                               int n, bool accumulate) = 0;
  virtual void add_bias(Place to, Place bias) = 0;
  virtual bool holds(Place from, Rect part) = 0;
  virtual void drain(const Target& to, Place from, Rect part, int from_pitch) = 0;

  // Each result lasts until the next call.
  virtual Word* spare(i64 words) = 0;
  virtual const u64* quantisers(Place from, int col, int cols) = 0;  // whole vectors of them may be read
};

struct Program {
  void (*run)(Block&);
  const Storage* storages;
  int storage_count;
  const bool* written;  // for each tensor
  int tensor_count;
};

}  // namespace pto
