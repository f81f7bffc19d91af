// Checks that every byte of a version arrives exactly once.
#pragma once

#include <mutex>

#include "sync/tensor/manifest.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// The byte ranges of a version that have arrived. Thread-safe.
class ReceivedRanges {
 public:
  /// `leaders` comes from leaders_among. Only a slot that is its own leader receives data.
  ReceivedRanges(const Manifest& slots, std::vector<size_t> leaders)
      : slots_(slots), leaders_(std::move(leaders)), covered_(slots.size()) {}

  const std::vector<size_t>& leaders() const { return leaders_; }

  int64_t expected_bytes() const;

  /// Throws unless the chunk lies, in whole elements, within a slot that expects data.
  void record(const Chunk& chunk);
  /// Throws, naming the tensor, unless every byte came exactly once.
  void require_coverage();

 private:
  const Manifest& slots_;
  std::vector<size_t> leaders_;
  std::mutex mutex_;
  /// For each slot, the bytes from its start that have arrived in order.
  std::vector<int64_t> covered_;
  /// The slot, the first byte and the end of every other chunk.
  std::vector<std::tuple<size_t, int64_t, int64_t>> out_of_order_;
};

}  // namespace weightsync::server_side
