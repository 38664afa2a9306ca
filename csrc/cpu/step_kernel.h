// The optimizer step on one run of elements, for any rule of rules.h: adjust the gradient, apply the rule, and move the
// averages, in a single pass over memory.
//
// One short loop is compiled for each rule, dtype of the weights and storage. What would multiply that further is done
// around the loop by code that exists once, on tiles in the L1 cache: noise, 8-bit slots, and a last partial vector.
#pragma once

#include "list_kernels.h"
#include "rules.h"
#include "storage.h"

namespace agron::cpu::AGRON_ISA {

constexpr int kTile = NormalStream::kTile;

// Takes a run of whole vectors without noise, whose slots are float32 or bfloat16.
using Loop = SquareSums (*)(const StepRun&);

template <class T>
AGRON_INLINE T* data_of(const StepRun& run, int span) {
  return reinterpret_cast<T*>(run.spans[span].data);
}

// P is the type of the weights, R of their residuals and S of the slots.
template <class Rule, bool kPreview, class P, class R, class S>
SquareSums step_loop(const StepRun& run) {
  constexpr int kSlots = Rule::kSlots;
  typename Rule::Factors f;
  __builtin_memcpy(&f, &run.factors, sizeof(f));
  const Span grad = run.spans[StepRun::kGrad];
  const Weights<P, R> weights{data_of<P>(run, StepRun::kParam), data_of<R>(run, StepRun::kResidual)};
  S* slots[kSlots + 1] = {};
  for (int k = 0; k < kSlots; ++k) slots[k] = data_of<S>(run, StepRun::kSlots + k);
  const Span direction = Rule::kHasPreview ? run.spans[StepRun::kDirection] : Span{};
  float* const average = kPreview ? nullptr : data_of<float>(run, StepRun::kAverages);
  const float first = run.adjust.first, second = run.adjust.second, ema_weight = run.ema_weights[0];
  const int averages = run.averages;
  const auto fetch_ahead = [](auto* p) AGRON_LAMBDA { __builtin_prefetch(beyond(p, kTile * sizeof(*p))); };
  const auto moved = [](F32 old, F32 p, float weight) AGRON_LAMBDA { return weight == 1 ? p : lerp(old, p, weight); };

  F64 weight_squares{}, direction_squares{};
  U32 dither = dither_from(run.dither);
  for (int64_t i = 0, size = run.size; i < size; i += kLanes, dither += kLanes * kGoldenRatio) {
    // All loads come before the stores. Large tensors start at the same offset in a page, and a load has to wait for an
    // earlier store whose address has the same low bits.
    F32 state[kSlots + 1], old_average{};
    const F32 g = typed(grad, [=](auto* x) AGRON_LAMBDA { return fetch_ahead(x + i), load(x + i, Whole{}); });
    const F32 p = weights.read(i);
    fetch_ahead(weights.param + i);
    if (sizeof(P) == 2) fetch_ahead(weights.residual + i);
    for (int k = 0; k < kSlots; ++k) fetch_ahead(slots[k] + i), state[k] = load(slots[k] + i, Whole{});
    if (average) fetch_ahead(average + i), old_average = load(average + i, Whole{});
    F32 u = Rule::direction(g * first * second, p, state, f);

    if constexpr (kPreview) {
      const auto squares = [](F32 x) { return fma(low_doubles(x), low_doubles(x), high_doubles(x) * high_doubles(x)); };
      if (direction.data) {
        typed(direction, [=](auto* x) AGRON_LAMBDA { store(x + i, Whole{}, u); });
      } else {
        weight_squares += squares(p), direction_squares += squares(u);
      }
    } else {
      if (direction.data) u = typed(direction, [=](auto* x) AGRON_LAMBDA { return load(x + i, Whole{}); });
      for (int k = 0; k < kSlots; ++k) store_slot(slots[k] + i, state[k], dither, k == 0);
      const F32 stored = weights.write(i, p - fma(splat(f.decay), p, f.rate * u), dither);
      if (average) store(average + i, Whole{}, moved(old_average, stored, ema_weight));
      for (int k = 1; k < averages; ++k) {
        float* const other = data_of<float>(run, StepRun::kAverages + k) + i;
        fetch_ahead(other), store(other, Whole{}, moved(load(other, Whole{}), stored, run.ema_weights[k]));
      }
    }
  }
  return {sum_of_lanes(weight_squares), sum_of_lanes(direction_squares)};
}

// Makes `part` the elements of `run` from `begin` on. Both must have the same settings.
AGRON_INLINE void point_into(const StepRun& run, int64_t begin, int64_t size, StepRun& part) {
  for (int k = 0; k < StepRun::kSpans; ++k) {
    const Span& span = run.spans[k];
    part.spans[k] = {span.data ? span.data + begin * size_of(span.dtype) : nullptr, span.dtype};
  }
  part.size = size, part.dither = run.dither + static_cast<uint32_t>(begin) * kGoldenRatio;
}

// Runs a loop on any number of elements. The last few go through the same arithmetic, in vectors padded with zeros.
inline SquareSums with_tail(Loop loop, const StepRun& run, bool is_preview) {
  const int64_t tail = run.size % kLanes, whole = run.size - tail;
  if (!tail) return loop(run);
  StepRun part = run;
  part.size = whole;
  const SquareSums sums = whole ? loop(part) : SquareSums{};

  F32 padded[StepRun::kSpans];
  char* homes[StepRun::kSpans];
  point_into(run, whole, kLanes, part);
  for (int k = 0; k < StepRun::kSpans; ++k) {
    if (!(homes[k] = part.spans[k].data)) continue;
    padded[k] = F32{}, part.spans[k].data = reinterpret_cast<char*>(padded + k);
    __builtin_memcpy(padded + k, homes[k], tail * size_of(part.spans[k].dtype));
  }
  const SquareSums more = loop(part);
  for (int k = StepRun::kParam; k < StepRun::kSpans; ++k) {
    const bool is_written = is_preview == (k == StepRun::kDirection);
    if (homes[k] && is_written) __builtin_memcpy(homes[k], padded + k, tail * size_of(part.spans[k].dtype));
  }
  return {sums.weights + more.weights, sums.directions + more.directions};
}

// Runs a loop a tile at a time. With `noise`, the gradient is adjusted beforehand. 8-bit slots are unpacked for it.
inline SquareSums in_tiles(Loop loop, const StepRun& run, bool is_preview, NormalStream* noise) {
  alignas(64) float gradients[kTile], state[StepRun::kMostSlots][kTile];
  const Adjust& adjust = run.adjust;
  int packed = 0;
  while (packed < StepRun::kMostSlots && run.scales[packed]) ++packed;
  SquareSums sums{};
  StepRun tile = run;
  if (noise) tile.adjust.first = tile.adjust.second = 1;
  for (int64_t begin = 0; begin < run.size; begin += kTile) {
    const int size = run.size - begin < kTile ? run.size - begin : kTile;
    point_into(run, begin, size, tile);
    if (noise) {
      const float* normals = noise->at(adjust.noise.start + begin, size);
      typed(tile.spans[StepRun::kGrad], [&](auto* g) {
        fill(gradients, size, in_order(beyond(g, kTile * sizeof(*g))), [&](int64_t i, auto extent) AGRON_LAMBDA {
          return fma(load(normals + i, extent), splat(adjust.noise.std),
                     load(g + i, extent) * adjust.first * adjust.second);
        });
      });
      tile.spans[StepRun::kGrad] = {reinterpret_cast<char*>(gradients), Dtype::Float32};
    }
    const auto codes = [&](int k) { return run.spans[StepRun::kSlots + k].data + begin; };
    for (int k = 0; k < packed; ++k) {
      (k ? unpack<false> : unpack<true>)(codes(k), run.scales[k] + begin / kCodeBlock, size, state[k]);
      tile.spans[StepRun::kSlots + k] = {reinterpret_cast<char*>(state[k]), Dtype::Float32};
    }
    const SquareSums own = with_tail(loop, tile, is_preview);
    sums.weights += own.weights, sums.directions += own.directions;
    for (int k = 0; k < packed && !is_preview; ++k) {
      (k ? pack<false> : pack<true>)(state[k], size, tile.dither, codes(k), run.scales[k] + begin / kCodeBlock);
    }
  }
  return sums;
}

__attribute__((noinline)) inline SquareSums drive(Loop loop, const StepRun& run, bool is_preview) {
  if (run.adjust.noise.std != 0) {
    NormalStream noise(run.adjust.noise);
    return in_tiles(loop, run, is_preview, &noise);
  }
  return run.scales[0] ? in_tiles(loop, run, is_preview, nullptr) : with_tail(loop, run, is_preview);
}

template <class Rule, bool kPreview, class P>
Loop loop_for(Storage storage, P*) {
  if (storage == Storage::BFloat16) return step_loop<Rule, kPreview, P, int16_t, BFloat16>;
  if constexpr (sizeof(P) == 2) {
    if (storage == Storage::Int8) return step_loop<Rule, kPreview, P, int8_t, float>;
  }
  return step_loop<Rule, kPreview, P, float, float>;
}

template <class Rule, bool kPreview>
SquareSums run_rule(const StepRun& run) {
  const Loop loop =
      typed(run.spans[StepRun::kParam], [&](auto* p) { return loop_for<Rule, kPreview>(run.storage, p); });
  return drive(loop, run, kPreview);
}

template <class Rule>
void prepare(const double* values, double t, RuleFactors* out) {
  static_assert(sizeof(typename Rule::Factors) <= sizeof(RuleFactors) && Rule::kSlots <= StepRun::kMostSlots);
  typename Rule::Settings settings;
  __builtin_memcpy(&settings, values, sizeof(settings));
  const typename Rule::Factors factors = Rule::prepare(settings, t);
  __builtin_memcpy(out, &factors, sizeof(factors));
}

template <class Rule>
constexpr RuleKernels kernels_of() {
  const auto step = [](const StepRun& run) { run_rule<Rule, false>(run); };
  RuleKernels own{Rule::kName,   Rule::kSlots, sizeof(typename Rule::Settings) / sizeof(double),
                  prepare<Rule>, step,         nullptr};
  if constexpr (Rule::kHasPreview) own.preview = run_rule<Rule, true>;
  return own;
}

template <class List>
struct KernelsOf;

template <class... Rule>
struct KernelsOf<RuleList<Rule...>> {
  static constexpr RuleKernels rules[] = {kernels_of<Rule>()..., {}};
};

}  // namespace agron::cpu::AGRON_ISA
