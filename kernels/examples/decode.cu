// One decode step through libattnreal, checked against the vectors that vectors.py writes.
#include <attnreal.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>

constexpr int kBatch = 2, kHeads = 6, kKvHeads = 2, kDim = 128, kCapacity = 1280, kPrompt = 100;
constexpr int kOutputs = kBatch * kHeads * kDim, kCached = kBatch * kCapacity * kKvHeads * kDim;

void require(bool holds, const char *otherwise) {
  if (holds) return;
  std::fprintf(stderr, "%s\n", otherwise);
  std::exit(1);
}

template <typename T>
T *allocate(size_t count) {
  T *memory = nullptr;
  require(cudaMallocManaged(&memory, count * sizeof(T)) == cudaSuccess, "out of GPU memory");
  return memory;
}

template <typename T>
T *read(std::ifstream &file, size_t count) {
  T *memory = allocate<T>(count);
  for (size_t at = 0; at < count; ++at) {
    T item;
    require(bool(file.read(reinterpret_cast<char *>(&item), sizeof item)), "cannot read vectors");
    memory[at] = item;
  }
  return memory;
}

int main(int argc, char **argv) {
  require(argc == 2, "usage: decode_example VECTORS");
  if (cudaSetDevice(0) != cudaSuccess) {
    std::puts("skipped: there is no GPU");
    return 77;
  }
  std::ifstream file(argv[1], std::ios::binary);
  attnreal_decode_args args = {sizeof args, ATTNREAL_FLOAT16, kBatch, kHeads, kKvHeads, kDim};
  args.query = {read<half>(file, kOutputs), kHeads * kDim, kDim, 0};
  args.key = {read<half>(file, kCached), kCapacity * kKvHeads * kDim, kDim, kKvHeads * kDim};
  args.value = args.key;
  args.value.data = read<half>(file, kCached);
  args.key_lengths = read<int32_t>(file, kBatch);
  args.roles = read<int32_t>(file, kPrompt);
  const float *expected = read<float>(file, kOutputs);
  half *out = allocate<half>(kOutputs);
  args.out = {out, kHeads * kDim, kDim, 0};
  args.prompt_length = args.first_output = kPrompt;
  args.scale = 1 / std::sqrt(float(kDim));
  args.alpha = 0.25f;
  args.threshold = 1;

  args.max_keys = kCapacity;
  require(!attnreal_workspace_bytes(&args, &args.workspace_bytes), attnreal_last_error());
  args.workspace = allocate<char>(args.workspace_bytes);
  cudaStream_t stream;
  cudaStreamCreate(&stream);

  for (int max_keys : {300, kCapacity}) {  // one launch, then split keys
    args.max_keys = max_keys;
    cudaMemsetAsync(out, 0xff, kOutputs * sizeof(half), stream);  // NaN
    require(!attnreal_decode(&args, stream), attnreal_last_error());
    require(cudaDeviceSynchronize() == cudaSuccess, "the kernel failed");
    for (int at = 0; at < kOutputs; ++at)
      require(std::fabs(__half2float(out[at]) - expected[at]) < 1e-3f, "the result is wrong");
    std::printf("max_keys %d: the result matches the reference\n", max_keys);
  }
}
