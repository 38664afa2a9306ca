// The list primitives of protocol.py on the CPU: they cut a table into pieces and spread those over the threads.
#pragma once

#include "cpu/kernels.h"
#include "tensor_table.h"

namespace agron {

// An `Adjustment` of protocol.py with its coefficient worked out.
struct Adjustment {
  double coefficient;
  double clip_value;
  double noise_std;
  int64_t key, count, first_position;
  std::vector<int64_t> starts;  // by row number; empty for all 0
};

struct AdamWSettings {
  double lr, beta1, beta2, eps, weight_decay, ema_weight;
};

double norm(const TensorTable& table, double p, int threads);
void scale_noise(const TensorTable& table, const Adjustment& adjustment, int threads);
void adamw(const TensorTable& table, const TensorTable& steps, const Adjustment& adjustment,
           const AdamWSettings& settings, int threads);

// Blends column 1 into column 0, with the mode of each row.
void blend(const SpanTable& table, const std::vector<cpu::Blend>& modes, float weight, int threads);

}  // namespace agron
