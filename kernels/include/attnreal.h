/* AttnReal decode attention for programs with no Python. All functions are thread-safe.
 * They use the CUDA context that is current, and need a driver for CUDA 12 or later. */
#ifndef ATTNREAL_H
#define ATTNREAL_H

#include <stddef.h>
#include <stdint.h>

#define ATTNREAL_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  ATTNREAL_SUCCESS = 0,
  ATTNREAL_INVALID_ARGUMENT = 1,
  ATTNREAL_UNSUPPORTED = 2, /* no kernel was built for this dtype, head dim or GPU */
  ATTNREAL_NO_DRIVER = 3,   /* no CUDA driver, or no GPU */
  ATTNREAL_CUDA_ERROR = 4
} attnreal_status;

typedef enum { ATTNREAL_FLOAT16 = 0, ATTNREAL_BFLOAT16 = 1 } attnreal_dtype;

enum { ATTNREAL_HIDDEN = 0, ATTNREAL_TEXT = 1, ATTNREAL_VISUAL = 2, ATTNREAL_OUTPUT = 3 };

/* Device memory on a 16-byte boundary. Strides count elements and are multiples of 8; the head
 * dim is contiguous. In a paged cache, batch_stride leads from one page to the next. */
typedef struct {
  void *data;
  int64_t batch_stride, head_stride, token_stride;
} attnreal_tensor;

/* One new token for each sequence. */
typedef struct {
  size_t size; /* sizeof(attnreal_decode_args) */
  attnreal_dtype dtype;
  int32_t batch, heads, kv_heads;
  int32_t head_dim; /* 64, 80, 96 or 128 */
  int32_t max_keys; /* no sequence is longer */
  attnreal_tensor query, key, value, out;
  const int32_t *key_lengths; /* device, [batch]; 0 gives zeros, and later slots are not read */

  const int32_t *roles; /* device, [batch or 1, prompt_length]; later keys are OUTPUT */
  int32_t roles_stride; /* between sequences; 0 if they share one row */
  int32_t prompt_length;
  int32_t first_output; /* no row has an OUTPUT key before this; usually prompt_length */
  float scale, alpha, threshold;

  const int32_t *block_table; /* device, [batch, table_stride]; NULL for a dense cache */
  int32_t table_stride;
  int32_t page_size; /* a power of two */

  void *workspace; /* device, on a 16-byte boundary, and used by one stream at a time */
  size_t workspace_bytes;

  /* In the pool. A table entry that is negative, or not below this, is not followed, and its keys
   * are hidden. 0 leaves it to the caller that no entry is too large. */
  int32_t pages;
} attnreal_decode_args;

/* The workspace that suits `args` and any smaller max_keys. Its workspace fields are ignored. */
ATTNREAL_API attnreal_status attnreal_workspace_bytes(const attnreal_decode_args *args,
                                                      size_t *bytes);

/* Queues up to three kernels on `stream`, a cudaStream_t or CUstream. It never waits. */
ATTNREAL_API attnreal_status attnreal_decode(const attnreal_decode_args *args, void *stream);

ATTNREAL_API const char *attnreal_status_name(attnreal_status status);

/* Why this thread's latest failed call failed. */
ATTNREAL_API const char *attnreal_last_error(void);

#ifdef __cplusplus
}
#endif
#endif
