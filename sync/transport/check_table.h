// The layout of the file through which the engines on one host share the check of a snapshot that
// they all map. The sender makes a new file of zeros for each version, and never reads it.
#pragma once

#include "sync/tensor/manifest.h"

namespace weightsync {

/// Tensors are hashed in pieces of at most this size.
constexpr int64_t kCheckedPieceBytes = 512 << 10;

/// The file has this header, and then a SharedDigestEntry for each piece.
struct CheckTableHeader {
  uint64_t layout = 0;     // a hash of the pieces, set by the first engine
  uint64_t next_task = 0;  // the first that no engine has begun
};

struct SharedDigestEntry {
  DigestSum sum;
  uint32_t is_done = 0;
};

/// Returns a size that is enough for any model. Only the pages that are written take memory.
constexpr int64_t check_table_bytes(int64_t snapshot_bytes) {
  const size_t pieces = kMostTensors + snapshot_bytes / kCheckedPieceBytes;
  return static_cast<int64_t>(sizeof(CheckTableHeader) + pieces * sizeof(SharedDigestEntry));
}

}  // namespace weightsync
