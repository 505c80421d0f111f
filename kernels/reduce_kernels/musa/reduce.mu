// One program's kernel and its launcher. mcc, nvcc and the emulator all build this file; the
// last two bring their own <musa_runtime.h>.
#include "program.muh"

#include SKELETON

// A task is one block of the reduced axis for one tile of the outputs.
static __global__ void __launch_bounds__(THREADS) reduce_kernel(const Arguments a) {
#pragma unroll 1
  for (i64 task = blockIdx.x; task < a.tiles.size * a.blocks; task += gridDim.x) {
    const i64 block = a.blocks == 1 ? 0 : quotient(task, a.tiles);
    reduce_task(a, task - block * a.tiles.size, block);
  }
}

// Queues the kernel on the current device.
extern "C" int reduce_launch(const void* words, unsigned grid, void* stream) {
  Arguments a;
  __builtin_memcpy(&a, words, sizeof a);
  a.wide &= can_load_wide(a);
  void* arguments[] = {&a};
  const musaError_t error =
      musaLaunchKernel((const void*)reduce_kernel, dim3(grid), dim3(THREADS), arguments,
                       SHARED_BYTES, static_cast<musaStream_t>(stream));
  if (error != musaSuccess) musaGetLastError();  // or torch would blame its own next launch
  return error;
}

extern "C" const char* reduce_error(int error) { return musaGetErrorString(musaError_t(error)); }
