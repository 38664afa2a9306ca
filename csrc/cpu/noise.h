// The noise stream that _backends/reference/noise.py defines: Philox4x32-10 and Box-Muller.
#pragma once

#include "functions.h"
#include "kernels.h"
#include "memory.h"

namespace agron::cpu::AGRON_ISA {

class NormalStream {
 public:
  static constexpr int kTile = 512;

  explicit NormalStream(const Noise& noise) : position_(U64{} + noise.position), count_(U64{} + noise.count) {
    uint32_t low = noise.key, high = noise.key >> 32;
    for (auto& key : keys_) {
      key[0] = U64{} + low, key[1] = U64{} + high;
      low += 0x9E3779B9, high += 0xBB67AE85;
    }
  }

  // Returns `size` <= kTile numbers from `index` on, valid until the next call. Each stage is a loop of its own, as one
  // long chain of dependent operations would not fit the processor's scheduler.
  __attribute__((noinline)) const float* at(uint64_t index, int size) {
    const int skipped = index % 4, groups = (skipped + size + kStep - 1) / kStep;
    for (int g = 0; g < groups; g += 2) philox(index / 4 + g * kLanes, tile_ + g);
    for (int g = 0; g < groups; g += 2) square_radii(tile_[g]), square_radii(tile_[g + 1]);
    for (int g = 0; g < groups; g += 2) rotate_and_order(tile_[g]), rotate_and_order(tile_[g + 1]);
    return reinterpret_cast<const float*>(tile_) + skipped;
  }

 private:
  // A group is kLanes Philox blocks, and this is the block that a lane computes. With this order, rotate_and_order can
  // put the numbers in sequence using only cheap shuffles within 128 bits.
  static constexpr uint64_t block_of(unsigned lane) { return lane % 4 * (kLanes / 4) + lane / 4; }

  // Computes two groups at once, so that each round has eight independent products to hide the multiplier's latency.
  // The words stay in the low halves of 64-bit lanes, where the widening multiply reads them. The high halves are
  // unused.
  AGRON_INLINE void philox(uint64_t first_block, F32 (*groups)[4]) const {
    U64 c[4][4];
#pragma GCC unroll 4
    for (unsigned k = 0; k < 4; ++k) {  // the even and the odd lanes of each group
      const U64 block =
          first_block + by_lane<U64>([=](unsigned i) { return k / 2 * kLanes + block_of(2 * i + k % 2); });
      c[k][0] = block, c[k][1] = block >> 32, c[k][2] = position_, c[k][3] = count_;
    }
#pragma GCC unroll 10
    for (const auto& key : keys_) {
#pragma GCC unroll 4
      for (auto& x : c) {
        const U64 p0 = multiply_wide(x[0], U64{} + 0xD2511F53), p1 = multiply_wide(x[2], U64{} + 0xCD9E8D57);
        x[0] = high_words(p1) ^ (x[1] ^ key[0]), x[1] = p1;
        x[2] = high_words(p0) ^ (x[3] ^ key[1]), x[3] = p0;
      }
    }
    for (int g = 0; g < 2; ++g) {
      for (int w = 0; w < 4; ++w) groups[g][w] = (F32)((c[2 * g][w] & 0xFFFFFFFF) | c[2 * g + 1][w] << 32);
    }
  }

  // This is a shuffle and not a shift, because processors can run more shuffles at a time.
  static AGRON_INLINE U64 high_words(U64 x) { return (U64)swap_lanes<1>((U32)x); }

  static AGRON_INLINE void square_radii(F32 (&v)[4]) {
    for (int pair = 0; pair < 4; pair += 2) {
      const Log log = split_log(to_float((I32)((U32)v[pair] >> 8) + 1));
      v[pair] = fma(24 - log.exponent, splat(2 * kLn2), -2 * log.rest);
    }
  }

  static AGRON_INLINE void rotate_and_order(F32 (&v)[4]) {
    for (int pair = 0; pair < 4; pair += 2) {
      const F32 radius = sqrt(v[pair]), turn = to_float((I32)v[pair + 1]) * 0x1p-31f;
      v[pair] = radius * cos_pi(turn), v[pair + 1] = radius * sin_pi(turn);
    }
    const F32 a = zip_low(v[0], v[2]), b = zip_low(v[1], v[3]), c = zip_high(v[0], v[2]), d = zip_high(v[1], v[3]);
    v[0] = zip_low(a, b), v[1] = zip_high(a, b), v[2] = zip_low(c, d), v[3] = zip_high(c, d);
  }

  U64 keys_[10][2], position_, count_;
  F32 tile_[kTile / kStep + 2][4] = {};
};

// Calls f(begin, size, normals, walk) for each tile of a run.
// The walk prefetches the next tile of `runs`, which then arrives while its noise is being made.
template <class Function, class... T>
AGRON_INLINE void for_each_noisy_tile(int64_t size, const Noise& noise, Function f, const T*... runs) {
  constexpr int kTile = NormalStream::kTile;
  NormalStream stream(noise);
  for (int64_t begin = 0; begin < size; begin += kTile) {
    const int tile = size - begin < kTile ? size - begin : kTile;
    f(begin, tile, stream.at(noise.start + begin, tile), in_order(beyond(runs + begin, kTile * sizeof(T))...));
  }
}

}  // namespace agron::cpu::AGRON_ISA
