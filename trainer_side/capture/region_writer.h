// Chooses the kernels that write a region's values to its output range, on any device.
#pragma once

#include "trainer_side/capture/lora_merger.h"

namespace weightsync::trainer_side {

/// The memory for one LoraBatch, on the model's device.
struct Workspace {
  const LoraBatch& batch;
  intptr_t origin;  // the address that the plan's offsets count from
  std::byte* factors;
  std::byte* reduced;  // DoRA norms and FP8 peaks; initially zero

  std::byte* place(const OutputRange& output) const {
    return std::bit_cast<std::byte*>(origin + static_cast<intptr_t>(output.at));
  }
  /// Returns the FP8 block peaks.
  uint32_t* peaks() const { return reinterpret_cast<uint32_t*>(reduced + batch.norm_bytes()); }
};

/// A pass over the regions. kNorms measures DoRA's norms, kPeaks measures the FP8 blocks that are
/// split between threads or ranks, and kCapture writes the output.
enum class Pass : uint8_t { kNorms, kPeaks, kCapture };

/// Returns the job's regions that the pass visits, split to at most about `limit` elements each.
std::vector<CopyRegion> regions_for(Pass pass, const LoraBatch& batch, const LoraBatch::Job& job,
                                    int64_t limit);

/// Serves one job, on one thread.
class RegionWriter {
 public:
  RegionWriter(const Workspace& space, const LoraBatch::Job& job, Kernels& kernels)
      : space_(space),
        schema_(*space.batch.plan().schema),
        job_(job),
        kernels_(kernels),
        norms_(space.batch, space.reduced),
        merger_(space.batch, job, space.factors, norms_, kernels) {}

  void run(Pass pass, const CopyRegion& region);
  void set_gains() { merger_.set_gains(); }

 private:
  /// The next three methods take a region that fits the scratch memory.
  std::byte* lines_of(const CopyRegion& region, DType dtype);
  void put(const OutputRange& output, std::byte* packed, DType dtype);
  void quantise(Pass pass, const CopyRegion& region);

  const Workspace& space_;
  const VersionSchema& schema_;
  const LoraBatch::Job& job_;
  Kernels& kernels_;
  const DoraNorms norms_;
  LoraMerger merger_;
};

/// Writes and digests the batch's FP8 scales. The peaks must have been reduced over all ranks.
void capture_scales(const Workspace& space, Kernels& kernels);

}  // namespace weightsync::trainer_side
