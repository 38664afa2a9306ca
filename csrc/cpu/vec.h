// The vector types, and the few operations that the compiler's vector extensions lack. All intrinsics are here.
#pragma once

#include <cstdint>
#include <utility>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#else
#error "the kernels need x86-64 or AArch64"
#endif

#define AGRON_INLINE inline __attribute__((always_inline))
#define AGRON_LAMBDA __attribute__((always_inline))

namespace agron::cpu::AGRON_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define AGRON_X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define AGRON_X86(name) _mm256_##name
#elif defined(__x86_64__)
constexpr int kLanes = 4;
#define AGRON_X86(name) _mm_##name
#else
constexpr int kLanes = 4;
#endif

// A C-style cast between two of these keeps the bits.
typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef double F64 __attribute__((vector_size(4 * kLanes)));
typedef uint64_t U64 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(2 * kLanes)));
typedef uint8_t U8 __attribute__((vector_size(kLanes)));

AGRON_INLINE F32 splat(float x) { return x - F32{}; }
AGRON_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }
AGRON_INLINE I32 truncated(F32 x) { return __builtin_convertvector(x, I32); }
AGRON_INLINE F32 abs(F32 x) { return (F32)((U32)x & 0x7FFFFFFF); }

#ifdef __x86_64__

typedef long long Bits __attribute__((vector_size(4 * kLanes)));

// Both give b where either is NaN.
AGRON_INLINE F32 max(F32 a, F32 b) { return AGRON_X86(max_ps)(a, b); }
AGRON_INLINE F32 min(F32 a, F32 b) { return AGRON_X86(min_ps)(a, b); }
AGRON_INLINE F32 sqrt(F32 x) { return AGRON_X86(sqrt_ps)(x); }

// The full products of the low halves.
AGRON_INLINE U64 multiply_wide(U64 a, U64 b) { return (U64)AGRON_X86(mul_epu32)((Bits)a, (Bits)b); }

// (a0 b0 a1 b1) and (a2 b2 a3 b3), in each group of four lanes.
AGRON_INLINE F32 zip_low(F32 a, F32 b) { return AGRON_X86(unpacklo_ps)(a, b); }
AGRON_INLINE F32 zip_high(F32 a, F32 b) { return AGRON_X86(unpackhi_ps)(a, b); }

#endif

#if defined(__AVX512F__) || defined(__AVX2__)
AGRON_INLINE F32 fma(F32 a, F32 b, F32 c) { return AGRON_X86(fmadd_ps)(a, b, c); }
AGRON_INLINE F64 fma(F64 a, F64 b, F64 c) { return AGRON_X86(fmadd_pd)(a, b, c); }
AGRON_INLINE U16 to_half(F32 x) { return (U16)AGRON_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT); }
#endif

#if defined(__AVX512F__)

