// Runs a kernel with one fiber for each thread.
//
// A warp runs alone until the next barrier, so it gets as far ahead of the others as hardware
// could let it. Shared memory starts each block poisoned. A missing barrier therefore gives
// other bits in at least one of the two orders.
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

#include "fiber.h"
#include "musa_runtime.h"

// The least that any card offers.
constexpr unsigned MAX_THREADS = 1024, MAX_GRID = 65535, MAX_SHARED_BYTES = 28 * 1024;
// The odd part keeps the stacks' tops out of each other's cache sets.
constexpr size_t STACK_BYTES = 256 * 1024 + 320;
constexpr unsigned char POISON = 0xA5;

dim3 threadIdx, blockIdx, gridDim;
alignas(16) long long shared_memory[MAX_SHARED_BYTES / 8];

namespace {

enum Wait { BARRIER, SHUFFLE, EXIT };

struct Thread {
  void* stack;
  Wait wait;
  int line;
  int offered, received, lane, width;
};

pthread_mutex_t busy = PTHREAD_MUTEX_INITIALIZER;
Thread threads[MAX_THREADS];
void* scheduler;
void (*call)(const void*, void*);
const void* kernel;
void* argument;
thread_local char message[256];

Thread& suspend(Wait wait, int line) {
  Thread& self = threads[threadIdx.x];
  self.wait = wait;
  self.line = line;
  switch_fiber(&self.stack, scheduler);
  return self;
}

void run_thread() {
  call(kernel, argument);
  suspend(EXIT, 0);
}

unsigned nth(unsigned turn, unsigned count, const EmulatedStream& stream) {
  return stream.descending ? count - 1 - turn : turn;
}

bool together(unsigned first, unsigned count) {
  static const char* const names[] = {"a barrier", "a shuffle", "the end"};
  for (unsigned other = first + 1; other < first + count; ++other) {
    const Thread &a = threads[first], &b = threads[other];
    if (a.wait == b.wait && a.line == b.line) continue;
    const bool swap = a.wait == EXIT;
    const Thread &waiting = swap ? b : a, &missing = swap ? a : b;
    snprintf(message, sizeof message,
             "not all threads reach %s on line %d: in block %u, thread %u waits there, but "
             "thread %u is at %s",
             names[waiting.wait], waiting.line, blockIdx.x, swap ? other : first,
             swap ? first : other, missing.wait == waiting.wait ? "another" : names[missing.wait]);
    return false;
  }
  return true;
}

// Runs a warp through its shuffles, to a barrier or the end.
bool run_warp(unsigned first, unsigned count, const EmulatedStream& stream) {
  for (;;) {
    for (unsigned turn = 0; turn < count; ++turn) {
      threadIdx.x = first + nth(turn, count, stream);
      switch_fiber(&scheduler, threads[threadIdx.x].stack);
    }
    if (!together(first, count)) return false;
    if (threads[first].wait != SHUFFLE) return true;
    for (unsigned lane = 0; lane < count; ++lane) {
      Thread& thread = threads[first + lane];
      const unsigned source = (lane & -thread.width) | (thread.lane & (thread.width - 1));
      if (thread.width > stream.warp_size || source >= count) {
        snprintf(message, sizeof message, "the shuffle on line %d reaches outside its warp of %u",
                 thread.line, count);
        return false;
      }
      thread.received = threads[first + source].offered;
    }
  }
}

bool run_block(char* stacks, unsigned count, size_t shared_bytes, const EmulatedStream& stream) {
  memset(shared_memory, POISON, sizeof shared_memory);
  for (unsigned k = 0; k < count; ++k) {
    threads[k].stack = new_fiber(stacks + (k + 1) * STACK_BYTES, run_thread);
  }
  const unsigned size = stream.warp_size, warps = (count + size - 1) / size;
  do {
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned first = nth(turn, warps, stream) * size;
      if (!run_warp(first, count - first < size ? count - first : size, stream)) return false;
    }
    if (!together(0, count)) return false;
  } while (threads[0].wait == BARRIER);

  const auto* spare = reinterpret_cast<unsigned char*>(shared_memory) + shared_bytes;
  const size_t rest = sizeof shared_memory - shared_bytes;
  if (rest == 0 || (*spare == POISON && memcmp(spare, spare + 1, rest - 1) == 0)) return true;
  snprintf(message, sizeof message, "block %u wrote past its %zu bytes of shared memory",
           blockIdx.x, shared_bytes);
  return false;
}

}  // namespace

void __syncthreads(int line) { suspend(BARRIER, line); }

int __shfl_sync(unsigned, int value, int lane, int width, int line) {
  Thread& self = threads[threadIdx.x];
  self.offered = value;
  self.lane = lane;
  self.width = width;
  return suspend(SHUFFLE, line).received;
}

musaError_t musaGetLastError() { return musaSuccess; }

const char* musaGetErrorString(musaError_t) { return message; }

musaError_t emulate(void (*caller)(const void*, void*), const void* function, void* value,
                    unsigned grid, unsigned count, unsigned long shared_bytes,
                    musaStream_t stream) {
  if (!grid || grid > MAX_GRID || !count || count > MAX_THREADS ||
      shared_bytes > MAX_SHARED_BYTES) {
    snprintf(message, sizeof message,
             "invalid configuration: %u blocks of %u threads with %lu bytes of shared memory", grid,
             count, shared_bytes);
    return musaErrorLaunchFailure;
  }
  void* stacks = mmap(nullptr, count * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (stacks == MAP_FAILED) {
    snprintf(message, sizeof message, "out of memory for the threads' stacks");
    return musaErrorLaunchFailure;
  }
  madvise(stacks, count * STACK_BYTES, MADV_NOHUGEPAGE);  // little of each stack is touched
  fenv_t callers;
  fegetenv(&callers);
  fesetenv(FE_DFL_ENV);  // the calling thread may flush subnormals
  pthread_mutex_lock(&busy);

  call = caller, kernel = function, argument = value;
  gridDim.x = grid;
  ++stream->launches;
  bool fine = true;
  for (unsigned turn = 0; fine && turn < grid; ++turn) {
    blockIdx.x = nth(turn, grid, *stream);
    fine = run_block(static_cast<char*>(stacks), count, shared_bytes, *stream);
  }

  pthread_mutex_unlock(&busy);
  fesetenv(&callers);
  munmap(stacks, count * STACK_BYTES);
  return fine ? musaSuccess : musaErrorLaunchFailure;
}
