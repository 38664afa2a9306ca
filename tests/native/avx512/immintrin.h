// The AVX-512 intrinsics that the kernels use, lane by lane, to run their 16-lane build on any x86-64 processor.
#pragma once

#include <cstdint>

#define __AVX512F__ 1
#define _MM_FROUND_TO_NEAREST_INT 0

template <class T, int N>
using Lanes __attribute__((vector_size(sizeof(T) * N))) = T;
using Floats = Lanes<float, 16>;
using Doubles = Lanes<double, 8>;
using __m256 = Lanes<float, 8>;
using __m128i = Lanes<long long, 2>;
using __m256i = Lanes<long long, 4>;
using __m512i = Lanes<long long, 8>;

#define LANEWISE(T, N, value)                 \
  Lanes<T, N> out;                            \
  for (int i = 0; i < N; ++i) out[i] = value; \
  return out;

inline auto _mm512_max_ps(Floats a, Floats b) { return a > b ? a : b; }
inline auto _mm512_min_ps(Floats a, Floats b) { return a < b ? a : b; }
inline auto _mm512_sqrt_ps(Floats a) { LANEWISE(float, 16, __builtin_sqrtf(a[i])) }
inline auto _mm512_fmadd_ps(Floats a, Floats b, Floats c) { LANEWISE(float, 16, __builtin_fmaf(a[i], b[i], c[i])) }
inline auto _mm512_fmadd_pd(Doubles a, Doubles b, Doubles c) { LANEWISE(double, 8, __builtin_fma(a[i], b[i], c[i])) }
inline auto _mm512_mul_epu32(__m512i a, __m512i b) { LANEWISE(uint64_t, 8, uint64_t{uint32_t(a[i])} * uint32_t(b[i])) }
inline auto _mm512_unpacklo_ps(Floats a, Floats b) { LANEWISE(float, 16, (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2]) }
inline auto _mm512_unpackhi_ps(Floats a, Floats b) { LANEWISE(float, 16, (i % 2 ? b : a)[i / 4 * 4 + i % 4 / 2 + 2]) }
inline auto _mm512_cvtps_ph(Floats a, int) { LANEWISE(_Float16, 16, a[i]) }
inline auto _mm512_cvtph_ps(__m256i a) { LANEWISE(float, 16, ((Lanes<_Float16, 16>)a)[i]) }
inline auto _mm512_cvtepu16_epi32(__m256i a) { LANEWISE(uint32_t, 16, ((Lanes<uint16_t, 16>)a)[i]) }
inline auto _mm512_cvtepi32_epi16(__m512i a) { LANEWISE(uint16_t, 16, ((Lanes<uint32_t, 16>)a)[i]) }
inline auto _mm512_cvtepi8_epi32(__m128i a) { LANEWISE(int32_t, 16, ((Lanes<int8_t, 16>)a)[i]) }
inline auto _mm512_cvtepu8_epi32(__m128i a) { LANEWISE(int32_t, 16, ((Lanes<uint8_t, 16>)a)[i]) }
inline auto _mm512_cvtepi32_epi8(__m512i a) { LANEWISE(uint8_t, 16, ((Lanes<uint32_t, 16>)a)[i]) }
inline auto _mm512_cvtps_pd(__m256 a) { LANEWISE(double, 8, a[i]) }
inline auto _mm512_castps512_ps256(Floats a) { LANEWISE(float, 8, a[i]) }
inline auto _mm512_extractf64x4_pd(Doubles a, int half) { LANEWISE(double, 4, a[4 * half + i]) }
