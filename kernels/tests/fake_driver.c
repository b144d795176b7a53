/* Stands in for libcuda.so.1 and poses as an H100. It runs nothing: it only reports each launch,
 * so that both launchers can be tested on a machine with no GPU. */
#include <stdint.h>

void (*on_launch)(unsigned programs, unsigned threads, unsigned shared, void *stream, void **values);

#define SUCCEEDS(name) int name() { return 0; }
#define GIVES(name, type, value) int name(type *result) { *result = (type)value; return 0; }

SUCCEEDS(cuInit) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuCtxGetLimit) SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute) SUCCEEDS(cuFuncSetCacheConfig) SUCCEEDS(cuKernelSetAttribute)
SUCCEEDS(cuModuleUnload) SUCCEEDS(cuGetErrorString) SUCCEEDS(cuStreamIsCapturing)
GIVES(cuCtxGetCurrent, void *, 1) GIVES(cuDevicePrimaryCtxRetain, void *, 1)
GIVES(cuModuleLoadData, void *, 1) GIVES(cuModuleGetFunction, void *, 1)
GIVES(cuLibraryLoadData, void *, 1) GIVES(cuLibraryGetKernel, void *, 1)
GIVES(cuCtxGetDevice, int, 0) GIVES(cuDeviceGet, int, 0) GIVES(cuDeviceGetCount, int, 1)
GIVES(cuDriverGetVersion, int, 13000)

int cuFuncGetAttribute(int *result, int attribute) {
  *result = attribute == 0 ? 1024 : 0; /* the most threads in a block */
  return 0;
}

int cuDeviceGetAttribute(int *result, int attribute) {
  *result = attribute == 16 ? 132 : attribute == 75 ? 9 : attribute == 76 ? 0 : 227 * 1024;
  return 0;
}

int cuPointerGetAttribute(uint64_t *result, int attribute, uint64_t pointer) {
  *result = pointer;
  return 0;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **results, uint64_t pointer) {
  for (unsigned at = 0; at < count; at++) {
    if (attributes[at] == 3) *(uint64_t *)results[at] = pointer; /* its address on the device */
    if (attributes[at] == 2) *(unsigned *)results[at] = 2;       /* its kind: device memory */
  }
  return 0;
}

int cuLaunchKernel(void *kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned ty,
                   unsigned tz, unsigned shared, void *stream, void **values) {
  if (on_launch) on_launch(x * y * z, threads, shared, stream, values);
  return 0;
}

struct launch_config { unsigned grid[3], block[3], shared; void *stream; };

int cuLaunchKernelEx(struct launch_config *c, void *kernel, void **values) {
  return cuLaunchKernel(kernel, c->grid[0], c->grid[1], c->grid[2], c->block[0], 1, 1, c->shared,
                        c->stream, values);
}
