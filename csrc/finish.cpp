// `loss_finish`: the loss of each row from its statistics, and their sum. It is a few numbers a row, on one thread.
#include <pybind11/stl.h>

#include "loss.h"

namespace agron {

void finish(py::handle fields, py::handle results) {
  const TensorView all_stats(results.attr("stats"));
  require(all_stats.ndim == 2, "expected a matrix of statistics");
  const int64_t rows = all_stats.shape[1];
  const LossRows loss(fields, rows);
  const auto [hit, spread] = fields.attr("coefficients").cast<std::pair<double, double>>();
  const auto z_weight = optional_number<double>(fields.attr("z_weight"));
  const double mass = optional_number<double>(fields.attr("mass")).value_or(fields.attr("classes").cast<double>());
  const auto reduction = fields.attr("reduction").cast<std::string>();
  const bool is_reduced = reduction != "none", has_value = loss.kind > Kind::ZLoss;

  const auto output = [&](const char* name, int64_t size) {
    return optional_vector<float>(results.attr(name), Dtype::Float32, size);
  };
  float *factors = output("factors", kFactorCount), *value = output("value", is_reduced ? 1 : rows);
  float *z_term = output("z_term", is_reduced ? 1 : rows), *logsumexp = output("logsumexp", rows);
  float* entropy = output("entropy", rows);
  auto* is_top1 = optional_vector<uint8_t>(results.attr("is_top1"), Dtype::Bool, rows);
  require(factors && value, "expected room for the factors and the value");
  const Stat last = entropy || is_top1 ? kIsTop1 : spread != 0 ? kNllSum : has_value ? kNll : kLogSumExp;
  const Stats stats(results.attr("stats"), rows, last);

  double total = 0, z_total = 0, weights = 0;
  int64_t kept = 0;
  for (int64_t row = 0; row < rows; ++row) {
    const double normaliser = stats(kLogSumExp, row), weight = loss.is_kept(row) ? loss.target_weight(row) : 0;
    const double own = loss.weighted(
        row, (has_value ? hit * weight * stats(kNll, row) : 0) + (spread != 0 ? spread * stats(kNllSum, row) : 0));
    const double z = z_weight ? loss.weighted(row, *z_weight * normaliser * normaliser) : 0;
    total += own, z_total += z, weights += weight, kept += loss.is_kept(row);
    if (is_reduced) continue;
    value[row] = own + z;
    if (z_term) z_term[row] = z;
    if (logsumexp) logsumexp[row] = normaliser;
    if (entropy) entropy[row] = stats(kEntropy, row);
    if (is_top1) is_top1[row] = stats(kIsTop1, row) > 0;
  }

  const auto share_of = [&](double sum) { return reduction != "mean" ? 1 : sum == 0 ? 0 : 1 / sum; };
  const double share = share_of(weights), z_share = share_of(kept);
  factors[kHit] = hit * share, factors[kSpread] = spread * share, factors[kSpreadMass] = spread * share * mass;
  factors[kZ] = 2 * z_weight.value_or(0) * z_share;
  if (is_reduced) *value = total * share + z_total * z_share;
  if (is_reduced && z_term) *z_term = z_total * z_share;
}

}  // namespace agron
