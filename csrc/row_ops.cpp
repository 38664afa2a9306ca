// The passes over one matrix of logits: how its rows are shared among the threads, and what each row's terms are.
#include <vector>

#include "loss.h"
#include "parallel.h"

namespace agron {
namespace {

constexpr int64_t kBatchElements = 2048;  // a batch of rows is read twice, so it must fit in the L1 cache

// A wide row is cut into segments, so that even a few rows keep every thread busy.
struct Rows : Matrix, LossRows {
  const float* class_weight;
  float scale, softcap;  // a softcap of 0 is none
  int64_t segments;

  Rows(py::handle logits, py::handle loss)
      : Matrix(TensorView(logits)),
        LossRows(loss, rows),
        class_weight(optional_vector<float>(loss.attr("class_weight"), Dtype::Float32, width)),
        scale(loss.attr("scale").cast<float>()),
        softcap(optional_number<float>(loss.attr("softcap")).value_or(0)),
        segments((width + kTaskElements - 1) / kTaskElements) {}

  // Visits every segment, in parallel and without the GIL. `index` is the number of a segment within its row. The rows
  // that count arrive in batches, as kept(segments, row numbers, index), and the others as dropped(row, index, size).
  template <class Counts, class Kept, class Dropped>
  void for_each_segment(int threads, const Counts& counts, const Kept& kept, const Dropped& dropped) const {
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
        if (!counts(row)) {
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

}  // namespace

void row_stats(py::handle logits, py::handle loss, py::handle all_stats, int threads) {
  const Rows x(logits, loss);
  const Stats stats(all_stats, x.rows, kLogSumExp);
  const cpu::Wanted wanted{stats.count > kNll, loss.attr("with_nll_sum").cast<bool>(), stats.count > kEntropy};
  const auto store = [&](int64_t row, const cpu::SoftmaxSums& sums) {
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
        store(rows[i], sums[i]);
      } else {
        parts[rows[i] * x.segments + index] = sums[i];
      }
    }
  };
  const auto is_kept = [&](int64_t row) { return x.is_kept(row); };
  x.for_each_segment(threads, is_kept, kept, [&](int64_t row, int64_t index, int64_t) {
    for (int64_t stat = 0; index == 0 && stat < stats.count; ++stat) stats(stat, row) = 0;
  });
  for (int64_t row = 0; x.segments > 1 && row < x.rows; ++row) {
    if (x.is_kept(row)) store(row, merged(&parts[row * x.segments], x.segments));
  }
}

void row_grad(py::handle logits, py::handle loss, py::handle all_stats, py::handle all_factors, py::handle upstream,
              py::handle out, int threads) {
  const Rows x(logits, loss);
  const Matrix grad = x.output(out);
  const Stats stats(all_stats, x.rows, !upstream.attr("entropy").is_none() ? kEntropy : x.target ? kNll : kLogSumExp);
  const Factors factors(all_factors);
  const Coefficient of_value(upstream.attr("value"), x.rows), of_logsumexp(upstream.attr("logsumexp"), x.rows),
      of_entropy(upstream.attr("entropy"), x.rows);

  const auto is_live = [&](int64_t row) {
    return x.is_kept(row) && (x.weighted(row, of_value[row]) != 0 || of_logsumexp[row] != 0 || of_entropy[row] != 0);
  };
  const auto terms_of = [&](int64_t row, int64_t first_column) {  // as `reference.losses.terms_of`
    const float g = x.weighted(row, of_value[row]), hit = g * factors[kHit] * x.target_weight(row);
    const float softmax = g * (factors[kSpreadMass] + factors.z_slope(stats(kLogSumExp, row))) + of_logsumexp[row];
    const float nll = x.target ? stats(kNll, row) : 0;
    return cpu::SoftmaxGrad{stats(kMax, row),
                            stats(kLogSum, row),
                            nll,
                            of_entropy[row] != 0 ? stats(kEntropy, row) : 0,
                            std::isnan(nll) ? NAN : softmax + hit,
                            -hit,
                            -g * factors[kSpread],
                            of_entropy[row],
                            grad.at(row, first_column)};
  };
  const auto kernel = cpu::kernels().softmax_grad;
  const auto live = [&](const cpu::Segments& batch, const int64_t* rows, int64_t index) {
    cpu::SoftmaxGrad terms[cpu::Segments::kMost];
    for (int i = 0; i < batch.count; ++i) terms[i] = terms_of(rows[i], index * kTaskElements);
    kernel(batch, terms, grad.base.dtype);
  };
  x.for_each_segment(threads, is_live, live, [&](int64_t row, int64_t index, int64_t size) {
    std::fill_n(grad.at(row, index * kTaskElements), size * size_of(grad.base.dtype), 0);
  });
}

}  // namespace agron
