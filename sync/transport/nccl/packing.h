// Plans the sends to a worker that needs only part of a snapshot. The sender packs those bytes into
// a buffer, a message at a time, so that the NCCL messages carry nothing else. A pure function.
#pragma once

#include "sync/transport/nccl/messages.h"

namespace weightsync {

struct Packing {
  struct PackedMessage {
    std::vector<std::pair<Chunk, int64_t>> copies;  // from the snapshot to a place in the buffer
    int64_t size = 0;
  };
  /// The chunks as the engine is told of them: placed as if the snapshot held nothing else.
  std::vector<Chunk> chunks;
  std::vector<PackedMessage> messages;
};

Packing packing_of(const std::vector<Chunk>& chunks);

}  // namespace weightsync
