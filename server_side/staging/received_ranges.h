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
      : slots_(slots), leaders_(std::move(leaders)), ranges_(slots.size()) {}

  const std::vector<size_t>& leaders() const { return leaders_; }

  /// Throws unless the chunk lies, in whole elements, within a slot that expects data.
  void record(const Chunk& chunk);
  /// Throws, naming the tensor, unless every byte came exactly once.
  void require_coverage();

 private:
  const Manifest& slots_;
  std::vector<size_t> leaders_;
  std::mutex mutex_;
  std::vector<std::vector<std::pair<int64_t, int64_t>>> ranges_;  // [begin, end) for each slot
};

}  // namespace weightsync::server_side
