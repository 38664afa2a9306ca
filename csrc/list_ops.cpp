#include "list_ops.h"

#include <cmath>

#include "parallel.h"

namespace agron {
namespace {

// A table cut into pieces of work. Where the cuts fall depends only on the sizes of the tensors, so a sum over the
// pieces has the same bits on any number of threads.
class Pieces {
 public:
  struct Piece {
    size_t entry;
    int64_t begin, size;
  };

  explicit Pieces(const SpanTable& table) : table_(table) {
    int64_t pending = 0;  // small tensors share a task
    for (size_t entry = 0; entry < table.entries.size(); ++entry) {
      for (int64_t begin = 0, size = table.entries[entry].size; begin < size; begin += kTaskElements) {
        if (pending == 0) tasks_.push_back(pieces_.size());
        pieces_.push_back({entry, begin, std::min(kTaskElements, size - begin)});
        pending += pieces_.back().size;
        if (pending >= kTaskElements) pending = 0;
      }
    }
    tasks_.push_back(pieces_.size());
  }

  size_t count() const { return pieces_.size(); }

  Span span(const Piece& piece, size_t column) const {
    const Span& whole = table_.cell(piece.entry, column);
    return {whole.data ? whole.data + piece.begin * size_of(whole.dtype) : nullptr, whole.dtype};
  }

  // Calls body(index, piece) for each piece, without the GIL.
  template <class Body>
  void read(int threads, const Body& body) const {
    const py::gil_scoped_release unlocked;
    parallel_for(tasks_.size() - 1, threads, [&](size_t task) { run(task, body); });
  }

