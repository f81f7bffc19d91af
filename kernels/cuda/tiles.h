// Dispatches one thread block of a launch to its tile. The Block type abstracts its threads:
//
//   each(step)        runs step(thread) on every thread
//   sync()            is a barrier
//   add(total, part)  adds to a TensorStats, unless it is null; all threads call it together
//   add(sum, part)    adds to a double, atomically
//   raise(peak, part) sets an integer to its maximum with `part`, atomically
//   claim(count, n)   adds to a count, atomically, and returns what it was
//   PerThread<T>      gives each thread a T, by its number
#pragma once

#include "kernels/cuda/changes_tile.h"
#include "kernels/cuda/flat_tile.h"
#include "kernels/cuda/merge_tile.h"
#include "kernels/cuda/norm_tile.h"
#include "kernels/cuda/quantised_tile.h"
#include "kernels/cuda/spread_tile.h"

namespace weightsync::cuda {

/// Shared memory. Batches without merges have their own kernel, which needs less of it, so that
/// more blocks fit on the GPU.
template <bool kMerges>
union Shared {
  FlatShared flat;
  std::conditional_t<kMerges, MergeShared, FlatShared> merge;
};

template <int kFrom, int kTo, bool kMerges, typename Block>
WEIGHTSYNC_DEVICE void run_sized(Block& block, Shared<kMerges>& shared, const Job& job,
                                 uint32_t tile) {
  if constexpr (kMerges) {
    if (job.kind == Job::kMerge) return MergeTile<kFrom, kTo>(shared.merge, job, tile).run(block);
  }
  flat_tile<kFrom, kTo>(block, shared.flat, job, tile);
}

template <bool kMerges, typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, Shared<kMerges>& shared, const Batch& batch,
                                uint32_t tile) {
  int found = 0;
  for (int past = batch.size - 1; found < past;) {
    const int middle = (found + past) / 2;
    if (batch.ends[middle] <= tile) {
      found = middle + 1;
    } else {
      past = middle;
    }
  }
  const Job& job = batch.jobs[found];
  if (found > 0) tile -= batch.ends[found - 1];

  if (job.kind == Job::kElements) return element_tile(block, job, tile);
  if (job.kind == Job::kSpread)
    return job.from_size == 1 ? spread_tile<1>(block, job, tile) : spread_tile<2>(block, job, tile);
  if (job.from_size == 1) return flat_tile<1, 1>(block, shared.flat, job, tile);
  if (job.from_size == 2) {
    if (job.to_size == 2) return run_sized<2, 2>(block, shared, job, tile);
    return run_sized<2, 4>(block, shared, job, tile);
  }
  if (job.to_size == 2) return run_sized<4, 2>(block, shared, job, tile);
  run_sized<4, 4>(block, shared, job, tile);
}

}  // namespace weightsync::cuda
