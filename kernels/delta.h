// Encodes and decodes the changes in a range of 16-bit words. This is a stored format, specified in
// docs/formats.md.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace weightsync {

struct Change {
  uint32_t word = 0;
  uint16_t difference = 0;  // the new word minus the old, modulo 2^16; never 0

  bool operator==(const Change&) const = default;
};

/// Changes are encoded in groups of this size, each with its own Rice parameter.
constexpr size_t kChangeGroup = 128;

class DeltaWriter {
 public:
  /// Changes must be added in ascending order of their words.
  void add(Change change) {
    group_[held_++] = change;
    if (held_ == kChangeGroup) flush();
  }
  /// Returns the encoded bytes, which are empty if there were no changes.
  std::vector<std::byte> finish();

 private:
  void flush();

  std::array<Change, kChangeGroup> group_;
  size_t held_ = 0;
  uint32_t next_word_ = 0;
  std::vector<std::byte> bytes_;
  size_t bits_ = 0;
};

/// Decodes a delta. It is safe on any input, including damaged bytes.
class DeltaReader {
 public:
  DeltaReader(std::span<const std::byte> coded, int64_t words);

  /// Returns the next group, which the next call overwrites. It is empty at the end of the input,
  /// and if the input is damaged.
  std::span<const Change> next();
  bool is_damaged() const { return is_damaged_; }

 private:
  std::span<const std::byte> coded_;
  uint64_t words_;
  uint64_t position_ = 0;  // in bits
  uint64_t next_word_ = 0;
  bool is_damaged_ = false;
  std::array<Change, kChangeGroup> group_;
};

}  // namespace weightsync
