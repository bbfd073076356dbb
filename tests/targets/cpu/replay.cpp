// Replays launches outside Python. Standard input holds, for each: a request, then its tensors, each after its
// size. Every tensor gets an allocation of exactly its size, and is written to standard output afterwards.
#include <cstdio>
#include <cstdlib>

#include "block.h"

using namespace pto;
extern "C" const Program pto_program;
extern "C" const Failure* pto_launch(const void* request, const i64* changes);

static char* read_sized(i64& size) {
  if (!fread(&size, sizeof size, 1, stdin)) return nullptr;
  char* data = (char*)malloc(size);
  return i64(fread(data, 1, size, stdin)) == size ? data : nullptr;
}

int main() {
  constexpr int HEAD_WORDS = 4;
  for (i64 size, *request; (request = (i64*)read_sized(size)); free(request)) {
    i64(*tensors)[2] = (i64(*)[2])(request + HEAD_WORDS);
    request[0] = i64(&pto_program), request[1] = 0;
    for (int t = 0; t < pto_program.tensor_count; t++) tensors[t][0] = i64(read_sized(tensors[t][1]));
    if (const Failure* failure = pto_launch(request, nullptr)) return fputs(failure->message, stderr), 1;
    for (int t = 0; t < pto_program.tensor_count; t++) {
      fwrite((char*)tensors[t][0], 1, tensors[t][1], stdout);
      free((char*)tensors[t][0]);
    }
  }
}
