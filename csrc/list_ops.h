// The list primitives of protocol.py on the CPU. They cut a table into pieces and spread those over the threads.
#pragma once

#include <string>

#include "cpu/kernels.h"
#include "tensor_table.h"

namespace agron {

// An `Adjustment` of protocol.py with its coefficient worked out.
struct Adjustment {
  double coefficient;
  double clip_value;
  double noise_std;
  int64_t key, count, first_position;
  std::vector<int64_t> starts;  // by position; empty for all 0
};

// A `Step` of protocol.py with all its numbers read.
struct Step {
  std::string rule;
  std::string hyperparameters;  // the bytes of a float64 matrix [groups, the rule's hyperparameters]
  std::string group_of;         // the bytes of an int64 for each position
  float ema_weight;
  std::vector<py::object> counters;
};

double norm(const TensorTable& table, double p, int threads);
void scale_noise(const TensorTable& table, const Adjustment& adjustment, int threads);
void step(const TensorTable& table, const Adjustment& adjustment, const Step& step, int threads);

// Blends column 1 into column 0, with the mode of each entry.
void blend(const SpanTable& table, const std::vector<cpu::Blend>& modes, double weight, int threads);

}  // namespace agron
