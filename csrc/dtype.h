#pragma once

#include <cstdint>

namespace agron {

// The codes are the indices of KERNEL_DTYPES in protocol.py. The last three are for targets, norms and masks.
enum class Dtype : int8_t { None, Float32, BFloat16, Float16, Int16, Int8, UInt8, Int64, Float64, Bool };

constexpr int8_t kDtypeSizes[] = {0, 4, 2, 2, 2, 1, 1, 8, 8, 1};
static constexpr int64_t size_of(Dtype dtype) { return kDtypeSizes[static_cast<int>(dtype)]; }

// This many consecutive 8-bit codes of compact state share a scale.
constexpr int kCodeBlock = 32;

static constexpr bool is_floating(Dtype dtype) { return dtype >= Dtype::Float32 && dtype <= Dtype::Float16; }
static constexpr bool is_compact(Dtype dtype) { return dtype >= Dtype::Int16 && dtype <= Dtype::UInt8; }

// Consecutive elements of one dtype, aligned to one element.
struct Span {
  char* data = nullptr;
  Dtype dtype = Dtype::None;
};

}  // namespace agron
