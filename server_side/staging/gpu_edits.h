// Edits of slots on a GPU. The host decodes the deltas, and kernels do the rest.
#pragma once

#include "server_side/memory/gpu_ops.h"
#include "server_side/memory/h2d_copier.h"
#include "server_side/staging/edits.h"

namespace weightsync::server_side {

/// Calls return when the GPU is done. Views may be strided, but must all be on the card.
class GpuEdits final : public Edits {
 public:
  /// What they lie and work in. It is used again once no edits hold it.
  struct Workspace {
    int64_t scratch_bytes = 64 << 20;
    std::shared_ptr<Memory> store;  // the lists of changes, and the values
    std::shared_ptr<Memory> scratch;
    std::shared_ptr<Memory> tiles;  // pinned
  };

  /// Throws at damage.
  GpuEdits(const Manifest& slots, const std::deque<Edit>& edits, GpuOps& card, H2DCopier& copier,
           Workspace& room);

  std::vector<DigestSum> preview(const std::vector<TensorView>& base) override;
  void apply(const std::vector<TensorView>& views) override;
  /// Writes the outcome to destinations that are contiguous, and whose memory `keep` holds.
  void rebuild(const std::vector<TensorView>& base, const std::vector<TensorView>& destinations,
               std::shared_ptr<const void> keep);

  /// Some of an edit, which fits the scratch memory.
  struct EditPart {
    size_t slot = 0;
    int64_t offset = 0;
    int64_t size = 0;
    bool is_delta = false;
    int64_t at = 0;                // in the store
    std::vector<uint32_t> counts;  // of the changes in each tile
  };

 private:
  class Queue;

  const Manifest& slots_;
  GpuOps& gpu_;
  Workspace room_;
  std::vector<EditPart> parts_;
  bool is_reversed_ = false;
};

}  // namespace weightsync::server_side
