// The optimizer step on one run of elements, for any rule of rules.h: adjust the gradient, apply the rule, and move the
// average, in a single pass over memory.
#pragma once

#include "list_kernels.h"
#include "rules.h"

namespace agron::cpu::AGRON_ISA {

// How a weight and its state are loaded and stored. The state is float32. A 16-bit weight has a float32 residual, which
// keeps what rounding loses, so that the two together act as a master weight.
template <class P, int kSlots>
struct Float32Storage {
  static constexpr bool kHasResidual = sizeof(P) == 2;
  P* param;
  float *residual, *slots[kSlots];

  Float32Storage(P* param, const StepSpans& spans) : param(param), residual(spans.residual) {
    for (int k = 0; k < kSlots; ++k) slots[k] = spans.slots[k];
  }

  // Fills `state`, and returns the master weight.
  template <class Extent>
  AGRON_INLINE F32 read(int64_t i, Extent extent, F32 (&state)[kSlots]) const {
    for (int k = 0; k < kSlots; ++k) state[k] = load(slots[k] + i, extent);
    const F32 p = load(param + i, extent);
    if (!kHasResidual) return p;
    const F32 master = p + load(residual + i, extent);
    return rounded(param, master) == p ? master : p;  // otherwise somebody has overwritten the weight
  }

  // Returns the weight as the model now sees it.
  template <class Extent>
  AGRON_INLINE F32 write(int64_t i, Extent extent, F32 master, const F32 (&state)[kSlots]) const {
    const F32 stored = rounded(param, master);
    for (int k = 0; k < kSlots; ++k) store(slots[k] + i, extent, state[k]);
    store(param + i, extent, master);
    if (kHasResidual) store(residual + i, extent, master - stored);
    return stored;
  }
};

template <class Rule, class G, class P, int... kSlot>
void step_typed(const G* grad, P* param, const StepSpans& spans, int64_t size, const Adjust& adjust,
                typename Rule::Factors factors, float ema_weight, std::integer_sequence<int, kSlot...>) {
  const Float32Storage<P, Rule::kSlots> storage(param, spans);
  float* average = ema_weight == 0 ? nullptr : spans.average;
  const F32 first = splat(adjust.first), second = splat(adjust.second), std = splat(adjust.noise.std);
  const auto update_at = [=](int64_t i, auto extent, F32 normal) AGRON_LAMBDA {
    // All loads come before the stores. Large tensors start at the same offset in a page, and a load has to wait for an
    // earlier store whose address has the same low bits.
    F32 state[Rule::kSlots];
    const F32 p = storage.read(i, extent, state), old_average = average ? load(average + i, extent) : F32{};
    const F32 g = fma(normal, std, load(grad + i, extent) * first * second);
    const F32 delta = Rule::update(g, p, state, factors);
    const F32 stored = storage.write(i, extent, p - delta, state);
    if (average) store(average + i, extent, ema_weight == 1 ? stored : lerp(old_average, stored, ema_weight));
  };

  // This loop is neither unrolled nor split into streams. Its tensors already keep the prefetchers busy, and its body
  // is long.
  const auto update_run = [=](int64_t begin, int64_t count, auto walk, auto normal_at) AGRON_LAMBDA {
    const auto one = [=](int64_t i, auto extent) AGRON_LAMBDA { update_at(begin + i, extent, normal_at(i, extent)); };
    walk(count, [=](int64_t i) AGRON_LAMBDA {
#pragma GCC unroll 1
      for (int k = 0; k < kUnroll; ++k) one(i + k * kLanes, Whole{});
    });
    for_each_leftover(count, one);
  };
  if (adjust.noise.std == 0) return update_run(0, size, in_order(), [](int64_t, auto) { return F32{}; });
  const auto update_tile = [=](int64_t begin, int tile, const float* normals, auto walk) AGRON_LAMBDA {
    update_run(begin, tile, walk, [=](int64_t i, auto extent) AGRON_LAMBDA { return load(normals + i, extent); });
  };
  for_each_noisy_tile(size, adjust.noise, update_tile, grad, param, spans.slots[kSlot]...,
                      average ? average : spans.slots[0]);
}

template <class Rule>
void prepare(const double* values, double t, RuleFactors* out) {
  static_assert(sizeof(typename Rule::Factors) <= sizeof(RuleFactors) && Rule::kSlots <= StepSpans::kMostSlots);
  typename Rule::Settings settings;
  __builtin_memcpy(&settings, values, sizeof(settings));
  const typename Rule::Factors factors = Rule::prepare(settings, t);
  __builtin_memcpy(out, &factors, sizeof(factors));
}

template <class Rule>
void step(const StepSpans& spans, int64_t size, const Adjust& adjust, const RuleFactors& prepared, float ema_weight) {
  typename Rule::Factors factors;
  __builtin_memcpy(&factors, &prepared, sizeof(factors));
  typed(spans.grad, [&](auto* grad) {
    typed(spans.param, [&](auto* param) {
      step_typed<Rule>(grad, param, spans, size, adjust, factors, ema_weight,
                       std::make_integer_sequence<int, Rule::kSlots>{});
    });
  });
}

template <class List>
struct KernelsOf;

template <class... Rule>
struct KernelsOf<RuleList<Rule...>> {
  static constexpr RuleKernels rules[] = {
      {Rule::kName, Rule::kSlots, sizeof(typename Rule::Settings) / sizeof(double), prepare<Rule>, step<Rule>}..., {}};
};

}  // namespace agron::cpu::AGRON_ISA
