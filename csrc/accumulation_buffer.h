// Sums of gradients in one flat float32 tensor.
#pragma once

#include <vector>

#include "tensor_table.h"

namespace agron {

// Lays out a slot for each parameter and remembers which hold a sum, so that a window's first gradient can
// overwrite its slot and no pass is spent on zeroing. Torch owns the memory, which each call gets as `flat`.
class AccumulationBuffer {
 public:
  using Dims = std::vector<int64_t>;
  using Slots = std::vector<size_t>;

  AccumulationBuffer(std::vector<Dims> shapes, std::vector<Dims> strides);

  int64_t size() const { return size_; }
  const Dims& offsets() const { return offsets_; }
  const std::vector<bool>& filled() const { return filled_; }
  void mark(const Slots& slots);
  void reset();

  // slot += weight * gradient, for each pair. Throws Irregular unless each gradient is laid out as its slot.
  void add(py::handle flat, const Slots& slots, const py::tuple& grads, double weight, int threads);

  // The same through `launcher`, the address of a cuda::Launcher. The weight may be a 0-d float32 on the device.
  void add_cuda(py::handle flat, const Slots& slots, const py::tuple& grads, py::handle weight, uintptr_t launcher,
                uintptr_t stream);

 private:
  Geometry geometry(size_t slot) const;
  SpanTable pair_up(const TensorView& flat, const Slots& slots, const py::tuple& grads) const;

  std::vector<Dims> shapes_, strides_;
  Dims offsets_;
  std::vector<bool> filled_;
  int64_t size_ = 0;
};

}  // namespace agron
