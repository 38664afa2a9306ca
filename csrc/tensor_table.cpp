#include "tensor_table.h"

#include <algorithm>
#include <numeric>

#include "torch_api.h"

namespace agron {
namespace {

constexpr size_t kRowsAhead = 4;  // of the scan, for its prefetches

struct Extent {
  uintptr_t begin, end;
};

// A radix sort on the bits that differ. On a long list, a comparison sort's mispredictions cost as much as the scan.
void sort_by_address(std::vector<Extent>& extents) {
  constexpr int kBits = 10, kDigits = 1 << kBits;
  if (extents.size() < kDigits / 4) {
    return std::sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.begin < b.begin; });
  }
  uintptr_t unsorted = 0;
  for (const Extent& extent : extents) unsorted |= extent.begin ^ extents[0].begin;
  std::vector<Extent> sorted(extents.size());
  while (unsorted) {
    const int shift = __builtin_ctzll(unsorted);
    const auto digit = [=](const Extent& extent) { return extent.begin >> shift & (kDigits - 1); };
    size_t next[kDigits + 1] = {};
    for (const Extent& extent : extents) ++next[digit(extent) + 1];
    std::partial_sum(next, next + kDigits, next);
    for (const Extent& extent : extents) sorted[next[digit(extent)]++] = extent;
    extents.swap(sorted);
    unsorted &= ~(uintptr_t{kDigits - 1} << shift);
  }
}

}  // namespace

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
    if (i + kRowsAhead < length) {
      for (const py::tuple& list : lists_) torch_api::prefetch(PyTuple_GET_ITEM(list.ptr(), i + kRowsAhead));
    }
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
  std::vector<Extent> extents;
  extents.reserve(cells.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    for (size_t column = 0; rows[row].size && column < columns; ++column) {
      const Span& span = cell(row, column);
      const auto begin = reinterpret_cast<uintptr_t>(span.data);
      if (begin) extents.push_back({begin, begin + rows[row].size * size_of(span.dtype)});
    }
  }
  sort_by_address(extents);
  const auto overlap = [](const Extent& a, const Extent& b) { return b.begin < a.end; };
  return std::adjacent_find(extents.begin(), extents.end(), overlap) == extents.end();
}

std::optional<int64_t> TensorTable::first_row() const {
  return rows.empty() ? std::nullopt : std::optional(rows[0].number);
}

std::vector<std::vector<int>> TensorTable::kinds() const {
  std::vector<std::vector<int>> found;
  std::vector<int> kind(columns);
  for (size_t row = 0; row < rows.size(); ++row) {
    for (size_t column = 0; column < columns; ++column) kind[column] = static_cast<int>(cell(row, column).dtype);
    if (std::find(found.begin(), found.end(), kind) == found.end()) found.push_back(kind);
  }
  return found;
}

bool TensorTable::holds_scalars_for(const TensorTable& other) const {
  if (rows.size() != other.rows.size() || device_ != other.device_) return false;
  for (size_t row = 0; row < rows.size(); ++row) {
    if (rows[row].number != other.rows[row].number) return false;
    if (rows[row].size != 1 || cell(row, 0).dtype != Dtype::Float32) return false;
  }
  return true;
}

TensorTable TensorTable::part(int64_t begin, int64_t end, size_t width) const {
  require(width > 0 && width <= columns, "no such list");
  TensorTable table;
  table.columns = width, table.lists_ = lists_, table.begin_ = begin_ + begin;
  table.device_ = device_, table.complete_ = complete_;
  const auto first_from = [&](int64_t number) {
    return std::partition_point(rows.begin(), rows.end(), [=](Row row) { return row.number < number; }) - rows.begin();
  };
  const size_t first = first_from(begin), last = first_from(std::max(begin, end));
  table.rows.reserve(last - first);
  table.cells.reserve((last - first) * width);
  for (size_t row = first; row < last; ++row) {
    table.rows.push_back({rows[row].number - begin, rows[row].size});
    for (size_t column = 0; column < width; ++column) table.cells.push_back(cell(row, column));
  }
  return table;
}

PyObject* TensorTable::tensor(size_t row, size_t column) const {
  return PyTuple_GET_ITEM(lists_[column].ptr(), begin_ + rows[row].number);
}

void TensorTable::bump_versions(size_t column) const {
  require(column < columns, "no such list");
  std::vector<PyObject*> present;
  present.reserve(rows.size());
  for (size_t row = 0; row < rows.size(); ++row) {
    if (cell(row, column).dtype != Dtype::None) present.push_back(tensor(row, column));
  }
  torch_api::bump_versions(present);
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
