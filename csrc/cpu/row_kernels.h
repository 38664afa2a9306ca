// The CPU kernels on one matrix of logits. Each call works on a batch of segments, on one thread.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "memory.h"

namespace agron::cpu::AGRON_ISA {

constexpr SoftmaxSums kNoLogits{-kLargest, __builtin_nanf(""), -kInfinity, 0, 0, 0, 0, 0};

// Logits after their scale and softcap, and the slope of those two.
struct Shaped {
  F32 value, slope;
};

AGRON_INLINE Shaped shaped(F32 x, float scale, float softcap) {
  if (softcap == 0) return {x * scale, splat(scale)};
  const F32 t = tanh(x * scale / softcap);
  return {x == -kInfinity ? x : softcap * t, fma(-t, t, splat(1)) * scale};
}

AGRON_INLINE float largest_lane(F32 v) {
  return across_lanes(v, [](F32 a, F32 b) { return max(a, b); });
}

// The largest element of a block, or `floor` if that is larger. NaNs are skipped here and make the sum NaN later.
template <class T>
AGRON_INLINE float largest(const T* x, int64_t size, float floor) {
  F32 top[kUnroll] = {splat(floor), splat(floor), splat(floor), splat(floor)};
  for_all_values(x, size, in_order(),
                 [&](F32 v, auto extent, int k) AGRON_LAMBDA { top[k] = max(covered(extent, v, floor), top[k]); });
  return largest_lane(max(max(top[0], top[1]), max(top[2], top[3])));
}

template <class T, class Walk>
AGRON_INLINE float sum_of_exps(const T* x, int64_t size, float top, Walk walk) {
  F32 sum[kUnroll] = {};
  for_all_values(x, size, walk, [&](F32 v, auto extent, int k) AGRON_LAMBDA {
    const Exp e = split_exp(covered(extent, v - top, -kLargest));
    sum[k] = fma(e.mantissa, e.power, sum[k]);
  });
  return sum_of_lanes((sum[0] + sum[1]) + (sum[2] + sum[3]));
}

// The same, and adds to the sum that the entropy needs.
template <class T, class Walk>
AGRON_INLINE float sum_of_exps_with_tilt(const T* x, int64_t size, SoftmaxSums& sums, Walk walk) {
  F32 sum[2] = {}, tilt[2] = {};
  for_all_values(x, size, walk, [&, top = sums.max](F32 v, auto extent, int k) AGRON_LAMBDA {
    const F32 shifted = max(splat(-88), covered(extent, v - top, -kLargest)), e = exp(shifted);
    sum[k % 2] += e, tilt[k % 2] = fma(-e, shifted, tilt[k % 2]);
  });
  sums.tilt_sum += sum_of_lanes(tilt[0] + tilt[1]);
  return sum_of_lanes(sum[0] + sum[1]);
}

// The sum of exponentials without that of the top class, for a block in which no other comes close to it.
template <class T>
__attribute__((noinline)) float sum_of_rest(const T* x, int64_t size, float top) {
  F32 sum{};
  for_each_vector(size, in_order(), [&](int64_t i, auto extent, int) AGRON_LAMBDA {
    const F32 shifted = covered(extent, load(x + i, extent) - top, -kLargest);
    sum += min(exp(shifted), -shifted);
  });
  return sum_of_lanes(sum);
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
    gaps[k] = fma(w, w != 0 ? sums.max - load(x + i, extent) : F32{}, gaps[k]), mass[k] += w;
  });
  sums.gap_sum += sum_of_lanes((gaps[0] + gaps[1]) + (gaps[2] + gaps[3]));
  sums.mass += sum_of_lanes((mass[0] + mass[1]) + (mass[2] + mass[3]));
}

// Converts the sums so far, which are relative to the old max, to a larger max.
__attribute__((noinline)) inline void rebase(SoftmaxSums& sums, float top) {
  const double rise = static_cast<double>(top) - sums.max;
  const double shrink = sums.exp_sum < kInfinity ? __builtin_exp(-rise) : 1;
  sums.tilt_sum = (sums.tilt_sum + sums.exp_sum * rise) * shrink;
  sums.rest_sum = sums.exp_sum *= shrink;
  sums.gap_sum += sums.mass * rise;
}

// One step of an online softmax, for a block in the L1 cache. `new_max` is the max of the row up to the block's end.
// `walk` runs exactly once, and looks after what comes next.
template <class T, class Walk>
AGRON_INLINE void add_block(SoftmaxSums& s, const T* x, int64_t size, float new_max, const float* class_weight,
                            Wanted wanted, Walk walk) {
  const float top = new_max < kLargest ? new_max : kLargest;
  const bool holds_top = s.exp_sum == 0 || top > s.max;
  if ((s.exp_sum != 0 || s.mass != 0) && top > s.max) rebase(s, top);
  s.max = top;
  const float sum = new_max == kInfinity ? (walk(size, [](int64_t) {}), infinity_or_nan(x, size))
                    : wanted.entropy     ? sum_of_exps_with_tilt(x, size, s, walk)
                                         : sum_of_exps(x, size, top, walk);
  s.exp_sum += sum;
  s.rest_sum += wanted.rest && holds_top && s.exp_sum < kConfident ? sum_of_rest(x, size, top) : sum;
  if (wanted.gaps) add_gaps(s, x, size, class_weight);
}

