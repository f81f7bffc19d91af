// Lays out the DoRA norms of a LoraBatch, and finds the partial sums that the ranks must exchange.
// A "line" is the weights of one output: a row, or a column if the adapter is transposed.
#pragma once

#include "kernels/norms.h"
#include "trainer_side/capture/lora_batch.h"

namespace weightsync::trainer_side {

/// Returns the bytes that a tensor's norms need. All ranks get the same number.
int64_t norm_bytes(const ModelTensor& tensor, int ranks);

class DoraNorms {
 public:
  /// `memory` must have the batch's norm_bytes(), all zero.
  DoraNorms(const LoraBatch& batch, std::byte* memory) : batch_(batch), memory_(memory) {}

  /// Returns a kernel step on that adapter's sums and gains. The caller fills in the elements.
  NormWork work(NormWork::Kind kind, const LoraBatch::Job& job, size_t adapter) const;

  struct Sharing {
    /// The partial sums of the lines that are split between ranks.
    ChunkedGather::Parts parts;
    /// The steps that add the other ranks' sums to this rank's, after the exchange.
    std::vector<NormWork> additions;
  };
  Sharing sharing() const;

 private:
  void share(const LoraBatch::Job& job, size_t adapter, Sharing& sharing) const;

  const LoraBatch& batch_;
  std::byte* memory_;
};

/// Returns the lines that contain these elements of the weight.
Range lines_of(const Adapter& adapter, const Range& elements);

}  // namespace weightsync::trainer_side
