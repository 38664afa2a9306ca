// What the accumulation buffer hands to its CUDA kernel. The list travels in the kernel's arguments, so there is no
// table to upload, and a captured graph holds its own copy.
#pragma once

#include "../dtype.h"

namespace agron::cuda {

constexpr int kThreads = 256;
constexpr int kBlockElements = 4096;
constexpr uint32_t kSegments = 120;  // as many as fit the 4 KiB of arguments

struct Segment {
  float* sum;
  const void* grad;
  int64_t size;
  uint32_t first_block;
  Dtype dtype;
  bool overwrite;
};

struct Launch {
  const float* weight_on_device;  // null for `weight`
  float weight;
  uint32_t count;
  Segment segments[kSegments];
};
static_assert(sizeof(Launch) <= 4096);

// Returns null, or CUDA's message.
using Launcher = const char* (*)(const Launch* launch, uint32_t blocks, int device, uintptr_t stream);

}  // namespace agron::cuda
