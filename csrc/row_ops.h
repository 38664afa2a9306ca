// The row primitives of protocol.py on the CPU.
#pragma once

#include "tensor.h"

namespace agron {

// The optional tensors may be None, and a softcap of 0 is none.
void row_stats(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
               py::handle stats, int threads);

void row_grad(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
              py::handle stats, py::handle a, py::handle b, py::handle c, py::handle out, int threads);

}  // namespace agron