constexpr int64_t kBlock = 2048;     // elements
constexpr int kSumsPrefetch = 8192;  // bytes

// Notes the max of the classes before the target, if that lies `target` elements into the block that comes next.
template <class T>
__attribute__((noinline)) void note_earlier(SoftmaxSums& sums, const T* x, int64_t size, int64_t target) {
  if (target >= 0 && target < size) sums.earlier = largest(x, target, sums.exp_sum == 0 ? -kInfinity : sums.max);
}

// Adds the whole blocks of a wide row, and returns how many elements that is. The exponentials of a block keep the
// multipliers busy and leave the adders idle, so the same loop finds the max of the next block.
template <class T>
__attribute__((noinline)) int64_t add_wide_row(SoftmaxSums& sums, const T* x, int64_t size, const float* class_weight,
                                               int64_t target, Wanted wanted) {
  const int64_t end = size / kBlock * kBlock;
  float new_max = largest(x, kBlock, sums.max);
  for (int64_t begin = 0; begin < end; begin += kBlock) {
    const T *block = x + begin, *next = begin + kBlock < end ? block + kBlock : block;
    F32 top[2] = {splat(-kLargest), splat(-kLargest)};
    const auto walk = [&](int64_t, auto step) AGRON_LAMBDA {
      in_order(beyond(block, kBlock * sizeof(T) + kSumsPrefetch))(kBlock, [&](int64_t i) AGRON_LAMBDA {
        for_all_values(next + i, kStep, in_order(),
                       [&](F32 v, auto, int k) AGRON_LAMBDA { top[k % 2] = max(v, top[k % 2]); });
        step(i);
      });
    };
    if (wanted.entropy) note_earlier(sums, block, kBlock, target - begin);
    add_block(sums, block, kBlock, new_max, class_weight ? class_weight + begin : nullptr, wanted, walk);
    new_max = largest_lane(max(max(top[0], top[1]), splat(sums.max)));
  }
  return end;
}

template <class T>
void softmax_sums_typed(const T*, const Segments& segments, Wanted wanted, SoftmaxSums* sums) {
  const int count = segments.count;
  const float scale = segments.scale, softcap = segments.softcap;
  const bool is_shaped = scale != 1 || softcap != 0;
  const auto logits = [&](int row) { return reinterpret_cast<const T*>(segments.logits[row]); };
  int64_t begin = 0;
  for (int row = 0; row < count; ++row) {
    sums[row] = kNoLogits;
    if (is_shaped || segments.size < 2 * kBlock) continue;
    begin = add_wide_row(sums[row], logits(row), segments.size, segments.class_weight, segments.target[row], wanted);
  }

  for (; begin < segments.size; begin += kBlock) {
    const int64_t size = segments.size - begin < kBlock ? segments.size - begin : kBlock;
    const float* class_weight = segments.class_weight ? segments.class_weight + begin : nullptr;
    const auto add = [&](int row, const auto* block, float new_max) AGRON_LAMBDA {
      if (wanted.entropy) note_earlier(sums[row], block, size, segments.target[row] - begin);
      const auto walk = in_order(beyond(logits(row) + begin, count * size * sizeof(T)));
      add_block(sums[row], block, size, new_max, class_weight, wanted, walk);
    };
    if (!is_shaped) {
      float tops[Segments::kMost];  // all come first, so that no narrow row waits for its max
      for (int row = 0; row < count; ++row) tops[row] = largest(logits(row) + begin, size, sums[row].max);
      for (int row = 0; row < count; ++row) add(row, logits(row) + begin, tops[row]);
      continue;
    }
    for (int row = 0; row < count; ++row) {
      float staged[kBlock];
      for_each_vector(size, in_order(), [&, x = logits(row) + begin](int64_t i, auto extent, int) AGRON_LAMBDA {
        store(staged + i, Whole{}, shaped(load(x + i, extent), scale, softcap).value);
      });
      add(row, staged, largest(staged, size, sums[row].max));
    }
  }

  for (int row = 0; row < count; ++row) {
    if (segments.target[row] < 0) continue;
    sums[row].picked = shaped(load(logits(row) + segments.target[row], Part{1}), scale, softcap).value[0];
  }
}

inline void softmax_sums(const Segments& segments, Wanted wanted, SoftmaxSums* sums) {
  typed({nullptr, segments.dtype}, [&](auto* x) { softmax_sums_typed(x, segments, wanted, sums); });
}

