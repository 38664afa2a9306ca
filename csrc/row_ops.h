// The row primitives of protocol.py on the CPU.
//
// `rows`, `terms` and `loss` are the named tuples `Rows`, `Terms` and `ReducedLoss`, whose fields are read by name. The
// other handles are tensors, which the caller allocates.
#pragma once

#include <utility>

#include "tensor.h"

namespace agron {

// Checks in one call that these make valid `Rows` just as they are, on any device: plain tensors in live memory, on one
// device, with the right dtypes, sizes and strides. Targets on the CPU must be in range, unless `ignore_index` is None.
// Each of `floats` must be None or contiguous float32.
//
// Returns None if anything is amiss, and otherwise bytes. Two results are equal only if the logits agree in dtype,
// device, width, number and distance of rows and alignment, the same tensors are None, and both or neither have their
// mask and target in the leading shape of the logits.
py::object rows_signature(py::handle logits, py::handle keep, py::handle target, py::handle ignore_index,
                          const py::args& floats);

void row_stats(py::handle rows, py::handle stats, int threads, bool with_nll_sum);
void row_grad(py::handle rows, py::handle stats, py::handle terms, py::handle out, int threads);

// Fills `saved` and, unless that is None, `each` with the loss of each row. Returns the loss and its z term.
std::pair<float, float> reduced_loss(py::handle rows, py::handle loss, py::handle saved, py::handle each, int threads);
void reduced_loss_grad(py::handle rows, py::handle saved, py::handle upstream, py::handle out, int threads);

}  // namespace agron
