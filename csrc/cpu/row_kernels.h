// The CPU kernels behind `row_stats` and `row_grad`. Each call works on a batch of segments, on one thread.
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

// The largest element of a block, or `floor` if that is larger. NaNs are skipped here and make the sum NaN later.
template <class T>
AGRON_INLINE float largest(const T* x, int64_t size, float floor) {
  F32 top[kUnroll] = {splat(floor), splat(floor), splat(floor), splat(floor)};
  for_each_vector(size, in_order(), [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
    top[k] = max(covered(extent, load(x + i, extent), floor), top[k]);
  });
  return across_lanes(max(max(top[0], top[1]), max(top[2], top[3])), [](F32 a, F32 b) { return max(a, b); });
}

template <class T, class Walk>
AGRON_INLINE float sum_of_exps(const T* x, int64_t size, float top, Walk walk) {
  F32 sum[kUnroll] = {};
  for_each_vector(size, walk, [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
    const Exp e = split_exp(covered(extent, load(x + i, extent) - top, -kLargest));
    sum[k] = fma(e.mantissa, e.power, sum[k]);
  });
  return sum_of_lanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// The sum of exponentials of a block that holds +inf: NaN if the block also holds a NaN, and otherwise inf.
template <class T>
__attribute__((noinline)) float infinity_or_nan(const T* x, int64_t size) {
  F32 sum{};
  for_each_vector(size, in_order(), [&](int64_t i, auto extent, int) { sum += abs(load(x + i, extent)); });
  return sum_of_lanes(sum);
}

// Adds a block to the two sums that label smoothing needs. A gap is the distance of a logit below the max.
template <class T>
__attribute__((noinline)) void add_gaps(SoftmaxSums& sums, const T* x, int64_t size, const float* class_weight) {
  F32 gaps[kUnroll] = {}, mass[kUnroll] = {};
  for_each_vector(size, in_order(), [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
    const F32 w = class_weight ? load(class_weight + i, extent) : covered(extent, splat(1), 0);
    gaps[k] = fma(w, sums.max - load(x + i, extent), gaps[k]), mass[k] += w;
  });
  sums.gap_sum += sum_of_lanes((gaps[0] + gaps[1]) + (gaps[2] + gaps[3]));
  sums.mass += sum_of_lanes((mass[0] + mass[1]) + (mass[2] + mass[3]));
}

// Converts the sums so far, which are relative to the old max, to a larger max.
__attribute__((noinline)) inline void rebase(SoftmaxSums& sums, float top) {
  const double rise = static_cast<double>(top) - sums.max;
  if (sums.exp_sum < kInfinity) sums.exp_sum *= __builtin_exp(-rise);
  sums.gap_sum += sums.mass * rise;
}

// One step of an online softmax, for a block of each of `count` rows: they are read from memory for their maxes, and
// again from the L1 cache for their exponentials. During that, `walk_of(row)` prefetches what comes next.
template <class T, class Walks>
AGRON_INLINE void add_blocks(SoftmaxSums* sums, const T* const* x, int count, int64_t size, const float* class_weight,
                             bool with_gaps, Walks walk_of) {
  float tops[Segments::kMost];
  for (int row = 0; row < count; ++row) tops[row] = largest(x[row], size, sums[row].max);
  for (int row = 0; row < count; ++row) {
    SoftmaxSums& s = sums[row];
    const float top = tops[row] < kLargest ? tops[row] : kLargest;
    if ((s.exp_sum != 0 || s.mass != 0) && top > s.max) rebase(s, top);
    s.max = top;
    s.exp_sum += tops[row] == kInfinity ? infinity_or_nan(x[row], size) : sum_of_exps(x[row], size, top, walk_of(row));
    if (with_gaps) add_gaps(s, x[row], size, class_weight);
  }
}

constexpr int64_t kBlock = 2048;  // elements

template <class T>
void softmax_sums_typed(const T*, const Segments& segments, bool with_gaps, SoftmaxSums* sums) {
  const int count = segments.count;
  const float softcap = segments.softcap;
  const auto logits = [&](int row) { return reinterpret_cast<const T*>(segments.logits[row]); };
  for (int row = 0; row < count; ++row) sums[row] = {-kLargest, __builtin_nanf(""), 0, 0, 0};

  for (int64_t begin = 0; begin < segments.size; begin += kBlock) {
    const int64_t size = segments.size - begin < kBlock ? segments.size - begin : kBlock;
    const float* class_weight = segments.class_weight ? segments.class_weight + begin : nullptr;
    const T* x[Segments::kMost];
    for (int row = 0; row < count; ++row) x[row] = logits(row) + begin;
    const auto walk_of = [&](int row) AGRON_LAMBDA { return in_order(beyond(x[row], count * size * sizeof(T))); };
    if (softcap == 0) {
      add_blocks(sums, x, count, size, class_weight, with_gaps, walk_of);
      continue;
    }
    for (int row = 0; row < count; ++row) {
      float capped[kBlock];
      for_each_vector(size, walk_of(row), [&](int64_t i, auto extent, int) AGRON_LAMBDA {
        store(capped + i, Whole{}, cap(load(x[row] + i, extent), softcap).value);
      });
      const float* block = capped;
      add_blocks(sums + row, &block, 1, size, class_weight, with_gaps, [](int) { return in_order(); });
    }
  }

  for (int row = 0; row < count; ++row) {
    if (segments.target[row] < 0) continue;
    const F32 picked = load(logits(row) + segments.target[row], Part{1});
    sums[row].picked = (softcap == 0 ? picked : cap(picked, softcap).value)[0];
  }
}

inline void softmax_sums(const Segments& segments, bool with_gaps, SoftmaxSums* sums) {
  typed({nullptr, segments.dtype}, [&](auto* x) { softmax_sums_typed(x, segments, with_gaps, sums); });
}

constexpr int kGradientPrefetch = 2048;  // bytes

// The gradient of one segment. `scale` is the softmax term times exp(-log_sum). `write` handles all options and values,
// and `write_plain` is a faster loop for finite logits without a softcap or class weights.
template <class T>
struct Gradient {
  const T* x;
  const float* class_weight;
  float softcap, top, scale, uniform;

  template <class Extent, class Onehot>
  AGRON_INLINE F32 at(int64_t i, Extent extent, Onehot plus_onehot) const {
    const F32 logit = load(x + i, extent);
    const Capped capped = softcap != 0 ? cap(logit, softcap) : Capped{logit, splat(1)};
    const F32 rest = plus_onehot(class_weight ? uniform * load(class_weight + i, extent) : splat(uniform));
    return fma(splat(scale), exp(capped.value - top), rest) * capped.slope;
  }

  __attribute__((noinline)) void write(T* out, int64_t size) const {
    fill(out, size, in_order(beyond(x, kGradientPrefetch)),
         [*this](int64_t i, auto extent) AGRON_LAMBDA { return this->at(i, extent, [](F32 v) { return v; }); });
  }

  // The logits need not be searched: a NaN among them has made `scale` NaN, and +inf has made `top` the largest float.
  bool is_plain() const {
    return softcap == 0 && !class_weight && top < kLargest &&
           __builtin_fabsf(scale) + __builtin_fabsf(uniform) < kInfinity;
  }

  AGRON_INLINE void write_plain(T* out, int64_t size) const {
    map_numbers(x, out, size, in_order(beyond(x, kGradientPrefetch)),
                [*this](F32 logit) AGRON_LAMBDA { return fma(splat(scale), exp(logit - top), splat(uniform)); });
  }
};

template <class T>
void softmax_grad_typed(const T*, const Segments& segments, const SoftmaxGrad* terms) {
  float shares[Segments::kMost] = {};
  for (int row = 0; row < segments.count; ++row) shares[row] = -terms[row].log_sum;
  for (int row = 0; row < segments.count; row += kLanes) store(shares + row, Whole{}, exp(load(shares + row, Whole{})));

  for (int row = 0; row < segments.count; ++row) {
    const auto* x = reinterpret_cast<const T*>(segments.logits[row]);
    const SoftmaxGrad& t = terms[row];
    const Gradient<T> gradient{x, segments.class_weight, segments.softcap, t.max, t.softmax * shares[row], t.uniform};
    T* out = reinterpret_cast<T*>(t.out);
    // The target's gradient is made before the loop, which may overwrite its logit, and stored after it.
    const int64_t target = segments.target[row];
    const F32 at_target = target < 0 ? F32{} : gradient.at(target, Part{1}, [&](F32 v) { return v + t.onehot; });
    gradient.is_plain() ? gradient.write_plain(out, segments.size) : gradient.write(out, segments.size);
    if (target >= 0) store(out + target, Part{1}, at_target);
  }
}

inline void softmax_grad(const Segments& segments, const SoftmaxGrad* terms) {
  typed({nullptr, segments.dtype}, [&](auto* x) { softmax_grad_typed(x, segments, terms); });
}

}  // namespace agron::cpu::AGRON_ISA
