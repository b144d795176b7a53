/* What can be checked with no GPU: bad arguments, and the status when there is no driver. */
#include <attnreal.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#ifndef HEAD_DIM /* one that the library was built for */
#define HEAD_DIM 128
#endif

static _Alignas(16) int32_t memory[8];
static int failures;

static attnreal_decode_args valid(void) {
  attnreal_tensor tensor = {memory, 1024, 128, 128};
  return (attnreal_decode_args){
      .size = sizeof(attnreal_decode_args), .batch = 1, .heads = 4, .kv_heads = 2,
      .head_dim = HEAD_DIM, .max_keys = 64,
      .query = tensor, .key = tensor, .value = tensor, .out = tensor,
      .key_lengths = memory, .roles = memory, .prompt_length = 8, .first_output = 8,
      .scale = 0.1f, .alpha = 0.9f, .threshold = 1};
}

#define EXPECT(change, wanted, cause)                                                       \
  do {                                                                                      \
    attnreal_decode_args a = valid();                                                       \
    change;                                                                                 \
    attnreal_status status = attnreal_decode(&a, NULL);                                     \
    if (status != wanted || !strstr(attnreal_last_error(), cause)) {                        \
      printf("%s: %s: %s\n", #change, attnreal_status_name(status), attnreal_last_error()); \
      failures++;                                                                           \
    }                                                                                       \
  } while (0)

int main(int argc, char **argv) {
  if (argc == 2 && !strcmp(argv[1], "no_driver")) {
    FILE *driver = fopen("/dev/nvidiactl", "r");
    if (driver) return 77;
    EXPECT((void)0, ATTNREAL_NO_DRIVER, "NVIDIA driver");
    return failures;
  }
  EXPECT(a.size = 8, ATTNREAL_INVALID_ARGUMENT, "size");
  EXPECT(a.batch = 0, ATTNREAL_INVALID_ARGUMENT, "batch");
  EXPECT(a.heads = 5, ATTNREAL_INVALID_ARGUMENT, "kv_heads");
  EXPECT(a.key.data = memory + 1, ATTNREAL_INVALID_ARGUMENT, "16-byte");
  EXPECT(a.value.token_stride = 100, ATTNREAL_INVALID_ARGUMENT, "multiples of 8");
  EXPECT(a.roles = NULL, ATTNREAL_INVALID_ARGUMENT, "roles");
  EXPECT(a.first_output = 9, ATTNREAL_INVALID_ARGUMENT, "first_output");
  EXPECT(a.scale = 0, ATTNREAL_INVALID_ARGUMENT, "scale");
  EXPECT(a.alpha = NAN, ATTNREAL_INVALID_ARGUMENT, "alpha");
  EXPECT(a.threshold = -1, ATTNREAL_INVALID_ARGUMENT, "threshold");
  EXPECT((a.block_table = memory, a.page_size = 24), ATTNREAL_INVALID_ARGUMENT, "page_size");
  EXPECT((a.block_table = memory, a.page_size = 16), ATTNREAL_INVALID_ARGUMENT, "table_stride");
  EXPECT(a.head_dim = 72, ATTNREAL_UNSUPPORTED, "head_dim 72");
  failures += attnreal_decode(NULL, NULL) != ATTNREAL_INVALID_ARGUMENT;
  failures += attnreal_workspace_bytes(NULL, NULL) != ATTNREAL_INVALID_ARGUMENT;
  return failures;
}
