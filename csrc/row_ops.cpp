#include "row_ops.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cpu/kernels.h"
#include "parallel.h"

namespace agron {
namespace {

constexpr int64_t kBatchElements = 2048;  // a batch of rows is read twice, and must stay in the L1 cache

enum Stat { kMax, kLogSum, kLogSumExp, kNll, kNllSum };

// Rows of consecutive classes: an [outer, inner, width] tensor, or a contiguous one of any shape.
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

  bool is_kept(int64_t row) const { return !keep || keep[row]; }
  bool target_is_outside(int64_t row) const { return target && (target[row] < 0 || target[row] >= width); }

  // Calls kept(segments, their rows, index) for each batch of segments, and dropped(row, index, size) for each segment
  // of the other rows, without the GIL.
  template <class Kept, class Dropped>
  void for_each_segment(int threads, const Kept& kept, const Dropped& dropped) const {
    const py::gil_scoped_release unlocked;
    const int64_t rows_a_task = std::max<int64_t>(1, kTaskElements / width);
    const int64_t rows_a_batch = std::clamp<int64_t>(kBatchElements / width, 1, cpu::Segments::kMost);
    parallel_for((rows + rows_a_task - 1) / rows_a_task * segments, threads, [&](int64_t task) {
      const FlushDenormals flushed;
      const int64_t first = task / segments * rows_a_task, end = std::min(rows, first + rows_a_task);
      const int64_t index = task % segments, begin = index * kTaskElements;
      const int64_t size = std::min(kTaskElements, width - begin);
      cpu::Segments batch{base.dtype, size, class_weight ? class_weight + begin : nullptr, softcap, 0, {}, {}};
      int64_t numbers[cpu::Segments::kMost];
      for (int64_t row = first; row < end; ++row) {
        if (!is_kept(row)) {
          dropped(row, index, size);
        } else {
          const bool hit = target && target[row] >= begin && target[row] < begin + size;
          batch.logits[batch.count] = at(row, begin), batch.target[batch.count] = hit ? target[row] - begin : -1;
          numbers[batch.count++] = row;
        }
        if (batch.count == rows_a_batch || (batch.count && row + 1 == end)) {
          kept(batch, numbers, index);
          batch.count = 0;
        }
      }
    });
  }
};

// The rows of a plain loss: those of the mask or, with targets, those that are not ignored.
struct PlainRows : Rows {
  std::optional<float> z_weight;
  int64_t divisor = 1;  // at least 1, so that the mean of no row is 0
  std::vector<uint8_t> not_ignored;

