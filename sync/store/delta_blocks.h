// What consecutive deltas holds for the blocks that one worker needs.
#pragma once

#include <list>
#include <mutex>

#include "sync/store/blocks.h"
#include "sync/store/format.h"
#include "sync/store/objects.h"

namespace weightsync {

/// Two ranges that are at most this far apart are read with one request, which takes less time
/// than two.
constexpr int64_t kLargestSkippedGap = 128 << 10;

/// The const methods are thread-safe. They take an index into the constructor's `blocks`.
class DeltaBlocks {
 public:
  /// Reads the blocks, which are sorted, from every delta. Throws, naming the object, if one is
  /// missing or damaged. `grid` and `blocks` must outlive this object.
  DeltaBlocks(ObjectStorage& objects, const BlockGrid& grid, std::span<const StoredDelta> deltas,
              std::span<const int64_t> blocks);

  /// Returns the block's encoded changes, unless several deltas change it or one has its values.
  std::optional<std::span<const std::byte>> only_changes_of(size_t i) const;
  /// Applies every delta to `bytes`, which begin `offset` bytes into the block. Returns whether a
  /// delta has replaced them with new values.
  bool apply(size_t i, int64_t offset, std::span<std::byte> bytes) const;

 private:
  void read_part(ObjectStorage& objects, const std::string& path, int64_t first,
                 const DeltaPart& part, std::vector<std::span<const std::byte>>& found);
  std::span<const std::byte> keep(ObjectStorage& objects, const std::string& path, int64_t offset,
                                  int64_t size);

  const BlockGrid& grid_;
  const std::span<const int64_t> blocks_;
  /// For each delta, what it holds for each block. The spans point into `buffers_`.
  std::vector<std::vector<std::span<const std::byte>>> stored_;
  std::mutex mutex_;
  std::list<std::vector<std::byte>> buffers_;
};

}  // namespace weightsync
