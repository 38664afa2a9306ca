// The interface of the kernels. Each works on one run of consecutive elements, on one thread.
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

// g becomes clamp(g * first * second) + noise. Two factors can express a product too small for one float32.
struct Adjust {
  float first, second, clip_value;
  Noise noise;
};

enum class Blend : int8_t { Scale, Add, Lerp };

// How the state of a parameter is kept. _backends/reference/storage.py defines the compact forms.
enum class Storage : int8_t { Float32, BFloat16, Int8 };

constexpr uint32_t kGoldenRatio = 0x9E3779B9;

// A step makes a weight p into p - decay * p - rate * direction. `own` is room for the `Factors` of any rule.
struct RuleFactors {
  float rate, decay, own[10];
};

// The same run of elements in each tensor of an optimizer step. Slots and averages that are absent leave no gaps.
struct StepRun {
  static constexpr int kMostSlots = 3, kMostAverages = 4;
  static constexpr int kGrad = 0, kParam = 1, kSlots = 2, kResidual = kSlots + kMostSlots, kDirection = kResidual + 1,
                       kAverages = kDirection + 1, kSpans = kAverages + kMostAverages;

  int64_t size;
  Span spans[kSpans];
  Storage storage;
  float* scales[kMostSlots];
  uint32_t dither;  // the random bits of the first element. Each next one has kGoldenRatio more
  Adjust adjust;
  RuleFactors factors;
  int averages;
  float ema_weights[kMostAverages];
};

struct SquareSums {
  double weights, directions;
};

struct RuleKernels {
  const char* name;
  int slots, hyperparameters;
  void (*prepare)(const double* hyperparameters, double t, RuleFactors* factors);
  void (*step)(const StepRun& run);
  SquareSums (*preview)(const StepRun& run);  // writes only the run's direction, if it has one; null for most rules
};

// The same range of classes in each of a few rows of logits. Narrow rows come many at a time, so that the processor can
// work on the next row while it still waits for the max and the sum of the last.
struct Segments {
  static constexpr int kMost = 16;

  Dtype dtype;
  int64_t size;
  const float* class_weight;  // null for ones
  float scale, softcap;       // a softcap of 0 is none
  int count;
  char* logits[kMost];
  int64_t target[kMost];  // counted from the start of the range; -1 if it lies outside
};

// In a row whose exponentials add up to less than this, the top class would round the others away.
constexpr float kConfident = 1.125f;

struct SoftmaxSums {
  float max;        // clamped to the finite range
  float picked;     // the target's logit; NaN if the target lies outside the range
  float earlier;    // the max of the classes before the target
  double exp_sum;   // of exp(x - max)
  double rest_sum;  // exp_sum - 1, with all its digits. It is right only if exp_sum is below kConfident
  double gap_sum;   // of class_weight * (max - x)
  double mass;      // of class_weight
  double tilt_sum;  // of exp(x - max) * (max - x)
};

// Which of those are made, besides `max`, `picked` and `exp_sum`.
struct Wanted {
  bool rest, gaps, entropy;  // the last stands for `tilt_sum` and `earlier`
};

// The statistics of one row, and the `Terms` of its gradient that _backends/reference/rows.py defines.
struct SoftmaxGrad {
  float max, log_sum, nll, entropy;
  float softmax, pull, uniform, entropy_term;
  char* out;
};

enum class Measure : int { SoftTarget, ForwardKL, ReverseKL, Mixture };

struct Shaping {
  float scale, softcap;  // a softcap of 0 is none
};

// Some classes of one row of two matrices, with the fields of their `Loss`. `spread` is that of one class.
struct PairBlock {
  static constexpr int kMost = 2048;

  Span logits, other;
  int64_t size;
  const float* class_weight;
  Measure measure;
  float hit, spread, inverse_temperature;
  Shaping shaping, other_shaping;
};

// The summary that _backends/triton/divergence.py defines.
struct DivergenceSums {
  float top, other_top;
  double total, other_total, linear, curved;
};

struct MixtureSums {
  float of_logits, of_other;
};

struct PairRow {
  float top, log_sum, other_top, other_log_sum, log_ratio, softmax, pull;
};

struct Kernels {
  PowerSum (*power_sum)(Span x, int64_t size, double p);
  void (*scale_noise)(Span grad, int64_t size, const Adjust& adjust);
  void (*blend)(Span out, Span source, int64_t size, Blend mode, float weight, float prescale);
  const RuleKernels* rules;  // ends with one whose name is null
  void (*softmax_sums)(const Segments& segments, Wanted wanted, SoftmaxSums* sums);
  void (*softmax_grad)(const Segments& segments, const SoftmaxGrad* terms, Dtype of_out);
  SoftmaxSums (*soft_target_sums)(const PairBlock& block);
  DivergenceSums (*divergence_sums)(const PairBlock& block);
  MixtureSums (*mixture_sums)(const PairBlock& block, const PairRow& row);
  void (*pair_grad)(const PairBlock& block, const PairRow& row, Span out);
};

// The kernels of the instruction set that is in use.
const Kernels& kernels();

}  // namespace agron::cpu
