// The GPU's steps for deltas. They find and apply changes as a plain list, which the host encodes
// and decodes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <variant>

namespace weightsync::cuda {

/// Like Change, but `word` counts from the start of its tile.
struct alignas(4) ListedChange {
  uint16_t word = 0;
  uint16_t difference = 0;
};

/// Copies 16-bit words from `now` to `out`, and lists those that differ from `before`, which may be
/// `out`. Each tile appends its changes to the list contiguously and in order, but tiles come in
/// any order.
struct FindChanges {
  static constexpr int kTile = 4096;  // words
  /// A tile with more changes is not listed. The low halves of fp32 weights all change, and would
  /// fill the list.
  static constexpr uint32_t kMostInTile = 3 * kTile / 8;

  struct Listing {
    static constexpr uint32_t kUnlisted = UINT32_MAX;  // too many changes, or the list is full
    uint32_t first = 0;
    uint32_t count = 0;
  };

  const std::byte* now = nullptr;
  const std::byte* before = nullptr;
  std::byte* out = nullptr;
  int64_t words = 0;
  Listing* listings = nullptr;  // one for each tile
  ListedChange* list = nullptr;
  uint32_t room = 0;            // the list's capacity
  uint64_t* claimed = nullptr;  // entries that all launches claimed; may exceed the capacity
};

/// Adds listed differences to words, or subtracts them if `is_reversed`.
struct AddChanges {
  static constexpr int64_t kTile = 64 << 10;  // words

  struct Tile {
    std::byte* words = nullptr;
    const ListedChange* first = nullptr;
    uint32_t count = 0;
  };

  const Tile* tiles = nullptr;
  uint32_t count = 0;
  bool is_reversed = false;
};

using DeltaStep = std::variant<FindChanges, AddChanges>;

constexpr uint32_t tiles_of(const FindChanges& work) {
  return (work.words + FindChanges::kTile - 1) / FindChanges::kTile;
}
constexpr uint32_t tiles_of(const AddChanges& work) {
  return work.count;
}

}  // namespace weightsync::cuda
