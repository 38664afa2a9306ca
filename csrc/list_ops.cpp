#include "list_ops.h"

#include <cmath>

namespace agron {
namespace {

// A small factor is split in two, because as one float32 it would be flushed to zero.
double first_factor(double factor) { return std::abs(factor) < 0x1p-100 ? 0x1p-64 : 1; }

// The norm of all that these sums cover.
double joined(const cpu::PowerSum* begin, const cpu::PowerSum* end, double p) {
  double top = 0, sum = 0;
  for (auto* part = begin; part != end; ++part) {
    if (std::isnan(part->unit)) return part->unit;
    top = std::max(top, part->unit);
  }
  if (std::isinf(p) || std::isinf(top) || top == 0) return top;
  for (auto* part = begin; part != end; ++part)
    sum += part->sum * (part->unit == top ? 1 : std::pow(part->unit / top, p));
  return top * (p == 2 ? std::sqrt(sum) : std::pow(sum, 1 / p));
}

}  // namespace

Span by_position(const SpanTable& table, const py::object& tensor, int64_t width, std::initializer_list<Dtype> dtypes) {
  if (tensor.is_none()) return {};
  const TensorView t(tensor);
  const int64_t positions = table.entries.empty() ? 0 : table.entries.back().position + 1;
  require(t.is_cpu() && t.is_row_major() && t.size >= positions * width, "expected a number for each position");
  require(std::count(dtypes.begin(), dtypes.end(), t.dtype), "the numbers for each position have the wrong dtype");
  return t;
}

Adjuster::Adjuster(const SpanTable& table, const Adjustment& adjustment)
    : table_(table),
      adjustment_(adjustment),
      factors_(reinterpret_cast<const float*>(by_position(table, adjustment.factors, 1, {Dtype::Float32}).data)) {
  const int64_t starts = adjustment.starts.size();
  require(!starts || table.entries.empty() || table.entries.back().position < starts,
          "a tensor has no start in the noise stream");
}

cpu::Adjust Adjuster::operator()(const Pieces::Piece& piece) const {
  const Adjustment& a = adjustment_;
  const int64_t position = table_.entries[piece.entry].position;
  const double coefficient = a.coefficient * (factors_ ? factors_[position] : 1), first = first_factor(coefficient);
  const uint64_t start = a.starts.empty() ? 0 : a.starts[position];
  return {static_cast<float>(first),
          static_cast<float>(coefficient / first),
          static_cast<float>(a.clip_value),
          {static_cast<float>(a.noise_std), static_cast<uint64_t>(a.key), static_cast<uint32_t>(a.count),
           static_cast<uint32_t>(a.first_position + position), start + piece.begin}};
}

double norm(const TensorTable& table, double p, double scale, const py::object& each, int threads) {
  table.require_cpu(1);
  require(p > 0, "the order of a norm must be positive");
  const Span out = by_position(table, each, 1, {Dtype::Float32, Dtype::Float64});
  const Pieces pieces(table);
  std::vector<cpu::PowerSum> sums(pieces.count());
  const auto power_sum = cpu::kernels().power_sum;
  pieces.read(threads, [&](size_t i, auto& piece) { sums[i] = power_sum(pieces.span(piece, 0), piece.size, p); });

  for (size_t entry = 0, end = 0; out.data && entry < table.entries.size(); ++entry) {
    const size_t begin = end, position = table.entries[entry].position;
    while (end < sums.size() && pieces[end].entry == entry) ++end;
    const double own = scale * joined(sums.data() + begin, sums.data() + end, p);
    if (out.dtype == Dtype::Float32) {
      reinterpret_cast<float*>(out.data)[position] = own;
    } else {
      reinterpret_cast<double*>(out.data)[position] = own;
    }
  }
  return scale * joined(sums.data(), sums.data() + sums.size(), p);
}

void scale_noise(const TensorTable& table, const Adjustment& adjustment, int threads) {
  table.require_cpu(1);
  const Adjuster adjuster(table, adjustment);
  const bool only_scales = std::isinf(adjustment.clip_value) && adjustment.noise_std == 0;
  if (only_scales && adjustment.coefficient == 1 && adjustment.factors.is_none()) return;
  const Pieces pieces(table);
  const auto kernel = cpu::kernels().scale_noise;
  pieces.write(threads, [&](size_t, auto& piece) {
    const cpu::Adjust adjust = adjuster(piece);
    if (!only_scales || adjust.first != 1 || adjust.second != 1) kernel(pieces.span(piece, 0), piece.size, adjust);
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

}  // namespace agron
