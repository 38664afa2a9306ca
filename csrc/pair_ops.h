// The primitives of protocol.py on two matrices, on the CPU. `pair` is a `Pair`, and the other handles are tensors.
#pragma once

#include "tensor.h"

namespace agron {

void pair_stats(py::handle pair, py::handle stats, int threads);
void mixture_sums(py::handle pair, py::handle stats, py::handle sums, int threads);
void pair_grad(py::handle pair, py::handle stats, py::handle softmax, py::handle factor, py::handle out, int threads);

}  // namespace agron
