// Loads and stores of master weights and compact state. _backends/reference/storage.py defines the forms.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "memory.h"

namespace agron::cpu::AGRON_ISA {

template <class Raw, class T>
AGRON_INLINE Raw read_raw(const T* p) {
  Raw raw;
  __builtin_memcpy(&raw, p, sizeof(raw));
  return raw;
}

template <class Raw, class T>
AGRON_INLINE void write_raw(T* p, Raw raw) {
  __builtin_memcpy(p, &raw, sizeof(raw));
}

// The random bits of the vector that starts at an element with these.
AGRON_INLINE U32 dither_from(uint32_t first) {
  return first + by_lane<U32>([](uint32_t i) { return i * kGoldenRatio; });
}

// Slots. Only the first may be negative, and it takes the low half of the dither.

AGRON_INLINE void store_slot(float* p, F32 x, U32, bool) { store(p, Whole{}, x); }

AGRON_INLINE void store_slot(BFloat16* p, F32 x, U32 dither, bool is_first) {
  I32 bits = (I32)((U32)x + (is_first ? dither & 0xFFFF : dither >> 16));
  if (!is_first) bits = ((I32)x > 0) & (bits < 0x10000) ? I32{} + 0x10000 : bits;
  write_raw(p, high_halves((U32)bits));
}

constexpr int kBlockVectors = kCodeBlock / kLanes;

// Blocks of 8-bit codes as float32. It also prefetches the codes that follow these.
template <bool kSigned>
__attribute__((noinline)) void unpack(const char* codes, const float* scales, int size, float* out) {
  for (int64_t block = 0; block < size / kCodeBlock; ++block, codes += kCodeBlock, out += kCodeBlock) {
    const float scale = kSigned ? scales[block] : scales[block] * (1.0f / 65025);
    __builtin_prefetch(beyond(codes, size));
#pragma GCC unroll 8
    for (int i = 0; i < kCodeBlock; i += kLanes) {
      const U8 code = read_raw<U8>(codes + i);
      const F32 c = to_float(kSigned ? sign_extended(code) : zero_extended(code));
      store(out + i, Whole{}, scale * (kSigned ? c / (254 - abs(c)) : c * c));
    }
  }
}

// The largest magnitudes in kCount blocks, of which lane i has a part of block i % kCount. Each level of the tree
// halves two vectors into one, so a block costs one shuffle, where a maximum across its lanes would take up to four.
template <int kCount, bool kSigned>
AGRON_INLINE F32 block_maxima(const float* x) {
  if constexpr (kCount == 1) {
    F32 top = splat(0x1p-110f);
#pragma GCC unroll 8
    for (int i = 0; i < kCodeBlock; i += kLanes) {
      const F32 value = load(x + i, Whole{});
      top = max(kSigned ? abs(value) : value, top);
    }
    return top;
  } else {
    constexpr int kHalf = kCount / 2;
    const F32 a = block_maxima<kHalf, kSigned>(x), b = block_maxima<kHalf, kSigned>(x + kHalf * kCodeBlock);
    return max(alternate<kHalf>(a, b), swap_lanes<kHalf>(alternate<kHalf>(b, a)));
  }
}

// The reverse of `unpack`, by the closed forms of triton/storage.py. It reads x in whole groups of kLanes blocks.
template <bool kSigned>
__attribute__((noinline)) void pack(const float* x, int size, uint32_t first_dither, char* codes, float* scales) {
  constexpr float kShift = 0x1.8p23f;  // adding this leaves the nearest integer in the low bits
  U32 dither = dither_from(first_dither);
  for (int left = size / kCodeBlock; left > 0; left -= kLanes, scales += kLanes) {
    const int blocks = left < kLanes ? left : kLanes;
    const F32 tops = min(block_maxima<kLanes, kSigned>(x), splat(0x1p125f));
    const F32 inverses = (kSigned ? 1.0f : 65025.0f) / tops;
    blocks == kLanes ? store(scales, Whole{}, tops) : store(scales, Part{blocks}, tops);
    for (int block = 0; block < blocks; ++block, x += kCodeBlock, codes += kCodeBlock) {
      const F32 inverse = splat(inverses[block]);
      I32 made[kBlockVectors];
#pragma GCC unroll 8
      for (int k = 0; k < kBlockVectors; ++k, dither += kLanes * kGoldenRatio) {
        const F32 value = load(x + k * kLanes, Whole{});
        const F32 random = to_float((I32)(kSigned ? dither & 0xFFFF : dither >> 16));
        const F32 e = fma(random, splat(0x1p-16f), splat(0x1p-17f - 0.5f)), bend = fma(e, e, splat(-0.25f));
        F32 code;
        if constexpr (kSigned) {
          const F32 share = abs(value) * inverse, w = fma(share, splat(1 / 254.f), splat(1 / 254.f));
          code = (F32)((U32)min(share / w + fma(bend, w, -e), splat(127)) ^ ((U32)value & 0x80000000));
        } else {
          code = min(sqrt(max(fma(value, inverse, bend), splat(1))) - e, splat(255));
          code = (I32)value > 0 ? code : F32{};
        }
        made[k] = (I32)(code + kShift);
      }
#pragma GCC unroll 8
      for (int k = 0; k < kBlockVectors; ++k) write_raw(codes + k * kLanes, low_bytes(made[k]));
    }
  }
}

// A float32 as the bits of a 16-bit float whose mantissa is 16 bits longer, and back.

AGRON_INLINE U32 extended(const BFloat16*, F32 x) { return x != x ? U32{} + 0x7FC00000 : (U32)x; }
AGRON_INLINE F32 from_extended(const BFloat16*, U32 bits) { return (F32)bits; }

AGRON_INLINE U32 extended(const Float16*, F32 x) {
  const F32 size = min(abs(x), splat(0x1p16f));
  const U32 small = (U32)truncated(min(size, splat(0x1p-14f)) * 0x1p40f);
  const U32 magnitude = size < 0x1p-14f ? small : ((U32)size - (112 << 23)) << 3;
  return (x != x ? U32{} + 0x7E000000 : magnitude) | ((U32)x & 0x80000000);
}

AGRON_INLINE F32 from_extended(const Float16*, U32 bits) {
  const I32 magnitude = (I32)(bits & 0x7FFFFFFF);
  const I32 normal = (magnitude >> 3) + (magnitude < 0x7C000000 ? I32{} + (112 << 23) : I32{} + (224 << 23));
  return (F32)((U32)(magnitude < 1 << 26 ? (I32)(to_float(magnitude) * 0x1p-40f) : normal) | (bits & 0x80000000));
}

// The master weights of parameters of type P, with residuals of type R. float32 parameters have none.
template <class P, class R>
struct Weights {
  P* param;
  R* residual;

