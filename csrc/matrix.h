// Checked views of the losses' matrices and vectors, and the sums of a softmax.
#pragma once

#include <algorithm>
#include <cmath>
#include <optional>

#include "cpu/kernels.h"
#include "tensor.h"

namespace agron {

// A matrix whose rows are consecutive in memory: an [outer, inner, width] tensor, or a contiguous one of any shape.
struct Matrix {
  Span base;
  int64_t rows, inner, width, outer_stride, inner_stride;

  explicit Matrix(const TensorView& t) : base(t) {
    require(t.is_cpu() && is_floating(t.dtype) && t.ndim > 0 && t.size > 0, "expected floating-point CPU rows");
    width = t.shape[t.ndim - 1], rows = t.size / width;
    if (t.is_row_major()) {
      inner = rows, outer_stride = 0, inner_stride = width;
      return;
    }
    require(t.ndim == 3 && (width == 1 || t.strides[2] == 1),
            "expected two strides for the rows, and 1 for the classes");
    inner = t.shape[1], outer_stride = t.strides[0], inner_stride = t.strides[1];
  }

  char* at(int64_t row, int64_t column) const {
    const int64_t offset = row < inner ? row * inner_stride : row / inner * outer_stride + row % inner * inner_stride;
    return base.data + (offset + column) * size_of(base.dtype);
  }

  // Checks that a tensor can take the gradient of this matrix.
  Matrix output(py::handle tensor) const {
    const Matrix out{TensorView(tensor)};
    require(out.rows == rows && out.width == width, "out does not fit the rows");
    require(out.base.dtype == base.dtype || base.dtype == Dtype::Float32, "only float32 logits may change their dtype");
    require(out.rows_are_apart(), "the rows of out overlap");
    return out;
  }

  bool rows_are_apart() const {
    std::pair<int64_t, int64_t> axes[] = {{outer_stride, rows / inner}, {inner_stride, inner}};
    std::sort(axes, axes + 2);
    int64_t reach = width;
    for (const auto& [stride, size] : axes) {
      if (size > 1 && stride < reach) return false;
      reach += stride * (size - 1);
    }
    return true;
  }
};

template <class T>
T* vector_of(const TensorView& t, Dtype dtype, int64_t size) {
  require(t.is_cpu() && t.dtype == dtype && t.size == size && t.is_row_major(), "a vector does not fit the rows");
  return reinterpret_cast<T*>(t.data);
}

template <class T>
T* optional_vector(py::handle tensor, Dtype dtype, int64_t size) {
  return tensor.is_none() ? nullptr : vector_of<T>(TensorView(tensor), dtype, size);
}

// An upstream gradient: a value for each row, one value for all rows, or None for 0.
class Coefficient {
 public:
  Coefficient(py::handle tensor, int64_t rows) {
    if (tensor.is_none()) return;
    const TensorView t(tensor);
    stride_ = t.size != 1;
    values_ = vector_of<float>(t, Dtype::Float32, stride_ ? rows : 1);
  }
  float operator[](int64_t row) const { return values_ ? values_[row * stride_] : 0; }

 private:
  const float* values_ = nullptr;
  int64_t stride_ = 0;
};

template <class T>
std::optional<T> optional_number(py::handle value) {
  return value.is_none() ? std::nullopt : std::optional<T>(value.cast<T>());
}

// The sums of a whole row, from those of its consecutive parts.
inline cpu::SoftmaxSums merged(const cpu::SoftmaxSums* parts, int64_t count) {
  const auto* top = std::max_element(parts, parts + count, [](auto& a, auto& b) { return a.max < b.max; });
  cpu::SoftmaxSums whole{top->max, NAN, -INFINITY, 0, 0, 0, 0, 0};
  float earlier = -INFINITY;
  for (const auto* part = parts; part < parts + count; ++part) {
    const double below = static_cast<double>(whole.max) - part->max;
    const double shrink = std::isinf(part->exp_sum) || below == 0 ? 1 : std::exp(-below);
    whole.exp_sum += part->exp_sum * shrink;
    whole.rest_sum += below == 0 ? part->rest_sum : part->exp_sum * shrink;
    whole.tilt_sum += (part->tilt_sum + part->exp_sum * below) * shrink;
    whole.gap_sum += part->gap_sum + part->mass * below;
    whole.mass += part->mass;
    if (!std::isnan(part->picked)) whole.picked = part->picked, whole.earlier = std::max(earlier, part->earlier);
    earlier = std::max(earlier, part->max);
  }
  return whole;
}

// The log of `exp_sum`, for sums that have their `rest_sum`.
inline double log_of(const cpu::SoftmaxSums& sums) {
  return sums.exp_sum >= 1 && sums.exp_sum < cpu::kConfident ? std::log1p(sums.rest_sum) : std::log(sums.exp_sum);
}

}  // namespace agron
