// The one place where a Python tensor becomes a raw pointer.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>

#include "dlpack.h"
#include "dtype.h"

namespace agron {

namespace py = pybind11;

// An argument that the kernels cannot take as it is. It is thrown before anything is written.
struct Irregular : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw Irregular(message);
}

// The shape and strides of a tensor. The arrays belong to the tensor.
struct Geometry {
  int ndim;
  const int64_t* shape;
  const int64_t* strides;

  int64_t numel() const;
  bool is_row_major() const;
  bool is_dense() const;                      // fills numel consecutive elements, in any order
  bool matches(const Geometry& other) const;  // same shape, and same order in memory
};

// A tensor whose every element is known to lie in live memory. It borrows from the tensor, so use it at once:
// zero_grad, .to() and load_state_dict all move storage.
struct TensorView : Geometry, Span {
  dlpack::Device device;
  int64_t size;  // numel

  explicit TensorView(py::handle tensor);
  bool is_cpu() const { return device.type == dlpack::kCpu; }
};

// Asks the system to back a new tensor with huge pages. It must come before the tensor is first written.
void prefer_huge_pages(py::handle tensor);

}  // namespace agron
