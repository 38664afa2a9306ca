// sum += weight * gradient over a list of tensors. GradAccumulator.backward launches once for each parameter, where
// the cost of a launch from Python would exceed that of the kernel.
//
// This is a library of its own that needs neither Python nor torch, so a driver that cannot run it costs only it.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.h"

namespace agron::cuda {

template <class T, int N>
struct alignas(16) Pack {
  T values[N];
};

template <class T>
__device__ void accumulate_block(const Segment& segment, int64_t begin, float weight) {
  constexpr int N = 16 / sizeof(T);
  float* sum = segment.sum + begin;
  const T* grad = static_cast<const T*>(segment.grad) + begin;
  const int size = static_cast<int>(min(segment.size - begin, static_cast<int64_t>(kBlockElements)));
  const bool overwrite = segment.overwrite;
  // A weight of 0 ignores the gradient, which may then be NaN.
  const auto add = [=](float old, T g) { return weight == 0 ? old : fmaf(weight, static_cast<float>(g), old); };

  if (size == kBlockElements && (reinterpret_cast<uintptr_t>(grad) | reinterpret_cast<uintptr_t>(sum)) % 16 == 0) {
    constexpr int kPacks = kBlockElements / N / kThreads;
    Pack<T, N> g[kPacks];
    Pack<float, N> s[kPacks] = {};
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {  // all loads before any store, which might alias them
      g[k] = reinterpret_cast<const Pack<T, N>*>(grad)[k * kThreads + threadIdx.x];
      if (!overwrite) s[k] = reinterpret_cast<const Pack<float, N>*>(sum)[k * kThreads + threadIdx.x];
    }
#pragma unroll
    for (int k = 0; k < kPacks; ++k) {
#pragma unroll
      for (int j = 0; j < N; ++j) s[k].values[j] = add(s[k].values[j], g[k].values[j]);
      reinterpret_cast<Pack<float, N>*>(sum)[k * kThreads + threadIdx.x] = s[k];
    }
  } else {
    for (int i = threadIdx.x; i < size; i += kThreads) sum[i] = add(overwrite ? 0.0f : sum[i], grad[i]);
  }
}

__global__ __launch_bounds__(kThreads) void accumulate(const __grid_constant__ Launch launch) {
  uint32_t low = 0, high = launch.count;
  while (high - low > 1) {
    const uint32_t middle = (low + high) / 2;
    (launch.segments[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  const Segment& segment = launch.segments[low];
  const int64_t begin = static_cast<int64_t>(blockIdx.x - segment.first_block) * kBlockElements;
  const float weight = launch.weight_on_device ? *launch.weight_on_device : launch.weight;
  switch (segment.dtype) {
    case Dtype::BFloat16:
      return accumulate_block<__nv_bfloat16>(segment, begin, weight);
    case Dtype::Float16:
      return accumulate_block<__half>(segment, begin, weight);
    default:
      return accumulate_block<float>(segment, begin, weight);
  }
}

// Runs `work` on `device`, which torch has made current, though perhaps only in its own books. Torch also switches
// back, as it can do that without creating a context on an unused device. Returns null, or CUDA's message.
template <class Work>
const char* on_device(int device, const Work& work) {
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = work();
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

// Whether the driver can run the kernel on this device.
extern "C" __attribute__((visibility("default"))) const char* agron_probe(int device) {
  cudaFuncAttributes attributes;
  return on_device(device, [&] { return cudaFuncGetAttributes(&attributes, accumulate); });
}

extern "C" __attribute__((visibility("default"))) const char* agron_launch(const Launch* launch, uint32_t blocks,
                                                                           int device, uintptr_t stream) {
  void* arguments[] = {const_cast<Launch*>(launch)};
  return on_device(device, [&] {
    return cudaLaunchKernel(accumulate, blocks, kThreads, arguments, 0, reinterpret_cast<cudaStream_t>(stream));
  });
}

}  // namespace agron::cuda
