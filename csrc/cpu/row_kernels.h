// The kernels of the row primitives.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "memory.h"

namespace agron::cpu::AGRON_ISA {

struct Capped {
  F32 value, slope;
};

AGRON_INLINE Capped cap(F32 x, float softcap) {
  const F32 t = tanh(x / softcap);
  return {x == -kInfinity ? x : softcap * t, fma(-t, t, splat(1))};
}

// An online softmax sum. A block is read from memory for its max, and again from the L1 cache for its exponentials.
class OnlineSums {
 public:
  static constexpr int64_t kBlock = 1024;

  // `walk` prefetches the next block while this one is being exponentiated.
  template <class T, class Walk>
  AGRON_INLINE void add(const T* x, int64_t size, const float* class_weight, bool with_gaps, Walk walk) {
    const float top = largest(x, size);
    raise_max(top < kLargest ? top : kLargest);
    const F32 shift = splat(sums_.max);
    F32 sum[kUnroll] = {};
    for_each_vector(size, walk, [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
      sum[k] += covered(extent, exp(load(x + i, extent) - shift), 0);
    });
    sums_.exp_sum += top == kInfinity ? infinity_or_nan(x, size) : sum_of_lanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
    if (with_gaps) add_gaps(x, size, class_weight);
  }

  SoftmaxSums result(float picked) const { return {sums_.max, picked, sums_.exp_sum, sums_.gap_sum, sums_.mass}; }

 private:
  // Skips NaNs, which reach the sum instead.
  template <class T>
  AGRON_INLINE float largest(const T* x, int64_t size) const {
    const F32 so_far = splat(sums_.max);
    F32 top[kUnroll] = {so_far, so_far, so_far, so_far};
    for_each_vector(size, in_order(), [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
      top[k] = max(covered(extent, load(x + i, extent), -kLargest), top[k]);
    });
    return across_lanes(max(max(top[0], top[1]), max(top[2], top[3])), [](F32 a, F32 b) { return max(a, b); });
  }

  AGRON_INLINE void raise_max(float top) {
    if (top > sums_.max && (sums_.exp_sum != 0 || sums_.mass != 0)) {
      const double rise = static_cast<double>(top) - sums_.max;
      if (sums_.exp_sum < kInfinity) sums_.exp_sum *= __builtin_exp(-rise);
      sums_.gap_sum += sums_.mass * rise;
    }
    sums_.max = top;
  }

  template <class T>
  static float infinity_or_nan(const T* x, int64_t size) {
    F32 sum{};
    for_each_vector(size, in_order(), [&](int64_t i, auto extent, int) { sum += abs(load(x + i, extent)); });
    return sum_of_lanes(sum);
  }

  template <class T>
  void add_gaps(const T* x, int64_t size, const float* class_weight) {
    F32 gaps[kUnroll] = {}, mass[kUnroll] = {};
    for_each_vector(size, in_order(), [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
      const F32 w = class_weight ? load(class_weight + i, extent) : covered(extent, splat(1), 0);
      gaps[k] = fma(w, sums_.max - load(x + i, extent), gaps[k]), mass[k] += w;
    });
    sums_.gap_sum += sum_of_lanes((gaps[0] + gaps[1]) + (gaps[2] + gaps[3]));
    sums_.mass += sum_of_lanes((mass[0] + mass[1]) + (mass[2] + mass[3]));
  }

  SoftmaxSums sums_{-kLargest, 0, 0, 0, 0};
};

inline SoftmaxSums softmax_sums(const Segment& segment, bool with_gaps) {
  return typed(segment.logits, [&](auto* logits) {
    constexpr int64_t kBlock = OnlineSums::kBlock;
    const float softcap = segment.softcap;
    OnlineSums sums;
    for (int64_t begin = 0; begin < segment.size; begin += kBlock) {
      const auto* x = logits + begin;
      const int64_t size = segment.size - begin < kBlock ? segment.size - begin : kBlock;
      const float* class_weight = segment.class_weight ? segment.class_weight + begin : nullptr;
      const auto walk = in_order(beyond(x, kBlock * sizeof(*x)));
      if (softcap == 0) {
        sums.add(x, size, class_weight, with_gaps, walk);
        continue;
      }
      float capped[kBlock];
      for_each_vector(size, walk, [&](int64_t i, auto extent, int) AGRON_LAMBDA {
        store(capped + i, Whole{}, cap(load(x + i, extent), softcap).value);
      });
      sums.add(capped, size, class_weight, with_gaps, in_order());
    }
    if (segment.target < 0) return sums.result(__builtin_nanf(""));
    const F32 picked = load(logits + segment.target, Part{1});
    return sums.result((softcap == 0 ? picked : cap(picked, softcap).value)[0]);
  });
}

// kPlain leaves out the softcap and the class weights, and with them all branches in the loop.
template <bool kPlain, class T>
void softmax_grad_typed(const T* x, const Segment& segment, SoftmaxGrad terms, T* out) {
  const float *class_weight = kPlain ? nullptr : segment.class_weight, softcap = kPlain ? 0 : segment.softcap;
  const F32 scale = terms.a * exp(splat(-terms.log_sum)), top = splat(terms.max), c = splat(terms.c);
  const auto gradient = [=](int64_t i, auto extent, auto plus_onehot) AGRON_LAMBDA {
    const F32 logit = load(x + i, extent);
    const Capped capped = softcap != 0 ? cap(logit, softcap) : Capped{logit, splat(1)};
    const F32 rest = plus_onehot(class_weight ? c * load(class_weight + i, extent) : c);
    return fma(scale, exp(capped.value - top), rest) * capped.slope;
  };
  // The target's gradient is made before the loop, which may overwrite its logit, and stored after it.
  const int64_t target = segment.target;
  const F32 at_target = target < 0 ? F32{} : gradient(target, Part{1}, [&](F32 v) { return v + terms.b; });
  fill(out, segment.size, in_order(beyond(x, 2048)),
       [=](int64_t i, auto extent) AGRON_LAMBDA { return gradient(i, extent, [](F32 v) { return v; }); });
  if (target >= 0) store(out + target, Part{1}, at_target);
}

inline void softmax_grad(const Segment& segment, const SoftmaxGrad& terms, char* out) {
  typed(segment.logits, [&](auto* x) {
    const auto to = reinterpret_cast<decltype(x)>(out);
    if (segment.softcap == 0 && !segment.class_weight) return softmax_grad_typed<true>(x, segment, terms, to);
    softmax_grad_typed<false>(x, segment, terms, to);
  });
}

}  // namespace agron::cpu::AGRON_ISA
