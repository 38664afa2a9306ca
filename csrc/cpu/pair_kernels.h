// The CPU kernels on two matrices: logits with soft targets, or a student with its teacher. reference/pairs.py has the
// formulas, and _backends/triton/divergence.py says how they stay accurate.
//
// Each call takes one block of one row. It widens both sides into the L1 cache first, so that one loop serves all nine
// pairs of dtypes, and it prefetches the next block while it computes.
#pragma once

#include "row_kernels.h"

namespace agron::cpu::AGRON_ISA {

// A block as float32, filled up to whole vectors.
struct Staged {
  alignas(64) float values[PairBlock::kMost];
  float top;  // clamped to the finite range

  __attribute__((noinline)) Staged(Span span, int64_t size, float filler) {
    F32 tops[kUnroll] = {splat(-kLargest), splat(-kLargest), splat(-kLargest), splat(-kLargest)};
    typed(span, [&](auto* x) AGRON_LAMBDA {
      for_each_vector(size, in_order(), [&](int64_t i, auto extent, int k) AGRON_LAMBDA {
        const F32 value = covered(extent, load(x + i, extent), filler);
        store(values + i, Whole{}, value), tops[k] = max(value, tops[k]);
      });
    });
    const F32 all = min(max(max(tops[0], tops[1]), max(tops[2], tops[3])), splat(kLargest));
    top = across_lanes(all, [](F32 a, F32 b) { return max(a, b); });
  }

  AGRON_INLINE F32 operator[](int64_t i) const { return load(values + i, Whole{}); }
};

template <class Body>
AGRON_INLINE void for_each_staged(const PairBlock& block, Body body) {
  const int64_t size = block.size, x_bytes = size_of(block.logits.dtype), y_bytes = size_of(block.other.dtype);
  const char *x = beyond(block.logits.data, size * x_bytes), *y = beyond(block.other.data, size * y_bytes);
  for (int64_t i = 0; i < size; i += kLanes) {
    __builtin_prefetch(beyond(x, i * x_bytes)), __builtin_prefetch(beyond(y, i * y_bytes));
    body(i);
  }
}

// Turns staged soft targets into the weight that each class has in the loss.
inline void weigh(const PairBlock& block, Staged& targets) {
  const float share = block.share, spread = block.spread, *class_weight = block.class_weight;
  for_each_vector(block.size, in_order(), [&](int64_t i, auto extent, int) AGRON_LAMBDA {
    const F32 smoothed = fma(splat(share), targets[i], splat(spread));
    store(targets.values + i, Whole{}, class_weight ? smoothed * load(class_weight + i, extent) : smoothed);
  });
}

inline SoftmaxSums soft_target_sums(const PairBlock& block) {
  Staged x(block.logits, block.size, -kInfinity), weights(block.other, block.size, 0);
  weigh(block, weights);
  for (int64_t i = 0; block.softcap != 0 && i < block.size; i += kLanes) {
    store(x.values + i, Whole{}, shaped(x[i], 1, block.softcap).value);
  }
  SoftmaxSums sums = kNoLogits;
  const float* logits = x.values;
  const auto next = [&](Span span) { return beyond(span.data, block.size * size_of(span.dtype)); };
  const auto walk = [&](int64_t size, auto step) AGRON_LAMBDA {
    for (int64_t i = 0; i + kStep <= size; i += kStep) {
      for (const Span& span : {block.logits, block.other}) {
        const int bytes = size_of(span.dtype);
        for (int byte = 0; byte < kStep * bytes; byte += 64) __builtin_prefetch(beyond(next(span), i * bytes + byte));
      }
      step(i);
    }
  };
  add_blocks(&sums, &logits, 1, block.size, weights.values, {true, true, false}, [&](int) { return walk; });
  return sums;
}

inline DivergenceSums divergence_sums(const PairBlock& block) {
  const Staged x(block.logits, block.size, -kInfinity), y(block.other, block.size, -kInfinity);
  const float scale = block.scale, top = x.top, other_top = y.top, offset = top - other_top;
  F32 total{}, other_total{}, linear{}, curved{};
  for_each_staged(block, [&](int64_t i) AGRON_LAMBDA {
    const F32 p = exp((x[i] - top) * scale), q = exp((y[i] - other_top) * scale), gap = (x[i] - y[i] - offset) * scale;
    const F32 first_order = q > 0 ? q * gap : F32{};
    total += p, other_total += q, linear += first_order;
    curved += abs(gap) < kCurveRange ? q * curve(gap) : p - q - first_order;
  });
  return {top, other_top, sum_of_lanes(total), sum_of_lanes(other_total), sum_of_lanes(linear), sum_of_lanes(curved)};
}

// Both probabilities of some classes, and log(p / q).
struct Compared {
  F32 p, q, log_ratio;

