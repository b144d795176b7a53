/* Checks a call, and queues the generated kernels as the generated schedule says. */
#include "attnreal.h"

#include <math.h>

#include "driver.h"

#define REQUIRE(condition, message) \
  if (!(condition)) return fail(ATTNREAL_INVALID_ARGUMENT, "%s", message)

typedef struct {
  gpu on;
  variant *kernels;
} plan;

static int is_aligned(attnreal_tensor tensor) {
  return tensor.data && !((uintptr_t)tensor.data & 15) &&
         !((tensor.batch_stride | tensor.head_stride | tensor.token_stride) & 7) &&
         !(tensor.token_stride >> TOKEN_STRIDE_BITS);
}

/* A program built with an older header has no such field. */
static int32_t pool_pages(const attnreal_decode_args *a) {
  return a->size == sizeof *a && a->pages ? a->pages : INT32_MAX;
}

static attnreal_status check_arguments(const attnreal_decode_args *a) {
  REQUIRE(a && (a->size == sizeof *a || a->size == offsetof(attnreal_decode_args, pages)),
          "args->size must be sizeof(attnreal_decode_args)");
  REQUIRE(a->batch > 0 && a->max_keys > 0 && a->max_keys <= 1 << 30,
          "batch and max_keys must be positive, and max_keys at most 2^30");
  REQUIRE(a->kv_heads > 0 && a->heads > 0 && a->heads % a->kv_heads == 0,
          "heads must be a positive multiple of kv_heads");
  REQUIRE((int64_t)a->batch * a->heads <= 1 << 24, "batch * heads must be at most 2^24");
  REQUIRE(is_aligned(a->query) && is_aligned(a->key) && is_aligned(a->value) && is_aligned(a->out),
          "query, key, value and out need data on a 16-byte boundary, strides that are multiples "
          "of 8, and a token_stride below 2^20");
  REQUIRE(a->key_lengths && a->roles, "key_lengths and roles must not be NULL");
  REQUIRE(a->roles_stride == 0 || a->roles_stride >= a->prompt_length,
          "roles_stride must be 0, or at least prompt_length");
  REQUIRE(0 <= a->first_output && a->first_output <= a->prompt_length,
          "first_output must be between 0 and prompt_length");
  REQUIRE(isfinite(a->scale) && a->scale != 0, "scale must be set, usually to 1 / sqrt(head_dim)");
  REQUIRE(0 <= a->alpha && a->alpha <= 1, "alpha must be between 0 and 1");
  REQUIRE(0 <= a->threshold, "threshold must be 0 or more");
  if (a->block_table) {
    REQUIRE(a->page_size > 0 && !(a->page_size & (a->page_size - 1)),
            "page_size must be a power of two");
    REQUIRE(pool_pages(a) > 0, "pages must not be negative");
    REQUIRE((int64_t)a->table_stride * a->page_size >= a->max_keys,
            "table_stride pages must hold max_keys keys");
  }
  return ATTNREAL_SUCCESS;
}

static Schedule split_call(const attnreal_decode_args *a, const plan *p, int has_tail) {
  int64_t keys = a->max_keys, group = a->heads / a->kv_heads;
  Job job = {.heads = (int64_t)a->batch * a->kv_heads, .results = group, .copies = 1,
             .own_keys = keys, .rows = row_count(1, group, 0),
             .tail_keys = has_tail && keys > a->first_output ? keys - a->first_output : 0};
  Machine machine = p->kernels->machine;
  machine.processors = p->on.processors;
  return schedule(job, machine);
}

static attnreal_status make_plan(const attnreal_decode_args *a, plan *made) {
  attnreal_status status = check_arguments(a);
  if (status) return status;
  int index = 0;
  while (index < VARIANTS && !(sm_80[index].dtype == (int)a->dtype &&
                               sm_80[index].head_dim == a->head_dim &&
                               sm_80[index].paged == (a->block_table != NULL)))
    index++;
  if (index == VARIANTS)
    return fail(ATTNREAL_UNSUPPORTED, "no kernel for dtype %d with head_dim %d", (int)a->dtype,
                a->head_dim);
  if ((status = current_gpu(&made->on))) return status;
  if (made->on.major != 8 && made->on.major != 9)
    return fail(ATTNREAL_UNSUPPORTED, "no kernel for compute capability %d.x", made->on.major);
  made->kernels = (made->on.major == 9 ? sm_90 : sm_80) + index;
  return ATTNREAL_SUCCESS;
}

/* Enough for any alpha, and for fewer keys. */
static size_t workspace_bytes(const attnreal_decode_args *a, const plan *p) {
  return (size_t)split_call(a, p, 1).workspace_floats * sizeof(float);
}

attnreal_status attnreal_workspace_bytes(const attnreal_decode_args *args, size_t *bytes) {
  plan p;
  REQUIRE(bytes, "bytes must not be NULL");
  attnreal_status status = make_plan(args, &p);
  if (!status) *bytes = workspace_bytes(args, &p);
  return status;
}

static view view_of(attnreal_tensor tensor) {
  return (view){tensor.data, tensor.batch_stride, tensor.head_stride, (int32_t)tensor.token_stride};
}

attnreal_status attnreal_decode(const attnreal_decode_args *a, void *stream) {
  plan p;
  attnreal_status status = make_plan(a, &p);
  if (status) return status;
  REQUIRE(a->workspace && !((uintptr_t)a->workspace & 15) &&
              a->workspace_bytes >= workspace_bytes(a, &p),
          "workspace must lie on a 16-byte boundary and hold attnreal_workspace_bytes");

  int32_t keys = a->max_keys, group = a->heads / a->kv_heads;
  int has_tail = a->alpha != 1 && a->first_output < keys;
  Schedule split = split_call(a, &p, has_tail);
  arguments args = {
      .query = view_of(a->query), .key = view_of(a->key), .value = view_of(a->value),
      .out = view_of(a->out), .roles = a->roles, .roles_stride = a->roles_stride,
      .layout_length = a->prompt_length, .sequences_per_role_row = 1,
      .tail_start = has_tail ? a->first_output : keys,
      .batch = a->batch, .kv_heads = a->kv_heads, .group = group, .queries = 1,
      .keys = keys, .scale = a->scale, .alpha = a->alpha, .threshold = a->threshold,
      .workspace = a->workspace, .rows = row_count(1, group, 0), .own_splits = split.own_splits,
      .tail_splits = split.tail_splits, .tail_size = split.tail_size,
      .tail_merges = split.tail_merges,
      .key_lengths = a->key_lengths, .block_table = a->block_table, .table_stride = a->table_stride,
      .pages = pool_pages(a),
      .page_bits = a->block_table ? __builtin_ctz(a->page_size) : 0,
  };
  variant *built = p.kernels;
  kernel *in_order[] = {&built->whole, &built->scan, &built->tail, &built->merge};
  int64_t programs[] = {split.whole_programs, split.scan_programs, split.tail_programs,
                        split.merge_programs};
  for (int at = 0; at < 4 && !status; at++)
    if (programs[at]) status = launch(in_order[at], p.on, programs[at], &args, stream);
  return status;
}

const char *attnreal_status_name(attnreal_status status) {
  static const char *const names[] = {"success", "invalid argument", "unsupported", "no driver",
                                      "CUDA error"};
  return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown status";
}
