// Dividing a product into tiles, and the tiles among threads. Neither changes a bit of the result.
#pragma once

#include <algorithm>
#include <atomic>
#include <cfenv>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <new>
#include <utility>
#include <vector>

#include "product.h"

namespace npu_emu {

// The kernels that this processor can run, with the quickest first.
inline std::vector<const Kernel*> UsableKernels() {
  std::vector<const Kernel*> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bw"))
    kernels.push_back(&kAvx512);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) kernels.push_back(&kAvx2);
#endif
  kernels.push_back(&kPortable);
  return kernels;
}

// XLA's threads flush subnormals to zero. This turns that off while it lives.
class KeepingSubnormals {
 public:
  KeepingSubnormals() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~KeepingSubnormals() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
};

// Threads take tiles until none is left. A helper that starts late finds none, and so never touches
// the buffers, which may be gone by then.
class Schedule {
 public:
  Schedule(const Kernel& kernel, const Product& product, int64_t threads)
      : kernel_(kernel), product_(product) {
    // Vectors run along the result's rows, so make those the long side.
    if (product.columns < kColumnMultiple && product.columns < product.rows) {
      std::swap(product_.rows, product_.columns);
      std::swap(product_.left, product_.right);
      for (Matrices* x : {&product_.left, &product_.right, &product_.start, &product_.result})
        std::swap(x->row_stride, x->column_stride);
    }

    // The sizes keep a panel in L1, and a tile's sums and rows in L2. With few rows, reading the
    // right operand is most of the work, so it is read in about as many streams as get prefetched.
    int64_t most_rows = 264, most_columns = 512, pass = kLongestPass;
    if (product_.rows <= kRowMultiple && product_.right.row_stride == 1) {
      most_columns = kColumnMultiple;
    } else if (product_.rows <= kRowMultiple) {
      most_columns = 4096;
      pass = 16;
    }
    const int64_t block = product.accumulator.block;
    pass_ = std::max(pass / block, int64_t{1}) * block;

    const double products = double(product.items) * product.rows * product.depth * product.columns;
    threads_ = products < kLeastProductsToShare ? 1 : threads;
    down_ = Parts(product_.rows, most_rows);
    const int64_t for_every_thread = Parts(threads_, product.items * down_);
    across_ = RoundUp(Parts(product_.columns, most_columns), for_every_thread);
    columns_ = Share(product_.columns, across_, kColumnMultiple);
    across_ = Parts(product_.columns, columns_);
    down_ = std::max(down_, Parts(threads_, product.items * across_));
    rows_ = std::min(Share(product_.rows, down_, kRowMultiple), product_.rows);
    down_ = Parts(product_.rows, rows_);
    tiles_ = product.items * down_ * across_;
  }

  int64_t threads() const { return std::min(threads_, tiles_); }

  // Computes tiles on this thread, for as long as there are any.
  void Work() {
    const KeepingSubnormals ieee;
    int64_t done = 0;
    for (int64_t index; (index = next_++) < tiles_; ++done) Compute(index);
    std::lock_guard<std::mutex> lock(mutex_);
    if ((done_ += done) == tiles_) finished_.notify_all();
  }

  // Waits for the other threads' tiles. Returns false if memory ran out.
  bool Wait() {
    std::unique_lock<std::mutex> lock(mutex_);
    finished_.wait(lock, [this] { return done_ == tiles_; });
    return !failed_;
  }

 private:
  static constexpr double kLeastProductsToShare = 1 << 18;

  struct alignas(64) CacheLine {
    char bytes[64];
  };

  static int64_t Parts(int64_t length, int64_t most) { return (length + most - 1) / most; }

  static int64_t Share(int64_t length, int64_t parts, int64_t multiple) {
    return RoundUp(Parts(length, parts), multiple);
  }

  void Compute(int64_t index) {
    const int64_t row = index % down_ * rows_, column = index / down_ % across_ * columns_;
    const Tile tile = {index / down_ / across_, row, column, std::min(rows_, product_.rows - row),
                       std::min(columns_, product_.columns - column)};
    // Each thread keeps its scratch memory, for fresh pages would cost more than a small tile does.
    thread_local std::vector<CacheLine> scratch;
#if defined(__SANITIZE_ADDRESS__)
    scratch = std::vector<CacheLine>();  // Room left by a larger tile would hide an overrun.
#endif
    try {
      scratch.resize(std::max<size_t>(scratch.size(), Parts(ScratchBytes(tile, pass_), 64)));
    } catch (const std::bad_alloc&) {
      failed_ = true;
      return;
    }
    kernel_.compute(product_, tile, pass_, scratch.data()->bytes);
  }

  const Kernel& kernel_;
  Product product_;
  int64_t pass_, threads_, rows_, columns_, down_, across_, tiles_;
  std::atomic<int64_t> next_{0};
  std::atomic<bool> failed_{false};
  std::mutex mutex_;
  std::condition_variable finished_;
  int64_t done_ = 0;
};

}  // namespace npu_emu