constexpr int kGradientPrefetch = 4096;  // bytes

// The gradient of one segment. `softmax` and `tilt` are the softmax and entropy terms times exp(-log_sum), and `centre`
// is the entropy less log_sum. `write` handles all options and values, and the loops of `write_plain` are faster.
template <class T, class Out>
struct Gradient {
  const T* x;
  const float* class_weight;
  float scale, softcap, top, softmax, uniform, tilt, centre;

  // `at_target` may replace the softmax term.
  template <class Extent, class AtTarget>
  AGRON_INLINE F32 at(int64_t i, Extent extent, AtTarget at_target) const {
    const Shaped logit = shaped(load(x + i, extent), scale, softcap);
    const F32 shifted = max(splat(-88), logit.value - top), e = exp(shifted);
    const F32 spread = class_weight ? uniform * load(class_weight + i, extent) : splat(uniform);
    return (at_target(softmax * e) + fma(-tilt * e, shifted + centre, spread)) * logit.slope;
  }

  __attribute__((noinline)) void write(Out* out, int64_t size) const {
    fill(out, size, in_order(beyond(x, kGradientPrefetch)),
         [*this](int64_t i, auto extent) AGRON_LAMBDA { return this->at(i, extent, [](F32 v) { return v; }); });
  }

  // The logits need not be searched: a NaN among them has made `softmax` NaN, and +inf has made `top` the largest
  // float.
  bool is_plain() const {
    return softcap == 0 && !class_weight && top < kLargest &&
           __builtin_fabsf(softmax) + __builtin_fabsf(uniform) + __builtin_fabsf(tilt * centre) < kInfinity;
  }

  AGRON_INLINE void write_plain(Out* out, int64_t size) const {
    if (tilt != 0 || scale != 1) return write_tilted(out, size);
    map_numbers(x, out, size, in_order(beyond(x, kGradientPrefetch)),
                [*this](F32 logit) AGRON_LAMBDA { return fma(splat(softmax), exp(logit - top), splat(uniform)); });
  }

  __attribute__((noinline)) void write_tilted(Out* out, int64_t size) const {
    const F32 slope = splat(-tilt * scale), base = splat((softmax - tilt * centre) * scale),
              rest = splat(uniform * scale);
    map_numbers(x, out, size, in_order(beyond(x, kGradientPrefetch)), [=, *this](F32 logit) AGRON_LAMBDA {
      const F32 shifted = max(splat(-88), logit * scale - top);
      return fma(fma(slope, shifted, base), exp(shifted), rest);
    });
  }
};

template <class T, class Out>
void softmax_grad_typed(const T*, Out*, const Segments& segments, const SoftmaxGrad* terms) {
  float shares[Segments::kMost] = {}, deficits[Segments::kMost] = {};  // exp(-log_sum), and expm1(-nll) near 0
  for (int row = 0; row < segments.count; ++row) shares[row] = -terms[row].log_sum, deficits[row] = -terms[row].nll;
  for (int row = 0; row < segments.count; row += kLanes) {
    const F32 log_p = load(deficits + row, Whole{});
    store(shares + row, Whole{}, exp(load(shares + row, Whole{}))),
        store(deficits + row, Whole{}, log_p + curve(log_p));
  }

  for (int row = 0; row < segments.count; ++row) {
    const auto* x = reinterpret_cast<const T*>(segments.logits[row]);
    const SoftmaxGrad& t = terms[row];
    const bool tilts = t.entropy_term != 0;
    const Gradient<T, Out> gradient{x,
                                    segments.class_weight,
                                    segments.scale,
                                    segments.softcap,
                                    t.max,
                                    t.softmax * shares[row],
                                    t.uniform,
                                    tilts ? t.entropy_term * shares[row] : 0,
                                    tilts ? t.entropy - t.log_sum : 0};
    Out* out = reinterpret_cast<Out*>(t.out);
    const auto with_onehot = [&](F32 term) {
      return t.nll < kCurveRange ? splat((t.softmax + t.pull) + t.softmax * deficits[row]) : term + t.pull;
    };
    // The target's gradient is made before the loop, which may overwrite its logit, and stored after it.
    const int64_t target = segments.target[row];
    const F32 at_target = target < 0 ? F32{} : gradient.at(target, Part{1}, with_onehot);
    gradient.is_plain() ? gradient.write_plain(out, segments.size) : gradient.write(out, segments.size);
    if (target >= 0) store(out + target, Part{1}, at_target);
  }
}

inline void softmax_grad(const Segments& segments, const SoftmaxGrad* terms, Dtype of_out) {
  typed({nullptr, of_out}, [&](auto* out) {
    if (segments.dtype == Dtype::Float32) return softmax_grad_typed(static_cast<float*>(nullptr), out, segments, terms);
    softmax_grad_typed(out, out, segments, terms);
  });
}

}  // namespace agron::cpu::AGRON_ISA
