/* A stand-in for NVIDIA's driver: what Triton's launcher calls, with launches handed to a hook. */
#include <stdint.h>

#include "cuda.h"

int (*launch_hook)(unsigned programs, unsigned threads, unsigned shared, void *stream,
                   void *function, uint64_t **arguments);

CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments,
                          void **extra) {
  if (c->gridDimY * c->gridDimZ * c->blockDimY * c->blockDimZ != 1) return CUDA_ERROR_INVALID_VALUE;
  if (!launch_hook) return CUDA_SUCCESS;
  return launch_hook(c->gridDimX, c->blockDimX, c->sharedMemBytes, c->hStream, function,
                     (uint64_t **)arguments);
}

int driver_version = 99000, load_status = CUDA_SUCCESS;

CUresult cuDriverGetVersion(int *version) {
  *version = driver_version;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = 48 * 1024; /* only the limit on shared memory matters */
  return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  static uintptr_t loaded;
  if (load_status) return load_status;
  *module = (CUmodule)++loaded;
  return *(const uint32_t *)image == 0x464C457F ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE; /* ELF */
}

CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)module;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the stand-in refused";
  return CUDA_SUCCESS;
}
