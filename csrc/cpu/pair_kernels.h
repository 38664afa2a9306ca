// The CPU kernels on two matrices: logits with soft targets, or a student with its teacher. reference/pairs.py has the
// formulas, and _backends/triton/divergence.py says how they stay accurate.
//
// Each call takes one block of one row. It widens 16-bit values into the L1 cache first, so that one loop serves all
// nine pairs of dtypes, and it prefetches the next block while it computes.
#pragma once

#include "row_kernels.h"

namespace agron::cpu::AGRON_ISA {

// A block as float32, after its scale and softcap. One that needs none of this is not copied.
struct Widened {
  alignas(64) float buffer[PairBlock::kMost];
  const float* values;

  __attribute__((noinline)) Widened(Span span, int64_t size, Shaping shaping)
      : values(reinterpret_cast<const float*>(span.data)) {
    if (span.dtype != Dtype::Float32) {
      typed(span, [&](auto* x) AGRON_LAMBDA {
        replace(size, [=](int64_t i, auto extent) AGRON_LAMBDA { return load(x + i, extent); });
      });
    }
    if (shaping.scale == 1 && shaping.softcap == 0) return;
    replace(size, [=, x = values](int64_t i, auto extent)
                      AGRON_LAMBDA { return shaped(load(x + i, extent), shaping.scale, shaping.softcap).value; });
  }

