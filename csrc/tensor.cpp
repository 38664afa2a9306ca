#include "tensor.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "torch_api.h"

namespace agron {
namespace {

Dtype dtype_of(const dlpack::Tensor& t) {
  if (t.lanes != 1) return Dtype::None;
  switch (t.code << 8 | t.bits) {
    case dlpack::kFloat << 8 | 32:
      return Dtype::Float32;
    case dlpack::kBFloat << 8 | 16:
      return Dtype::BFloat16;
    case dlpack::kFloat << 8 | 16:
      return Dtype::Float16;
    case dlpack::kFloat << 8 | 64:
      return Dtype::Float64;
    case dlpack::kInt << 8 | 8:
      return Dtype::Int8;
    case dlpack::kInt << 8 | 16:
      return Dtype::Int16;
    case dlpack::kInt << 8 | 64:
      return Dtype::Int64;
    case dlpack::kUInt << 8 | 8:
      return Dtype::UInt8;
    case dlpack::kBool << 8 | 8:
      return Dtype::Bool;
    default:
      return Dtype::None;
  }
}

}  // namespace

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
  require(torch_api::is_plain(tensor.ptr()), "expected a plain tensor");
  torch_api::Description t;
  require(torch_api::describe(tensor.ptr(), t) && (t.strides || t.ndim == 0), "a tensor is not strided memory");

  ndim = t.ndim, shape = t.shape, strides = t.strides;
  data = t.data ? static_cast<char*>(t.data) + t.byte_offset : nullptr;
  dtype = dtype_of(t), device = t.device, size = numel();
  const int32_t where = device.type;
  require(where == dlpack::kCpu || where == dlpack::kCuda || where == dlpack::kRocm || where == dlpack::kOneApi,
          "a tensor is on a device that has no kernels");
  require(dtype != Dtype::None, "a tensor has a dtype that has no kernels");
  if (size == 0) return;

  require(!t.negated, "a tensor is a lazily negated view");
  const bool has_memory =
      reinterpret_cast<int64_t>(data) != t.storage_offset * size_of(dtype);  // else the base is null
  require(has_memory, "a tensor has no storage");
  int64_t last = t.storage_offset;
  for (int d = 0; d < ndim; ++d) last += (shape[d] - 1) * strides[d];
  require((last + 1) * size_of(dtype) <= t.storage_bytes, "a tensor's storage was freed or is too small for its shape");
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
