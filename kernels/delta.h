// The code for what has changed in a stretch of 16-bit words. docs/protocol.md specifies it.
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

/// Changes are coded in groups of so many, each with a Rice parameter of its own.
constexpr size_t kChangeGroup = 128;

class DeltaWriter {
 public:
  /// In ascending order of words.
  void add(Change change) {
    group_[held_++] = change;
    if (held_ == kChangeGroup) flush();
  }
  /// No changes make no bytes.
  std::vector<std::byte> finish();

 private:
  void flush();

  std::array<Change, kChangeGroup> group_;
  size_t held_ = 0;
  uint32_t next_word_ = 0;
  std::vector<std::byte> bytes_;
  size_t bits_ = 0;
};

/// It is safe on any bytes.
class DeltaReader {
 public:
  DeltaReader(std::span<const std::byte> coded, int64_t words);

  /// The next group, which the call after overwrites. It is empty at the end, and at damage.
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
