// The arithmetic of each optimizer. _backends/reference/rules.py has the same rules in plain PyTorch.
//
// A rule is a struct with these members. step_kernel.h does everything else.
//
//   kName, kSlots   its name, and how many values of state it keeps for each weight
//   Settings        a parameter group's hyperparameters, as doubles in the order of its `Rule` in Python
//   Factors         the float32 numbers that all elements of a tensor share
//   prepare         turns the settings and the tensor's step count t, which is 1 at the first step, into Factors
//   update          changes the state, and returns what to subtract from the weights p, given their gradients g
#pragma once

#include "functions.h"

namespace agron::cpu::AGRON_ISA {

// v = keep * v + rate * g * g. Returns the square root of that.
AGRON_INLINE F32 update_mean_square(F32& v, F32 g, float keep, float rate) {
  v = fma(rate * g, g, keep * v);
  return sqrt(v);
}

// The same, but right for values of v below 1.2e-38 too. The kernels run with denormal numbers flushed to zero, because
// processors are very slow on them. So lanes with small values are scaled up, and a denormal v is read and written as
// an integer: its bits are its value times 2^149.
AGRON_INLINE F32 update_small_mean_square(F32& v, F32 g, float keep, float rate) {
  const I32 is_small = (v < 0x1p-80f) & (abs(g) < 0x1p-40f);
  const F32 raised = (U32)v < 0x800000 ? to_float((I32)v) * 0x1p-29f : v * 0x1p120f;
  F32 w = is_small ? raised : v;
  const F32 root = update_mean_square(w, is_small ? g * 0x1p60f : g, keep, rate);
  const U32 rounded = (U32)(w * 0x1p29f + 0x1p23f) - (U32)splat(0x1p23f);
  const F32 denormal = (F32)(rounded | ((U32)(w > 0) & (U32)(rounded == 0) & 1));  // a positive value stays positive
  v = is_small ? (w < 0x1p-6f ? denormal : w * 0x1p-120f) : w;
  return is_small ? root * 0x1p-60f : root;
}

struct AdamW {
  static constexpr const char* kName = "adamw";
  static constexpr int kSlots = 2;

  struct Settings {
    double lr, beta1, beta2, eps, weight_decay;
  };

  struct Factors {
    float rate1, beta2, rate2, eps, decay, step_size, root_correction;
    bool eps_is_tiny;  // so tiny that the root of a denormal second moment would show beside it
  };

  static Factors prepare(const Settings& s, double t) {
    Factors f;
    f.rate1 = 1 - s.beta1, f.beta2 = s.beta2, f.rate2 = 1 - s.beta2, f.decay = s.lr * s.weight_decay;
    f.eps = s.eps > __FLT_MIN__ ? s.eps : __FLT_MIN__;  // a weight that has had no gradient gets 0 / eps, never 0 / 0
    f.step_size = s.lr / (1 - __builtin_pow(s.beta1, t));
    f.root_correction = 1 / __builtin_sqrt(1 - __builtin_pow(s.beta2, t));
    f.eps_is_tiny = s.eps * 0x1p-24 < __builtin_sqrt(__FLT_MIN__ / (1 - s.beta2));
    return f;
  }

  static AGRON_INLINE F32 update(F32 g, F32 p, F32 (&state)[kSlots], const Factors& f) {
    auto& [m, v] = state;
    m = fma(splat(f.rate1), g - m, m);
    const F32 root = __builtin_expect(f.eps_is_tiny, false) ? update_small_mean_square(v, g, f.beta2, f.rate2)
                                                            : update_mean_square(v, g, f.beta2, f.rate2);
    return fma(splat(f.decay), p, f.step_size * m / fma(root, splat(f.root_correction), splat(f.eps)));
  }
};

template <class... Rule>
struct RuleList {};

using Rules = RuleList<AdamW>;

}  // namespace agron::cpu::AGRON_ISA