  PlainRows(py::handle logits, py::handle mask, py::handle targets, const LossOptions& options)
      : Rows(logits, mask, targets, py::none(), 0) {
    const auto& [ignore_index, reduction, smoothing, z, cap] = options;
    require(smoothing == 0 && reduction != "none" && !(keep && target), "not a plain loss");
    z_weight = z, softcap = cap.value_or(0);
    if (target) {
      not_ignored.resize(rows);
      for (int64_t row = 0; row < rows; ++row) not_ignored[row] = target[row] != ignore_index;
      keep = not_ignored.data();
    }
    if (reduction == "mean") divisor = std::max<int64_t>(1, rows - (keep ? std::count(keep, keep + rows, 0) : 0));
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

// The matrix of `Stat` in protocol.py.
struct Stats {
  int64_t rows, count;
  float* values;

  Stats(py::handle tensor, int64_t rows, Stat last_needed) : rows(rows) {
    const TensorView view(tensor);
    count = view.size / rows;
    require(count > last_needed && count <= kNllSum + 1, "the number of statistics a row is wrong");
    values = vector_of<float>(view, Dtype::Float32, count * rows);
  }
  float& operator()(int64_t stat, int64_t row) const { return values[stat * rows + row]; }
};

void write_stats(const Rows& x, const Stats& stats, int threads) {
  const auto finish = [&](int64_t row, const cpu::SoftmaxSums& sums) {
    const double top = sums.max, log_sum = std::log(sums.exp_sum);
    stats(kMax, row) = top, stats(kLogSum, row) = log_sum, stats(kLogSumExp, row) = top + log_sum;
    if (stats.count > kNll) stats(kNll, row) = (top - sums.picked) + log_sum;
    if (stats.count > kNllSum) stats(kNllSum, row) = sums.gap_sum + sums.mass * log_sum;
  };
  const auto kernel = cpu::kernels().softmax_sums;
  std::vector<cpu::SoftmaxSums> parts(x.segments > 1 ? x.rows * x.segments : 0);
  const auto kept = [&](const cpu::Segments& batch, const int64_t* rows, int64_t index) {
    cpu::SoftmaxSums sums[cpu::Segments::kMost];
    kernel(batch, stats.count > kNllSum, sums);
    for (int i = 0; i < batch.count; ++i) {
      if (x.segments == 1) {
        finish(rows[i], sums[i]);
      } else {
        parts[rows[i] * x.segments + index] = sums[i];
      }
    }
  };
  x.for_each_segment(threads, kept, [&](int64_t row, int64_t index, int64_t) {
    for (int64_t stat = 0; index == 0 && stat < stats.count; ++stat) stats(stat, row) = 0;
  });
  for (int64_t row = 0; x.segments > 1 && row < x.rows; ++row) {
    if (x.is_kept(row)) finish(row, merged(&parts[row * x.segments], x.segments));
  }
}

struct Terms {
  float a, b, c;
};

template <class TermsOf>
void write_gradient(const Rows& x, const Stats& stats, const TermsOf& terms_of, py::handle out, int threads) {
  const Matrix grad{TensorView(out)};
  require(grad.rows == x.rows && grad.width == x.width && grad.base.dtype == x.base.dtype, "out does not fit the rows");
  require(grad.rows_are_apart(), "the rows of out overlap");
  const auto kernel = cpu::kernels().softmax_grad;
  const auto kept = [&](const cpu::Segments& batch, const int64_t* rows, int64_t index) {
    cpu::SoftmaxGrad terms[cpu::Segments::kMost];
    for (int i = 0; i < batch.count; ++i) {
      const int64_t row = rows[i];
      const auto [a, b, c] = terms_of(row);
      char* to = grad.at(row, index * kTaskElements);
      terms[i] = {stats(kMax, row), stats(kLogSum, row), x.target_is_outside(row) ? NAN : a, b, c, to};
    }
    kernel(batch, terms);
  };
  x.for_each_segment(threads, kept, [&](int64_t row, int64_t index, int64_t size) {
    std::fill_n(grad.at(row, index * kTaskElements), size * size_of(grad.base.dtype), 0);
  });
}

}  // namespace

void row_stats(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
               py::handle stats, int threads) {
  const Rows x(logits, keep, target, class_weight, softcap);
  write_stats(x, Stats(stats, x.rows, kLogSumExp), threads);
}

void row_grad(py::handle logits, py::handle keep, py::handle target, py::handle class_weight, float softcap,
              py::handle stats, py::handle a, py::handle b, py::handle c, py::handle out, int threads) {
  const Rows x(logits, keep, target, class_weight, softcap);
  const Coefficient softmax(a, x.rows), onehot(b, x.rows), uniform(c, x.rows);
  const auto terms_of = [&](int64_t row) { return Terms{softmax[row], onehot[row], uniform[row]}; };
  write_gradient(x, Stats(stats, x.rows, kLogSum), terms_of, out, threads);
}

float plain_loss(py::handle logits, py::handle mask, py::handle target, const LossOptions& options, py::handle stats,
                 int threads) {
  const PlainRows x(logits, mask, target, options);
  const Stats known(stats, x.rows, x.target ? kNll : kLogSumExp);
  write_stats(x, known, threads);
  double total = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    const float logsumexp = known(kLogSumExp, row);
    total += (x.target ? known(kNll, row) : 0) + (x.z_weight ? *x.z_weight * logsumexp * logsumexp : 0);
  }
  return total / x.divisor;
}

void plain_loss_grad(py::handle logits, py::handle mask, py::handle target, const LossOptions& options,
                     py::handle stats, py::handle upstream, py::handle out, int threads) {
  const PlainRows x(logits, mask, target, options);
  const Stats known(stats, x.rows, kLogSumExp);
  const float g = *vector_of<float>(TensorView(upstream), Dtype::Float32, 1) / x.divisor;
  const auto terms_of = [&](int64_t row) {
    const float z_term = x.z_weight ? g * known(kLogSumExp, row) * (2 * *x.z_weight) : 0;
    return x.target ? Terms{g + z_term, -g, 0} : Terms{z_term, 0, 0};
  };
  write_gradient(x, known, terms_of, out, threads);
}

}  // namespace agron
