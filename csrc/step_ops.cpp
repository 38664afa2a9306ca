#include "step_ops.h"

#include <cmath>

namespace agron {
namespace {

using cpu::StepRun;

constexpr size_t kFrameSettings = 2, kMaximize = 0;  // FRAME_SETTINGS of protocol.py

template <class T>
std::vector<T> unpacked(const std::string& bytes) {
  std::vector<T> values(bytes.size() / sizeof(T));
  std::copy_n(bytes.data(), values.size() * sizeof(T), reinterpret_cast<char*>(values.data()));
  return values;
}

const cpu::RuleKernels* find_rule(const std::string& name, int slots) {
  const cpu::RuleKernels* rule = cpu::kernels().rules;
  while (rule->name && (rule->slots != slots || rule->name != name)) ++rule;
  require(rule->name, "the extension has no such rule with so many slots; add it to Rules in csrc/cpu/rules.h");
  return rule;
}

uint32_t mixed(uint32_t x) {
  x = (x ^ x >> 16) * 0x85EBCA6B;
  x = (x ^ x >> 13) * 0xC2B2AE35;
  return x ^ x >> 16;
}

// A step whose every entry has been checked, and has its rule and factors.
class PreparedStep {
 public:
  struct Entry {
    const cpu::RuleKernels* rule;
    cpu::Storage storage;
    bool maximize;
    float t;  // the step count that it will have
    cpu::RuleFactors factors;
  };

  PreparedStep(const TensorTable& table, const Adjustment& adjustment, const Step& step)
      : pieces(table), table_(table), step_(step), adjuster_(table, adjustment) {
    table.require_cpu(2);
    require(step.slots <= StepRun::kMostSlots && step.ema_weights.size() <= StepRun::kMostAverages &&
                table.columns == first_average() + step.ema_weights.size(),
            "the table has the wrong number of lists");
    norms_ = reinterpret_cast<const double*>(by_position(table, step.norms, 2, {Dtype::Float64}).data);
    const auto settings = unpacked<double>(step.hyperparameters);
    const auto group_of = unpacked<uint64_t>(step.group_of);
    entries.reserve(table.entries.size());
    const double* last_settings = nullptr;
    for (size_t entry = 0; entry < table.entries.size(); ++entry) {
      const auto [slots, storage] = checked_state(entry);
      const bool same_rule = entry && entries.back().rule->slots == slots;
      const cpu::RuleKernels* rule = same_rule ? entries.back().rule : find_rule(step.rule, slots);
      const bool has_direction = step.has_directions && table.cell(entry, 3 + step.slots).dtype != Dtype::None;
      require(rule->preview || !has_direction, "this rule takes no direction");
      const size_t position = table.entries[entry].position, width = kFrameSettings + rule->hyperparameters;
      require(position < group_of.size() && group_of[position] < settings.size() / width, "a parameter has no group");
      const double* own = &settings[group_of[position] * width];
      Entry made{rule, storage, own[kMaximize] != 0, *table.count(entry) + 1, {}};
      if (same_rule && own == last_settings &&
          made.t == entries.back().t) {  // two powers cost more than a small tensor
        made.factors = entries.back().factors;
      } else {
        rule->prepare(own + kFrameSettings, made.t, &made.factors);
      }
      entries.push_back(made), last_settings = own;
    }
  }

  StepRun run(const Pieces::Piece& piece) const {
    const Entry& entry = entries[piece.entry];
    const int64_t position = table_.entries[piece.entry].position;
    const auto at = [&](size_t column) { return pieces.span(piece, column); };
    StepRun run{};
    run.size = piece.size, run.storage = entry.storage, run.adjust = adjuster_(piece), run.factors = entry.factors;
    if (entry.maximize) run.adjust.second *= -1, run.adjust.noise.std *= -1;
    const double* norms = norms_ ? norms_ + 2 * position : nullptr;
    if (norms && run.factors.own[0] != 0 && norms[0] > 0 && norms[1] > 0) run.factors.rate *= norms[0] / norms[1];
    const auto t = static_cast<uint32_t>(std::fmin(std::fmax(entry.t, 0), 0x1p31));
    run.dither = mixed(mixed(t) + position) + static_cast<uint32_t>(piece.begin) * cpu::kGoldenRatio;

    run.spans[StepRun::kGrad] = at(0), run.spans[StepRun::kParam] = at(1);
    for (size_t slot = 0, k = 0; slot < step_.slots; ++slot) {
      if (at(2 + slot).dtype == Dtype::None) continue;
      if (float* scales = table_.scales(piece.entry, slot)) run.scales[k] = scales + piece.begin / kCodeBlock;
      run.spans[StepRun::kSlots + k++] = at(2 + slot);
    }
    run.spans[StepRun::kResidual] = at(2 + step_.slots);
    if (step_.has_directions) run.spans[StepRun::kDirection] = at(3 + step_.slots);
    for (size_t k = 0; k < step_.ema_weights.size(); ++k) {
      if (step_.ema_weights[k] == 0 || at(first_average() + k).dtype == Dtype::None) continue;
      run.ema_weights[run.averages] = step_.ema_weights[k];
      run.spans[StepRun::kAverages + run.averages++] = at(first_average() + k);
    }
    return run;
  }

