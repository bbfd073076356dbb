// One thread's `Block`: its tiles, the products that wait to be read, and its packed operands.
#pragma once
#include "product.h"

inline void* operator new(__SIZE_TYPE__, void* place) noexcept { return place; }

namespace pto {
namespace {

constexpr int FRACTAL_ROWS = 16;

template <class T> INLINE T oriented(Place place, const T& value) { return place.turned ? value.transposed() : value; }

// Rows of one to two `BYTES`, such as a tile's scales, for which a call of memcpy would take most of the time.
template <int BYTES>
void copy_short_rows(char* to, i64 to_pitch, const char* from, i64 from_pitch, int rows, i64 row_bytes) {
  for (int r = 0; r < rows; r++, to += to_pitch, from += from_pitch) {
    prefetch_l2(from, 2 * rows * from_pitch);  // those of this vector core's next tile
    __builtin_memcpy(to, from, BYTES);
    __builtin_memcpy(to + row_bytes - BYTES, from + row_bytes - BYTES, BYTES);
  }
}

class Worker final : public Block {
 public:
  void begin(const Program& to_run, FrozenTensors frozen) {
    program = &to_run, tensor_count = program->tensor_count, packs.frozen = frozen, packs.block = this;
    packs.left.forget(), packs.right.forget(), packs.rows.forget(), packs.forecast.forget();
    int storages = program->storage_count;
    bytes = (Buffer*(*)[2])byte_table.reserve(storages * sizeof *bytes);
    habits = (Habit(*)[2])habit_table.reserve(storages * sizeof *habits);
    contents = (Contents*)content_table.reserve(storages * sizeof *contents);
    for (int s = 0; s < storages; s++) {
      Contents& held = contents[s];
      habits[s][0] = habits[s][1] = {};
      bytes[s][0] = bytes[s][1] = held.product.settled.owner = nullptr;
      held.matrices[0].count = held.matrices[1].count = held.product.count = 0;
    }
    in_use = storages;
    for (int s = 0; s < storages; s++)
      if (const Storage& storage = program->storages[s]; storage.kind == Storage::BYTES)
        for (Buffer*& buffer : bytes[s]) buffer = pool.take(storage.end - storage.begin);
  }

  void run(i64 block) {
    index = block;
    forget_tiles();
    program->run(*this);
  }

  void end() {
    forget_tiles();
    for (; in_use; in_use--)
      for (Buffer* buffer : bytes[in_use - 1]) pool.release(buffer);
  }

  [[noreturn]] void fail(Fault fault, const char* message, i64 a = 0, i64 b = 0, i64 c = 0) override {
    throw Failure{fault, message, site, {a, b, c}};
  }

  const char* unshare(Place place, i64 begin, i64 end) override {
    settle_waiting();
    Buffer*& buffer = bytes[place.storage][place.core];
    if (buffer->users == 1) return nullptr;
    i64 size = storage_of(place).end - storage_of(place).begin;
    Buffer *old = buffer, *copy = pool.take(size);
    __builtin_memcpy(copy->data, old->data, begin);
    __builtin_memcpy(copy->data + end, old->data + end, size - end);
    old->next_free = retired, retired = old;
    buffer = copy;
    return old->data;
  }

  Deferred& defer(Place place, Buffer* const* inputs, int count, int closure_bytes) override {
    constexpr int LONGEST_CHAIN = 8;
    release_retired(), settle_waiting();
    Buffer*& buffer = bytes[place.storage][place.core];
    int waiting = 0;
    for (const Buffer* each = buffer; each && each->deferred; each = each->deferred->old) waiting++;
    if (waiting == LONGEST_CHAIN) pool.force(buffer);
    Buffer* memory = pool.take(sizeof(Deferred) + closure_bytes);
    Deferred* call = new (memory->data) Deferred{nullptr, nullptr, memory->data + sizeof(Deferred), memory, buffer};
    for (int i = 0; i < count; i++) Pool::retain(call->inputs[i] = inputs[i]);
    Buffer* promised = pool.take(storage_of(place).end - storage_of(place).begin);
    promised->deferred = call, buffer = promised;
    return *call;
  }

