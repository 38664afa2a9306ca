// The norm, the adjustment and the blend of protocol.py on the CPU.
#pragma once

#include "cpu/kernels.h"
#include "pieces.h"

namespace agron {

// An `Adjustment` of protocol.py with its coefficient worked out.
struct Adjustment {
  double coefficient;
  double clip_value;
  double noise_std;
  int64_t key, count, first_position;
  std::vector<int64_t> starts;  // by position; empty for all 0
  py::object factors;
};

// Checks an adjustment against a table, and then tells what it means for each piece.
class Adjuster {
 public:
  Adjuster(const SpanTable& table, const Adjustment& adjustment);
  cpu::Adjust operator()(const Pieces::Piece& piece) const;

 private:
  const SpanTable& table_;
  const Adjustment& adjustment_;
  const float* factors_;
};

// The memory of a tensor that has `width` numbers for each position of the table. It is null for None.
Span by_position(const SpanTable& table, const py::object& tensor, int64_t width, std::initializer_list<Dtype> dtypes);

double norm(const TensorTable& table, double p, double scale, const py::object& each, int threads);
void scale_noise(const TensorTable& table, const Adjustment& adjustment, int threads);

// Blends column 1 into column 0, with the mode of each entry.
void blend(const SpanTable& table, const std::vector<cpu::Blend>& modes, double weight, int threads);

}  // namespace agron
