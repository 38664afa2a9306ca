// The arithmetic of each optimizer. _backends/reference/rules.py has the same rules in plain PyTorch.
//
// A rule is a struct with these members. step_kernel.h does everything else.
//
//   kName, kSlots   its name, and how many values of state it keeps for each weight. One name may have several counts
//   kHasPreview     whether the frame looks at its direction before the step
//   Settings        a parameter group's hyperparameters, as doubles in the order of its `Rule` in Python
//   Factors         the float32 numbers that all elements of a tensor share. The first two are the rate and the decay.
//                   If the step has norms, the third is 0 unless their ratio applies
//   prepare         turns the settings and the tensor's step count t, which is 1 at the first step, into Factors
//   direction       changes the state, and returns the direction of the weights p, given their gradients g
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

// The square root of a number that may be denormal.
AGRON_INLINE F32 small_root(F32 v) { return (U32)v < 0x800000 ? sqrt(2 * to_float((I32)v)) * 0x1p-75f : sqrt(v); }

// With a third slot, this can be AMSGrad.
template <int kCount>
struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr int kSlots = kCount;
  static constexpr bool kHasPreview = false;

  struct Settings {
    double lr, beta1, beta2, eps, weight_decay, amsgrad, decoupled_weight_decay;
  };

  struct Factors {
    float rate, decay, coupled_decay, rate1, beta2, rate2, eps, root_correction;
    bool amsgrad;
    bool eps_is_tiny;  // so tiny that the root of a denormal second moment would show beside it
  };

  static Factors prepare(const Settings& s, double t) {
    Factors f;
    f.rate = s.lr / (1 - __builtin_pow(s.beta1, t));
    f.decay = s.decoupled_weight_decay ? s.lr * s.weight_decay : 0;
    f.coupled_decay = s.decoupled_weight_decay ? 0 : s.weight_decay;
    f.rate1 = 1 - s.beta1, f.beta2 = s.beta2, f.rate2 = 1 - s.beta2, f.amsgrad = s.amsgrad;
    f.eps = s.eps > __FLT_MIN__ ? s.eps : __FLT_MIN__;  // a weight that has had no gradient gets 0 / eps, never 0 / 0
    f.root_correction = 1 / __builtin_sqrt(1 - __builtin_pow(s.beta2, t));
    f.eps_is_tiny = s.eps * 0x1p-24 < __builtin_sqrt(__FLT_MIN__ / (1 - s.beta2));
    return f;
  }

  static AGRON_INLINE F32 direction(F32 g, F32 p, F32* state, const Factors& f) {
    F32 &m = state[0], &v = state[1];
    g = fma(splat(f.coupled_decay), p, g);
    m = fma(splat(f.rate1), g - m, m);
    F32 root = __builtin_expect(f.eps_is_tiny, false) ? update_small_mean_square(v, g, f.beta2, f.rate2)
                                                      : update_mean_square(v, g, f.beta2, f.rate2);
    if constexpr (kSlots == 3) {
      if (f.amsgrad) {  // the bits of denormal numbers compare rightly too
        state[2] = (I32)v > (I32)state[2] ? v : state[2];
        root = f.eps_is_tiny ? small_root(state[2]) : sqrt(state[2]);
      }
    }
    return m / fma(root, splat(f.root_correction), splat(f.eps));
  }
};

// Without a slot, there is no momentum.
template <int kCount>
struct SGD {
  static constexpr const char* kName = "sgd";
  static constexpr int kSlots = kCount;
  static constexpr bool kHasPreview = false;

  struct Settings {
    double lr, momentum, dampening, weight_decay, nesterov;
  };

  struct Factors {
    float rate, decay, coupled_decay, keep, intake, of_gradient, of_momentum;
  };

  static Factors prepare(const Settings& s, double t) {
    const float lr = s.lr, weight_decay = s.weight_decay, momentum = s.momentum, intake = t == 1 ? 1 : 1 - s.dampening;
    if (s.momentum == 0) return {lr, 0, weight_decay, 1, 0, 1, 0};  // a buffer that exists stays as it is
    return {lr, 0, weight_decay, momentum, intake, s.nesterov ? 1.0f : 0.0f, s.nesterov ? momentum : 1};
  }

