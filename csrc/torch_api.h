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

// What a loop will read besides the tensor itself, as the offset of the pointer to it in libtorch's TensorImpl. If a
// release moves one, a prefetch goes to a useless address and nothing else happens.
enum class Next { kStorage = 16, kAutograd = 24, kVersion = 40 };

// For a loop that is at objects[i], starts loading what it will need `distance` objects later. After a training step
// none of that is in the cache, and waiting for it would take most of the loop's time.
void prefetch_ahead(PyObject* const* objects, size_t i, size_t count, Next next, size_t distance = 6);

// The functions above call libtorch directly if it passed a self-test when the module loaded. Otherwise they go through
// torch's Python bindings, which cost several times as much.
bool is_direct();
void set_direct(bool wanted);

}  // namespace agron::torch_api
