// The optimizer step on one run of elements, for any rule of rules.h: adjust the gradient, apply the rule, and move the
// averages, in a single pass over memory.
//
// One short loop is compiled for each rule, dtype of the weights and storage. What would multiply that further is done
// around the loop by code that exists once, on tiles in the L1 cache: noise, 8-bit slots, and a last partial stride.
#pragma once

#include "list_kernels.h"
#include "rules.h"
#include "storage.h"

namespace agron::cpu::AGRON_ISA {

constexpr int kTile = NormalStream::kTile;
constexpr int kStride = 2 * kLanes;  // two vectors at a time share the branches, and overlap their roots and divisions
constexpr int kAhead = 256;          // the distance of a prefetch, in elements

// Takes a run of whole strides without noise, whose slots are float32 or bfloat16.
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
  const float first = run.adjust.first, second = run.adjust.second;
  const int averages = run.averages;
  const auto moved = [](F32 old, F32 p, float weight) AGRON_LAMBDA { return weight == 1 ? p : lerp(old, p, weight); };

  F64 weight_squares{}, direction_squares{};
  U32 dither = dither_from(run.dither);
  for (int64_t i = 0, size = run.size; i < size; i += kStride, dither += kStride * kGoldenRatio) {
    const auto each = [=](auto body) AGRON_LAMBDA { body(0, i), body(1, i + kLanes); };
    const auto fetch_ahead = [=](auto* x) AGRON_LAMBDA {
      for (unsigned byte = 0; byte < kStride * sizeof(*x); byte += 64) {
        __builtin_prefetch(beyond(x + i, kAhead * sizeof(*x) + byte));
      }
    };
    const auto read = [=](auto* x, F32* to) AGRON_LAMBDA {
      fetch_ahead(x), each([=](int h, int64_t at) AGRON_LAMBDA { to[h] = load(x + at, Whole{}); });
    };

    // All loads come before the stores. Large tensors start at the same offset in a page, and a load has to wait for an
    // earlier store whose address has the same low bits.
    F32 g[2], p[2], u[2], state[2][kSlots + 1], old_average[2] = {};
    typed(grad, [&](auto* x) AGRON_LAMBDA { read(x, g); });
    fetch_ahead(weights.param);
    if (sizeof(P) == 2) fetch_ahead(weights.residual);
    for (int k = 0; k < kSlots; ++k) fetch_ahead(slots[k]);
    if (average) read(average, old_average);
    each([&](int h, int64_t at) AGRON_LAMBDA {
      p[h] = weights.read(at);
      for (int k = 0; k < kSlots; ++k) state[h][k] = load(slots[k] + at, Whole{});
    });
    each([&](int h, int64_t) AGRON_LAMBDA { u[h] = Rule::direction(g[h] * first * second, p[h], state[h], f); });

    if constexpr (kPreview) {
      const auto squares = [](F32 x) { return fma(low_doubles(x), low_doubles(x), high_doubles(x) * high_doubles(x)); };
      each([&](int h, int64_t at) AGRON_LAMBDA {
        if (direction.data) {
          typed(direction, [&](auto* x) AGRON_LAMBDA { store(x + at, Whole{}, u[h]); });
        } else {
          weight_squares += squares(p[h]), direction_squares += squares(u[h]);
        }
      });
    } else {
      if (direction.data) typed(direction, [&](auto* x) AGRON_LAMBDA { read(x, u); });
      each([&](int h, int64_t at) AGRON_LAMBDA {
        const U32 random = dither + h * kLanes * kGoldenRatio;
        for (int k = 0; k < kSlots; ++k) store_slot(slots[k] + at, state[h][k], random, k == 0);
        p[h] = weights.write(at, p[h] - fma(splat(f.decay), p[h], f.rate * u[h]), random);
      });
      for (int k = 0; k < averages; ++k) {
        float* const own = data_of<float>(run, StepRun::kAverages + k);
        if (k) read(own, old_average);
        const float weight = run.ema_weights[k];
        each([&](int h, int64_t at) AGRON_LAMBDA { store(own + at, Whole{}, moved(old_average[h], p[h], weight)); });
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
  const int64_t tail = run.size % kStride, whole = run.size - tail;
  if (!tail) return loop(run);
  StepRun part = run;
  part.size = whole;
  const SquareSums sums = whole ? loop(part) : SquareSums{};

  F32 padded[StepRun::kSpans][2] = {};
  char* homes[StepRun::kSpans];
  point_into(run, whole, kStride, part);
  for (int k = 0; k < StepRun::kSpans; ++k) {
    if (!(homes[k] = part.spans[k].data)) continue;
    part.spans[k].data = reinterpret_cast<char*>(padded + k);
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
  static_assert(kTile % (kLanes * kCodeBlock) == 0);
  const Adjust& adjust = run.adjust;
  int packed = 0;
  while (packed < StepRun::kMostSlots && run.scales[packed]) ++packed;
  __builtin_memset(state, 0, packed * sizeof(*state));  // `pack` reads past the end of a short tile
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
