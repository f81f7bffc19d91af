// Splits a snapshot into NCCL messages. A message is a long byte range that ignores tensor
// boundaries, so a model of many small tensors travels as fast as one large tensor. Both ends
// compute the split with the same pure function.
#pragma once

#include "sync/transport/transport.h"

namespace weightsync {

/// The largest message. A worker has room for two, and a rank packs one at a time.
constexpr int64_t kMessageBytes = 28 << 20;

struct NcclMessage {
  int64_t at = 0;  // in the snapshot; a multiple of 64
  int64_t size = 0;
  std::vector<Chunk> chunks;  // with `at` relative to the start of the message
};

/// Returns the messages in ascending order. Throws if a chunk is invalid.
std::vector<NcclMessage> messages_of(const std::vector<Chunk>& chunks);

}  // namespace weightsync
