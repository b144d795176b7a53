/* Checks a call, splits its keys as launch.py does, and queues the generated kernels. */
#include "attnreal.h"

#include <math.h>

#include "driver.h"

#define REQUIRE(condition, message) \
  if (!(condition)) return fail(ATTNREAL_INVALID_ARGUMENT, "%s", message)

typedef struct {
  gpu on;
  variant *kernels;
  int64_t tiles;
} plan;

static int64_t ceil_div(int64_t count, int64_t unit) { return (count + unit - 1) / unit; }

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
  made->tiles = (int64_t)a->batch * a->kv_heads * ceil_div(a->heads / a->kv_heads, ROWS);
  return ATTNREAL_SUCCESS;
}

static int64_t wanted_splits(const plan *p) {
  return ceil_div(PROGRAMS_PER_SM * p->on.processors, p->tiles);
}

/* Enough for the most splits and the longest tail that this max_keys, or a smaller one, can get. */
static size_t workspace_bytes(const attnreal_decode_args *a, const plan *p) {
  int64_t splits = wanted_splits(p) + a->max_keys / LONGEST_CHUNK;
  int64_t tail = a->max_keys > a->first_output ? a->max_keys - a->first_output : 0;
  int64_t row = splits * (2 * a->head_dim + STATISTICS) + tail + 2 * TAIL_UNIT;
  return (size_t)a->batch * a->heads * row * sizeof(float);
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

  int32_t keys = a->max_keys;
  int has_tail = a->alpha != 1 && a->first_output < keys;
  arguments args = {
      .query = view_of(a->query), .key = view_of(a->key), .value = view_of(a->value),
      .out = view_of(a->out), .roles = a->roles, .roles_stride = a->roles_stride,
      .layout_length = a->prompt_length, .sequences_per_role_row = 1,
      .tail_start = has_tail ? a->first_output / TAIL_UNIT * TAIL_UNIT : keys,
      .batch = a->batch, .kv_heads = a->kv_heads, .group = a->heads / a->kv_heads, .queries = 1,
      .keys = keys, .scale = a->scale, .alpha = a->alpha, .threshold = a->threshold,
      .workspace = a->workspace, .own_splits = 1, .own_chunk = keys,
      .key_lengths = a->key_lengths, .block_table = a->block_table, .table_stride = a->table_stride,
      .pages = pool_pages(a),
      .page_bits = a->block_table ? __builtin_ctz(a->page_size) : 0,
  };
  if (keys <= (p.tiles < p.on.processors ? SINGLE_LAUNCH_KEYS : LONGEST_CHUNK))
    return launch(&p.kernels->single, p.on, p.tiles, &args, stream);

  int64_t chunk = ceil_div(keys, wanted_splits(&p) * CHUNK_UNIT) * CHUNK_UNIT;
  args.own_chunk = chunk < LONGEST_CHUNK ? chunk : LONGEST_CHUNK;
  args.own_splits = ceil_div(keys, args.own_chunk);
  status = launch(&p.kernels->scan, p.on, p.tiles * args.own_splits, &args, stream);
  if (status) return status;
  int64_t slices = ceil_div(a->head_dim, VALUE_SLICE);
  return launch(&p.kernels->finish, p.on, p.tiles * slices, &args, stream);
}

const char *attnreal_status_name(attnreal_status status) {
  static const char *const names[] = {"success", "invalid argument", "unsupported", "no driver",
                                      "CUDA error"};
  return (size_t)status < sizeof names / sizeof *names ? names[status] : "unknown status";
}
