// NCCL moves long stretches of a snapshot, whatever the tensors in them, so that a model of many
// small tensors travels as fast as one large one. Both ends cut them by this pure function.
#pragma once

#include "sync/transport/transport.h"

namespace weightsync {

/// What all senders together have in one of the engine's receives.
constexpr int64_t kRoundBytes = 128 << 20;

struct NcclMessage {
  int64_t at = 0;  // in the snapshot; a multiple of 64
  int64_t size = 0;
  std::vector<Chunk> chunks;  // with `at` counted from the parcel's start
};

/// In ascending order, each of at most kRoundBytes / senders. Refuses impossible chunks.
std::vector<NcclMessage> messages_of(const std::vector<Chunk>& chunks, int senders);

}  // namespace weightsync
