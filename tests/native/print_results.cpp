// Prints what every kernel makes of fixed inputs, a line a result, so that builds which cannot run under Python here
// can be compared with one that does.
#include <cmath>
#include <cstdio>
#include <vector>

#include "cpu/kernels.h"

namespace agron::cpu::AGRON_ISA {
extern const Kernels table;
}

using namespace agron;
using namespace agron::cpu;

constexpr int kSize = 1100 + 7;
const Kernels& run = AGRON_ISA::table;

// Room for kSize elements of any dtype, filled with a wave.
struct Buffer {
  std::vector<float> storage = std::vector<float>(kSize);
  Span span;

  Buffer(Dtype dtype, float frequency, float offset = 0) : span{reinterpret_cast<char*>(storage.data()), dtype} {
    std::vector<float> wave(kSize);
    for (int i = 0; i < kSize; ++i) wave[i] = offset + std::round(3000 * std::sin(double{frequency} * i)) / 1000;
    run.blend(span, {reinterpret_cast<char*>(wave.data()), Dtype::Float32}, kSize, Blend::Scale, 1, 1);
  }

  void print() const {
    std::vector<float> wide(kSize);
    run.blend({reinterpret_cast<char*>(wide.data()), Dtype::Float32}, span, kSize, Blend::Scale, 1, 1);
    std::printf("%d", static_cast<int>(span.dtype) - static_cast<int>(Dtype::Float32));
    for (float x : wide) std::printf(" %.9g", x);
    std::printf("\n");
  }
};

void print(double x) { std::printf("0 %.12g\n", x); }

// Three steps from a state of zeros. Each rule takes as many of these settings as it has.
void print_steps(const RuleKernels& rule, const Buffer& grad, Storage storage, const Adjust& adjust) {
  const Dtype dtype = grad.span.dtype;
  const bool is_packed = storage == Storage::Int8, is_wide = storage == Storage::Float32;
  Buffer param(dtype, 0.3f, 4), average(Dtype::Float32, 0.6f, 4);
  std::vector<std::vector<float>> zeros(2 * StepRun::kMostSlots + 1, std::vector<float>(kSize));
  const auto span = [&](int k, Dtype type) { return Span{reinterpret_cast<char*>(zeros[k].data()), type}; };

  StepRun step{};
  step.size = is_packed ? kSize / kCodeBlock * kCodeBlock : kSize, step.storage = storage, step.adjust = adjust;
  step.spans[StepRun::kGrad] = grad.span, step.spans[StepRun::kParam] = param.span;
  step.spans[StepRun::kAverages] = average.span, step.averages = 1, step.ema_weights[0] = 0.001f;
  for (int k = 0; k < rule.slots; ++k) {
    step.spans[StepRun::kSlots + k] = span(2 * k + 1, is_wide     ? Dtype::Float32
                                                      : is_packed ? Dtype::Int8
                                                                  : Dtype::BFloat16);
    if (is_packed) step.scales[k] = zeros[2 * k + 2].data();
  }
  if (dtype != Dtype::Float32) {
    step.spans[StepRun::kResidual] = span(0, is_wide ? Dtype::Float32 : is_packed ? Dtype::Int8 : Dtype::Int16);
  }
  step.adjust.noise.std = is_wide ? 0.5f : 0;  // processors round noise differently, which would flip compact codes
  for (int t = 1; t <= 3; ++t) {
    const double settings[] = {0.05, 0.9, 0.99, t == 2 ? 0 : 1e-8, 0.2, 0.5, 1, 1};
    rule.prepare(settings, t, &step.factors);
    step.dither = t * 0x85EBCA6B;
    rule.step(step);
  }
  if (rule.preview) print(rule.preview(step).directions);
  param.print(), average.print();
}

int main() {
  const Adjust adjust{1, 0.5f, 1.25f, {0.5f, 0x123456789ABCDEF, 3, 5, (1ull << 34) - 501}};
  for (Dtype dtype : {Dtype::Float32, Dtype::BFloat16, Dtype::Float16}) {
    const Buffer x(dtype, 1.3f), weights(Dtype::Float32, 0.7f, 4);
    for (double p : {1.0, 2.0, 3.5, double{INFINITY}}) {
      const PowerSum sum = run.power_sum(x.span, kSize, p);
      print(sum.unit), print(sum.sum);
    }

    const Buffer grad(dtype, 0.9f);
    run.scale_noise(grad.span, kSize, adjust);
    grad.print();

    for (Blend mode : {Blend::Scale, Blend::Add, Blend::Lerp}) {
      const Buffer out(dtype, 2.1f);
      run.blend(out.span, x.span, kSize, mode, 0.25f, 1);
      out.print();
    }

    for (const RuleKernels* rule = run.rules; rule->name; ++rule) {
      for (Storage storage : {Storage::Float32, Storage::BFloat16, Storage::Int8})
        print_steps(*rule, x, storage, adjust);
    }

    const Buffer teacher(Dtype::Float32, 1.3001f);
    for (Measure measure : {Measure::SoftTarget, Measure::ForwardKL, Measure::ReverseKL, Measure::Mixture}) {
      const PairBlock block{x.span, teacher.span, kSize, nullptr, measure, 0.75f, 0.25f, 1, {1, 0}, {1, 0}};
      const PairRow row{3, 5.5f, 3, 5.5f, 0, 100, 30};
      print(run.soft_target_sums(block).exp_sum), print(run.divergence_sums(block).curved);
      print(run.mixture_sums(block, row).of_other);
      const Buffer out(dtype, 0);
      run.pair_grad(block, row, out.span);
      out.print();
    }

    for (float softcap : {0.0f, 2.0f}) {
      for (const float* class_weight : {weights.storage.data(), static_cast<const float*>(nullptr)}) {
        const Segments row{dtype, kSize, class_weight, 1 + softcap / 4, softcap, 1, {x.span.data}, {1033}};
        SoftmaxSums sums;
        run.softmax_sums(row, {true, true, true}, &sums);
        print(sums.max), print(sums.picked), print(sums.exp_sum), print(sums.gap_sum), print(sums.mass);
        print(sums.tilt_sum), print(sums.earlier);
        const Buffer out(dtype, 0);
        const float log_sum = std::log(sums.exp_sum), nll = (sums.max - sums.picked) + log_sum;
        const SoftmaxGrad terms{sums.max, log_sum, nll, 6, 100, -1, 0.01f, 50, out.span.data};
        run.softmax_grad(row, &terms, dtype);
        out.print();
      }
    }
  }
}
