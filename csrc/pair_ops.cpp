// The passes over two matrices. A thread takes whole rows, a block at a time.
#include "loss.h"
#include "parallel.h"

namespace agron {
namespace {

using cpu::DivergenceSums;
using cpu::Measure;
using cpu::PairBlock;

cpu::Shaping shaping_of(py::handle loss, const char* scale, const char* softcap) {
  return {loss.attr(scale).cast<float>(), optional_number<float>(loss.attr(softcap)).value_or(0)};
}

struct Pair {
  Matrix logits, other;
  LossRows loss;
  Stats stat;
  PairBlock settings;

  Pair(py::handle own, py::handle second, py::handle fields, py::handle stats)
      : logits(TensorView(own)),
        other(TensorView(second)),
        loss(fields, logits.rows),
        stat(stats, logits.rows, kLogRatio),
        settings{logits.base,
                 other.base,
                 0,
                 optional_vector<float>(fields.attr("class_weight"), Dtype::Float32, logits.width),
                 static_cast<Measure>(static_cast<int>(loss.kind) - static_cast<int>(Kind::SoftTarget)),
                 fields.attr("hit").cast<float>(),
                 static_cast<float>(fields.attr("spread").cast<double>() / fields.attr("classes").cast<double>()),
                 static_cast<float>(1 / fields.attr("temperature").cast<double>()),
                 shaping_of(fields, "scale", "softcap"),
                 shaping_of(fields, "teacher_scale", "teacher_softcap")} {
    require(other.rows == logits.rows && other.width == logits.width, "the two matrices differ in shape");
    require(loss.kind >= Kind::SoftTarget && loss.kind <= Kind::Mixture, "this kind of loss has no second matrix");
  }

  cpu::PairRow row_of(int64_t row, float softmax = 0, float pull = 0) const {
    return {stat(kMax, row),
            stat(kLogSum, row),
            stat(kOtherMax, row),
            stat(kOtherLogSum, row),
            stat(kLogRatio, row),
            softmax,
            pull};
  }

  // Calls body(row, is_kept) for each row, in parallel and without the GIL.
  template <class Body>
  void for_each_row(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    const int64_t rows = logits.rows, rows_per_task = std::max<int64_t>(1, kTaskElements / logits.width);
    parallel_for((rows + rows_per_task - 1) / rows_per_task, threads, [&](int64_t task) {
      const FlushDenormals flushed;
      for (int64_t row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) {
        body(row, loss.is_kept(row));
      }
    });
  }

