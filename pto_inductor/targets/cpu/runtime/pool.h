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
    buffer->next_free = unused[buffer->size_class];
    unused[buffer->size_class] = buffer;
  }

 private:
  Buffer* unused[32] = {};
};

}  // namespace pto
