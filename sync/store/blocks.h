// A delta in a store is cut into blocks that depend only on the version's tensors, and not on any
// trainer's or engine's sharding. docs/formats.md specifies them.
#pragma once

#include <span>

#include "sync/tensor/manifest.h"

namespace weightsync {

constexpr int64_t kStoreBlockBytes = 512 << 10;  // small enough to stay in a core's cache

/// What the index at the start of a delta's part says of one block. Its size is 0 if nothing has
/// changed, the block's own size for new values, and otherwise that of the encoded changes.
struct BlockEntry {
  uint32_t size = 0;
  uint32_t checksum = 0;
};
constexpr int64_t kBlockEntryBytes = sizeof(BlockEntry);

uint32_t block_checksum(std::span<const std::byte> bytes);

/// Bytes [offset, offset + size) of a tensor.
struct TensorByteRange {
  size_t tensor = 0;
  int64_t offset = 0;
  int64_t size = 0;
};

/// Numbers the blocks of all tensors that are not kept.
class BlockGrid {
 public:
  /// The manifest must outlive this object.
  explicit BlockGrid(const Manifest& manifest);

  int64_t count() const { return firsts_.back(); }
  /// The bytes of all blocks.
  int64_t bytes() const { return bytes_; }
  int64_t block_at(size_t tensor, int64_t offset) const {
    return firsts_[tensor] + offset / kStoreBlockBytes;
  }
  TensorByteRange bytes_of(int64_t block) const;

 private:
  const Manifest& manifest_;
  std::vector<int64_t> firsts_{0};  // each tensor's first block, and then the end
  int64_t bytes_ = 0;
};

}  // namespace weightsync
