// The named tuples of loss_protocol.py as checked pointers, and the primitives that take them.
#pragma once

#include "matrix.h"

namespace agron {

enum class Kind { LogSumExp, ZLoss, CrossEntropy, Tokens, SoftTarget, ForwardKL, ReverseKL, Mixture };
enum Stat { kMax, kLogSum, kLogSumExp, kNll, kNllSum, kEntropy, kIsTop1 };
enum PairStat { kValue = kNll, kOtherValue, kOtherMax, kOtherLogSum, kLogRatio };
enum Factor { kHit, kSpread, kSpreadMass, kZ, kFactorCount };

// What a `Loss` says of each of its rows.
struct LossRows {
  Kind kind;
  const uint8_t* keep;
  const int64_t* target;
  const float *target_weights, *row_weights;
  int64_t ignore_index;

  LossRows(py::handle loss, int64_t rows)
      : kind(static_cast<Kind>(loss.attr("kind").cast<int>())),
        keep(optional_vector<uint8_t>(loss.attr("keep"), Dtype::Bool, rows)),
        target(optional_vector<int64_t>(loss.attr("target"), Dtype::Int64, rows)),
        target_weights(optional_vector<float>(loss.attr("target_weight"), Dtype::Float32, rows)),
        row_weights(optional_vector<float>(loss.attr("row_weight"), Dtype::Float32, rows)),
        ignore_index(loss.attr("ignore_index").cast<int64_t>()) {}

  bool is_kept(int64_t row) const { return keep ? keep[row] : !target || target[row] != ignore_index; }
  float target_weight(int64_t row) const { return target_weights ? target_weights[row] : 1; }
  double weighted(int64_t row, double value) const {
    return !row_weights ? value : row_weights[row] == 0 ? 0 : value * row_weights[row];
  }
};

// The statistics of all rows, of which those up to `last_needed` must be there.
struct Stats {
  int64_t rows, count;
  float* values;

  Stats(py::handle tensor, int64_t rows, int last_needed) : rows(rows) {
    const TensorView view(tensor);
    require(view.ndim == 2 && view.shape[0] > last_needed, "the number of statistics for each row is wrong");
    count = view.shape[0], values = vector_of<float>(view, Dtype::Float32, count * rows);
  }
  float& operator()(int64_t stat, int64_t row) const { return values[stat * rows + row]; }
};

struct Factors {
  const float* values;

  explicit Factors(py::handle tensor) : values(vector_of<float>(TensorView(tensor), Dtype::Float32, kFactorCount)) {}
  float operator[](Factor which) const { return values[which]; }
  float z_slope(float logsumexp) const { return values[kZ] == 0 ? 0 : values[kZ] * logsumexp; }
};

// The caller allocates all results. `loss`, `upstream` and `results` are named tuples, and the rest are tensors.
void row_stats(py::handle logits, py::handle loss, py::handle stats, int threads);
void pair_stats(py::handle logits, py::handle other, py::handle loss, py::handle stats, int threads);
void mixture_sums(py::handle logits, py::handle other, py::handle loss, py::handle stats, int threads);
void finish(py::handle loss, py::handle results);
void row_grad(py::handle logits, py::handle loss, py::handle stats, py::handle factors, py::handle upstream,
              py::handle out, int threads);
void pair_grad(py::handle logits, py::handle other, py::handle loss, py::handle stats, py::handle factors,
               py::handle upstream, py::handle out, int threads);

}  // namespace agron
