// For nvcc, which includes CUDA's runtime by itself: MUSA's names for the same things.
#pragma once

#define musaError_t cudaError_t
#define musaGetErrorString cudaGetErrorString
#define musaGetLastError cudaGetLastError
#define musaLaunchKernel cudaLaunchKernel
#define musaStream_t cudaStream_t
#define musaSuccess cudaSuccess
