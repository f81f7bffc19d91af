// Plans the sends to a worker that needs only part of a snapshot. The sender packs those bytes into
// a buffer, a batch at a time, so that the NCCL messages carry nothing else. The functions are
// pure.
#pragma once

#include "sync/transport/nccl/messages.h"

namespace weightsync {

/// Returns the size of the sender's buffer, which holds one batch.
int64_t batch_bytes(int senders);

struct Packing {
  struct PackedBatch {
    std::vector<std::pair<Chunk, int64_t>> copies;  // from the snapshot to a place in the buffer
    std::vector<NcclMessage> messages;              // with `at` in the buffer
    int64_t end = 0;  // end of the snapshot bytes that the batch reads
  };
  /// The chunks as the engine is told of them: placed as if the snapshot held nothing else.
  std::vector<Chunk> chunks;
  std::vector<PackedBatch> batches;
};

Packing packing_of(std::vector<Chunk> chunks, int senders);

}  // namespace weightsync
