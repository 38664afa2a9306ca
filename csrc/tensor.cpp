#include "tensor.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace agron {
namespace {

// Strong references that are never released: they must outlive the interpreter's shutdown.
struct {
  const dlpack::ExchangeApi* api;
  PyObject *tensor_type, *parameter_type, *is_neg, *storage_offset, *untyped_storage, *nbytes;
} torch;

py::object call(PyObject* method, PyObject* self) {
  PyObject* result = PyObject_Vectorcall(method, &self, 1, nullptr);
  if (!result) PyErr_Clear();
  require(result, "a tensor has no storage");
  return py::reinterpret_steal<py::object>(result);
}

int64_t call_for_integer(PyObject* method, PyObject* self) { return PyLong_AsLongLong(call(method, self).ptr()); }

Dtype dtype_of(const dlpack::Tensor& t) {
  if (t.lanes != 1) return Dtype::None;
  if (t.code == dlpack::kFloat) return t.bits == 32 ? Dtype::Float32 : t.bits == 16 ? Dtype::Float16 : Dtype::None;
  if (t.code == dlpack::kBFloat) return Dtype::BFloat16;
  if (t.code == dlpack::kInt && t.bits == 64) return Dtype::Int64;
  return t.code == dlpack::kBool ? Dtype::Bool : Dtype::None;
}

}  // namespace

void connect_to_torch() {
  const py::module_ module = py::module_::import("torch");
  const py::object tensor = module.attr("Tensor");
  const py::object capsule = py::getattr(tensor, "__dlpack_c_exchange_api__", py::none());
  const dlpack::ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (api && api->major != dlpack::kMajorVersion) api = api->older;
  if (!api || !api->describe) throw py::import_error("this torch has no DLPack 1.x exchange table; 2.11 and later do");

  const auto keep = [](py::object object) { return object.release().ptr(); };
  torch = {api,
           keep(tensor),
           keep(module.attr("nn").attr("Parameter")),
           keep(tensor.attr("is_neg")),
           keep(tensor.attr("storage_offset")),
           keep(tensor.attr("untyped_storage")),
           keep(module.attr("UntypedStorage").attr("nbytes"))};
}

int64_t Geometry::numel() const {
  int64_t n = 1;
  for (int d = 0; d < ndim; ++d) n *= shape[d];
  return n;
}

bool Geometry::is_row_major() const {
  int64_t expected = 1;
  for (int d = ndim - 1; d >= 0; --d) {
    if (shape[d] != 1 && strides[d] != expected) return numel() == 0;
    expected *= shape[d];
  }
  return true;
}

bool Geometry::is_dense() const {
  if (is_row_major()) return true;
  for (int64_t reach = 1, n = numel(); reach < n;) {
    int d = 0;
    while (d < ndim && (shape[d] == 1 || strides[d] != reach)) ++d;
    if (d == ndim) return false;
    reach *= shape[d];
  }
  return true;
}

bool Geometry::matches(const Geometry& other) const {
  if (ndim != other.ndim) return false;
  for (int d = 0; d < ndim; ++d) {
    if (shape[d] != other.shape[d]) return false;
    if (shape[d] > 1 && strides[d] != other.strides[d] && numel() > 0) return false;
  }
  return true;
}

// DLPack alone is not safe: it drops the negation bit, and describes fake, freed and shrunken tensors without
// complaint.
TensorView::TensorView(py::handle tensor) {
  PyObject* object = tensor.ptr();
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  require(type == torch.tensor_type || type == torch.parameter_type, "expected a plain tensor");
  dlpack::Tensor t;
  const bool described = torch.api->describe(object, &t) == 0;
  if (!described) PyErr_Clear();
  require(described && (t.strides || t.ndim == 0), "a tensor is not strided memory");

  ndim = t.ndim, shape = t.shape, strides = t.strides;
  data = t.data ? static_cast<char*>(t.data) + t.byte_offset : nullptr;
  dtype = dtype_of(t), device = t.device, size = numel();
  const int32_t where = device.type;
  require(where == dlpack::kCpu || where == dlpack::kCuda || where == dlpack::kRocm || where == dlpack::kOneApi,
          "a tensor is on a device that has no kernels");
  require(dtype != Dtype::None, "a tensor has a dtype that has no kernels");
  if (size == 0) return;

  require(call(torch.is_neg, object).is(py::handle(Py_False)), "a tensor is a lazily negated view");
  int64_t last = call_for_integer(torch.storage_offset, object);
  for (int d = 0; d < ndim; ++d) last += (shape[d] - 1) * strides[d];
  const int64_t held = call_for_integer(torch.nbytes, call(torch.untyped_storage, object).ptr());
  require(data && (last + 1) * size_of(dtype) <= held, "a tensor's storage was freed or is too small for its shape");
}

void prefer_huge_pages([[maybe_unused]] py::handle tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kPage = 2 << 20;
  const TensorView t(tensor);
  require(t.is_cpu() && t.is_dense(), "expected a dense CPU tensor");
  const auto address = reinterpret_cast<uintptr_t>(t.data);
  const uintptr_t begin = (address + kPage - 1) / kPage * kPage;
  const uintptr_t end = (address + t.size * size_of(t.dtype)) / kPage * kPage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);  // a hint, which may fail
#endif
}

}  // namespace agron
