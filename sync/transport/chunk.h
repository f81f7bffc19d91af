// A chunk is the unit that a transport delivers: a range of bytes of one slot, raw or as a delta.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/gaps.h"

namespace weightsync {

/// Bytes [offset, offset + size) of a slot, which begin `at` bytes into the sender's snapshot.
struct Chunk {
  uint64_t slot = 0;
  int64_t offset = 0;
  int64_t size = 0;
  int64_t at = 0;
  /// How the slot's bytes are spread out in the snapshot.
  Gaps gaps;

  bool is_spread() const { return gaps.gap != 0; }
  /// Returns the offset in the snapshot just past the chunk's last byte.
  int64_t end() const { return at + gaps.distance(offset, size - 1) + 1; }
  Chunk part(int64_t skipped, int64_t length) const {
    return {slot, offset + skipped, length, at + gaps.distance(offset, skipped), gaps};
  }

  /// Returns whether the chunk lies within a snapshot of that many bytes. Unlike the other methods,
  /// this one is safe for unchecked values from the wire.
  bool lies_within(int64_t snapshot) const {
    if (at < 0 || offset < 0 || size <= 0 || size > snapshot - at) return false;
    if (!is_spread()) return true;
    constexpr int64_t kLongest = int64_t{1} << 60;
    return gaps.gap > 0 && gaps.gap < kLongest && gaps.run > 0 && gaps.run < kLongest &&
           (offset % gaps.run + size - 1) / gaps.run <= (snapshot - at - size) / gaps.gap;
  }
};

/// A delta from DeltaWriter, or a chunk's values. It is null if nothing has changed.
using Coded = std::shared_ptr<const std::vector<std::byte>>;

inline Coded share_coded(std::vector<std::byte> bytes) {
  return bytes.empty() ? nullptr : std::make_shared<std::vector<std::byte>>(std::move(bytes));
}

/// A chunk that brings its own bytes: a delta against the slot's current bytes, or else the values.
struct CodedChunk : Chunk {
  Coded coded;  // a delta is shorter than `size`

  bool has_values() const { return std::ssize(bytes()) == size; }
  std::span<const std::byte> bytes() const { return coded ? *coded : std::span<const std::byte>(); }
};

}  // namespace weightsync
