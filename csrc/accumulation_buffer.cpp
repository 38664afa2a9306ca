#include "accumulation_buffer.h"

#include <string>

#include "cuda/launch.h"
#include "list_ops.h"

namespace agron {

constexpr int64_t kSlotAlignment = 16;  // elements: a cache line, so that no two threads write the same one

AccumulationBuffer::AccumulationBuffer(std::vector<Dims> shapes, std::vector<Dims> strides)
    : shapes_(std::move(shapes)), strides_(std::move(strides)), filled_(shapes_.size()) {
  require(shapes_.size() == strides_.size(), "expected strides for each shape");
  for (size_t slot = 0; slot < shapes_.size(); ++slot) {
    require(shapes_[slot].size() == strides_[slot].size(), "expected a stride for each dimension");
    for (int64_t extent : shapes_[slot]) require(extent >= 0, "a size is negative");
    require(geometry(slot).is_dense(), "a slot must be dense");
    offsets_.push_back(size_);
    size_ += (geometry(slot).numel() + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment;
  }
}

Geometry AccumulationBuffer::geometry(size_t slot) const {
  return {static_cast<int>(shapes_[slot].size()), shapes_[slot].data(), strides_[slot].data()};
}

void AccumulationBuffer::mark(const Slots& slots) {
  for (size_t slot : slots) filled_.at(slot) = true;
}

void AccumulationBuffer::reset() { filled_.assign(filled_.size(), false); }

SpanTable AccumulationBuffer::pair_up(const TensorView& flat, const Slots& slots, const py::tuple& grads) const {
  require(flat.dtype == Dtype::Float32 && flat.is_row_major() && flat.size >= size_, "flat does not fit the slots");
  require(slots.size() == grads.size(), "expected a slot for each gradient");
  SpanTable table;
  table.columns = 2;
  for (size_t i = 0; i < slots.size(); ++i) {
    const size_t slot = slots[i];
    require(slot < shapes_.size() && (i == 0 || slot > slots[i - 1]), "the slots must exist and ascend");
    const TensorView grad(grads[i]);
    require(is_floating(grad.dtype) && !(grad.device != flat.device), "a gradient has the wrong dtype or device");
    require(grad.matches(geometry(slot)), "a gradient differs from its slot in shape or strides");
    table.entries.push_back({static_cast<int64_t>(slot), grad.size});
    table.cells.push_back({flat.data + offsets_[slot] * sizeof(float), Dtype::Float32});
    table.cells.push_back(grad);
  }
  return table;
}

void AccumulationBuffer::add(py::handle flat, const Slots& slots, const py::tuple& grads, double weight, int threads) {
  const TensorView sums(flat);
  require(sums.is_cpu(), "expected CPU tensors");
  const SpanTable table = pair_up(sums, slots, grads);
  std::vector<cpu::Blend> modes;
  for (size_t slot : slots) modes.push_back(filled_[slot] ? cpu::Blend::Add : cpu::Blend::Scale);
  blend(table, modes, weight, threads);
  mark(slots);
}

void AccumulationBuffer::add_cuda(py::handle flat, const Slots& slots, const py::tuple& grads, py::handle weight,
                                  uintptr_t launcher, uintptr_t stream) {
  require(launcher, "there is no launcher");
  const TensorView sums(flat);
  const SpanTable table = pair_up(sums, slots, grads);
  cuda::Launch launch{};
  if (PyFloat_Check(weight.ptr())) {
    launch.weight = weight.cast<float>();
  } else {
    const TensorView t(weight);
    require(t.dtype == Dtype::Float32 && t.size == 1 && !(t.device != sums.device), "expected one float32 weight");
    launch.weight_on_device = reinterpret_cast<const float*>(t.data);
  }

  uint32_t blocks = 0;
  const auto send = [&] {
    const char* error = reinterpret_cast<cuda::Launcher>(launcher)(&launch, blocks, sums.device.index, stream);
    if (error) throw std::runtime_error(std::string("the accumulation kernel did not launch: ") + error);
    launch.count = blocks = 0;
  };
  for (size_t entry = 0; entry < table.entries.size(); ++entry) {
    const auto [slot, size] = table.entries[entry];
    if (size == 0) continue;
    const Span &sum = table.cell(entry, 0), &grad = table.cell(entry, 1);
    launch.segments[launch.count++] = {
        reinterpret_cast<float*>(sum.data), grad.data, size, blocks, grad.dtype, !filled_[slot]};
    blocks += (size + cuda::kBlockElements - 1) / cuda::kBlockElements;
    if (launch.count == cuda::kSegments) send();
  }
  if (launch.count) send();
  mark(slots);
}

}  // namespace agron