  void defer_load(Place place, const Source& source, int rows, int row_bytes) override {
    Buffer *&buffer = bytes[place.storage][place.core], *memory = pool.take(sizeof(Deferred));
    // What lies beside a partial load stays. Earlier loads that this one covers are of no more use.
    Buffer* old = source.rows == rows && source.row_bytes == row_bytes ? nullptr : buffer;
    for (const Deferred* earlier; old && (earlier = old->deferred) && !earlier->store; old = earlier->old)
      if (earlier->source.rows > source.rows || earlier->source.row_bytes > source.row_bytes) break;
    if (old && old->deferred && old->deferred->old && old->deferred->old->deferred) pool.force(old);  // a short chain
    Pool::retain(old);
    Buffer* promised = pool.take(rows * row_bytes);
    promised->deferred =
        new (memory->data) Deferred{nullptr, nullptr, nullptr, memory, old, {}, rows, row_bytes, source};
    pool.release(buffer);
    buffer = promised;
  }

  void force(Buffer* buffer) override { pool.force(buffer); }

  void copy_rows(char* to, i64 to_pitch, const char* from, i64 from_pitch, int rows, i64 row_bytes) override {
    if (row_bytes >= 16 && row_bytes <= 32) return copy_short_rows<16>(to, to_pitch, from, from_pitch, rows, row_bytes);
    if (row_bytes >= 8 && row_bytes < 16) return copy_short_rows<8>(to, to_pitch, from, from_pitch, rows, row_bytes);
    auto note = [&](const char* data, i64 pitch) {
      if (tensor_at(data)) packs.note(Packs::COPIED, {data, pitch, 1, rows, int(row_bytes), Format::INT8});
    };
    if (rows > 1) note(to, to_pitch), note(from, from_pitch);
    constexpr int AHEAD = 2048;  // bytes. Short rows far apart defeat the processor's own prefetcher
    i64 rows_ahead = AHEAD / row_bytes + 1;
    for (int r = 0; r < rows; r++, to += to_pitch, from += from_pitch) {
      i64 at = 0, lead = r + rows_ahead < rows ? rows_ahead : 0;
      for (; at + CACHE_LINE <= row_bytes; at += CACHE_LINE) {
        prefetch_l1(from + at, lead * from_pitch), prefetch_l1(to + at, lead * to_pitch);
        UNROLL for (int v = 0; v < CACHE_LINE; v += VECTOR_BYTES) write(to + at + v, read<Words>(from + at + v));
      }
      copy_bytes(to + at, from + at, row_bytes - at);
    }
  }

  void transpose(char* to, int to_pitch, const char* from, int from_pitch, int rows, int cols, int size) override {
    transpose_tile(to, to_pitch, from, from_pitch, rows, cols, size);
  }

  void load(Place to, int offset, const View& from) override {
    const Storage& storage = storage_of(to);
    Rect corner = oriented(to, Rect{offset / 32 % storage.rows, offset / 32 / storage.rows * storage.fractal_cols});
    Piece piece{from, corner.row, corner.col, nullptr};
    // The chip fills up the last fractal with zeros, which is what no piece stands for.
    Rect filled = oriented(to, piece.rect());
    if (filled.bottom() > storage.rows || filled.right() > storage.cols)
      fail(Fault::REFUSED, "it runs past the end of a tile");
    filled.cols = round_up(filled.cols, storage.fractal_cols);
    if (filled.cols != oriented(to, piece.rect()).cols) matrix_of(to).erase(pool, storage, filled);
    if (from.constant && !is_four_bits(from.format)) put(to, 0, piece);
    else put_owned(to, 0, snapshot(pool, piece));
  }

  void borrow(Place to, int pitch, Place owner, const View& from) override {
    release_retired();
    Piece piece{from, 0, 0, bytes[owner.storage][owner.core]};
    // Sharing makes the next writer copy all that it does not overwrite, so a small part is copied now.
    bool is_most = 2 * size_of(from.format) * from.rows * from.cols > storage_of(owner).end - storage_of(owner).begin;
    if (is_most || piece.owner->deferred) put(to, pitch, piece);
    else put_owned(to, pitch, snapshot(pool, piece));
  }

  void gather(Place to, Rect where, const char* from, int from_pitch, Format format) override {
    const int row_bytes = is_four_bits(format) ? where.cols / 2 : where.cols * size_of(format);
    Piece dense = new_piece(pool, where, format);
    for (int byte = 0; byte < row_bytes; byte += 32, from += from_pitch * 32)
      for (int r = 0; r < where.rows; r++) __builtin_memcpy(dense.writable(r, 0) + byte, from + r * 32, 32);
    if (!is_four_bits(format)) return put_owned(to, 0, dense);
    put_owned(to, 0, snapshot(pool, dense));
    pool.release(dense.owner);
  }

