// Elementary functions on vectors. Each polynomial is a minimax fit on the stated range, with the stated error.
#pragma once

#include "vec.h"

namespace agron::cpu::AGRON_ISA {

constexpr float kInfinity = __builtin_inff(), kLargest = __FLT_MAX__, kLn2 = 0.693147181f;

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
AGRON_INLINE F32 polynomial([[maybe_unused]] F32 x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(c0);
  } else {
    return fma(polynomial(x, rest...), x, splat(c0));
  }
}

// exp(x) = mantissa * power, kept apart so that a caller can multiply and add them in one instruction.
struct Exp {
  F32 mantissa, power;
};

// For x <= 0 or NaN. Exactly 1 at 0, and exactly 0 below -87.7.
AGRON_INLINE Exp split_exp(F32 x) {
  constexpr float kShift = 0x1.8p23f + 127;  // adding this leaves the biased exponent in the low bits
  x = max(splat(-88), x);
  const F32 shifted = fma(x, splat(1.44269504f), splat(kShift));
  const F32 r = fma(shifted - kShift, splat(-kLn2), x);  // |r| <= ln(2) / 2: relative error 9e-8
  return {polynomial(r, 1, 0.999999702f, 0.499991506f, 0.166676357f, 0.0418979302f, 0.00829031505f),
          (F32)((U32)shifted << 23)};
}

AGRON_INLINE F32 exp(F32 x) {
  const Exp e = split_exp(x);
  return e.mantissa * e.power;
}

// exp(x) - 1 - x for |x| < kCurveRange, by its series: relative error 4e-8.
constexpr float kCurveRange = 0.5f;
AGRON_INLINE F32 curve(F32 x) {
  return x * x * polynomial(x, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f, 1 / 40320.f);
}

// log(x) = exponent * ln(2) + rest, kept apart so that a difference of logs loses nothing.
struct Log {
  F32 exponent, rest;
};

// For normal x > 0.
AGRON_INLINE Log split_log(F32 x) {
  const I32 exponent = ((I32)x - 0x3F3504F3) >> 23;
  const F32 f = (F32)((U32)x - ((U32)exponent << 23)) - 1;  // 1 + f in [sqrt(1/2), sqrt(2)): relative error 2e-7
  return {to_float(exponent), f * polynomial(f, 1, -0.500003219f, 0.333347142f, -0.249712288f, 0.199068815f,
                                             -0.172432274f, 0.161805138f, -0.100823849f)};
}

AGRON_INLINE F32 log(F32 x) {
  const Log parts = split_log(x);
  return fma(parts.exponent, splat(kLn2), parts.rest);
}

AGRON_INLINE F32 tanh(F32 x) {
  // Near 0 the quotient cancels, so a polynomial serves |x| < 0.55: relative error 1e-9.
  const F32 e = exp(-2 * abs(x));
  const F32 far = (F32)((U32)((1 - e) / (1 + e)) | ((U32)x & 0x80000000));
  const F32 near = x * polynomial(x * x, 1, -0.333333164f, 0.13332586f, -0.0538523085f, 0.0210716762f, -0.0062742359f);
  return abs(x) < 0.55f ? near : far;
}

// sin(pi x) and cos(pi x) for |x| <= 1: absolute errors 6e-6 and 8e-7.
AGRON_INLINE F32 sin_pi(F32 x) {
  return x * polynomial(x * x, 3.14152789f, -5.16640186f, 2.54271293f, -0.58185935f, 0.0640261397f);
}
AGRON_INLINE F32 cos_pi(F32 x) {
  return polynomial(x * x, 0.999999225f, -4.93474579f, 4.05804539f, -1.33238137f, 0.229664356f, -0.0205828436f);
}

}  // namespace agron::cpu::AGRON_ISA
