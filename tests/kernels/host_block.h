// Runs the CUDA kernels' own code on the host: block by block, and within one, thread by thread.
#pragma once

#include <cstring>
#include <memory>
#include <utility>

#include "kernels/cuda/tiles.h"

namespace weightsync::cuda {

struct HostBlock {
  template <typename T>
  using PerThread = std::array<T, kThreads>;

  template <typename Step>
  void each(const Step& step) {
    for (int thread = 0; thread < kThreads; ++thread) step(thread);
  }
  void sync() {}
  void add(double* sum, double part) { *sum += part; }
  void raise(uint32_t* peak, uint32_t part) { *peak = std::max(*peak, part); }
  uint64_t claim(uint64_t* count, uint32_t more) { return std::exchange(*count, *count + more); }
  void add(TensorStats* total, const TensorStats& part) {
    if (total != nullptr) *total += part;
  }
};

template <bool kMerges>
void run_tiles(const Batch& batch) {
  HostBlock block;
  const auto shared = std::make_unique<Shared<kMerges>>();
  for (uint32_t tile = 0; tile < batch.tiles(); ++tile) {
    std::memset(shared.get(), 0xff, sizeof *shared);  // as on a GPU, nothing useful is left in it
    run_tile(block, *shared, batch, tile);
  }
}

inline void run_on_host(const Batch& batch) {
  batch.merges ? run_tiles<true>(batch) : run_tiles<false>(batch);
}

inline void run_on_host(const StridedCopy& copy) {
  HostBlock block;
  for (uint32_t tile = 0; tile < copy.tiles(); ++tile) run_tile(block, copy, tile);
}

inline void run_on_host(const Step& step) {
  HostBlock block;
  std::visit(
      [&](const auto& work) {
        for (uint32_t tile = 0; tile < tiles_of(work); ++tile) run_tile(block, work, tile);
      },
      step);
}

// Backwards, as a GPU's blocks run in any order.
inline void run_on_host(const DeltaStep& step) {
  HostBlock block;
  std::visit(
      [&](const auto& work) {
        for (uint32_t tile = tiles_of(work); tile-- > 0;) {
          ChangesShared shared{};
          std::memset(&shared, 0xff, sizeof shared);
          run_tile(block, shared, work, tile);
        }
      },
      step);
}

}  // namespace weightsync::cuda