AGRON_INLINE F32 from_half(U16 x) { return _mm512_cvtph_ps((__m256i)x); }
AGRON_INLINE U32 as_high_halves(U16 x) { return (U32)_mm512_cvtepu16_epi32((__m256i)x) << 16; }
AGRON_INLINE U16 high_halves(U32 x) { return (U16)_mm512_cvtepi32_epi16((Bits)(x >> 16)); }
AGRON_INLINE I32 sign_extended(U8 x) { return (I32)_mm512_cvtepi8_epi32((__m128i)x); }
AGRON_INLINE I32 zero_extended(U8 x) { return (I32)_mm512_cvtepu8_epi32((__m128i)x); }
AGRON_INLINE U8 low_bytes(I32 x) { return (U8)_mm512_cvtepi32_epi8((Bits)x); }
AGRON_INLINE F64 low_doubles(F32 x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
AGRON_INLINE F64 high_doubles(F32 x) { return _mm512_cvtps_pd((__m256)_mm512_extractf64x4_pd((F64)x, 1)); }

#elif defined(__AVX2__)

AGRON_INLINE F32 from_half(U16 x) { return _mm256_cvtph_ps((__m128i)x); }
AGRON_INLINE U32 as_high_halves(U16 x) {  // a broadcast from memory is free, so this is one shuffle
  const U32 places = U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return (U32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)x), (Bits)places);
}
AGRON_INLINE U16 high_halves(U32 x) {
  const Bits shifted = (Bits)(x >> 16);
  return (U16)_mm_packus_epi32(_mm256_castsi256_si128(shifted), _mm256_extracti128_si256(shifted, 1));
}
AGRON_INLINE I32 sign_extended(U8 x) { return (I32)_mm256_cvtepi8_epi32(__m128i{(long long)x, 0}); }
AGRON_INLINE I32 zero_extended(U8 x) { return (I32)_mm256_cvtepu8_epi32(__m128i{(long long)x, 0}); }
AGRON_INLINE U8 low_bytes(I32 x) {
  const Bits first = _mm256_shuffle_epi8((Bits)x, (Bits)(U32{} + 0x0C080400));  // in each word of each half
  return (U8)_mm_unpacklo_epi32(_mm256_castsi256_si128(first), _mm256_extracti128_si256(first, 1))[0];
}
AGRON_INLINE F64 low_doubles(F32 x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
AGRON_INLINE F64 high_doubles(F32 x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }

#elif defined(__x86_64__)

AGRON_INLINE F32 fma(F32 a, F32 b, F32 c) { return a * b + c; }
AGRON_INLINE F64 fma(F64 a, F64 b, F64 c) { return a * b + c; }
AGRON_INLINE U32 as_high_halves(U16 x) { return (U32)_mm_unpacklo_epi16(Bits{}, Bits{(long long)x, 0}); }
AGRON_INLINE U16 high_halves(U32 x) { return (U16)_mm_packs_epi32((Bits)((I32)x >> 16), Bits{})[0]; }
AGRON_INLINE I32 sign_extended(U8 x) {
  const Bits halves = _mm_unpacklo_epi8(Bits{}, _mm_cvtsi32_si128((int)x));
  return (I32)_mm_unpacklo_epi16(Bits{}, halves) >> 24;
}
AGRON_INLINE I32 zero_extended(U8 x) { return sign_extended(x) & 0xFF; }
AGRON_INLINE U8 low_bytes(I32 x) {
  return (U8)_mm_cvtsi128_si32(_mm_packus_epi16(_mm_packs_epi32((Bits)(x & 0xFF), Bits{}), Bits{}));
}
AGRON_INLINE F64 low_doubles(F32 x) { return _mm_cvtps_pd(x); }
AGRON_INLINE F64 high_doubles(F32 x) { return _mm_cvtps_pd(_mm_movehl_ps(x, x)); }

// SSE2 has no float16. Neither conversion passes through a float32 denormal, which might be flushed.
AGRON_INLINE F32 from_half(U16 x) {
  const I32 bits = (I32)(as_high_halves(x) >> 16), magnitude = bits & 0x7FFF;
  const I32 normal = (magnitude << 13) + (112 << 23);
  const I32 finite = magnitude < 0x400 ? (I32)(to_float(magnitude) * 0x1p-24f) : normal;
  return (F32)((U32)(magnitude >= 0x7C00 ? normal | 0x7F800000 : finite) | (U32)(bits & 0x8000) << 16);
}

AGRON_INLINE U16 to_half(F32 x) {
  const F32 capped = min(abs(x), splat(65536));
  const I32 bits = (I32)capped;
  const I32 normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  const I32 denormal = (I32)(capped + 0.5f) - (I32)splat(0.5f);  // the sum rounds to units of 2^-24
  const I32 magnitude = x != x ? I32{} + 0x7E00 : capped < 0x1p-14f ? denormal : normal;
  return high_halves((U32)magnitude << 16 | ((U32)x & 0x80000000));
}

#else

AGRON_INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }
AGRON_INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
AGRON_INLINE F32 sqrt(F32 x) { return vsqrtq_f32(x); }
AGRON_INLINE U64 multiply_wide(U64 a, U64 b) {
  return (U64)vmull_u32(vmovn_u64((uint64x2_t)a), vmovn_u64((uint64x2_t)b));
}
AGRON_INLINE F32 zip_low(F32 a, F32 b) { return vzip1q_f32(a, b); }
AGRON_INLINE F32 zip_high(F32 a, F32 b) { return vzip2q_f32(a, b); }
AGRON_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
AGRON_INLINE F64 fma(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
AGRON_INLINE F32 from_half(U16 x) { return vcvt_f32_f16((float16x4_t)x); }
AGRON_INLINE U16 to_half(F32 x) { return (U16)vcvt_f16_f32(x); }
AGRON_INLINE U32 as_high_halves(U16 x) { return vshll_n_u16(x, 16); }
AGRON_INLINE U16 high_halves(U32 x) { return vshrn_n_u32(x, 16); }
AGRON_INLINE I32 sign_extended(U8 x) { return (I32)(__builtin_convertvector(x, U32) << 24) >> 24; }
AGRON_INLINE I32 zero_extended(U8 x) { return __builtin_convertvector(x, I32); }
AGRON_INLINE U8 low_bytes(I32 x) { return __builtin_convertvector(x, U8); }
AGRON_INLINE F64 low_doubles(F32 x) { return vcvt_f64_f32(vget_low_f32(x)); }
AGRON_INLINE F64 high_doubles(F32 x) { return vcvt_high_f64_f32(x); }

#endif

template <class Vector>
constexpr unsigned kLanesOf = sizeof(Vector) / sizeof(Vector{}[0]);

// Lane i holds f(i).
template <class Vector, class Function>
AGRON_INLINE Vector by_lane(Function f) {
  Vector v{};
  for (unsigned i = 0; i < kLanesOf<Vector>; ++i) v[i] = f(i);
  return v;
}

// Lane i gets lane Pattern::at(i) of a and b laid end to end. The pack makes the pattern a constant, which from a loop
// it may not be.
template <class Pattern, class Vector, unsigned... kLane>
AGRON_INLINE Vector shuffled(Vector a, Vector b, std::integer_sequence<unsigned, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(kLane, sizeof...(kLane))...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::at(kLane, sizeof...(kLane))...});
#endif
}