  static AGRON_INLINE F32 direction(F32 g, F32 p, [[maybe_unused]] F32* state, const Factors& f) {
    g = fma(splat(f.coupled_decay), p, g);
    if constexpr (kSlots == 0) {
      return g;
    } else {
      state[0] = fma(splat(f.keep), state[0], f.intake * g);
      return fma(splat(f.of_momentum), state[0], f.of_gradient * g);
    }
  }
};

struct Lion {
  static constexpr const char* kName = "lion";
  static constexpr int kSlots = 1;
  static constexpr bool kHasPreview = false;

  struct Settings {
    double lr, beta1, beta2, weight_decay;
  };

  struct Factors {
    float rate, decay, beta1, rate1, beta2, rate2;
  };

  static Factors prepare(const Settings& s, double) {
    Factors f;
    f.rate = s.lr, f.decay = s.lr * s.weight_decay;
    f.beta1 = s.beta1, f.rate1 = 1 - s.beta1, f.beta2 = s.beta2, f.rate2 = 1 - s.beta2;
    return f;
  }

  static AGRON_INLINE F32 direction(F32 g, F32, F32* state, const Factors& f) {
    const F32 mix = fma(splat(f.beta1), state[0], f.rate1 * g);
    state[0] = fma(splat(f.beta2), state[0], f.rate2 * g);
    return to_float((mix < 0) - (mix > 0));  // a comparison gives -1 where it holds
  }
};

struct LAMB {
  static constexpr const char* kName = "lamb";
  static constexpr int kSlots = 2;
  static constexpr bool kHasPreview = true;

  struct Settings {
    double lr, beta1, beta2, eps, weight_decay, always_adapt;
  };

  struct Factors {
    float rate, decay, adapts;
    Adam<2>::Factors adam;  // at a learning rate of 1
  };

  static Factors prepare(const Settings& s, double t) {
    return {static_cast<float>(s.lr), 0, s.always_adapt || s.weight_decay ? 1.0f : 0.0f,
            Adam<2>::prepare({1, s.beta1, s.beta2, s.eps, s.weight_decay, false, true}, t)};
  }

  static AGRON_INLINE F32 direction(F32 g, F32 p, F32* state, const Factors& f) {
    return fma(splat(f.adam.decay), p, f.adam.rate * Adam<2>::direction(g, p, state, f.adam));
  }
};

// Its direction is orthogonalised between the preview and the step.
struct Muon {
  static constexpr const char* kName = "muon";
  static constexpr int kSlots = 1;
  static constexpr bool kHasPreview = true;

  struct Settings {
    double lr, beta1, beta2, adam_eps, weight_decay, momentum, nesterov, use_muon;
  };

  struct Factors {
    float rate, decay, keep, intake;
    bool nesterov;
  };

  static Factors prepare(const Settings& s, double) {
    Factors f;
    f.rate = s.lr, f.decay = s.lr * s.weight_decay, f.keep = s.momentum, f.intake = 1 - s.momentum;
    f.nesterov = s.nesterov;
    return f;
  }

  static AGRON_INLINE F32 direction(F32 g, F32, F32* state, const Factors& f) {
    state[0] = fma(splat(f.keep), state[0], f.intake * g);
    return f.nesterov ? fma(splat(f.keep), state[0], f.intake * g) : state[0];
  }
};

// What Muon does with a weight that is no matrix.
struct MuonsAdamW : Adam<2> {
  static constexpr const char* kName = Muon::kName;
  using Settings = Muon::Settings;

  static Factors prepare(const Settings& s, double t) {
    return Adam::prepare({s.lr, s.beta1, s.beta2, s.adam_eps, s.weight_decay, false, true}, t);
  }
};

template <class... Rule>
struct RuleList {};

using Rules = RuleList<Adam<2>, Adam<3>, SGD<0>, SGD<1>, Lion, LAMB, Muon, MuonsAdamW>;

}  // namespace agron::cpu::AGRON_ISA
