// The norms of a window's DoRA adapters: where they lie, and which parts the ranks must add up.
#pragma once

#include "kernels/norms.h"
#include "trainer_side/capture/lora_batch.h"

namespace weightsync::trainer_side {

/// What a tensor's norms take, on every rank alike.
int64_t norm_bytes(const ModelTensor& tensor, int ranks);

class DoraNorms {
 public:
  /// `memory` has the window's norm_bytes, all zero.
  DoraNorms(const LoraBatch& window, std::byte* memory) : window_(window), memory_(memory) {}

  /// A step on that adapter's sums and gains, with its elements still to be filled in.
  NormWork work(NormWork::Kind kind, const LoraBatch::Job& job, size_t adapter) const;

  struct Sharing {
    /// The sums of the lines that several ranks have parts of.
    ChunkedGather::Parts parts;
    /// What to do once they have been exchanged.
    std::vector<NormWork> additions;
  };
  Sharing sharing() const;

 private:
  void share(const LoraBatch::Job& job, size_t adapter, Sharing& sharing) const;

  const LoraBatch& window_;
  std::byte* memory_;
};

/// The lines that elements of the weight lie in.
Range lines_of(const Adapter& adapter, const Range& elements);

}  // namespace weightsync::trainer_side
