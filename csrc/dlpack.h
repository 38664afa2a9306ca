// The part of the DLPack 1.x ABI through which torch describes a tensor. Using it in place of libtorch lets one
// build serve every torch release.
#pragma once

#include <cstdint>

namespace agron::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1, kCuda = 2, kRocm = 10, kOneApi = 14;
constexpr uint8_t kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6;

struct Device {
  int32_t type, index;
  bool operator!=(const Device& other) const { return type != other.type || index != other.index; }
};

struct Tensor {
  void* data;
  Device device;
  int32_t ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;
  uint64_t byte_offset;
};

struct ExchangeApi {
  uint32_t major, minor;
  const ExchangeApi* older;
  void* unused[3];
  int (*describe)(void* python_object, Tensor* out);
};

}  // namespace agron::dlpack
