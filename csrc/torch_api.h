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

// Starts loading what `describe` will read. After a training step none of it is in the cache.
void prefetch(PyObject* object);

// The calls go straight to libtorch where that passed a test on loading. Else they take torch's Python bindings,
// which cost several times as much.
bool is_direct();
void set_direct(bool wanted);

}  // namespace agron::torch_api
