// Loads and stores of each dtype as float32 vectors, and the loops that kernels are written over.
#pragma once

#include "../dtype.h"
#include "vec.h"

namespace agron::cpu::AGRON_ISA {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

// Calls f with the span's data as a typed pointer.
template <class Function>
AGRON_INLINE auto typed(Span span, Function f) {
  if (span.dtype == Dtype::BFloat16) return f(reinterpret_cast<BFloat16*>(span.data));
  if (span.dtype == Dtype::Float16) return f(reinterpret_cast<Float16*>(span.data));
  return f(reinterpret_cast<float*>(span.data));
}

AGRON_INLINE F32 decode(const float*, F32 x) { return x; }
AGRON_INLINE F32 decode(const Float16*, U16 x) { return from_half(x); }
AGRON_INLINE F32 decode(const BFloat16*, U16 x) { return (F32)(widen(x) << 16); }

AGRON_INLINE F32 encode(const float*, F32 x) { return x; }
AGRON_INLINE U16 encode(const Float16*, F32 x) { return to_half(x); }
AGRON_INLINE U16 encode(const BFloat16*, F32 x) {
  const U32 bits = (U32)x, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
  return high_halves(nearest_even | (U32)(x != x));  // the carry could turn a NaN into anything
}

// How much of a vector a step covers. A tail runs the same arithmetic as the rest, so it gets the same bits.
struct Whole {};
struct Part {
  int size;
};

template <class T>
AGRON_INLINE F32 load(const T* p, Whole) {
  decltype(encode(p, F32{})) raw;
  __builtin_memcpy(&raw, p, sizeof(raw));
  return decode(p, raw);
}

template <class T>
AGRON_INLINE void store(T* p, Whole, F32 x) {
  const auto raw = encode(p, x);
  __builtin_memcpy(p, &raw, sizeof(raw));
}

// The other lanes read as 0.
template <class T>
__attribute__((noinline)) F32 load(const T* p, Part part) {
  T padded[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) padded[i] = i < part.size ? p[i] : T{};
  return load(padded, Whole{});
}

template <class T>
__attribute__((noinline)) void store(T* p, Part part, F32 x) {
  T padded[kLanes];
  store(padded, Whole{}, x);
  __builtin_memcpy(p, padded, part.size * sizeof(T));
}

// x, with `filler` in the lanes that the step does not cover.
AGRON_INLINE F32 covered(Whole, F32 x, float) { return x; }
AGRON_INLINE F32 covered(Part part, F32 x, float filler) {
  return by_lane<I32>([](int i) { return i; }) < part.size ? x : splat(filler);
}

// What x becomes when stored as a T.
template <class T>
AGRON_INLINE F32 rounded(const T* p, F32 x) {
  return decode(p, encode(p, x));
}

constexpr int kUnroll = 4, kStep = kUnroll * kLanes;

// Asks for the step that lies a little ahead. The hardware's own prefetcher stops at each page.
template <class T>
AGRON_INLINE void prefetch(const T* p, uintptr_t ahead = 2048) {
  for (unsigned byte = 0; byte < kStep * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + ahead + byte));
  }
}

// Calls body(index, extent, k) for each vector of a run. k cycles below kUnroll, to pick one of as many sums that
// do not wait for each other. Before each kStep elements, it calls ahead(index).
template <class Ahead, class Body>
AGRON_INLINE void for_each_vector(int64_t size, Ahead ahead, Body body) {
  int64_t i = 0;
  for (; i + kStep <= size; i += kStep) {
    ahead(i);
#pragma GCC unroll 4
    for (int k = 0; k < kUnroll; ++k) body(i + k * kLanes, Whole{}, k);
  }
  for (; i + kLanes <= size; i += kLanes) body(i, Whole{}, 0);
  if (i < size) body(i, Part{static_cast<int>(size - i)}, 0);
}

// The `ahead` that prefetches these runs.
template <class... T>
AGRON_INLINE auto streaming(const T*... runs) {
  return [=]([[maybe_unused]] int64_t i) AGRON_LAMBDA { (prefetch(runs + i), ...); };
}

}  // namespace agron::cpu::AGRON_ISA
