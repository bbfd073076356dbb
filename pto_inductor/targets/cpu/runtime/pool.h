// One thread's buffers. The last one released is the next one handed out, while it is still in the cache.
#pragma once
#include "block.h"
#include "heap.h"

namespace pto {

class Pool {
 public:
  // A vector register or a native vector may be read from any address inside a buffer.
  static constexpr int SLACK = 1024;

  Pool() = default;
  Pool(const Pool&) = delete;
  ~Pool() {
    for (Buffer* buffer : unused)
      while (buffer) {
        Buffer* next = buffer->next_free;
        free(buffer);
        buffer = next;
      }
  }

  Buffer* take(i64 bytes) {
    int size_class = 64 - __builtin_clzll(max<i64>(bytes, SLACK) - 1);
    Buffer* buffer = unused[size_class];
    if (buffer) {
      unused[size_class] = buffer->next_free;
    } else {
      i64 total = CACHE_LINE + (i64(1) << size_class) + SLACK;
      buffer = (Buffer*)__builtin_memset(allocate(total), 0, total);
      *buffer = {(char*)buffer + CACHE_LINE, 0, size_class};
    }
    buffer->users = 1;
    return buffer;
  }

  static void retain(Buffer* buffer) {
    if (buffer) buffer->users++;
  }

  void release(Buffer* buffer) {
    if (!buffer || --buffer->users) return;
    if (buffer->deferred) cancel(buffer);
    buffer->next_free = unused[buffer->size_class];
    unused[buffer->size_class] = buffer;
  }

  // Has its bytes written, if that was deferred.
  void force(Buffer* buffer) {
    if (buffer && buffer->deferred) run(buffer);
  }

  NOINLINE void cancel(Buffer* buffer) {
    const Deferred& call = *buffer->deferred;
    buffer->deferred = nullptr;
    for (Buffer* input : call.inputs) release(input);
    release(call.old), release(call.memory);
  }

  // Computes the dot products without the bytes, if it can.
  bool multiply(Buffer* buffer, const DotRequest& request) {
    Deferred& call = *buffer->deferred;
    if (!call.multiply || !call.multiply(call.closure, request)) return false;
    call.lines = request.lines, call.length = request.length;
    // An earlier call is of no more use once this one is known to overwrite all that it would store.
    while (const Deferred* earlier = call.old->deferred) {
      if (!earlier->multiply || !earlier->lines || earlier->lines > call.lines || earlier->length > call.length) break;
      Buffer* skipped = call.old;
      retain(call.old = earlier->old), release(skipped);
    }
    return true;
  }

 private:
  NOINLINE void run(Buffer* buffer) {
    const Deferred& call = *buffer->deferred;
    force(call.old);
    if (call.store) call.store(call.closure, buffer->data, call.old->data);
    else if (call.old) __builtin_memcpy(buffer->data, call.old->data, call.lines * call.length);
    for (int r = 0; !call.store && r < call.source.rows; r++)
      copy_bytes(buffer->data + r * call.length, call.source.data + r * call.source.pitch, call.source.row_bytes);
    cancel(buffer);
  }

  Buffer* unused[32] = {};
};

}  // namespace pto
