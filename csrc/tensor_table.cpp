#include "tensor_table.h"

#include <algorithm>

namespace agron {

TensorTable::TensorTable(const py::sequence& lists, bool row_major) {
  for (py::handle list : lists) lists_.emplace_back(py::reinterpret_borrow<py::object>(list));
  columns = lists_.size();
  require(columns > 0, "expected at least one list");
  const size_t length = lists_[0].size();
  for (const py::tuple& list : lists_) require(list.size() == length, "the lists differ in length");
  rows.reserve(length);
  cells.reserve(length * columns);

  for (size_t i = 0; i < length; ++i) {
    const auto entry = [&](size_t column) { return py::handle(PyTuple_GET_ITEM(lists_[column].ptr(), i)); };
    if (entry(0).is_none()) {
      complete_ = false;
      continue;
    }
    const TensorView first(entry(0));
    require(row_major ? first.is_row_major() : first.is_dense(), "a tensor has gaps, repeats or the wrong order");
    if (rows.empty()) device_ = first.device;
    rows.push_back({static_cast<int64_t>(i), first.size});
    for (size_t column = 0; column < columns; ++column) {
      if (entry(column).is_none()) {
        complete_ = false;
        cells.emplace_back();
        continue;
      }
      const TensorView t = column == 0 ? first : TensorView(entry(column));
      require(is_floating(t.dtype), "expected float32, bfloat16 or float16");
      require(!(t.device != device_), "the tensors are on different devices");
      require(t.matches(first), "the tensors of a row differ in shape or strides");
      cells.push_back(t);
    }
  }
}

void TensorTable::require_cpu(size_t expected, size_t full) const {
  require(device_.type == dlpack::kCpu, "expected CPU tensors");
  require(columns == expected, "the table has the wrong number of lists");
  for (size_t row = 0; row < rows.size(); ++row) {
    for (size_t column = 0; column < full; ++column)
      require(cell(row, column).dtype != Dtype::None, "a tensor is None");
  }
}

bool TensorTable::is_disjoint() const {
  std::vector<std::pair<const char*, const char*>> extents;
  extents.reserve(cells.size());
  // Column by column: tensors that were allocated in order are then nearly sorted, which a merge sort exploits.
  for (size_t column = 0; column < columns; ++column) {
    for (size_t row = 0; row < rows.size(); ++row) {
      const Span& span = cell(row, column);
      if (span.data && rows[row].size)
        extents.emplace_back(span.data, span.data + rows[row].size * size_of(span.dtype));
    }
  }
  std::stable_sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.first < b.first; });
  const auto overlap = [](auto& a, auto& b) { return b.first < a.second; };
  return std::adjacent_find(extents.begin(), extents.end(), overlap) == extents.end();
}

std::optional<int64_t> TensorTable::first_row() const {
  return rows.empty() ? std::nullopt : std::optional(rows[0].number);
}

std::vector<int> TensorTable::dtypes(size_t column) const {
  require(column < columns, "no such list");
  std::vector<int> codes;
  for (size_t row = 0; row < rows.size(); ++row) {
    const int code = static_cast<int>(cell(row, column).dtype);
    if (code >= 0 && std::find(codes.begin(), codes.end(), code) == codes.end()) codes.push_back(code);
  }
  return codes;
}

py::list TensorTable::tensors(size_t column) const {
  require(column < columns, "no such list");
  py::list present;
  for (size_t row = 0; row < rows.size(); ++row) {
    if (cell(row, column).dtype == Dtype::None) continue;
    present.append(py::handle(PyTuple_GET_ITEM(lists_[column].ptr(), rows[row].number)));
  }
  return present;
}

py::bytes TensorTable::layout() const {
  std::vector<int64_t> words;
  words.reserve(2 * (rows.size() + cells.size()));
  for (size_t row = 0; row < rows.size(); ++row) {
    words.push_back(rows[row].number);
    words.push_back(rows[row].size);
    for (size_t column = 0; column < columns; ++column) {
      words.push_back(reinterpret_cast<int64_t>(cell(row, column).data));
      words.push_back(static_cast<int64_t>(cell(row, column).dtype));
    }
  }
  return {reinterpret_cast<const char*>(words.data()), words.size() * sizeof(int64_t)};
}

}  // namespace agron
