// Which kernels take a patch's values to their piece, on any device.
#pragma once

#include "trainer_side/capture/lora_merger.h"

namespace weightsync::trainer_side {

/// The memory of one window, on the model's device.
struct Workspace {
  const LoraBatch& window;
  intptr_t origin;  // of the order's places
  std::byte* factors;
  std::byte* reduced;  // zero at first

  std::byte* place(const OutputRange& piece) const {
    return std::bit_cast<std::byte*>(origin + static_cast<intptr_t>(piece.at));
  }
  /// As that rank has found them.
  uint32_t* peaks(int rank) const {
    return reinterpret_cast<uint32_t*>(reduced + window.norm_bytes()) + rank * window.peaks();
  }
};

/// A pass over patches. DoRA's norms are measured first, and then the FP8 blocks that no one thread
/// has to itself.
enum class Pass : uint8_t { kNorms, kPeaks, kCapture };

/// The patches that the pass takes, cut to at most about `limit` elements.
std::vector<CopyRegion> patches_for(Pass pass, const LoraBatch& window, const LoraBatch::Job& job,
                                    int64_t limit);

/// For one job, on one thread.
class RegionWriter {
 public:
  RegionWriter(const Workspace& space, const LoraBatch::Job& job, Kernels& kernels)
      : space_(space),
        schema_(*space.window.order().schema),
        job_(job),
        kernels_(kernels),
        norms_(space.window, space.reduced),
        merger_(space.window, job, space.factors, norms_, kernels) {}

  void run(Pass pass, const CopyRegion& patch);
  void set_gains() { merger_.set_gains(); }

 private:
  /// These take a patch that fits the scratch memory.
  std::byte* lines_of(const CopyRegion& patch, DType dtype);
  void put(const OutputRange& piece, std::byte* packed, DType dtype);
  void quantise(Pass pass, const CopyRegion& patch);

  const Workspace& space_;
  const VersionSchema& schema_;
  const LoraBatch::Job& job_;
  Kernels& kernels_;
  const DoraNorms norms_;
  LoraMerger merger_;
};

/// Once all peaks are known.
void capture_scales(const Workspace& space, Kernels& kernels);

}  // namespace weightsync::trainer_side