  template <class Function>
  AGRON_INLINE void replace(int64_t size, Function f) {
    fill(buffer, size, in_order(), f);
    values = buffer;
  }
};

// Logits for a sum. The lanes past the end have a probability of 0.
template <class Extent>
AGRON_INLINE F32 logits_at(const float* x, int64_t i, Extent extent) {
  return covered(extent, load(x + i, extent), -kInfinity);
}

// A walk that prefetches the next block of both matrices.
AGRON_INLINE auto towards_next(const PairBlock& block) {
  const int64_t x_bytes = size_of(block.logits.dtype), y_bytes = size_of(block.other.dtype);
  const char *x = beyond(block.logits.data, block.size * x_bytes), *y = beyond(block.other.data, block.size * y_bytes);
  return [=](int64_t size, auto step) AGRON_LAMBDA {
    for (int64_t i = 0; i + kStep <= size; i += kStep) {
      prefetch_step(reinterpret_cast<const float*>(beyond(x, i * x_bytes)), 0);
      prefetch_step(reinterpret_cast<const float*>(beyond(y, i * y_bytes)), 0);
      step(i);
    }
  };
}

// Turns soft targets into the weight that each class has in the loss.
__attribute__((noinline)) inline void weigh(const PairBlock& block, Widened& targets) {
  const float hit = block.hit, spread = block.spread, *class_weight = block.class_weight, *y = targets.values;
  if (hit == 1 && spread == 0 && !class_weight) return;
  targets.replace(block.size, [=](int64_t i, auto extent) AGRON_LAMBDA {
    const F32 smoothed = fma(splat(hit), load(y + i, extent), splat(spread));
    return class_weight ? smoothed * load(class_weight + i, extent) : smoothed;
  });
}

inline SoftmaxSums soft_target_sums(const PairBlock& block) {
  Widened x(block.logits, block.size, block.shaping), weights(block.other, block.size, block.other_shaping);
  weigh(block, weights);
  SoftmaxSums sums = kNoLogits;
  add_block(sums, x.values, block.size, largest(x.values, block.size, sums.max), weights.values, {true, true, false},
            towards_next(block));
  return sums;
}

inline DivergenceSums divergence_sums(const PairBlock& block) {
  const Widened own(block.logits, block.size, block.shaping), other(block.other, block.size, block.other_shaping);
  const auto top_of = [&](const float* x) { return __builtin_fminf(largest(x, block.size, -kLargest), kLargest); };
  const float scale = block.inverse_temperature, top = top_of(own.values), other_top = top_of(other.values),
              offset = top - other_top;
  F32 total{}, other_total{}, linear{}, curved{};
  for_each_vector(block.size, towards_next(block), [&](int64_t i, auto extent, int) AGRON_LAMBDA {
    const F32 x = logits_at(own.values, i, extent), y = logits_at(other.values, i, extent);
    const F32 p = exp((x - top) * scale), q = exp((y - other_top) * scale), gap = (x - y - offset) * scale;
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

  // p - q, without cancellation.
  AGRON_INLINE F32 difference() const {
    return abs(log_ratio) < kCurveRange ? q * (log_ratio + curve(log_ratio)) : p - q;
  }
};

constexpr float kTiny = 0x1p-118f;  // keeps a quotient or a logarithm finite, and their product too

// m = beta * q + rest * p, its reciprocal, and the deficits 1 - p / m and 1 - q / m with all their digits.
struct Mixture {
  F32 mixed, inverse, deficit, other_deficit;

  AGRON_INLINE Mixture(const Compared& c, float beta, float rest)
      : mixed(fma(splat(beta), c.q, fma(splat(rest), c.p, splat(kTiny)))), inverse(1 / mixed) {
    const F32 gap = c.difference() * inverse;
    deficit = -beta * gap, other_deficit = rest * gap;
  }

  // log(p / m). Near 0, it adds what rounding the ratio has lost.
  AGRON_INLINE F32 log_of_ratio(F32 p) const {
    const I32 is_near = abs(deficit) < 0.25f;
    const F32 ratio = is_near ? 1 - deficit : fma(p, inverse, splat(kTiny));
    return log(ratio) + (is_near ? (1 - ratio) - deficit : F32{});
  }
};

// r * log(r) + 1 - r for r = 1 - deficit. These are never negative, and their mean under m is a KL divergence from m.
AGRON_INLINE F32 mixture_term(F32 deficit) {
  const F32 square = deficit * deficit, ratio = max(1 - deficit, splat(kTiny));
  const F32 series = polynomial(deficit, 0.5f, 0.16666697f, 0.083301414f, 0.049953441f, 0.034958752f, 0.025366337f);
  return square < 0.0625f ? square * series : fma(ratio, log(ratio), deficit);  // the series' relative error is 4e-7
}

inline MixtureSums mixture_sums(const PairBlock& block, const PairRow& given) {
  const Widened x(block.logits, block.size, block.shaping), y(block.other, block.size, block.other_shaping);
  const PairRow row = given;
  const float scale = block.inverse_temperature, beta = block.spread, rest = block.hit;
  F32 of_logits{}, of_other{};
  for_each_vector(block.size, towards_next(block), [&](int64_t i, auto extent, int) AGRON_LAMBDA {
    const Compared c(logits_at(x.values, i, extent), logits_at(y.values, i, extent), scale, row);
    const Mixture m(c, beta, rest);
    of_logits = fma(m.mixed, mixture_term(m.deficit), of_logits);
    of_other = fma(m.mixed, mixture_term(m.other_deficit), of_other);
  });
  return {sum_of_lanes(of_logits), sum_of_lanes(of_other)};
}

inline void pair_grad(const PairBlock& block, const PairRow& given, Span out) {
  Widened x(block.logits, block.size, block.shaping), y(block.other, block.size, block.other_shaping);
  const PairRow row = given;
  const float scale = block.inverse_temperature, beta = block.spread, rest = block.hit;
  const float own_scale = block.shaping.scale, over_cap = block.shaping.softcap == 0 ? 0 : 1 / block.shaping.softcap;
  const auto slope_at = [=](F32 shaped) AGRON_LAMBDA {
    if (over_cap == 0) return splat(own_scale);
    const F32 t = shaped * over_cap;  // the softcap's tanh, except at -inf
    return max(fma(-t, t, splat(1)), F32{}) * own_scale;
  };
  float* const wide = out.dtype == Dtype::Float32 ? reinterpret_cast<float*>(out.data) : x.buffer;
  const auto write = [&](auto gradient) AGRON_LAMBDA {
    fill(wide, block.size, towards_next(block),
         [&, own = x.values, other = y.values](int64_t i, auto extent) AGRON_LAMBDA {
           const F32 logit = load(own + i, extent);
           return gradient(logit, load(other + i, extent)) * slope_at(logit);
         });
  };
  const auto with = [&](auto direction) AGRON_LAMBDA {
    write([&](F32 own, F32 other) AGRON_LAMBDA {
      const Compared c(own, other, scale, row);
      return fma(splat(row.softmax * scale), c.p, row.pull * scale * direction(c));
    });
  };
  if (block.measure == Measure::SoftTarget) {
    weigh(block, y);
    const float peak_at = row.log_sum < kCurveRange ? row.top : __builtin_nanf("");
    const F32 deficit = row.softmax * (curve(splat(-row.log_sum)) - row.log_sum);
    write([&](F32 logit, F32 weight) AGRON_LAMBDA {
      const F32 p = exp(logit - row.top - row.log_sum), pull = row.pull * weight;
      return logit == peak_at ? (row.softmax + pull) + deficit : fma(splat(row.softmax), p, pull);
    });
  } else if (block.measure == Measure::ForwardKL) {
    with([](const Compared& c) AGRON_LAMBDA { return c.difference(); });
  } else if (block.measure == Measure::ReverseKL) {
    with([](const Compared& c) AGRON_LAMBDA { return c.p > 0 ? c.p * c.log_ratio : F32{}; });
  } else {
    with([&](const Compared& c) AGRON_LAMBDA { return c.p * Mixture(c, beta, rest).log_of_ratio(c.p); });
  }
  if (wide != x.buffer) return;
  typed(out, [&](auto* to) AGRON_LAMBDA {
    fill(to, block.size, in_order(), [=](int64_t i, auto extent) AGRON_LAMBDA { return load(wide + i, extent); });
  });
}

}  // namespace agron::cpu::AGRON_ISA
