// All that the extension asks of torch, which it finds at run time and does not link.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "dlpack.h"

namespace agron::torch_api {

// Call once, when the module loads.
void connect();

// Whether an object is a Tensor or a Parameter, and no subclass. `describe` and `bump_versions` take only those.
bool is_plain(PyObject* object);

// DLPack's description, and what that leaves out.
struct Description : dlpack::Tensor {
  bool negated;
  int64_t storage_offset;  // in elements
  int64_t storage_bytes;   // 0 without data
};

// False for a tensor that is not strided memory.
bool describe(PyObject* tensor, Description& out);

// Tells autograd that these tensors have changed.
void bump_versions(const std::vector<PyObject*>& tensors);

// The `.grad` of each of these objects.
pybind11::tuple gradients(const pybind11::sequence& parameters);

// The functions above call libtorch directly if it passed a self-test when the module loaded. Otherwise they go through
// torch's Python bindings, which cost several times as much.
bool is_direct();
void set_direct(bool wanted);

}  // namespace agron::torch_api
