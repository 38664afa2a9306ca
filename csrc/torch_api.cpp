#include "torch_api.h"

#include <dlfcn.h>

#include <tuple>

namespace agron::torch_api {
namespace {

namespace py = pybind11;

const dlpack::ExchangeApi* exchange;

// Strong references that are never released: they must outlive the interpreter's shutdown.
struct {
  PyObject *tensor_type, *parameter_type, *is_neg, *storage_offset, *untyped_storage, *nbytes, *increment_version,
      *grad;
} python;

// An at::Tensor is one pointer, and the Python object holds it right after its header.
using Handle = char* const*;
Handle handle_of(PyObject* tensor) { return reinterpret_cast<Handle>(tensor + 1); }

struct {
  void (*to_dlpack)(Handle, dlpack::Tensor*);
  void (*to_dlpack_flagged)(Handle, dlpack::Tensor*, bool read_only);  // takes its place in newer releases
  void (*bump_version)(Handle);
  bool (*is_neg)(Handle), (*is_inference)(Handle);
  int32_t (*storage_offset)(Handle, int64_t*), (*storage_size)(Handle, int64_t*);  // the stable C ABI: 0 is success
  Handle (*grad)(const void* impl);
  const void* undefined;  // what the handle of a missing gradient points to
  PyObject* (*wrap)(Handle);
  bool works, in_use;
} libtorch;

bool describe_directly(PyObject* tensor, Description& out) {
  const Handle handle = handle_of(tensor);
  try {
    libtorch.to_dlpack ? libtorch.to_dlpack(handle, &out) : libtorch.to_dlpack_flagged(handle, &out, false);
  } catch (const std::exception&) {
    return false;
  }
  out.negated = libtorch.is_neg(handle), out.storage_offset = out.storage_bytes = 0;
  if (!out.data) return true;
  return !libtorch.storage_offset(handle, &out.storage_offset) && !libtorch.storage_size(handle, &out.storage_bytes);
}

bool describe_through_python(PyObject* tensor, Description& out) {
  const auto call = [](PyObject* method, py::handle self) {
    PyObject *argument = self.ptr(), *result = PyObject_Vectorcall(method, &argument, 1, nullptr);
    return result ? py::reinterpret_steal<py::object>(result) : throw py::error_already_set();
  };
  try {
    if (exchange->describe(tensor, &out) != 0) throw py::error_already_set();
    out.negated = call(python.is_neg, tensor).cast<bool>(), out.storage_offset = out.storage_bytes = 0;
    if (!out.data) return true;
    out.storage_offset = call(python.storage_offset, tensor).cast<int64_t>();
    out.storage_bytes = call(python.nbytes, call(python.untyped_storage, tensor)).cast<int64_t>();
    return true;
  } catch (py::error_already_set& error) {
    return error.matches(PyExc_Exception) ? false : throw;
  }
}

// Null if there is no gradient.
py::object grad_directly(PyObject* tensor) {
  const Handle grad = libtorch.grad(*handle_of(tensor));
  if (*grad == libtorch.undefined) return {};
  PyObject* wrapped = libtorch.wrap(grad);
  return wrapped ? py::reinterpret_steal<py::object>(wrapped) : throw py::error_already_set();
}

const dlpack::ExchangeApi* find_exchange(py::handle tensor_type) {
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  const dlpack::ExchangeApi* api = nullptr;
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) {
    api = static_cast<const dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  }
  while (api && api->major != dlpack::kMajorVersion) api = api->older;
  if (!api || !api->describe) throw py::import_error("this torch has no DLPack 1.x exchange table; 2.11 and later do");
  return api;
}

// Searches the library that the exchange table lies in, and those that it loaded.
bool find_libtorch() {
  Dl_info info;
  if (!dladdr(reinterpret_cast<void*>(exchange->describe), &info)) return false;
  void* library = dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  const auto find = [=](auto& function, const char* name) {
    return (function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(library, name))) != nullptr;
  };
  return library &&
         (find(libtorch.to_dlpack, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor") ||
          find(libtorch.to_dlpack_flagged, "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb")) &&
         find(libtorch.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE") &&
         find(libtorch.is_neg, "_ZN2at6native6is_negERKNS_6TensorE") &&
         find(libtorch.is_inference, "_ZN2at6native12is_inferenceERKNS_6TensorE") &&
         find(libtorch.grad, "_ZNK3c1010TensorImpl4gradEv") &&
         find(libtorch.undefined, "_ZN3c1019UndefinedTensorImpl10_singletonE") &&
         find(libtorch.wrap, "_Z16THPVariable_WrapRKN2at10TensorBaseE") &&
         find(libtorch.storage_offset, "aoti_torch_get_storage_offset") &&
         find(libtorch.storage_size, "aoti_torch_get_storage_size");
}

// The self-test. It calls every function that was found in libtorch, and holds the answers against the Python bindings.
bool libtorch_agrees(const py::module_& torch) {
  const auto fields = [](const Description& d) {
    return std::tie(d.data, d.byte_offset, d.device.type, d.ndim, d.code, d.bits, d.shape, d.strides, d.negated,
                    d.storage_offset, d.storage_bytes);
  };
  // The import may itself be running in inference mode, so the mode is set both ways.
  const auto made_in_mode = [&](bool inference) {
    const py::object mode = torch.attr("inference_mode")(inference);
    mode.attr("__enter__")();
    const py::object tensor = torch.attr("empty")(7, py::arg("device") = "cpu");
    mode.attr("__exit__")(py::none(), py::none(), py::none());
    return tensor;
  };
  try {
    const py::object whole = made_in_mode(false), view = whole.attr("narrow")(0, 3, 2);
    for (const py::object& t : {view, torch.attr("_neg_view")(view), made_in_mode(true)}) {
      Description a, b;
      if (!is_plain(t.ptr()) || t.attr("_cdata").cast<uintptr_t>() != uintptr_t(*handle_of(t.ptr()))) return false;
      if (!describe_directly(t.ptr(), a) || !describe_through_python(t.ptr(), b)) return false;
      if (fields(a) != fields(b)) return false;
      if (libtorch.is_inference(handle_of(t.ptr())) != t.attr("is_inference")().cast<bool>()) return false;
    }
    if (grad_directly(whole.ptr())) return false;
    whole.attr("grad") = made_in_mode(false);
    if (!grad_directly(whole.ptr()).is(whole.attr("grad"))) return false;
    const int version = whole.attr("_version").cast<int>();
    libtorch.bump_version(handle_of(whole.ptr()));
    return whole.attr("_version").cast<int>() == version + 1;
  } catch (py::error_already_set& error) {
    return error.matches(PyExc_Exception) ? false : throw;
  } catch (const std::exception&) {
    return false;
  }
}

}  // namespace

void connect() {
  const py::module_ torch = py::module_::import("torch");
  const py::object tensor = torch.attr("Tensor");
  exchange = find_exchange(tensor);
  const auto keep = [](py::object object) { return object.release().ptr(); };
  python = {keep(tensor),
            keep(torch.attr("nn").attr("Parameter")),
            keep(tensor.attr("is_neg")),
            keep(tensor.attr("storage_offset")),
            keep(tensor.attr("untyped_storage")),
            keep(torch.attr("UntypedStorage").attr("nbytes")),
            keep(torch.attr("autograd").attr("graph").attr("increment_version")),
            keep(py::str("grad"))};
  libtorch.in_use = libtorch.works = find_libtorch() && libtorch_agrees(torch);
}

bool is_plain(PyObject* object) {
  const auto* type = reinterpret_cast<PyObject*>(Py_TYPE(object));
  return type == python.tensor_type || type == python.parameter_type;
}

bool describe(PyObject* tensor, Description& out) {
  return libtorch.in_use ? describe_directly(tensor, out) : describe_through_python(tensor, out);
}

void bump_versions(const std::vector<PyObject*>& tensors) {
  if (!libtorch.in_use) {
    py::list list;
    for (PyObject* tensor : tensors) list.append(py::handle(tensor));
    py::handle(python.increment_version)(list);
    return;
  }
  for (PyObject* tensor : tensors) {
    if (!libtorch.is_inference(handle_of(tensor))) libtorch.bump_version(handle_of(tensor));
  }
}

py::tuple gradients(const py::sequence& parameters) {
  const py::tuple held(parameters);
  PyObject** items = PySequence_Fast_ITEMS(held.ptr());
  py::tuple grads(held.size());
  for (size_t i = 0; i < grads.size(); ++i) {
    // Where there is no gradient Python is asked after all, since it warns of a tensor that can never have one.
    py::object grad = libtorch.in_use && is_plain(items[i]) ? grad_directly(items[i]) : py::object();
    if (!grad) grad = py::handle(items[i]).attr(py::handle(python.grad));
    PyTuple_SET_ITEM(grads.ptr(), i, grad.release().ptr());
  }
  return grads;
}

bool is_direct() { return libtorch.in_use; }
void set_direct(bool wanted) { libtorch.in_use = wanted && libtorch.works; }

}  // namespace agron::torch_api
