#include "list_ops.h"

#include <cmath>

#include "parallel.h"

namespace agron {
namespace {

// The cuts depend only on the sizes, so sums over pieces give the same bits on any number of threads.
class Pieces {
 public:
  struct Piece {
    size_t row;
    int64_t begin, size;
  };

  explicit Pieces(const SpanTable& table) : table_(table) {
    int64_t pending = 0;  // small tensors share a task
    for (size_t row = 0; row < table.rows.size(); ++row) {
      for (int64_t begin = 0, size = table.rows[row].size; begin < size; begin += kTaskElements) {
        if (pending == 0) tasks_.push_back(pieces_.size());
        pieces_.push_back({row, begin, std::min(kTaskElements, size - begin)});
        pending += pieces_.back().size;
        if (pending >= kTaskElements) pending = 0;
      }
    }
    tasks_.push_back(pieces_.size());
  }

  size_t count() const { return pieces_.size(); }

  Span span(const Piece& piece, size_t column) const {
    const Span& whole = table_.cell(piece.row, column);
    return {whole.data ? whole.data + piece.begin * size_of(whole.dtype) : nullptr, whole.dtype};
  }

  // Calls body(index, piece) for each piece, without the GIL.
  template <class Body>
  void read(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    parallel_for(tasks_.size() - 1, threads, [&](size_t task) { run(task, body); });
  }

  // The same with denormals flushed, and from the end: what a norm has just read last is still in the cache.
  template <class Body>
  void write(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    parallel_for(tasks_.size() - 1, threads, [&](size_t task) {
      const FlushDenormals flushed;
      run(tasks_.size() - 2 - task, body);
    });
  }

 private:
  template <class Body>
  void run(size_t task, const Body& body) const {
    for (size_t i = tasks_[task]; i < tasks_[task + 1]; ++i) body(i, pieces_[i]);
  }

  const SpanTable& table_;
  std::vector<Piece> pieces_;
  std::vector<size_t> tasks_;  // the first piece of each, and the end
};

void require_starts(const SpanTable& table, const Adjustment& a) {
  const bool covered = table.rows.empty() || table.rows.back().number < static_cast<int64_t>(a.starts.size());
  require(a.starts.empty() || covered, "a tensor has no start in the noise stream");
}

cpu::Adjust adjust_for(const SpanTable& table, const Pieces::Piece& piece, const Adjustment& a) {
  const int64_t number = table.rows[piece.row].number;
  const double first = a.coefficient < 0x1p-100 ? 0x1p-64 : 1;
  const uint64_t start = a.starts.empty() ? 0 : a.starts[number];
  return {static_cast<float>(first),
          static_cast<float>(a.coefficient / first),
          static_cast<float>(a.clip_value),
          {static_cast<float>(a.noise_std), static_cast<uint64_t>(a.key), static_cast<uint32_t>(a.count),
           static_cast<uint32_t>(a.first_position + number), start + piece.begin}};
}

float* floats(const Span& span) { return reinterpret_cast<float*>(span.data); }

}  // namespace

double norm(const TensorTable& table, double p, int threads) {
  table.require_cpu(1, 1);
  require(p > 0, "the order of a norm must be positive");
  const Pieces pieces(table);
  std::vector<cpu::PowerSum> partials(pieces.count());
  const auto power_sum = cpu::kernels().power_sum;
  pieces.read(threads, [&](size_t i, auto& piece) { partials[i] = power_sum(pieces.span(piece, 0), piece.size, p); });

  double top = 0, sum = 0;
  for (const auto& partial : partials) {
    if (std::isnan(partial.unit)) return partial.unit;
    top = std::max(top, partial.unit);
  }
  if (std::isinf(p) || std::isinf(top) || top == 0) return top;
  for (const auto& partial : partials) sum += partial.sum * (partial.unit == top ? 1 : std::pow(partial.unit / top, p));
  return top * (p == 2 ? std::sqrt(sum) : std::pow(sum, 1 / p));
}

void scale_noise(const TensorTable& table, const Adjustment& adjustment, int threads) {
  table.require_cpu(1, 1);
  require_starts(table, adjustment);
  if (adjustment.coefficient == 1 && std::isinf(adjustment.clip_value) && adjustment.noise_std == 0) return;
  const Pieces pieces(table);
  const auto kernel = cpu::kernels().scale_noise;
  pieces.write(threads, [&](size_t, auto& piece) {
    kernel(pieces.span(piece, 0), piece.size, adjust_for(table, piece, adjustment));
  });
}

void blend(const SpanTable& table, const std::vector<cpu::Blend>& modes, float weight, int threads) {
  const Pieces pieces(table);
  const auto kernel = cpu::kernels().blend;
  pieces.write(threads, [&](size_t, auto& piece) {
    kernel(pieces.span(piece, 0), pieces.span(piece, 1), piece.size, modes[piece.row], weight);
  });
}

void adamw(const TensorTable& table, const TensorTable& steps, const Adjustment& adjustment,
           const AdamWSettings& settings, int threads) {
  table.require_cpu(6, 4);
  steps.require_cpu(1, 1);
  require_starts(table, adjustment);
  require(steps.holds_scalars_for(table), "expected one float32 step count a parameter");
  for (size_t row = 0; row < table.rows.size(); ++row) {
    const auto is = [&](size_t column, Dtype dtype) { return table.cell(row, column).dtype == dtype; };
    require(is(2, Dtype::Float32) && is(3, Dtype::Float32), "the moments must be float32");
    require(is(4, is(1, Dtype::Float32) ? Dtype::None : Dtype::Float32), "just 16-bit weights have a float32 residual");
    require(is(5, Dtype::None) || is(5, Dtype::Float32), "an average must be float32");
  }

  const auto& [lr, beta1, beta2, eps, weight_decay, ema_weight] = settings;
  cpu::AdamWStep step{};
  step.one_minus_beta1 = 1 - beta1, step.beta2 = beta2, step.one_minus_beta2 = 1 - beta2;
  step.eps = eps, step.decay = lr * weight_decay, step.ema_weight = ema_weight;
  std::vector<cpu::AdamWStep> per_row(table.rows.size());
  float corrected_for = -1;  // most counts are equal, and two calls of pow cost more than a small tensor
  for (size_t row = 0; row < table.rows.size(); ++row) {
    const float t = ++*floats(steps.cell(row, 0));
    if (t != corrected_for) {
      step.step_size = lr / (1 - std::pow(beta1, t));
      step.inverse_correction = 1 / std::sqrt(1 - std::pow(beta2, t));
      corrected_for = t;
    }
    per_row[row] = step;
  }

  const Pieces pieces(table);
  const auto kernel = cpu::kernels().adamw;
  pieces.write(threads, [&](size_t, auto& piece) {
    const auto at = [&](size_t column) { return pieces.span(piece, column); };
    const cpu::AdamWSpans spans{at(0), at(1), floats(at(2)), floats(at(3)), floats(at(4)), floats(at(5))};
    kernel(spans, piece.size, adjust_for(table, piece, adjustment), per_row[piece.row]);
  });
}

}  // namespace agron
