// The kernels of the norm, the clip and the blend.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "memory.h"
#include "noise.h"

namespace agron::cpu::AGRON_ISA {

// The float64 sum of add(total, prepare(x)). No square of a float32 overflows or underflows there.
template <class T, class Prepare, class Add>
AGRON_INLINE double wide_sum(const T* x, int64_t size, Prepare prepare, Add add) {
  F64 low[kUnroll] = {}, high[kUnroll] = {};
  for_each_vector(size, in_streams(x), [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
    const F32 v = prepare(load(x + i, extent));
    low[k] = add(low[k], low_doubles(v)), high[k] = add(high[k], high_doubles(v));
  });
  return sum_of_lanes(((low[0] + high[0]) + (low[1] + high[1])) + ((low[2] + high[2]) + (low[3] + high[3])));
}

// Compares the bits as integers, so that a NaN counts as the largest value and is not lost.
template <class T>
float largest_magnitude(const T* x, int64_t size) {
  const auto larger = [](I32 a, I32 b) { return a > b ? a : b; };
  I32 top{};
  for_each_vector(size, in_streams(x),
                  [&](int64_t i, auto extent, int) AGRON_LAMBDA { top = larger(top, (I32)abs(load(x + i, extent))); });
  return ((F32)(I32{} + across_lanes(top, larger)))[0];
}

AGRON_INLINE Log log_of_magnitude(F32 x) {
  const I32 bits = (I32)abs(x), denormal = bits < 0x800000;  // a denormal's bits are its value times 2^149
  const Log log = split_log(denormal ? to_float(bits) : (F32)bits);
  return {denormal ? log.exponent - 149 : log.exponent, log.rest};
}

inline PowerSum power_sum(Span span, int64_t size, double p) {
  return typed(span, [=](auto* x) -> PowerSum {
    const auto plus = [](F64 total, F64 v) { return total + v; };
    if (p == 2)
      return {1, wide_sum(x, size, [](F32 v) { return v; }, [](F64 total, F64 v) { return fma(v, v, total); })};
    if (p == 1) return {1, wide_sum(x, size, [](F32 v) { return abs(v); }, plus)};
    const float top = largest_magnitude(x, size);
    if (p > kLargest || !(top > 0 && top < kInfinity)) return {top, 1};
    const Log unit = log_of_magnitude(splat(top));
    const auto power = [=](F32 v) {  // (|v| / top)^p, on the second read, which comes from the cache
      const Log log = log_of_magnitude(v);
      const F32 log_ratio = min(fma(log.exponent - unit.exponent, splat(kLn2), log.rest - unit.rest), F32{});
      return (I32)abs(v) == 0 ? F32{} : exp(static_cast<float>(p) * log_ratio);
    };
    return {top, wide_sum(x, size, power, plus)};
  });
}

inline void scale_noise(Span span, int64_t size, const Adjust& adjust) {
  const F32 first = splat(adjust.first), second = splat(adjust.second), limit = splat(adjust.clip_value);
  const F32 std = splat(adjust.noise.std);
  typed(span, [&](auto* grad) {
    const auto clipped = [=](int64_t i, auto extent)
                             AGRON_LAMBDA { return min(limit, max(-limit, load(grad + i, extent) * first * second)); };
    if (adjust.noise.std == 0) return fill(grad, size, in_streams(grad), clipped);
    const auto add_noise = [=](int64_t begin, int tile, const float* normals, auto walk) AGRON_LAMBDA {
      fill(grad + begin, tile, walk, [=](int64_t i, auto extent) AGRON_LAMBDA {
        return fma(load(normals + i, extent), std, clipped(begin + i, extent));
      });
    };
    for_each_noisy_tile(size, adjust.noise, add_noise, grad);
  });
}

// average + weight * (value - average), for 0 < weight < 1. Equal values keep their bits. Where the difference is not
// finite, the form (1 - weight) * average + weight * value keeps an infinity from turning into NaN.
AGRON_INLINE F32 lerp(F32 average, F32 value, float weight) {
  const F32 gap = value - average, w = splat(weight);
  const F32 mixed = abs(gap) < kInfinity ? fma(w, gap, average) : fma(w, value, (1 - w) * average);
  return gap == 0 ? average : mixed;
}

// Scale and Add multiply the source by `prescale` and then by `weight`.
inline void blend(Span to, Span from, int64_t size, Blend mode, float weight, float prescale) {
  if (weight == 0) {
    if (mode == Blend::Scale) __builtin_memset(to.data, 0, size * size_of(to.dtype));
    return;
  }
  typed(to, [=](auto* out) {
    typed(from, [=](auto* source) {
      const auto apply = [=](auto combine) AGRON_LAMBDA {  // a load that `combine` does not use is compiled away
        fill(out, size, in_streams(out, source), [=](int64_t i, auto extent) AGRON_LAMBDA {
          return combine(load(out + i, extent), load(source + i, extent));
        });
      };
      if (mode == Blend::Add) return apply([=](F32 old, F32 x) { return fma(splat(weight), x * prescale, old); });
      if (weight == 1 && prescale == 1) return apply([](F32, F32 x) { return x; });
      if (mode == Blend::Scale) return apply([=](F32, F32 x) { return weight * (x * prescale); });
      apply([=](F32 old, F32 x) { return lerp(old, x, weight); });
    });
  });
}

}  // namespace agron::cpu::AGRON_ISA
