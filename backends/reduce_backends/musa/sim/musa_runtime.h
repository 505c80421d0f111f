// The part of MUSA that the kernels use, for the host's C++ compiler. It includes no other
// header, which keeps each build short.
#pragma once

#define __global__
#define __device__
#define __host__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x = 1) : x(x) {}
};

// A stream says how its launches are scheduled. `Stream` in __init__.py mirrors it.
struct EmulatedStream {
  int warp_size;
  int descending;  // whether blocks, warps and threads run from the last to the first
  long long launches;
};

using musaStream_t = EmulatedStream*;
enum musaError_t { musaSuccess, musaErrorLaunchFailure };

// The kernel's one parameter, which the emulator must know to call it through a void pointer.
struct Arguments;

#pragma GCC visibility push(hidden)

extern dim3 threadIdx, blockIdx, gridDim;
alignas(16) extern long long shared_memory[];

void __syncthreads(int line = __builtin_LINE());
int __shfl_sync(unsigned mask, int value, int lane, int width, int line = __builtin_LINE());

musaError_t musaGetLastError();
const char* musaGetErrorString(musaError_t error);
musaError_t emulate(void (*call)(const void*, void*), const void* kernel, void* argument,
                    unsigned grid, unsigned threads, unsigned long shared_bytes,
                    musaStream_t stream);

#pragma GCC visibility pop

template <class Parameter = Arguments>
static musaError_t musaLaunchKernel(const void* kernel, dim3 grid, dim3 threads, void** arguments,
                                    unsigned long shared_bytes, musaStream_t stream) {
  const auto call = [](const void* function, void* argument) {
    ((void (*)(Parameter))function)(*static_cast<Parameter*>(argument));
  };
  return emulate(call, kernel, arguments[0], grid.x, threads.x, shared_bytes, stream);
}

#define __fmul_rn(a, b) ((a) * (b))
#define __fdiv_rn(a, b) ((a) / (b))
#define __fsqrt_rn __builtin_sqrtf
extern "C" double sqrt(double) noexcept;
