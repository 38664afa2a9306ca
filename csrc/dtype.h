#pragma once

#include <cstdint>

namespace agron {

// The codes are the indices of TUNED_DTYPES in protocol.py; the last two are for targets, masks and counters.
enum class Dtype : int8_t { None = -1, Float32, BFloat16, Float16, Int64, Bool };

static constexpr int64_t size_of(Dtype dtype) {
  return dtype == Dtype::Float32 ? 4 : dtype == Dtype::Int64 ? 8 : dtype == Dtype::Bool ? 1 : 2;
}

static constexpr bool is_floating(Dtype dtype) { return dtype >= Dtype::Float32 && dtype <= Dtype::Float16; }

// Consecutive elements of one dtype, aligned to one element.
struct Span {
  char* data = nullptr;
  Dtype dtype = Dtype::None;
};

}  // namespace agron