  // Calls body(block, its first column) for each block of a row, in order.
  template <class Body>
  void for_each_block(int64_t row, const Body& body) const {
    PairBlock block = settings;
    for (int64_t begin = 0; begin < logits.width; begin += PairBlock::kMost) {
      block.logits.data = logits.at(row, begin), block.other.data = other.at(row, begin);
      block.size = std::min<int64_t>(PairBlock::kMost, logits.width - begin);
      if (settings.class_weight) block.class_weight = settings.class_weight + begin;
      body(block, begin);
    }
  }
};

// The same sums, measured from higher tops. _backends/triton/divergence.py explains the two ways.
DivergenceSums raised(const DivergenceSums& sums, float top, float other_top, double scale) {
  if (top == sums.top && other_top == sums.other_top) return sums;
  const double shrink = std::exp(scale * (double{sums.other_top} - other_top));
  const double total = sums.total * std::exp(scale * (double{sums.top} - top)), other_total = sums.other_total * shrink;
  if (static_cast<float>(other_total) == 0) return {top, other_top, total, 0, 0, total};
  const double shift = scale * (double{sums.top - sums.other_top} - (top - other_top));
  const double linear = shrink * sums.linear + shift * other_total, rise = std::expm1(shift);
  const double curved = std::abs(shift) < 0.5
                            ? shrink * (sums.curved + rise * (sums.linear + sums.curved)) + (rise - shift) * other_total
                            : total - other_total - linear;
  return {top, other_top, total, other_total, linear, curved};
}

void write_divergence(const Pair& pair, int64_t row) {
  const bool is_reverse = pair.settings.measure == Measure::ReverseKL;
  const double scale = pair.settings.inverse_temperature;
  DivergenceSums sums{};
  pair.for_each_block(row, [&](PairBlock block, int64_t begin) {
    if (is_reverse) std::swap(block.logits, block.other), std::swap(block.shaping, block.other_shaping);
    const DivergenceSums part = cpu::kernels().divergence_sums(block);
    const float top = std::max(sums.top, part.top), other_top = std::max(sums.other_top, part.other_top);
    if (begin == 0) {
      sums = part;
      return;
    }
    const DivergenceSums a = raised(sums, top, other_top, scale), b = raised(part, top, other_top, scale);
    sums = {top, other_top, a.total + b.total, a.other_total + b.other_total, a.linear + b.linear, a.curved + b.curved};
  });
  double log_sum = std::log(sums.total), other_log_sum = std::log(sums.other_total);
  const double linear = sums.linear / sums.other_total, curved = sums.curved / sums.other_total;
  const bool is_close = curved < 0.0625;
  double log_ratio = is_close ? std::log1p(linear + curved) : log_sum - other_log_sum;
  const double value = is_close ? curved - (std::expm1(log_ratio) - log_ratio) : log_ratio - linear;
  if (is_reverse) std::swap(sums.top, sums.other_top), std::swap(log_sum, other_log_sum), log_ratio = -log_ratio;
  pair.stat(kMax, row) = sums.top, pair.stat(kLogSum, row) = log_sum;
  pair.stat(kLogSumExp, row) = scale * sums.top + log_sum, pair.stat(kValue, row) = value < 0 ? 0 : value;
  pair.stat(kOtherMax, row) = sums.other_top, pair.stat(kOtherLogSum, row) = other_log_sum;
  pair.stat(kLogRatio, row) = log_ratio;
}

void write_soft_target(const Pair& pair, int64_t row) {
  cpu::SoftmaxSums both[2];
  pair.for_each_block(row, [&](const PairBlock& block, int64_t begin) {
    both[begin != 0] = cpu::kernels().soft_target_sums(block);
    if (begin) both[0] = merged(both, 2);
  });
  const cpu::SoftmaxSums& sums = both[0];
  const double log_sum = log_of(sums);
  pair.stat(kMax, row) = sums.max, pair.stat(kLogSum, row) = log_sum, pair.stat(kLogSumExp, row) = sums.max + log_sum;
  pair.stat(kValue, row) = sums.gap_sum + sums.mass * log_sum, pair.stat(kOtherValue, row) = sums.mass;
}

}  // namespace

void pair_stats(py::handle logits, py::handle other, py::handle loss, py::handle stats, int threads) {
  const Pair pair(logits, other, loss, stats);
  pair.for_each_row(threads, [&](int64_t row, bool is_kept) {
    for (int which = 0; which <= kLogRatio; ++which) pair.stat(which, row) = 0;
    if (is_kept) (pair.loss.kind == Kind::SoftTarget ? write_soft_target : write_divergence)(pair, row);
  });
}

void mixture_sums(py::handle logits, py::handle other, py::handle loss, py::handle stats, int threads) {
  const Pair pair(logits, other, loss, stats);
  pair.for_each_row(threads, [&](int64_t row, bool is_kept) {
    double of_logits = 0, of_other = 0;
    if (is_kept) {
      pair.for_each_block(row, [&](const PairBlock& block, int64_t) {
        const cpu::MixtureSums part = cpu::kernels().mixture_sums(block, pair.row_of(row));
        of_logits += part.of_logits, of_other += part.of_other;
      });
    }
    pair.stat(kValue, row) = of_logits, pair.stat(kOtherValue, row) = of_other;
  });
}

void pair_grad(py::handle logits, py::handle other, py::handle loss, py::handle stats, py::handle all_factors,
               py::handle upstream, py::handle out, int threads) {
  const Pair pair(logits, other, loss, stats);
  const Matrix grad = pair.logits.output(out);
  const Factors factors(all_factors);
  const Coefficient of_value(upstream.attr("value"), grad.rows);
  const auto terms_of = [&](int64_t row) {  // as `reference.losses.terms_of`
    const float g = of_value[row], hit = g * factors[kHit];
    if (pair.loss.kind == Kind::SoftTarget) {
      const float z = g * factors.z_slope(pair.stat(kLogSumExp, row));
      return pair.row_of(row, hit * pair.stat(kOtherValue, row) + z, -hit);
    }
    return pair.row_of(row, pair.loss.kind == Kind::ForwardKL ? 0 : -hit * pair.stat(kValue, row), hit);
  };
  pair.for_each_row(threads, [&](int64_t row, bool is_kept) {
    const Dtype dtype = grad.base.dtype;
    if (!is_kept || of_value[row] == 0) return void(std::fill_n(grad.at(row, 0), grad.width * size_of(dtype), 0));
    const cpu::PairRow terms = terms_of(row);
    pair.for_each_block(row, [&](const PairBlock& block, int64_t begin) {
      cpu::kernels().pair_grad(block, terms, {grad.at(row, begin), dtype});
    });
  });
}

}  // namespace agron
