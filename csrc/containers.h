// Fast reads of Python dictionaries and lists. A step looks at thousands of their items, and on a GPU the kernels would
// have to wait for Python to do that. Python has a slower version of each, for an install without the extension.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <vector>

namespace agron {

namespace py = pybind11;

// Remembers the items of dictionaries and lists by identity. See _core/snapshot.py.
class Snapshot {
 public:
  explicit Snapshot(const py::list& containers);  // throws TypeError for any other kind of container
  bool holds() const;

 private:
  std::vector<py::object> containers_;
  std::vector<size_t> ends_;  // where the items of each container end
  std::vector<py::object> items_;
};

// Whether the lists that these plain dictionaries have under `key` hold the very same objects as `members`, in order.
// `group_of` has the number of each member's dictionary as an int64.
bool same_members(const py::list& groups, const py::str& key, const py::tuple& members, const py::bytes& group_of);

// For each tuple of keys, the value of the first that `state[owner]` has, or None, over all owners. They are found by
// identity. Throws TypeError if a state is not a dict.
std::vector<py::tuple> gather_state(const py::dict& state, const py::tuple& owners, const py::tuple& keys);

// Where a parameter group keeps one number, and the closed range in which it must lie.
struct NumberField {
  py::object key;     // None for a constant
  int index, length;  // for an item of a tuple or list of this length; an index of -1 for the value itself
  double low, high;
  double if_missing;  // NaN if the key must be there
  py::tuple choices;  // if there are any, the value must be one of these objects, and its index is the number
};

// Reads the hyperparameters of an optimizer's groups. See optim/_hyperparameters.py.
class GroupReader {
 public:
  // A group is unusual if it has a key of `switches` with any value but the one given there.
  GroupReader(std::vector<NumberField> fields, const py::dict& switches);

  // The float64 matrix [groups, fields], and the groups that are unusual or hold anything but plain numbers in range.
  // Python reads those itself, and their part of the matrix means nothing.
  std::pair<py::bytes, std::vector<size_t>> read(const py::list& groups) const;

 private:
  bool read_group(PyObject* group, double* values) const;

  std::vector<NumberField> fields_;
  std::vector<std::pair<py::object, py::object>> switches_;
};

// A quick hash of some bytes. Python's own takes as long as building a pointer table.
int64_t digest(const py::bytes& data);

}  // namespace agron