  void move(Place to, int row, int col, int pitch, Place from, Rect part, int from_pitch) override {
    const Matrix& source = readable(from, part, from_pitch);
    Matrix& destination = writable(to, pitch);
    destination.erase(pool, storage_of(to), oriented(to, Rect{row, col, part.rows, part.cols}));
    destination.foreign |= source.foreign;
    for (const Piece& stored : source) {
      Piece piece = oriented(from, stored);
      Rect moved = piece.rect() & part;
      if (moved.empty()) continue;
      piece = piece.within(moved);
      piece.row += row - part.row, piece.col += col - part.col;
      if (destination.count > Matrix::MAX_PIECES) destination.put(pool, storage_of(to), oriented(to, piece));
      else destination.append(oriented(to, piece));
    }
  }

  void multiply(Place to, Place left, Place right, int m, int k, int n, bool accumulate) override {
    Product& product = accumulator(to, m, n, accumulate);
    const Matrix& a = factor(left, {0, 0, m, k}, round_up(m, FRACTAL_ROWS));
    const Matrix& b = factor(right, {0, 0, k, n}, round_up(n, FRACTAL_ROWS));
    // The terms that start at K = 0 cover the product once, and come first.
    for (int later = 0; later < (a.count + b.count > 2 ? 2 : 1); later++)
      for (const Piece& a_stored : a)
        for (const Piece& b_stored : b) {
          Piece x = oriented(left, a_stored), y = oriented(right, b_stored);
          Rect from_x = x.rect() & Rect{0, y.row, m, min(k - y.row, y.view.rows)};
          Rect from_y = y.rect() & Rect{from_x.col, 0, from_x.cols, n};
          if (!from_x.empty() && !from_y.empty() && (from_x.col > 0) == later)
            product.add(pool, packs, {x.within(from_x), y.within(from_y), !accumulate && !later});
        }
  }

  void multiply_scaled(Place to, Place left, Place right, Place left_scales, Place right_scales, int m, int k, int n,
                       bool accumulate) override {
    Product& product = accumulator(to, m, n, accumulate);
    const int pairs = (k + 2 * MX_GROUP - 1) / (2 * MX_GROUP);
    Piece a = in_one_piece(left, {0, 0, m, k}, round_up(m, FRACTAL_ROWS));
    Piece b = in_one_piece(right, {0, 0, k, n}, round_up(n, FRACTAL_ROWS));
    View a_scales = in_one_piece(left_scales, {0, 0, m, pairs}, pairs).view;
    View b_scales = in_one_piece(right_scales, {0, 0, pairs, n}, pairs).view;
    a = scaled(pool, a, a_scales), b = scaled(pool, b.transposed(), b_scales.transposed()).transposed();
    product.add(pool, packs, {a, b, !accumulate});
    pool.release(a.owner), pool.release(b.owner);
  }

  void add_bias(Place to, Place bias) override {
    Product& product = contents[to.storage].product;
    product.add(pool, packs, Term::bias(in_one_piece(bias, {0, 0, 1, product.cols}, 0), product.rows));
  }

  bool holds(Place from, Rect part) override {
    const Product& product = contents[from.storage].product;
    return part.bottom() <= product.rows && part.right() <= product.cols;
  }

  void drain(const Target& to, Place from, Rect part, int from_pitch) override {
    Product& product = contents[from.storage].product;
    Rect known = part & Rect{0, 0, product.rows, product.cols};
    if (!product.rows) fail(Fault::REFUSED, "an accumulator is read that no matmul wrote as this tile");
    check_pitch(from, known, round_up(product.rows, FRACTAL_ROWS), from_pitch);
    if (known.empty()) return;
    // The rest is stale on the chip. Here it could hold subnormal numbers, which would slow down a tail.
    if (int last = known.cols / LANES * LANES; last < known.cols && last + LANES <= part.cols)
      for (int r = 0; r < known.rows; r++) write(to.at(r, last), Floats{});
    product.read(pool, packs, to, known);
  }

  Word* spare(i64 words) override { return (Word*)spare_memory.reserve(words * sizeof(Word) + Pool::SLACK); }

  const u64* quantisers(Place from, int col, int cols) override {
    char* copy = quantiser_memory.reserve(cols * sizeof(u64) + Pool::SLACK);
    return (const u64*)__builtin_memcpy(copy, in_one_piece(from, {0, col, 1, cols}, 0).view.data, cols * sizeof(u64));
  }

