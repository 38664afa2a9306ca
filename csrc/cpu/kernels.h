// The kernels, as the rest of the extension sees them: each works on one run of consecutive elements, on one thread.
#pragma once

#include "../dtype.h"

namespace agron::cpu {

// The sum of |x|^p is unit^p * sum. For p = inf, unit is the largest |x|.
struct PowerSum {
  double unit, sum;
};

struct Noise {
  float std;
  uint64_t key;
  uint32_t count, position;
  uint64_t start;  // the index of the run's first element in the stream
};

// g becomes clamp(g * first * second) + noise. Two factors reach below the range of one float32.
struct Adjust {
  float first, second, clip_value;
  Noise noise;
};

enum class Blend : int8_t { Scale, Add, Lerp };

struct AdamWSpans {
  Span grad, param;
  float *exp_avg, *exp_avg_sq, *residual, *average;  // the last two may be null
};

struct AdamWStep {
  float one_minus_beta1, beta2, one_minus_beta2, eps, decay, ema_weight;
  float step_size;           // lr / (1 - beta1^t)
  float inverse_correction;  // 1 / sqrt(1 - beta2^t)
};

// The same run of classes in each of a few rows of logits. Narrow rows come many at a time, so that one need not wait
// for the last one's max and sum.
struct Segments {
  static constexpr int kMost = 16;

  Dtype dtype;
  int64_t size;
  const float* class_weight;  // null for ones
  float softcap;              // 0 for none
  int count;
  char* logits[kMost];
  int64_t target[kMost];  // -1 if it is not here
};

struct SoftmaxSums {
  float max;       // clamped to the finite range
  float picked;    // the target's logit; NaN if it is not here
  double exp_sum;  // of exp(x - max)
  double gap_sum;  // of class_weight * (max - x)
  double mass;     // of class_weight
};

// The gradient is a * exp((x - max) - log_sum) + b * onehot + c * class_weight, times the slope of the cap.
struct SoftmaxGrad {
  float max, log_sum, a, b, c;
  char* out;
};

struct Kernels {
  PowerSum (*power_sum)(Span x, int64_t size, double p);
  void (*scale_noise)(Span grad, int64_t size, const Adjust& adjust);
  void (*blend)(Span out, Span source, int64_t size, Blend mode, float weight);
  void (*adamw)(const AdamWSpans& spans, int64_t size, const Adjust& adjust, const AdamWStep& step);
  void (*softmax_sums)(const Segments& segments, bool with_gaps, SoftmaxSums* sums);
  void (*softmax_grad)(const Segments& segments, const SoftmaxGrad* terms);
};

// Those of the instruction set in use.
const Kernels& kernels();

}  // namespace agron::cpu