  const Pieces pieces;
  std::vector<Entry> entries;

 private:
  size_t first_average() const { return 3 + step_.slots + step_.has_directions; }

  // How many slots an entry has, and in which storage. Throws unless the dtypes are as `Step` in protocol.py says.
  std::pair<int, cpu::Storage> checked_state(size_t entry) const {
    const auto dtype = [&](size_t column) { return table_.cell(entry, column).dtype; };
    const Dtype residual = dtype(2 + step_.slots);
    int slots = 0, width = residual == Dtype::None ? 0 : size_of(residual);
    require((residual == Dtype::None) == (dtype(1) == Dtype::Float32), "just a 16-bit weight has a residual");
    require(residual <= Dtype::Float32 || residual == Dtype::Int16 || residual == Dtype::Int8, "no such residual");
    for (size_t slot = 0; slot < step_.slots; ++slot) {
      if (dtype(2 + slot) == Dtype::None) continue;
      width = width ? width : size_of(dtype(2 + slot));
      const Dtype codes = slots++ ? Dtype::UInt8 : Dtype::Int8;
      require(dtype(2 + slot) == (width == 4   ? Dtype::Float32
                                  : width == 2 ? Dtype::BFloat16
                                               : codes),
              "the state of a parameter mixes storages");
      require(width > 1 || !table_.entries[entry].size || table_.scales(entry, slot), "8-bit codes have no scales");
    }
    const Dtype direction = step_.has_directions ? dtype(3 + step_.slots) : Dtype::None;
    require(direction <= Dtype::Float32 || direction == Dtype::BFloat16, "a direction must be float32 or bfloat16");
    for (size_t column = first_average(); column < table_.columns; ++column) {
      require(dtype(column) <= Dtype::Float32, "an average must be float32");
    }
    require(table_.count(entry), "a parameter has no step count");
    return {slots, width == 1 ? cpu::Storage::Int8 : width == 2 ? cpu::Storage::BFloat16 : cpu::Storage::Float32};
  }

  const TensorTable& table_;
  const Step& step_;
  const Adjuster adjuster_;
  const double* norms_;
};

}  // namespace

void step(const TensorTable& table, const Adjustment& adjustment, const Step& step, int threads) {
  const PreparedStep prepared(table, adjustment, step);
  std::vector<int64_t*> counters;
  for (const py::object& counter : step.counters) {
    const TensorView t(counter);
    require(t.is_cpu() && t.dtype == Dtype::Int64 && t.size == 1, "a counter must be one int64");
    counters.push_back(reinterpret_cast<int64_t*>(t.data));
  }

  // Nothing can fail from here on, and Python cannot interrupt it.
  prepared.pieces.write(threads,
                        [&](size_t, auto& piece) { prepared.entries[piece.entry].rule->step(prepared.run(piece)); });
  for (size_t entry = 0; entry < table.entries.size(); ++entry) *table.count(entry) = prepared.entries[entry].t;
  for (int64_t* counter : counters) ++*counter;
}

void directions(const TensorTable& table, const Adjustment& adjustment, const Step& step, int threads) {
  const PreparedStep prepared(table, adjustment, step);
  prepared.pieces.write(threads, [&](size_t, auto& piece) {
    const StepRun run = prepared.run(piece);
    const auto preview = prepared.entries[piece.entry].rule->preview;
    if (preview && run.spans[StepRun::kDirection].data) preview(run);
  });
}

void direction_norms(const TensorTable& table, const Adjustment& adjustment, const Step& step, const py::object& out,
                     int threads) {
  const PreparedStep prepared(table, adjustment, step);
  auto* norms = reinterpret_cast<double*>(by_position(table, out, 2, {Dtype::Float64}).data);
  require(norms && !step.has_directions, "the norms of directions need an output, and no column of directions");
  for (const auto& entry : prepared.entries) require(entry.rule->preview, "this rule has no preview");
  const Pieces& pieces = prepared.pieces;
  std::vector<cpu::SquareSums> sums(pieces.count());
  pieces.write(threads, [&](size_t i, auto& piece) {
    sums[i] = prepared.entries[piece.entry].rule->preview(prepared.run(piece));
  });
  for (size_t entry = 0, i = 0; entry < table.entries.size(); ++entry) {
    double weights = 0, directions = 0;
    for (; i < sums.size() && pieces[i].entry == entry; ++i)
      weights += sums[i].weights, directions += sums[i].directions;
    double* own = norms + 2 * table.entries[entry].position;
    own[0] = std::sqrt(weights), own[1] = std::sqrt(directions);
  }
}

}  // namespace agron
