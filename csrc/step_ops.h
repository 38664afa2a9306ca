// The optimizer primitives of protocol.py on the CPU.
#pragma once

#include <string>

#include "list_ops.h"

namespace agron {

// A `Step` of protocol.py with all its numbers read.
struct Step {
  std::string rule;
  std::string hyperparameters;  // the bytes of a float64 matrix [groups, the frame's and the rule's hyperparameters]
  std::string group_of;         // the bytes of an int64 for each position
  size_t slots;
  std::vector<float> ema_weights;
  std::vector<py::object> counters;
  bool has_directions;
  py::object norms;
};

void step(const TensorTable& table, const Adjustment& adjustment, const Step& step, int threads);
void directions(const TensorTable& table, const Adjustment& adjustment, const Step& step, int threads);
void direction_norms(const TensorTable& table, const Adjustment& adjustment, const Step& step, const py::object& out,
                     int threads);

}  // namespace agron
