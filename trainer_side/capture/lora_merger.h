// Chooses the kernels that merge a region's weights with their adapters, on any device.
#pragma once

#include "trainer_side/capture/dora_norms.h"
#include "trainer_side/capture/kernels.h"

namespace weightsync::trainer_side {

/// Serves one job, on one thread. Every region passed to it must lie within the job's shard.
class LoraMerger {
 public:
  LoraMerger(const LoraBatch& batch, const LoraBatch::Job& job, const std::byte* factors,
             const DoraNorms& norms, Kernels& kernels)
      : job_(job),
        tensor_(*job.tensor),
        adapters_(tensor_.adapters),
        norms_(norms),
        kernels_(kernels),
        factors_(batch.factors_of(job, factors)) {}

  /// DoRA's first pass: adds the region's squares to the norms. The region must fit the scratch
  /// memory.
  void measure(const CopyRegion& region);
  /// Computes DoRA's gains. The norms must have been summed over all ranks.
  void set_gains();

  /// Whether `capture` supports the region. If `reads_in_place`, the region may have any size, and
  /// otherwise it must fit the scratch memory.
  bool can_capture(const CopyRegion& region) const;
  bool reads_in_place() const { return !tensor_.quantised && tensor_.view.is_contiguous(); }
  /// Merges, casts and digests the region into `out`, in one pass.
  void capture(const CopyRegion& region, std::byte* out, DType dtype);
  /// Merges the region's rows, packed, into the output scratch buffer, and returns that buffer.
  std::byte* produce(const CopyRegion& region, DType dtype);

 private:
  /// Calls `step` with the parts of the run between multiples of `unit`.
  static void for_each_part(const Run& run, int64_t unit,
                            const std::function<void(const Run&)>& step);
  /// Sets `columns_`, and calls `step` with the runs that make up the region. Elements are numbered
  /// as if the weight had only those columns.
  void for_each_run(const CopyRegion& region, Run whole,
                    const std::function<void(const Run&)>& step);
  Run read(const CopyRegion& region);
  int64_t block() const;
  LowRank update_of(size_t adapter, int64_t element) const;
  Run into_scratch(const Run& run, int which) const;
  void run_norms(NormWork::Kind kind, size_t adapter, const Run& run) const;
  void finish(Run run, const LowRank* update);
  void make_block(const Run& run);
  void make_with_tokens(const Run& run);
  void make(const Run& run);

  const LoraBatch::Job& job_;
  const ModelTensor& tensor_;
  const std::vector<Adapter>& adapters_;
  const DoraNorms& norms_;
  Kernels& kernels_;
  const LoraBatch::Factors factors_;
  Range columns_;
  int64_t shift_ = 0;  // an element's index in the version's tensor minus its index in the weight
};

}  // namespace weightsync::trainer_side
