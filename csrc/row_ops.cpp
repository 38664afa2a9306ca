#include "row_ops.h"

#include <numeric>
#include <vector>

#include "matrix.h"
#include "parallel.h"
#include "torch_api.h"

namespace agron {
namespace {

constexpr int64_t kBatchElements = 2048;  // a batch of rows is read twice, so it must fit in the L1 cache

// `Factor` of protocol.py.
enum Factor { kSoftmaxFactor, kZFactor, kOnehotFactor, kUniformFactor, kFactorCount };

// `Rows` of protocol.py. A wide row is cut into segments, so that even a few rows keep every thread busy.
struct Rows : Matrix {
  const uint8_t* keep;
  const int64_t* target;
  const float* class_weight;
  float scale, softcap;  // a softcap of 0 is none
  int64_t ignore_index, segments;
  const Coefficient* upstream = nullptr;  // if set, a row where it is 0 is left out, even if it holds NaN

  explicit Rows(py::handle fields)
      : Matrix(TensorView(fields.attr("logits"))),
        keep(optional_vector<uint8_t>(fields.attr("keep"), Dtype::Bool, rows)),
        target(optional_vector<int64_t>(fields.attr("target"), Dtype::Int64, rows)),
        class_weight(optional_vector<float>(fields.attr("class_weight"), Dtype::Float32, width)),
        scale(fields.attr("scale").cast<float>()),
        softcap(optional_number<float>(fields.attr("softcap")).value_or(0)),
        ignore_index(fields.attr("ignore_index").cast<int64_t>()),
        segments((width + kTaskElements - 1) / kTaskElements) {}

  bool is_kept(int64_t row) const {
    return (!upstream || (*upstream)[row] != 0) && (keep ? keep[row] : !target || target[row] != ignore_index);
  }
  float target_weight(int64_t row) const {
    return class_weight && target && !target_is_outside(row) ? class_weight[target[row]] : 1;
  }
  bool target_is_outside(int64_t row) const { return target && (target[row] < 0 || target[row] >= width); }

  // Visits every segment, in parallel and without the GIL. `index` is the number of a segment within its row. The rows
  // that are kept arrive in batches, as kept(segments, row numbers, index), and the others as dropped(row, index,
  // size).
  template <class Kept, class Dropped>
  void for_each_segment(int threads, const Kept& kept, const Dropped& dropped) const {
    const py::gil_scoped_release unlocked;
    const int64_t rows_per_task = std::max<int64_t>(1, kTaskElements / width);
    const int64_t rows_per_batch = std::clamp<int64_t>(kBatchElements / width, 1, cpu::Segments::kMost);
    parallel_for((rows + rows_per_task - 1) / rows_per_task * segments, threads, [&](int64_t task) {
      const FlushDenormals flushed;
      const int64_t first = task / segments * rows_per_task, end = std::min(rows, first + rows_per_task);
      const int64_t index = task % segments, begin = index * kTaskElements;
      const int64_t size = std::min(kTaskElements, width - begin);
      cpu::Segments batch{base.dtype, size, class_weight ? class_weight + begin : nullptr, scale, softcap, 0, {}, {}};
      int64_t numbers[cpu::Segments::kMost];
      for (int64_t row = first; row < end; ++row) {
        if (!is_kept(row)) {
          dropped(row, index, size);
        } else {
          const bool hit = target && target[row] >= begin && target[row] < begin + size;
          batch.logits[batch.count] = at(row, begin), batch.target[batch.count] = hit ? target[row] - begin : -1;
          numbers[batch.count++] = row;
        }
        if (batch.count == rows_per_batch || (batch.count && row + 1 == end)) {
          kept(batch, numbers, index);
          batch.count = 0;
        }
      }
    });
  }
};

// The statistics of all rows, as `row_stats` lays them out. The tensor holds `extra` more numbers behind them.
struct Stats {
  int64_t rows, count;
  float* values;

