// Edits of slots on a GPU. The host decodes the deltas, and kernels do the rest.
#pragma once

#include "server_side/memory/gpu_ops.h"
#include "server_side/memory/h2d_copier.h"
#include "server_side/staging/edits.h"

namespace weightsync::server_side {

/// Every call returns once the GPU has finished. Views may be strided, but must all be on the GPU.
class GpuEdits final : public Edits {
 public:
  /// The memory that holds the edits and their intermediate results. It is reused once no GpuEdits
  /// holds it.
  struct Workspace {
    int64_t scratch_bytes = 32 << 20;
    std::shared_ptr<Memory> store;  // the lists of changes, and the values
    std::shared_ptr<Memory> scratch;
    std::shared_ptr<Memory> tiles;  // pinned
  };

  /// Decodes and uploads the edits. Throws if a delta is damaged.
  GpuEdits(const Manifest& slots, const std::deque<Edit>& edits, GpuOps& gpu_ops, H2DCopier& copier,
           Workspace& workspace);

  std::vector<DigestSum> preview(const std::vector<TensorView>& base) override;
  void apply(const std::vector<TensorView>& views) override;
  /// Writes the edited values to `destinations`, which must be contiguous. `keep` keeps their
  /// memory alive.
  void rebuild(const std::vector<TensorView>& base, const std::vector<TensorView>& destinations,
               std::shared_ptr<const void> keep);

  /// A piece of an edit that is small enough for the scratch memory.
  struct EditPart {
    size_t slot = 0;
    int64_t offset = 0;
    int64_t size = 0;
    bool is_delta = false;
    int64_t at = 0;                // the byte offset in Workspace::store
    std::vector<uint32_t> counts;  // the number of changes in each tile
  };

 private:
  class Queue;

  const Manifest& slots_;
  GpuOps& gpu_;
  Workspace workspace_;
  std::vector<EditPart> parts_;
  bool is_reversed_ = false;
};

}  // namespace weightsync::server_side
