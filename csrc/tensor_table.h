// Parallel lists of tensors, checked and reduced to pointers.
#pragma once

#include <optional>
#include <vector>

#include "tensor.h"

namespace agron {

// What the list ops run over: rows of equally long spans.
struct SpanTable {
  struct Row {
    int64_t number;  // the position in the caller's list
    int64_t size;
  };

  size_t columns = 0;
  std::vector<Row> rows;
  std::vector<Span> cells;  // row by row

  const Span& cell(size_t row, size_t column) const { return cells[row * columns + column]; }
};

// The table of a `Batch` (see protocol.py), good for one call. A row whose first entry is None is left out.
class TensorTable : public SpanTable {
 public:
  // Throws Irregular unless each row has dense floating-point tensors of one geometry, all on one device.
  TensorTable(const py::sequence& lists, bool row_major);

  // Throws unless the table is on the CPU with this many columns, of which the first `full` have no None.
  void require_cpu(size_t expected, size_t full) const;

  bool complete() const { return complete_; }
  bool is_disjoint() const;
  std::optional<int64_t> first_row() const;
  py::bytes layout() const;

  // The distinct rows of dtype codes.
  std::vector<std::vector<int>> kinds() const;

  // Whether column 0 has one float32 for each row of `other`, on its device.
  bool holds_scalars_for(const TensorTable& other) const;

  // The table of `[list[begin:end] for list in lists[:width]]`, without a second scan.
  TensorTable part(int64_t begin, int64_t end, size_t width) const;

  void bump_versions(size_t column) const;

 private:
  TensorTable() = default;

  PyObject* tensor(size_t row, size_t column) const;

  std::vector<py::tuple> lists_;  // keeps the tensors alive while the GIL is released
  int64_t begin_ = 0;             // where row number 0 is in those lists
  dlpack::Device device_{dlpack::kCpu, 0};
  bool complete_ = true;
};

}  // namespace agron
