// Runs kernels' blocks on torch's OpenMP threads.
#include "launch.h"

#include "shares.h"
#include "worker.h"

namespace pto {
namespace {

// Made on a thread's first launch, and freed when the thread ends.
Worker& this_worker() {
  static thread_local struct Holder {
    Worker* worker = nullptr;
    ~Holder() {
      if (worker) worker->~Worker(), free(worker);
    }
  } holder;
  if (!holder.worker) holder.worker = new (allocate(sizeof(Worker))) Worker;
  return *holder.worker;
}

thread_local FrozenTensors frozen_tensors;

struct Launch {
  const Program* program;
  const Tensor* tensors;
  const i64* scalars;
  i64 blocks;
  Shares shares;
};

// Launches that need nothing of one another. A thread that finds no more to do in one goes on to the next.
struct Team {
  Launch* launches;
  int count;
  FrozenTensors frozen;
  i64 threads_joined = 0;
  bool failed = false;
  Failure failure;

  void report(const Failure& found) {
    if (!__atomic_exchange_n(&failed, true, __ATOMIC_RELAXED)) failure = found;
  }
  bool take(Launch& launch, i64 thread, i64& block) {
    return !__atomic_load_n(&failed, __ATOMIC_RELAXED) && launch.shares.take(thread, block);
  }
};

void work_on(Team& team, Launch& launch, i64 thread) {
  i64 block;
  if (!team.take(launch, thread, block)) return;
  Worker* worker = nullptr;
  try {
    worker = &this_worker();
    worker->tensors = launch.tensors, worker->scalars = launch.scalars, worker->count = launch.blocks;
    worker->begin(*launch.program, team.frozen);
    do worker->run(block);
    while (team.take(launch, thread, block));
  } catch (const Failure& failure) {
    team.report(failure);
  } catch (const OutOfMemory&) {
    team.report({Fault::MEMORY, "there is no memory left for a kernel's tiles"});
  }
  if (worker) worker->end();
}

void work(void* shared) {
  Team& team = *(Team*)shared;
  const i64 thread = __atomic_fetch_add(&team.threads_joined, 1, __ATOMIC_RELAXED);
  for (int i = 0; i < team.count; i++) work_on(team, team.launches[i], thread);
}

// Returns where the scalars start.
const i64* read_tensors(Tensor* tensors, const Call& call) {
  const Program& program = *call.request->program;
  const i64* words = (const i64*)(call.request + 1);
  for (int t = 0; t < program.tensor_count; t++, words += 2)
    tensors[t] = {(char*)(call.addresses ? call.addresses[t] : words[0]), words[1], true};
  for (int w = 0; w < program.tensor_count; w++)
    for (int t = 0; t < program.tensor_count && program.written[w]; t++)
      if (tensors[t].data < tensors[w].data + tensors[w].bytes && tensors[w].data < tensors[t].data + tensors[t].bytes)
        tensors[t].constant = false;
  return words;
}

}  // namespace

const Failure* launch_together(const Call* calls, int count, i64 threads) {
  Team team{(Launch*)__builtin_alloca(count * sizeof(Launch)), count, frozen_tensors};
  i64 most_blocks = 0;
  for (int i = 0; i < count; i++) {
    const Request& request = *calls[i].request;
    Tensor* tensors = (Tensor*)__builtin_alloca((request.program->tensor_count + 1) * sizeof(Tensor));
    void* room = __builtin_alloca(threads * sizeof(Shares::Share));
    const i64 *scalars = read_tensors(tensors, calls[i]), blocks = request.blocks;
    new (team.launches + i) Launch{request.program, tensors, scalars, blocks, {room, threads, blocks}};
    most_blocks = max(most_blocks, blocks);
  }
  // A team of another size than torch's would make libgomp end and start threads at every call.
  if (auto* parallel = calls->request->parallel; parallel && min(most_blocks, threads) > 1)
    parallel(work, &team, threads, 0);
  else work(&team);
  if (!team.failed) return nullptr;
  static thread_local Failure failure;
  return &(failure = team.failure);
}

// For this thread's next launches.
EXPORT void pto_freeze(Frozen* const* tensors, i64 count) { frozen_tensors = {tensors, count}; }

EXPORT void pto_thaw(Frozen* tensor) { tensor->free_copies(); }

// `changes`, if not null, has other threads and then other addresses.
EXPORT const Failure* pto_launch(const Request* request, const i64* changes) {
  const Call call{request, changes ? changes + 1 : nullptr};
  return launch_together(&call, 1, changes ? *changes : request->threads);
}

}  // namespace pto
