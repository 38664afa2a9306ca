#include "row_ops.h"

#include <cmath>
#include <vector>

#include "cpu/kernels.h"
#include "parallel.h"

namespace agron {
namespace {

enum Stat { kMax, kLogSum, kLogSumExp, kNll, kNllSum };

// A [outer, inner, width] tensor whose classes are consecutive.
struct Matrix {
  Span base;
  int64_t rows, inner, width, outer_stride, inner_stride;

  explicit Matrix(const TensorView& t) : base(t) {
    require(t.is_cpu() && is_floating(t.dtype) && t.ndim == 3 && t.size > 0, "expected 3-d floating-point CPU rows");
    require(t.shape[2] == 1 || t.strides[2] == 1, "the classes must have stride 1");
    rows = t.shape[0] * t.shape[1], inner = t.shape[1], width = t.shape[2];
    outer_stride = t.strides[0], inner_stride = t.strides[1];
  }

  Span at(int64_t row, int64_t column) const {
    const int64_t offset = row < inner ? row * inner_stride : row / inner * outer_stride + row % inner * inner_stride;
    return {base.data + (offset + column) * size_of(base.dtype), base.dtype};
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
const T* optional_vector(py::handle tensor, Dtype dtype, int64_t size) {
  return tensor.is_none() ? nullptr : vector_of<T>(TensorView(tensor), dtype, size);
}

// A value for each row, one for all, or None for 0.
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

// `Rows` of protocol.py. A wide row is cut into segments, so that a few of them still use every thread.
struct Rows : Matrix {
  const uint8_t* keep;
  const int64_t* target;
  const float* class_weight;
  float softcap;
  int64_t segments;

  Rows(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap)
      : Matrix(TensorView(logits)),
        keep(optional_vector<uint8_t>(keep, Dtype::Bool, rows)),
        target(optional_vector<int64_t>(target, Dtype::Int64, rows)),
        class_weight(optional_vector<float>(class_weight, Dtype::Float32, width)),
        softcap(softcap),
        segments((width + kTaskElements - 1) / kTaskElements) {}

  bool kept(int64_t row) const { return !keep || keep[row]; }
  bool target_is_outside(int64_t row) const { return target && (target[row] < 0 || target[row] >= width); }

  cpu::Segment segment(int64_t row, int64_t index) const {
    const int64_t begin = index * kTaskElements, size = std::min(kTaskElements, width - begin);
    const bool hit = target && target[row] >= begin && target[row] < begin + size;
    return {at(row, begin), size, hit ? target[row] - begin : -1, class_weight ? class_weight + begin : nullptr,
            softcap};
  }

  // Calls body(row, segment index) for each segment, without the GIL.
  template <class Body>
  void for_each_segment(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    const int64_t rows_a_task = std::max<int64_t>(1, kTaskElements / width);
    parallel_for((rows + rows_a_task - 1) / rows_a_task * segments, threads, [&](int64_t task) {
      const FlushDenormals flushed;
      const int64_t first = task / segments * rows_a_task, index = task % segments;
      for (int64_t row = first; row < std::min(rows, first + rows_a_task); ++row) body(row, index);
    });
  }
};

cpu::SoftmaxSums merged(const cpu::SoftmaxSums* parts, int64_t count) {
  cpu::SoftmaxSums whole{parts[0].max, NAN, 0, 0, 0};
  for (int64_t i = 1; i < count; ++i) whole.max = std::max(whole.max, parts[i].max);
  for (int64_t i = 0; i < count; ++i) {
    const double below = static_cast<double>(whole.max) - parts[i].max;
    whole.exp_sum += std::isinf(parts[i].exp_sum) ? parts[i].exp_sum : parts[i].exp_sum * std::exp(-below);
    whole.gap_sum += parts[i].gap_sum + parts[i].mass * below;
    whole.mass += parts[i].mass;
    if (!std::isnan(parts[i].picked)) whole.picked = parts[i].picked;
  }
  return whole;
}

}  // namespace

void row_stats(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
               py::handle stats, int threads) {
  const Rows x(logits, keep, target, class_weight, softcap);
  const TensorView view(stats);
  const int64_t count = view.size / x.rows;
  require(count > kLogSumExp && count <= kNllSum + 1, "expected 3 to 5 statistics a row");
  float* out = vector_of<float>(view, Dtype::Float32, count * x.rows);

  const auto finish = [&](int64_t row, const cpu::SoftmaxSums& sums) {
    double values[kNllSum + 1] = {};
    if (x.kept(row)) {
      const double top = sums.max, log_sum = std::log(sums.exp_sum);
      values[kMax] = top, values[kLogSum] = log_sum, values[kLogSumExp] = top + log_sum;
      values[kNll] = (top - sums.picked) + log_sum, values[kNllSum] = sums.gap_sum + sums.mass * log_sum;
    }
    for (int64_t k = 0; k < count; ++k) out[k * x.rows + row] = static_cast<float>(values[k]);
  };

  const auto kernel = cpu::kernels().softmax_sums;
  std::vector<cpu::SoftmaxSums> parts(x.segments > 1 ? x.rows * x.segments : 0);
  x.for_each_segment(threads, [&](int64_t row, int64_t index) {
    const cpu::SoftmaxSums sums = x.kept(row) ? kernel(x.segment(row, index), count > kNllSum) : cpu::SoftmaxSums{};
    x.segments > 1 ? void(parts[row * x.segments + index] = sums) : finish(row, sums);
  });
  for (int64_t row = 0; x.segments > 1 && row < x.rows; ++row)
    finish(row, merged(&parts[row * x.segments], x.segments));
}

void row_grad(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
              py::handle stats, py::handle a, py::handle b, py::handle c, py::handle out, int threads) {
  const Rows x(logits, keep, target, class_weight, softcap);
  const Matrix grad{TensorView(out)};
  require(grad.rows == x.rows && grad.width == x.width && grad.base.dtype == x.base.dtype, "out does not fit the rows");
  require(grad.rows_are_apart(), "the rows of out overlap");
  const TensorView view(stats);
  const float* known = vector_of<float>(view, Dtype::Float32, std::max<int64_t>(2, view.size / x.rows) * x.rows);
  const Coefficient softmax(a, x.rows), onehot(b, x.rows), uniform(c, x.rows);

  const auto kernel = cpu::kernels().softmax_grad;
  x.for_each_segment(threads, [&](int64_t row, int64_t index) {
    const cpu::Segment segment = x.segment(row, index);
    const Span to = grad.at(row, index * kTaskElements);
    if (!x.kept(row)) return void(std::fill_n(to.data, segment.size * size_of(to.dtype), 0));
    const float scale = x.target_is_outside(row) ? NAN : softmax[row];
    kernel(segment, {known[kMax * x.rows + row], known[kLogSum * x.rows + row], scale, onehot[row], uniform[row]},
           to.data);
  });
}

}  // namespace agron