template <unsigned kDistance, unsigned kRun>
struct Swap {
  static constexpr unsigned at(unsigned lane, unsigned lanes) { return (lane ^ kDistance) + (lane & kRun ? lanes : 0); }
};

// Lane i gets lane i ^ kDistance.
template <unsigned kDistance, class Vector>
AGRON_INLINE Vector swap_lanes(Vector v) {
  return shuffled<Swap<kDistance, 0>>(v, v, std::make_integer_sequence<unsigned, kLanesOf<Vector>>{});
}

// kRun lanes of a, then kRun lanes of b, and so on. No lane moves.
template <unsigned kRun>
AGRON_INLINE F32 alternate(F32 a, F32 b) {
  return shuffled<Swap<0, kRun>>(a, b, std::make_integer_sequence<unsigned, kLanes>{});
}

// Combines all lanes as a tree, and leaves the result in each. `combine` takes vectors.
template <class Vector, class Combine, unsigned kDistance = kLanesOf<Vector> / 2>
AGRON_INLINE Vector in_all_lanes(Vector v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v;
  } else {
    return in_all_lanes<Vector, Combine, kDistance / 2>(combine(v, swap_lanes<kDistance>(v)), combine);
  }
}

template <class Vector, class Combine>
AGRON_INLINE auto across_lanes(Vector v, Combine combine) {
  return in_all_lanes(v, combine)[0];
}

template <class Vector>
AGRON_INLINE auto sum_of_lanes(Vector v) {
  return across_lanes(v, [](Vector a, Vector b) { return a + b; });
}

}  // namespace agron::cpu::AGRON_ISA
