// A worker that takes only some of a snapshot gets its bytes packed, a load at a time, so that
// parcels carry nothing else. A pure function.
#pragma once

#include "sync/transport/nccl/messages.h"

namespace weightsync {

/// The size of the sender's buffer, which holds one load.
int64_t batch_bytes(int senders);

struct Packing {
  struct PackedBatch {
    std::vector<std::pair<Chunk, int64_t>> copies;  // from the snapshot to a place in the buffer
    std::vector<NcclMessage> messages;              // with `at` in the buffer
    int64_t end = 0;                                // of what it reads in the snapshot
  };
  /// What the engine is told: the chunks, as if the snapshot held nothing else.
  std::vector<Chunk> chunks;
  std::vector<PackedBatch> batches;
};

Packing packing_of(std::vector<Chunk> chunks, int senders);

}  // namespace weightsync
