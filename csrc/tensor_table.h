// Parallel lists of tensors, checked and reduced to pointers.
//
// Each list is a column. The tensors at one position of all columns form an entry, such as a gradient and its
// parameter.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "tensor.h"

namespace agron {

// What the list ops run over. The spans of an entry are equally long.
struct SpanTable {
  struct Entry {
    int64_t position;  // in the caller's lists
    int64_t size;
  };

  size_t columns = 0;
  std::vector<Entry> entries;
  std::vector<Span> cells;  // entry by entry

  const Span& cell(size_t entry, size_t column) const { return cells[entry * columns + column]; }
};

// The table of a `Batch` (see protocol.py), good for one call. An entry whose first tensor is None is absent.
//
// An entry is regular if it has dense floating-point tensors of one shape and memory order, on the table's device.
// From the third column on, the integers of compact state are regular too. `attached` is None or an `Attached`.
class TensorTable : public SpanTable {
 public:
  using Positions = std::vector<int64_t>;
  using Range = std::pair<uintptr_t, uintptr_t>;  // the addresses from the first up to the second

  // Throws Irregular unless every entry is regular.
  TensorTable(const py::sequence& lists, bool row_major, const py::object& attached);

  // The table of those entries, among all or among `only`, that are regular and share no memory with each other.
  static TensorTable scan(const py::sequence& lists, bool row_major, const py::object& attached,
                          const std::optional<Positions>& only);

  // What `scan` has left out: entries that need Python's attention, and regular ones on another device.
  Positions odd, elsewhere;

  // Moves the entries that overlap each other, or any of these ranges, to `odd`.
  void leave_out_overlaps(const std::vector<Range>& others);

  // Throws unless the table is on the CPU, and has at least `full` columns that hold no None.
  void require_cpu(size_t full) const;

  bool has_none() const { return has_none_; }
  std::optional<int64_t> first_position() const;
  Positions positions() const;
  float* count(size_t entry) const { return attached(entry, 0); }
  float* scales(size_t entry, size_t slot) const { return attached(entry, 1 + slot); }

  // The `Layout` of protocol.py.
  std::pair<py::bytes, py::bytes> layout(size_t typed) const;

  // The positions whose kind, apart from column 0, is not the int64 that `known` has for them, or that hold anything
  // but float32 beyond the typed columns.
  Positions unfamiliar(size_t typed, const py::bytes& known) const;

  // The distinct combinations of dtype codes that the entries have.
  std::vector<std::vector<int>> kinds() const;

  // Tells autograd that the tensors of these columns are about to change.
  void bump_versions(const std::vector<bool>& written) const;

 private:
  TensorTable(const py::sequence& lists, const py::object& attached);

  size_t length() const { return PyTuple_GET_SIZE(lists_[0].ptr()); }
  py::handle tensor(int64_t position, size_t column) const { return PyTuple_GET_ITEM(lists_[column].ptr(), position); }

  size_t attached_count() const { return lists_.size() - columns; }
  float* attached(size_t entry, size_t k) const {
    return k < attached_count() ? attached_[entry * attached_count() + k] : nullptr;
  }
  int64_t kind(size_t entry, size_t typed) const;

  // Appends the entry at this position. Returns false if it is on another device, and throws if it is irregular.
  bool add(int64_t position, bool row_major);
  void attach(int64_t position, const TensorView& first);

  std::vector<py::tuple> lists_;  // the columns and then the attached lists, kept alive while the GIL is released
  std::vector<float*> attached_;  // entry by entry
  dlpack::Device device_{dlpack::kCpu, 0};
  bool has_none_ = false;
};

}  // namespace agron
