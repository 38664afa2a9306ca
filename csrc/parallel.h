// Threads, and the floating-point mode that kernels run in.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace agron {

// Less work than this many elements does not pay for waking a thread.
constexpr int64_t kTaskElements = 1 << 16;

// Runs task(0) to task(count - 1) on torch's OpenMP pool. What a task computes must not depend on its thread.
template <class Task>
void parallel_for(int64_t count, int threads, const Task& task) {
  if (count <= 1 || threads <= 1) {  // a forked DataLoader worker comes here, and has lost its parent's pool
    for (int64_t i = 0; i < count; ++i) task(i);
    return;
  }
  // All threads take part even for a few tasks, because OpenMP ends and starts threads when their number changes.
  // Guided scheduling gives each thread long runs of memory, and still lets a thread that was held up do less.
#pragma omp parallel for schedule(guided) num_threads(threads)
  for (int64_t i = 0; i < count; ++i) task(i);
}

// Treats float32 values below 1.2e-38 as zero on this thread. Many cores take a microcode assist of over a hundred
// cycles for each, and the moments of an unused weight decay into that range and stay there.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kBits); }
  ~FlushDenormals() { write(saved_); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;

 private:
#ifdef __x86_64__
  static constexpr uint64_t kBits = 0x8040;  // FTZ and DAZ
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kBits = 1 << 24;  // FZ
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#endif
  uint64_t saved_;
};

}  // namespace agron
