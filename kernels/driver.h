/* The CUDA driver, found at run time so that the library builds and loads without one. */
#ifndef ATTNREAL_DRIVER_H
#define ATTNREAL_DRIVER_H

#include "attnreal.h"
#include "kernels.h"

typedef struct {
  int index, major, processors;
} gpu;

/* Sets the text of attnreal_last_error, and returns `status`. */
attnreal_status fail(attnreal_status status, const char *format, ...);

attnreal_status current_gpu(gpu *found);
attnreal_status launch(kernel *which, gpu on, int64_t programs, arguments *args, void *stream);

#endif