  // The same with denormal numbers flushed to zero. It starts at the end, which the norm's pass has left in the cache.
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
  std::vector<size_t> tasks_;  // the first piece of each task, and then the number of pieces
};

void require_starts(const SpanTable& table, const Adjustment& a) {
  const bool covered = table.entries.empty() || table.entries.back().position < static_cast<int64_t>(a.starts.size());
  require(a.starts.empty() || covered, "a tensor has no start in the noise stream");
}

// A small factor is split in two, because as one float32 it would be flushed to zero.
double first_factor(double factor) { return std::abs(factor) < 0x1p-100 ? 0x1p-64 : 1; }

cpu::Adjust adjust_for(const SpanTable& table, const Pieces::Piece& piece, const Adjustment& a) {
  const int64_t position = table.entries[piece.entry].position;
  const double first = first_factor(a.coefficient);
  const uint64_t start = a.starts.empty() ? 0 : a.starts[position];
  return {static_cast<float>(first),
          static_cast<float>(a.coefficient / first),
          static_cast<float>(a.clip_value),
          {static_cast<float>(a.noise_std), static_cast<uint64_t>(a.key), static_cast<uint32_t>(a.count),
           static_cast<uint32_t>(a.first_position + position), start + piece.begin}};
}

float* floats(const Span& span) { return reinterpret_cast<float*>(span.data); }

template <class T>
std::vector<T> unpacked(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy_n(bytes.data(), values.size() * sizeof(T), reinterpret_cast<char*>(values.data()));
  return values;
}

const cpu::RuleKernels& find_rule(const std::string& name) {
  const cpu::RuleKernels* rule = cpu::kernels().rules;
  while (rule->name && rule->name != name) ++rule;
  require(rule->name, "the extension has no such rule; add it to Rules in csrc/cpu/rules.h and build again");
  return *rule;
}

// The columns of a step are the gradient, the parameter, the rule's slots, the residual and the average.
void require_step_columns(const TensorTable& table, size_t slots) {
  table.require_cpu(2 + slots);
  require(table.columns == 4 + slots, "the table has the wrong number of lists");
  for (size_t entry = 0; entry < table.entries.size(); ++entry) {
    const auto is = [&](size_t column, Dtype dtype) { return table.cell(entry, column).dtype == dtype; };
    for (size_t k = 0; k < slots; ++k) require(is(2 + k, Dtype::Float32), "the state must be float32");
    require(is(2 + slots, is(1, Dtype::Float32) ? Dtype::None : Dtype::Float32), "only a 16-bit weight has a residual");
    require(is(3 + slots, Dtype::None) || is(3 + slots, Dtype::Float32), "an average must be float32");
    require(table.scalar(entry), "a parameter has no step count");
  }
}

// The step count that each entry will have, and the factors that follow from it.
std::vector<std::pair<float, cpu::RuleFactors>> prepare(const TensorTable& table, const cpu::RuleKernels& rule,
                                                        const Step& step) {
  const auto settings = unpacked<double>(step.hyperparameters);
  const auto group_of = unpacked<uint64_t>(step.group_of);
  std::vector<std::pair<float, cpu::RuleFactors>> prepared(table.entries.size());
  const double* last = nullptr;
  for (size_t entry = 0; entry < prepared.size(); ++entry) {
    const size_t position = table.entries[entry].position;
    require(position < group_of.size() && group_of[position] < settings.size() / rule.hyperparameters,
            "a parameter has no group");
    const double* own = &settings[group_of[position] * rule.hyperparameters];
    const float t = *table.scalar(entry) + 1;
    if (own == last && t == prepared[entry - 1].first) {  // as usual, and two powers cost more than a small tensor
      prepared[entry] = prepared[entry - 1];
    } else {
      prepared[entry].first = t, last = own;
      rule.prepare(own, t, &prepared[entry].second);
    }
  }
  return prepared;
}

}  // namespace

double norm(const TensorTable& table, double p, int threads) {
  table.require_cpu(1);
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
  table.require_cpu(1);
  require_starts(table, adjustment);
  if (adjustment.coefficient == 1 && std::isinf(adjustment.clip_value) && adjustment.noise_std == 0) return;
  const Pieces pieces(table);
  const auto kernel = cpu::kernels().scale_noise;
  pieces.write(threads, [&](size_t, auto& piece) {
    kernel(pieces.span(piece, 0), piece.size, adjust_for(table, piece, adjustment));
  });
}

void blend(const SpanTable& table, const std::vector<cpu::Blend>& modes, double weight, int threads) {
  const Pieces pieces(table);
  const auto kernel = cpu::kernels().blend;
  pieces.write(threads, [&](size_t, auto& piece) {
    const cpu::Blend mode = modes[piece.entry];
    const double first = mode == cpu::Blend::Lerp ? 1 : first_factor(weight);
    kernel(pieces.span(piece, 0), pieces.span(piece, 1), piece.size, mode, weight / first, first);
  });
}

void step(const TensorTable& table, const Adjustment& adjustment, const Step& step, int threads) {
  const cpu::RuleKernels& rule = find_rule(step.rule);
  const size_t slots = rule.slots;
  require_step_columns(table, slots);
  require_starts(table, adjustment);
  std::vector<int64_t*> counters;
  for (const py::object& counter : step.counters) {
    const TensorView t(counter);
    require(t.is_cpu() && t.dtype == Dtype::Int64 && t.size == 1, "a counter must be one int64");
    counters.push_back(reinterpret_cast<int64_t*>(t.data));
  }
  const auto prepared = prepare(table, rule, step);
  const Pieces pieces(table);

  // Nothing can fail from here on, and Python cannot interrupt it.
  pieces.write(threads, [&](size_t, auto& piece) {
    const auto at = [&](size_t column) { return pieces.span(piece, column); };
    cpu::StepSpans spans{at(0), at(1), {}, floats(at(2 + slots)), floats(at(3 + slots))};
    for (size_t k = 0; k < slots; ++k) spans.slots[k] = floats(at(2 + k));
    rule.step(spans, piece.size, adjust_for(table, piece, adjustment), prepared[piece.entry].second, step.ema_weight);
  });
  for (size_t entry = 0; entry < prepared.size(); ++entry) *table.scalar(entry) = prepared[entry].first;
  for (int64_t* counter : counters) ++*counter;
}

}  // namespace agron