 private:
  struct Contents {
    Matrix matrices[2];
    Product product;
  };

  const Storage& storage_of(Place place) const { return program->storages[place.storage]; }
  Matrix& matrix_of(Place place) { return contents[place.storage].matrices[place.core]; }

  void forget(int storage, bool foreign) {
    if (program->storages[storage].kind == Storage::PRODUCT) return contents[storage].product.clear(pool);
    for (Matrix& matrix : contents[storage].matrices) matrix.clear(pool), matrix.foreign = foreign, matrix.pitch = 0;
  }

  void forget_tiles() {
    release_retired();
    for (int s = 0; s < in_use; s++) {
      if (program->storages[s].kind != Storage::BYTES) forget(s, false);
      for (Buffer* buffer : bytes[s])
        if (buffer && buffer->deferred) pool.cancel(buffer);
    }
  }

  void release_retired() {
    while (Buffer* buffer = retired) retired = buffer->next_free, pool.release(buffer);
  }

  // A vector core has gone on to its next tile. Products of the earlier ones should not leave the cache.
  void settle_waiting() {
    for (int s = 0; s < in_use; s++)
      if (Product& each = contents[s].product; each.count && each.held && !each.area_read) each.settle(pool, packs);
  }

  void evict_overlapping(Place place) {
    const Storage& written = storage_of(place);
    for (int s = written.first; s <= written.last; s++) {
      const Storage& other = program->storages[s];
      if (s != place.storage && other.begin < written.end && written.begin < other.end) forget(s, true);
    }
  }

  Matrix& writable(Place place, int pitch) {
    evict_overlapping(place);
    Matrix& matrix = matrix_of(place);
    if (pitch != matrix.pitch && matrix.count) matrix.clear(pool), matrix.foreign = true;
    matrix.pitch = pitch;
    return matrix;
  }

  void check_pitch(Place place, Rect stored, int written, int read) {
    if (read != written && stored.right() > storage_of(place).fractal_cols)
      fail(Fault::REFUSED, "a tile written with a fractal pitch of {0} rows is read with one of {1}", written, read);
  }

  Matrix& readable(Place place, Rect part, int pitch) {
    Matrix& matrix = matrix_of(place);
    if (matrix.count) check_pitch(place, oriented(place, part), matrix.pitch, pitch);
    return matrix;
  }

  const Matrix& factor(Place place, Rect part, int pitch) {
    Matrix& matrix = readable(place, part, pitch);
    Rect stored = oriented(place, part);
    if (!matrix.covers(stored)) {
      if (matrix.foreign || stored.bottom() > storage_of(place).rows || stored.right() > storage_of(place).cols)
        fail(Fault::REFUSED, "a matmul reads bytes that were written as another tile");
      matrix.flatten(pool, storage_of(place));
    }
    return matrix;
  }

  Piece in_one_piece(Place place, Rect part, int pitch) {
    const Matrix& matrix = factor(place, part, pitch);
    for (const Piece& stored : matrix)
      if (Piece piece = oriented(place, stored); (piece.rect() & part) == part)
        return pool.force(piece.owner), piece.within(part);
    matrix_of(place).flatten(pool, storage_of(place));
    return oriented(place, *matrix.begin()).within(part);
  }

  Product& accumulator(Place to, int m, int n, bool accumulate) {
    Product& product = contents[to.storage].product;
    if (m > storage_of(to).rows || n > storage_of(to).cols)
      fail(Fault::REFUSED, "a product of [{0}, {1}] is larger than its accumulator", m, n);
    if (!accumulate) {
      evict_overlapping(to);
      product.clear(pool);
      product.rows = m, product.cols = n;
    } else if (product.rows != m || product.cols != n) {
      fail(Fault::REFUSED, "a product of [{0}, {1}] is added to an accumulator that holds no such matrix", m, n);
    }
    return product;
  }

  void put(Place to, int pitch, const Piece& piece) {
    writable(to, pitch).put(pool, storage_of(to), oriented(to, piece));
  }

  void put_owned(Place to, int pitch, const Piece& piece) {
    put(to, pitch, piece);
    pool.release(piece.owner);
  }

  const Program* program = nullptr;
  int in_use = 0;
  Buffer* retired = nullptr;  // a list of those that `unshare` replaced
  Contents* contents = nullptr;
  Scratch byte_table, habit_table, content_table, spare_memory, quantiser_memory;
  Pool pool;
  Packs packs;
};

}  // namespace
}  // namespace pto