  AGRON_INLINE Compared(F32 x, F32 y, float scale, const PairRow& row)
      : p(exp(fma(x - row.top, splat(scale), splat(-row.log_sum)))),
        q(exp(fma(y - row.other_top, splat(scale), splat(-row.other_log_sum)))),
        log_ratio((x - y - (row.top - row.other_top)) * scale - row.log_ratio) {}
};

// The mixture m = beta * q + (1 - beta) * p, over the larger and the smaller of the two.
struct Mixture {
  I32 p_is_larger;
  F32 over_larger, log_over_larger, log_over_smaller;

  AGRON_INLINE Mixture(F32 log_ratio, float beta, float rest) : p_is_larger(log_ratio > 0) {
    const F32 distance = min(abs(log_ratio), splat(kLargest)), smaller = exp(-distance);
    const F32 share = p_is_larger ? splat(beta) : splat(rest);
    const F32 loss = share * (distance < kCurveRange ? curve(-distance) - distance : smaller - 1);
    const I32 is_near = loss > -0.5f;
    over_larger = is_near ? 1 + loss : fma(share, smaller, p_is_larger ? splat(rest) : splat(beta));
    const Log log = split_log(over_larger);
    log_over_larger = fma(log.exponent, splat(kLn2), log.rest) + (is_near ? loss - (over_larger - 1) : F32{});
    log_over_smaller = log_over_larger + distance;
  }
};

inline MixtureSums mixture_sums(const PairBlock& block, const PairRow& given) {
  const Staged x(block.logits, block.size, -kInfinity), y(block.other, block.size, -kInfinity);
  const PairRow row = given;
  const float scale = block.scale, beta = block.share, rest = block.spread;
  F32 of_logits{}, of_other{};
  for_each_staged(block, [&](int64_t i) AGRON_LAMBDA {
    const Compared c(x[i], y[i], scale, row);
    const Mixture m(c.log_ratio, beta, rest);
    const F32 larger = m.p_is_larger ? c.p : c.q, smaller = m.p_is_larger ? c.q : c.p, mixed = larger * m.over_larger;
    const auto term = [&](F32 own, F32 u)
                          AGRON_LAMBDA { return abs(u) < kCurveRange ? own * curve(u) : fma(-own, u, mixed - own); };
    const F32 first = term(larger, m.log_over_larger), second = term(smaller, m.log_over_smaller);
    of_logits += m.p_is_larger ? first : second, of_other += m.p_is_larger ? second : first;
  });
  return {sum_of_lanes(of_logits), sum_of_lanes(of_other)};
}

inline void pair_grad(const PairBlock& block, const PairRow& given, char* out) {
  const bool is_soft = block.measure == Measure::SoftTarget;
  Staged x(block.logits, block.size, -kInfinity), y(block.other, block.size, is_soft ? 0 : -kInfinity);
  const PairRow row = given;
  const float scale = block.scale, softcap = block.softcap, beta = block.share, rest = block.spread;
  const int64_t out_bytes = size_of(block.logits.dtype);
  const auto replace = [&](auto gradient) AGRON_LAMBDA {
    for_each_staged(block, [&](int64_t i) AGRON_LAMBDA {
      __builtin_prefetch(beyond(out, i * out_bytes), 1);
      store(x.values + i, Whole{}, gradient(x[i], y[i]));
    });
  };
  const auto with = [&](auto direction) AGRON_LAMBDA {
    replace([&](F32 own, F32 other) AGRON_LAMBDA {
      const Compared c(own, other, scale, row);
      return fma(splat(row.softmax * scale), c.p, row.factor * scale * direction(c));
    });
  };
  if (is_soft) {
    weigh(block, y);
    const float peak_at = row.log_sum < kCurveRange ? row.top : __builtin_nanf("");
    const F32 deficit = row.softmax * (curve(splat(-row.log_sum)) - row.log_sum);
    replace([&](F32 logit, F32 weight) AGRON_LAMBDA {
      const Shaped own = shaped(logit, 1, softcap);
      const F32 p = exp(own.value - row.top - row.log_sum), pull = row.factor * weight;
      return (own.value == peak_at ? (row.softmax + pull) + deficit : fma(splat(row.softmax), p, pull)) * own.slope;
    });
  } else if (block.measure == Measure::ForwardKL) {
    with([](const Compared& c) AGRON_LAMBDA {
      return abs(c.log_ratio) < kCurveRange ? c.q * (c.log_ratio + curve(c.log_ratio)) : c.p - c.q;
    });
  } else if (block.measure == Measure::ReverseKL) {
    with([](const Compared& c) AGRON_LAMBDA { return c.p > 0 ? c.p * c.log_ratio : F32{}; });
  } else {
    with([&](const Compared& c) AGRON_LAMBDA {
      const Mixture m(c.log_ratio, beta, rest);
      return -c.p * (m.p_is_larger ? m.log_over_larger : m.log_over_smaller);
    });
  }
  typed({out, block.logits.dtype}, [&](auto* to) AGRON_LAMBDA {
    fill(to, block.size, in_order(), [&](int64_t i, auto) AGRON_LAMBDA { return x[i]; });
  });
}

}  // namespace agron::cpu::AGRON_ISA
