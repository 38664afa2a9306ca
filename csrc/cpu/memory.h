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
AGRON_INLINE F32 decode(const BFloat16*, U16 x) { return (F32)as_high_halves(x); }

AGRON_INLINE F32 encode(const float*, F32 x) { return x; }
AGRON_INLINE U16 encode(const Float16*, F32 x) { return to_half(x); }
AGRON_INLINE U16 encode(const BFloat16*, F32 x) {
  const U32 bits = (U32)x, nearest_even = bits + 0x7FFF + (bits >> 16 & 1);
  return high_halves(nearest_even | (U32)(x != x));  // without the mask, rounding could turn a NaN into a number
}

// How many lanes of a vector are in use. The last few elements of a run go through the same vector arithmetic as the
// others, so a value does not depend on its place.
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

// The unused lanes are 0. Compilers turn this loop into a masked load.
__attribute__((noinline)) inline F32 load(const float* p, Part part) {
  float padded[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) padded[i] = i < part.size ? p[i] : 0;
  return load(padded, Whole{});
}

// There is no masked load for 16-bit elements. The vector is put together in registers, because a wide load from a
// buffer that was just filled by narrow stores stalls the processor.
template <class T>
__attribute__((noinline)) F32 load(const T* p, Part part) {
  typedef uint64_t Words __attribute__((vector_size(sizeof(U16))));
  const auto read = [=](unsigned at, auto word) -> uint64_t {
    __builtin_memcpy(&word, p + at, sizeof(word));
    return word;
  };
  const unsigned whole = part.size / 4;
  uint64_t last = part.size & 1 ? read(part.size - 1, uint16_t{}) : 0;
  if (part.size & 2) last = last << 32 | read(4 * whole, uint32_t{});
  const auto word = [=](unsigned i) { return i < whole ? read(4 * i, uint64_t{}) : i == whole ? last : 0; };
  return decode(p, (U16)by_lane<Words>(word));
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

// An address for a prefetch, which may lie outside the tensor.
template <class T>
AGRON_INLINE const T* beyond(const T* p, uintptr_t bytes) {
  return reinterpret_cast<const T*>(reinterpret_cast<uintptr_t>(p) + bytes);
}

template <class T>
AGRON_INLINE void prefetch_step(const T* run, int64_t i) {
  for (unsigned byte = 0; byte < kStep * sizeof(T); byte += 64) __builtin_prefetch(beyond(run, i * sizeof(T) + byte));
}

// The two orders in which a run can be walked. Each calls step(index) for every whole kStep elements.

// Walks the two halves of the run side by side and prefetches a page ahead, for kernels that are bound by memory. One
// stream of addresses leaves a third of the bandwidth unused on some processors, and four halve it on Zen 5.
template <class... T>
AGRON_INLINE auto in_streams(const T*... runs) {
  return [=](int64_t size, auto step) AGRON_LAMBDA {
    const int64_t half = size / (2 * kStep) * kStep;
    for (int64_t i = 0; i < half; i += kStep) {
#pragma GCC unroll 1
      for (int stream = 0; stream < 2; ++stream) {
        (prefetch_step(beyond(runs, 4096), stream * half + i), ...);
        step(stream * half + i);
      }
    }
    if (2 * half + kStep <= size) step(2 * half);
  };
}

// Walks from start to end, for kernels that are bound by arithmetic. Each step prefetches the same index of `next`.
template <class... T>
AGRON_INLINE auto in_order(const T*... next) {
  return [=](int64_t size, auto step) AGRON_LAMBDA {
    for (int64_t i = 0; i + kStep <= size; i += kStep) {
      (prefetch_step(next, i), ...);
      step(i);
    }
  };
}

// Calls body(index, extent) for what is left after the whole steps.
template <class Body>
AGRON_INLINE void for_each_leftover(int64_t size, Body body) {
  int64_t i = size / kStep * kStep;
  for (; i + kLanes <= size; i += kLanes) body(i, Whole{});
  if (i < size) body(i, Part{static_cast<int>(size - i)});
}

// Calls body(index, extent, k) for each vector of a run. k counts from 0 to kUnroll - 1 again and again, so that a
// kernel can keep that many sums, whose additions do not wait for each other.
template <class Walk, class Body>
AGRON_INLINE void for_each_vector(int64_t size, Walk walk, Body body) {
  walk(size, [&](int64_t i) AGRON_LAMBDA {
#pragma GCC unroll 4
    for (int k = 0; k < kUnroll; ++k) body(i + k * kLanes, Whole{}, k);
  });
  for_each_leftover(size, [&](int64_t i, auto extent) AGRON_LAMBDA { body(i, extent, 0); });
}

// Calls body(vector, extent, k) for all values of a run, for a kernel to which their order does not matter.
template <class T, class Walk, class Body>
AGRON_INLINE void for_all_values(const T* x, int64_t size, Walk walk, Body body) {
  for_each_vector(size, walk,
                  [&](int64_t i, auto extent, int k) AGRON_LAMBDA { body(load(x + i, extent), extent, k); });
}

// Each 32-bit lane holds two bfloat16 values. Taking them apart within the lane needs no shuffle.
template <class Walk, class Body>
AGRON_INLINE void for_all_values(const BFloat16* x, int64_t size, Walk walk, Body body) {
  walk(size, [&](int64_t i) AGRON_LAMBDA {
#pragma GCC unroll 4
    for (int k = 0; k < kUnroll; k += 2) {
      U32 pairs;
      __builtin_memcpy(&pairs, x + i + k * kLanes, sizeof(pairs));
      body((F32)(pairs << 16), Whole{}, k), body((F32)(pairs & 0xFFFF0000), Whole{}, k + 1);
    }
  });
  for_each_leftover(size, [&](int64_t i, auto extent) AGRON_LAMBDA { body(load(x + i, extent), extent, 0); });
}

// out[index] = f(index, extent) for each vector of a run. The stores of a step come after all its arithmetic, which
// leaves the compiler free to interleave the vectors' long dependency chains.
template <class T, class Walk, class Function>
AGRON_INLINE void fill(T* out, int64_t size, Walk walk, Function f) {
  walk(size, [&](int64_t i) AGRON_LAMBDA {
    decltype(encode(out, F32{})) raw[kUnroll];
#pragma GCC unroll 4
    for (int k = 0; k < kUnroll; ++k) raw[k] = encode(out, f(i + k * kLanes, Whole{}));
#pragma GCC unroll 4
    for (int k = 0; k < kUnroll; ++k) __builtin_memcpy(out + i + k * kLanes, &raw[k], sizeof(raw[k]));
  });
  for_each_leftover(size, [&](int64_t i, auto extent) AGRON_LAMBDA { store(out + i, extent, f(i, extent)); });
}

// out[i] = f(x[i]), for an f that gives no NaN.
template <class T, class Out, class Walk, class Function>
AGRON_INLINE void map_numbers(const T* x, Out* out, int64_t size, Walk walk, Function f) {
  fill(out, size, walk, [=](int64_t i, auto extent) AGRON_LAMBDA { return f(load(x + i, extent)); });
}

// The usual conversion of bfloat16 costs as much as an exponential, and this one a third of that. It treats each 32-bit
// lane as a pair of elements, so nothing is shuffled, and it rounds ties away from 0.
template <class Walk, class Function>
AGRON_INLINE void map_numbers(const BFloat16* x, BFloat16* out, int64_t size, Walk walk, Function f) {
  constexpr uint32_t kHigh = 0xFFFF0000, kPairs = kUnroll / 2;
  const auto nearest = [=](U32 bits) AGRON_LAMBDA { return (U32)f((F32)bits) + 0x8000; };
  walk(size, [&](int64_t i) AGRON_LAMBDA {
    U32 pairs[kPairs];
#pragma GCC unroll 4
    for (unsigned k = 0; k < kPairs; ++k) {
      __builtin_memcpy(&pairs[k], x + i + 2 * k * kLanes, sizeof(U32));
      pairs[k] = nearest(pairs[k] << 16) >> 16 | (nearest(pairs[k] & kHigh) & kHigh);
    }
#pragma GCC unroll 4
    for (unsigned k = 0; k < kPairs; ++k) __builtin_memcpy(out + i + 2 * k * kLanes, &pairs[k], sizeof(U32));
  });
  for_each_leftover(size, [&](int64_t i, auto extent) AGRON_LAMBDA {
    store(out + i, extent, (F32)(nearest((U32)load(x + i, extent)) & kHigh));
  });
}

}  // namespace agron::cpu::AGRON_ISA
