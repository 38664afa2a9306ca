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
    std::printf("%d", static_cast<int>(span.dtype));
    for (float x : wide) std::printf(" %.9g", x);
    std::printf("\n");
  }
};

void print(double x) { std::printf("0 %.12g\n", x); }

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

    Buffer param(dtype, 0.3f), m(Dtype::Float32, 0.4f), v(Dtype::Float32, 0.5f, 4), residual(Dtype::Float32, 0);
    Buffer average(Dtype::Float32, 0.6f);
    const StepSpans spans{
        x.span, param.span, {m.storage.data(), v.storage.data()}, residual.storage.data(), average.storage.data()};
    for (double eps : {1e-8, 0.0}) {
      const double settings[] = {0.05, 0.9, 0.99, eps, 0.2};
      RuleFactors factors;
      run.rules[0].prepare(settings, 30, &factors);
      run.rules[0].step(spans, kSize, adjust, factors, 0.001f);
    }
    param.print(), m.print(), v.print(), average.print();

    for (float softcap : {0.0f, 2.0f}) {
      for (const float* class_weight : {weights.storage.data(), static_cast<const float*>(nullptr)}) {
        const Segments row{dtype, kSize, class_weight, softcap, 1, {x.span.data}, {1033}};
        SoftmaxSums sums;
        run.softmax_sums(row, true, &sums);
        print(sums.max), print(sums.picked), print(sums.exp_sum), print(sums.gap_sum), print(sums.mass);
        const Buffer out(dtype, 0);
        const SoftmaxGrad terms{sums.max, static_cast<float>(std::log(sums.exp_sum)), 100, -1, 0.01f, out.span.data};
        run.softmax_grad(row, &terms);
        out.print();
      }
    }
  }
}
