// The row primitives of protocol.py on the CPU.
#pragma once

#include <optional>
#include <string>
#include <tuple>

#include "tensor.h"

namespace agron {

// The optional tensors may be None, and a softcap of 0 is none.
void row_stats(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
               py::handle stats, int threads);

void row_grad(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
              py::handle stats, py::handle a, py::handle b, py::handle c, py::handle out, int threads);

// `Options` of _objective.py: ignore_index, reduction, label_smoothing, z_weight and softcap.
using LossOptions = std::tuple<int64_t, std::string, double, std::optional<float>, std::optional<float>>;

// The row primitives with the arithmetic of `_plain_loss.py` built in.
float plain_loss(py::handle logits, py::handle mask, py::handle target, const LossOptions& options, py::handle stats,
                 int threads);
void plain_loss_grad(py::handle logits, py::handle mask, py::handle target, const LossOptions& options,
                     py::handle stats, py::handle upstream, py::handle out, int threads);

}  // namespace agron
