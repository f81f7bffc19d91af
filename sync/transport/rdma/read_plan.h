// Joins chunks into one RDMA read. Pure functions.
#pragma once

#include "sync/transport/chunk.h"

namespace weightsync {

/// The most bytes, and the most ranges, in one read.
constexpr int64_t kReadBytes = 4 << 20;
constexpr size_t kMostReadRanges = 4096;
/// A gap of up to this many bytes costs less to read than another range does.
constexpr int64_t kLargestGapToRead = 1 << 10;

/// `size` bytes that are read from offset `from` of a snapshot to offset `to` of a buffer.
struct ReadRange {
  int64_t from = 0;
  int64_t to = 0;
  int64_t size = 0;

  bool operator==(const ReadRange&) const = default;
};

struct ReadPlan {
  std::vector<ReadRange> ranges;
  /// The chunks as they lie in the buffer. Each is as well aligned as it is in the snapshot.
  std::vector<Chunk> chunks;

  /// Adds as much of the chunk as fits, and returns that many bytes. A chunk is split only at its
  /// gaps. An empty plan takes some of any chunk of up to half of kReadBytes.
  int64_t add(const Chunk& chunk);
};

}  // namespace weightsync