  AGRON_INLINE F32 read(int64_t i) const {
    if constexpr (sizeof(P) == 4) {
      return load(param + i, Whole{});
    } else if constexpr (sizeof(R) == 4) {
      const F32 p = load(param + i, Whole{}), master = p + load(residual + i, Whole{});
      return rounded(param, master) == p ? master : p;  // otherwise somebody has overwritten the weight
    } else {
      const U32 bits = as_high_halves(read_raw<U16>(param + i));
      const U32 longer = bits + (sizeof(R) == 2 ? (U32)((I32)as_high_halves(read_raw<U16>(residual + i)) >> 16)
                                                : (U32)sign_extended(read_raw<U8>(residual + i)) << 8);
      return from_extended(param, (I32)(longer ^ bits) < 0 ? bits : longer);  // a weight of 0 cannot shrink
    }
  }

  // Returns the weights as the model now sees them.
  AGRON_INLINE F32 write(int64_t i, F32 master, [[maybe_unused]] U32 dither) const {
    if constexpr (sizeof(P) == 4 || sizeof(R) == 4) {
      const F32 stored = rounded(param, master);
      store(param + i, Whole{}, master);
      if constexpr (sizeof(P) == 2) store(residual + i, Whole{}, master - stored);
      return stored;
    } else {
      const U32 bits = extended(param, master) + (sizeof(R) == 1 ? dither >> 24 : U32{});
      const U16 stored = high_halves(bits + 0x8000);
      write_raw(param + i, stored);
      if constexpr (sizeof(R) == 2) write_raw(residual + i, high_halves(bits << 16));
      if constexpr (sizeof(R) == 1) write_raw(residual + i, low_bytes((I32)bits >> 8));
      return decode(param, stored);
    }
  }
};

}  // namespace agron::cpu::AGRON_ISA
