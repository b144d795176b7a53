#include "driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>

/* From cuda.h, which a machine with no CUDA toolkit lacks. */
enum { MULTIPROCESSOR_COUNT = 16, COMPUTE_CAPABILITY_MAJOR = 75, MAX_DYNAMIC_SHARED_BYTES = 8 };

static struct {
  int (*cuInit)(unsigned);
  int (*cuGetErrorString)(int, const char **);
  int (*cuCtxGetDevice)(int *);
  int (*cuDeviceGetAttribute)(int *, int, int);
  int (*cuLibraryLoadData)(void **, const void *, void *, void *, unsigned, void *, void *,
                           unsigned);
  int (*cuLibraryGetKernel)(void **, void *, const char *);
  int (*cuKernelSetAttribute)(int, int, void *, int);
  int (*cuLaunchKernel)(void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, void *, void **, void **);
} cuda;

static const char *missing; /* why there is no driver */
static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static _Thread_local char last_error[256];

const char *attnreal_last_error(void) { return last_error; }

attnreal_status fail(attnreal_status status, const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(last_error, sizeof last_error, format, values);
  va_end(values);
  return status;
}

static attnreal_status check(int result, const char *doing) {
  const char *reason = NULL;
  if (!result) return ATTNREAL_SUCCESS;
  cuda.cuGetErrorString(result, &reason);
  return fail(ATTNREAL_CUDA_ERROR, "%s: %s", doing, reason ? reason : "unknown CUDA error");
}

static void open_driver(void) {
  void *library = dlopen("libcuda.so.1", RTLD_NOW);
#define FIND(name) (*(void **)&cuda.name = dlsym(library, #name))
  if (!library)
    missing = "libcuda.so.1 was not found; install the NVIDIA driver";
  else if (!(FIND(cuInit) && FIND(cuGetErrorString) && FIND(cuCtxGetDevice) &&
             FIND(cuDeviceGetAttribute) && FIND(cuLibraryLoadData) && FIND(cuLibraryGetKernel) &&
             FIND(cuKernelSetAttribute) && FIND(cuLaunchKernel)))
    missing = "the NVIDIA driver is older than CUDA 12";
  else if (cuda.cuInit(0))
    missing = "the NVIDIA driver found no usable GPU";
}

attnreal_status current_gpu(gpu *found) {
  pthread_once(&once, open_driver);
  if (missing) return fail(ATTNREAL_NO_DRIVER, "%s", missing);
  int result = cuda.cuCtxGetDevice(&found->index);
  if (!result)
    result = cuda.cuDeviceGetAttribute(&found->major, COMPUTE_CAPABILITY_MAJOR, found->index);
  if (!result)
    result = cuda.cuDeviceGetAttribute(&found->processors, MULTIPROCESSOR_COUNT, found->index);
  return check(result, "finding this thread's GPU (call cudaSetDevice first)");
}

/* A library's kernels serve every context; only the shared-memory limit is set per device. */
static int prepare(kernel *which, int device) {
  int result = 0;
  uint64_t bit = device < 64 ? (uint64_t)1 << device : 0;
  pthread_mutex_lock(&loading);
  if (!which->handle) {
    void *library;
    result = cuda.cuLibraryLoadData(&library, which->cubin, NULL, NULL, 0, NULL, NULL, 0);
    if (!result) result = cuda.cuLibraryGetKernel(&which->handle, library, which->name);
  }
  if (!result && !(which->devices & bit)) {
    result = cuda.cuKernelSetAttribute(MAX_DYNAMIC_SHARED_BYTES, which->shared_bytes,
                                       which->handle, device);
    if (!result) which->devices |= bit;
  }
  pthread_mutex_unlock(&loading);
  return result;
}

attnreal_status launch(kernel *which, gpu on, int64_t programs, arguments *args, void *stream) {
  void *parameters[MAX_PARAMETERS];
  attnreal_status status = check(prepare(which, on.index), "loading the kernel");
  if (status) return status;
  which->pack(args, parameters);
  return check(cuda.cuLaunchKernel(which->handle, (unsigned)programs, 1, 1, which->threads, 1, 1,
                                   which->shared_bytes, stream, parameters, NULL),
               "launching the kernel");
}