  Stats(py::handle tensor, int64_t rows, Stat last_needed, int64_t extra = 0) : rows(rows) {
    const TensorView view(tensor);
    count = (view.size - extra) / rows;
    require(count > last_needed && count <= kIsTop1 + 1, "the number of statistics for each row is wrong");
    values = vector_of<float>(view, Dtype::Float32, count * rows + extra);
  }
  float& operator()(int64_t stat, int64_t row) const { return values[stat * rows + row]; }
  float* extras() const { return values + count * rows; }
};

void write_stats(const Rows& x, const Stats& stats, bool with_nll_sum, int threads) {
  const cpu::Wanted wanted{stats.count > kNll, with_nll_sum && stats.count > kNllSum, stats.count > kEntropy};
  const auto finish = [&](int64_t row, const cpu::SoftmaxSums& sums) {
    const double top = sums.max, log_sum = wanted.rest ? log_of(sums) : std::log(sums.exp_sum);
    stats(kMax, row) = top, stats(kLogSum, row) = log_sum, stats(kLogSumExp, row) = top + log_sum;
    if (stats.count > kNll) stats(kNll, row) = (top - sums.picked) + log_sum;
    if (stats.count > kNllSum) stats(kNllSum, row) = wanted.gaps ? sums.gap_sum + sums.mass * log_sum : 0;
    if (stats.count > kEntropy) stats(kEntropy, row) = log_sum + sums.tilt_sum / sums.exp_sum;
    if (stats.count > kIsTop1) stats(kIsTop1, row) = sums.picked >= sums.max && sums.picked > sums.earlier;
  };
  const auto kernel = cpu::kernels().softmax_sums;
  std::vector<cpu::SoftmaxSums> parts(x.segments > 1 ? x.rows * x.segments : 0);
  const auto kept = [&](const cpu::Segments& batch, const int64_t* rows, int64_t index) {
    cpu::SoftmaxSums sums[cpu::Segments::kMost];
    kernel(batch, wanted, sums);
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
  float softmax, onehot, uniform, entropy;
};

template <class TermsOf>
void write_gradient(const Rows& x, const Stats& stats, const TermsOf& terms_of, py::handle out, int threads) {
  const Matrix grad = x.output(out);
  const auto kernel = cpu::kernels().softmax_grad;
  const auto kept = [&](const cpu::Segments& batch, const int64_t* rows, int64_t index) {
    cpu::SoftmaxGrad terms[cpu::Segments::kMost];
    for (int i = 0; i < batch.count; ++i) {
      const int64_t row = rows[i];
      const Terms t = terms_of(row);
      const float softmax = x.target_is_outside(row) ? NAN : t.softmax;
      char* to = grad.at(row, index * kTaskElements);
      terms[i] = {stats(kMax, row), stats(kLogSum, row),
                  softmax,          t.onehot,
                  t.uniform,        to,
                  t.entropy,        t.entropy != 0 ? stats(kEntropy, row) : 0};
    }
    kernel(batch, terms);
  };
  x.for_each_segment(threads, kept, [&](int64_t row, int64_t index, int64_t size) {
    std::fill_n(grad.at(row, index * kTaskElements), size * size_of(grad.base.dtype), 0);
  });
}

}  // namespace

py::object rows_signature(py::handle logits, py::handle keep, py::handle target, py::handle ignore_index,
                          const py::args& floats) {
  if (!torch_api::is_plain(logits.ptr())) return py::none();  // spares every DTensor the cost of an exception
  try {
    const TensorView x(logits);
    if (!is_floating(x.dtype) || x.ndim == 0 || x.size == 0) return py::none();
    const int64_t width = x.shape[x.ndim - 1];
    const bool is_strided = !x.is_row_major();
    if (is_strided && !(x.ndim == 3 && x.strides[2] == 1)) return py::none();

    const int64_t rows = x.size / width;
    bool fits = true, has_leading_shape = true;
    const auto data_of = [&](py::handle tensor, Dtype dtype, bool one_per_row) -> const char* {
      if (tensor.is_none()) return nullptr;
      const TensorView t(tensor);
      fits &= t.dtype == dtype && !(t.device != x.device) && t.is_row_major();
      if (one_per_row) {
        fits &= t.size == rows;
        has_leading_shape &= std::equal(t.shape, t.shape + t.ndim, x.shape, x.shape + x.ndim - 1);
      }
      return t.data;
    };
    const char* kept = data_of(keep, Dtype::Bool, true);
    const auto* classes = reinterpret_cast<const int64_t*>(data_of(target, Dtype::Int64, true));
    for (const py::handle tensor : floats) data_of(tensor, Dtype::Float32, false);
    if (!fits) return py::none();

    if (classes && x.is_cpu() && !ignore_index.is_none()) {
      const auto ignored = ignore_index.cast<int64_t>();
      for (int64_t row = 0; row < rows; ++row) {
        const bool is_outside = static_cast<uint64_t>(classes[row]) >= static_cast<uint64_t>(width);
        if (is_outside && (kept ? kept[row] : classes[row] != ignored)) return py::none();
      }
    }
    const int64_t words[] = {static_cast<int64_t>(x.dtype),
                             x.device.type,
                             x.device.index,
                             rows,
                             width,
                             is_strided ? x.shape[1] : 0,
                             is_strided ? x.strides[0] : 0,
                             is_strided ? x.strides[1] : 0,
                             reinterpret_cast<intptr_t>(x.data) % 16,
                             kept != nullptr,
                             classes != nullptr,
                             has_leading_shape};
    return py::bytes(reinterpret_cast<const char*>(words), sizeof(words));
  } catch (const Irregular&) {
    return py::none();
  } catch (const py::cast_error&) {
    return py::none();
  }
}

void row_stats(py::handle rows, py::handle stats, int threads, bool with_nll_sum) {
  const Rows x(rows);
  write_stats(x, Stats(stats, x.rows, kLogSumExp), with_nll_sum, threads);
}

void row_grad(py::handle rows, py::handle stats, py::handle terms, py::handle out, int threads) {
  const Rows x(rows);
  const Coefficient softmax(terms.attr("softmax"), x.rows), onehot(terms.attr("onehot"), x.rows),
      uniform(terms.attr("uniform"), x.rows), entropy(terms.attr("entropy"), x.rows);
  const auto terms_of = [&](int64_t row) { return Terms{softmax[row], onehot[row], uniform[row], entropy[row]}; };
  write_gradient(x, Stats(stats, x.rows, terms.attr("entropy").is_none() ? kLogSum : kEntropy), terms_of, out, threads);
}

std::pair<float, float> reduced_loss(py::handle rows, py::handle loss, py::handle saved, py::handle each, int threads) {
  const bool mean = loss.attr("mean").cast<bool>();
  const auto z_weight = optional_number<double>(loss.attr("z_weight"));
  const double smoothing = loss.attr("label_smoothing").cast<double>();
  const Rows x(rows);
  const bool smooths = x.target && smoothing != 0;
  const Stats stats(saved, x.rows, smooths ? kNllSum : x.target ? kNll : kLogSumExp, kFactorCount);
  float* of_row = each.is_none() ? nullptr : vector_of<float>(TensorView(each), Dtype::Float32, x.rows);
  write_stats(x, stats, smooths, threads);

  const double hit = x.target ? 1 - smoothing : 0, spread = smooths ? smoothing / x.width : 0;
  double cross_entropy = 0, squares = 0, weights = 0;
  int64_t kept = 0;
  for (int64_t row = 0; row < x.rows; ++row) {
    const double logsumexp = stats(kLogSumExp, row), weight = x.is_kept(row) ? x.target_weight(row) : 0;
    const double own = (x.target ? hit * weight * stats(kNll, row) : 0) + (smooths ? spread * stats(kNllSum, row) : 0);
    cross_entropy += own, squares += logsumexp * logsumexp, weights += weight, kept += x.is_kept(row);
    if (of_row) of_row[row] = own + (z_weight ? *z_weight * logsumexp * logsumexp : 0);
  }
  // The mean of no row is 0, and so is a weighted mean whose weights add up to 0.
  const double z_share = mean ? 1.0 / std::max<int64_t>(kept, 1) : 1;
  const double share = !mean || !x.class_weight ? z_share : weights == 0 ? 0 : 1 / weights;
  float* factors = stats.extras();
  factors[kSoftmaxFactor] = x.target ? share : 0, factors[kZFactor] = 2 * z_weight.value_or(0) * z_share;
  factors[kOnehotFactor] = -hit * share, factors[kUniformFactor] = -spread * share;
  if (x.class_weight) {
    factors[kSoftmaxFactor] =
        smooths ? spread * share * std::accumulate(x.class_weight, x.class_weight + x.width, 0.0) : 0;
  }
  const double z_term = z_weight ? *z_weight * squares * z_share : 0;
  return {cross_entropy * share + z_term, z_term};
}

void reduced_loss_grad(py::handle rows, py::handle saved, py::handle upstream, py::handle out, int threads) {
  Rows x(rows);
  const Stats stats(saved, x.rows, kLogSumExp, kFactorCount);
  require(!upstream.is_none(), "expected an upstream gradient");
  const Coefficient of_row(upstream, x.rows);
  x.upstream = &of_row;
  const float* factors = stats.extras();
  const auto terms_of = [&](int64_t row) {
    const float g = of_row[row], z = factors[kZFactor] == 0 ? 0 : factors[kZFactor] * stats(kLogSumExp, row);
    const float onehot = factors[kOnehotFactor] * x.target_weight(row);
    const float softmax = factors[kSoftmaxFactor] - (x.class_weight ? onehot : 0);
    return Terms{g * (softmax + z), g * onehot, g * factors[kUniformFactor], 0};
  };
  write_gradient(x, stats, terms_of, out, threads);
}

}  // namespace agron
