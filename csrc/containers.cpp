#include "containers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <string_view>
#include <unordered_map>

namespace agron {
namespace {

// Calls visit(item) for the items of a list, or the keys and values of a dictionary, until that returns false.
template <class Visit>
bool all_items(PyObject* container, Visit visit) {
  if (PyList_Check(container)) {
    PyObject** items = PySequence_Fast_ITEMS(container);
    return std::all_of(items, items + PyList_GET_SIZE(container), visit);
  }
  PyObject *key, *value;
  for (Py_ssize_t at = 0, left = PyDict_GET_SIZE(container); left-- && PyDict_Next(container, &at, &key, &value);) {
    if (!visit(key) || !visit(value)) return false;
  }
  return true;
}

// A borrowed reference, or null if the key is missing.
PyObject* find(PyObject* dict, py::handle key) {
  PyObject* value = PyDict_GetItemWithError(dict, key.ptr());
  return value || !PyErr_Occurred() ? value : throw py::error_already_set();
}

// The value of each owner, or null. No owner may occur twice. Hashing a tensor runs Python code, so this goes by
// address. Usually the dictionary has the owners' order, and then no index is built.
std::vector<PyObject*> values_by_identity(const py::dict& dict, const py::tuple& owners) {
  PyObject** wanted = PySequence_Fast_ITEMS(owners.ptr());
  std::vector<PyObject*> values(owners.size());
  PyObject *key, *value;
  Py_ssize_t at = 0;
  bool more = PyDict_Next(dict.ptr(), &at, &key, &value);
  for (size_t i = 0; more && i < values.size(); ++i) {
    if (wanted[i] != key) continue;
    values[i] = value;
    more = PyDict_Next(dict.ptr(), &at, &key, &value);
  }
  std::unordered_map<PyObject*, PyObject*> rest;
  for (; more; more = PyDict_Next(dict.ptr(), &at, &key, &value)) rest[key] = value;
  for (size_t i = 0; !rest.empty() && i < values.size(); ++i) {
    if (const auto found = rest.find(wanted[i]); found != rest.end()) values[i] = found->second;
  }
  return values;
}

}  // namespace

Snapshot::Snapshot(const py::list& containers) {
  for (py::handle container : containers) {
    if (!PyDict_Check(container.ptr()) && !PyList_Check(container.ptr())) throw py::type_error("not a dict or a list");
    containers_.push_back(py::reinterpret_borrow<py::object>(container));
    all_items(container.ptr(), [&](PyObject* item) {
      items_.push_back(py::reinterpret_borrow<py::object>(item));
      return true;
    });
    ends_.push_back(items_.size());
  }
}

bool Snapshot::holds() const {
  for (size_t i = 0, next = 0; i < containers_.size(); ++i) {
    const auto is_next = [&](PyObject* item) { return next < ends_[i] && items_[next++].ptr() == item; };
    if (!all_items(containers_[i].ptr(), is_next) || next != ends_[i]) return false;
  }
  return true;
}

bool same_members(const py::list& groups, const py::str& key, const py::tuple& members, const py::bytes& group_of) {
  const std::string_view numbers(group_of);
  const size_t count = members.size();
  if (numbers.size() != count * sizeof(int64_t)) throw py::value_error("expected a group for each member");
  size_t next = 0;
  for (int64_t k = 0; k < PyList_GET_SIZE(groups.ptr()); ++k) {
    const auto is_next = [&](PyObject* item) {
      return next < count && !std::memcmp(&numbers[next * sizeof(k)], &k, sizeof(k)) &&
             PyTuple_GET_ITEM(members.ptr(), next++) == item;
    };
    PyObject* group = PyList_GET_ITEM(groups.ptr(), k);
    PyObject* list = PyDict_CheckExact(group) ? find(group, key) : nullptr;
    if (!list || !PyList_CheckExact(list) || !all_items(list, is_next)) return false;
  }
  return next == count;
}

std::vector<py::tuple> gather_state(const py::dict& state, const py::tuple& owners, const py::tuple& keys) {
  std::vector<py::tuple> columns;
  for (py::handle own : keys) {
    if (!PyTuple_Check(own.ptr())) throw py::value_error("expected a tuple of keys for each column");
    columns.emplace_back(owners.size());  // may run the garbage collector
  }
  const std::vector<PyObject*> states = values_by_identity(state, owners);
  for (size_t i = 0; i < states.size(); ++i) {
    if (states[i] && !PyDict_CheckExact(states[i])) throw py::type_error("a state is not a plain dict");
    for (size_t k = 0; k < columns.size(); ++k) {
      PyObject *own = PyTuple_GET_ITEM(keys.ptr(), k), *value = nullptr;
      for (Py_ssize_t n = 0; states[i] && !value && n < PyTuple_GET_SIZE(own); ++n) {
        value = find(states[i], PyTuple_GET_ITEM(own, n));
      }
      PyTuple_SET_ITEM(columns[k].ptr(), i, Py_NewRef(value ? value : Py_None));
    }
  }
  return columns;
}

GroupReader::GroupReader(std::vector<NumberField> fields, const py::dict& switches) : fields_(std::move(fields)) {
  for (const NumberField& field : fields_) {
    if (field.index >= field.length) throw py::value_error("an index is outside its tuple");
  }
  for (const auto& [key, value] : switches) {
    switches_.emplace_back(py::reinterpret_borrow<py::object>(key), py::reinterpret_borrow<py::object>(value));
  }
}

bool GroupReader::read_group(PyObject* group, double* values) const {
  if (!PyDict_CheckExact(group)) return false;  // A subclass may compute its values.
  for (const auto& [key, usual] : switches_) {
    if (PyObject* value = find(group, key); value && value != usual.ptr()) return false;
  }
  for (const NumberField& field : fields_) {
    PyObject* value = field.key.is_none() ? nullptr : find(group, field.key);
    double number = value ? NAN : field.if_missing;
    if (value && field.index >= 0) {
      const bool fits = (PyTuple_Check(value) || PyList_Check(value)) && Py_SIZE(value) == field.length;
      value = fits ? PySequence_Fast_ITEMS(value)[field.index] : nullptr;
    }
    if (!field.choices.empty()) {
      for (size_t i = 0; value && i < field.choices.size(); ++i) {
        if (value == PyTuple_GET_ITEM(field.choices.ptr(), i)) number = i;
      }
    } else if (value && PyFloat_Check(value)) {
      number = PyFloat_AS_DOUBLE(value);
    } else if (int overflow; value && PyLong_CheckExact(value)) {
      const long whole = PyLong_AsLongAndOverflow(value, &overflow);
      number = overflow ? NAN : static_cast<double>(whole);
    }
    if (!(number >= field.low && number <= field.high)) return false;
    *values++ = number;
  }
  return true;
}

std::pair<py::bytes, std::vector<size_t>> GroupReader::read(const py::list& groups) const {
  const py::tuple held(groups);
  std::vector<double> values(held.size() * fields_.size());
  std::vector<size_t> unread;
  for (size_t i = 0; i < held.size(); ++i) {
    if (!read_group(PyTuple_GET_ITEM(held.ptr(), i), values.data() + i * fields_.size())) unread.push_back(i);
  }
  return {py::bytes(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(double)), unread};
}

int64_t digest(const py::bytes& data) {
  constexpr uint64_t kOdd = 0x9E3779B97F4A7C15;
  const std::string_view bytes(data);
  uint64_t lanes[4] = {bytes.size()};  // four chains, so that no multiplication waits for the one before
  const auto absorb = [&](const char* block) {
    uint64_t words[4];
    std::memcpy(words, block, sizeof(words));
    for (int k = 0; k < 4; ++k) lanes[k] = (lanes[k] ^ lanes[k] >> 32 ^ words[k]) * kOdd;
  };
  size_t at = 0;
  for (; at + sizeof(lanes) <= bytes.size(); at += sizeof(lanes)) absorb(bytes.data() + at);
  char tail[sizeof(lanes)] = {};
  bytes.copy(tail, sizeof(tail), at);
  absorb(tail);
  return ((lanes[0] * kOdd + lanes[1]) * kOdd + lanes[2]) * kOdd + lanes[3];
}

}  // namespace agron
