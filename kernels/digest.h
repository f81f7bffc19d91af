// The digest of a tensor's values. It is a stored format, specified in docs/formats.md: no constant
// here may change. It is linear, so the sums of a tensor's shards add up to the sum of the tensor.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "kernels/dtype.h"

namespace weightsync {

constexpr int kDigestLanes = 4;
constexpr int64_t kDigestBlock = 1024;  // words

/// Output number `n`, from 0, of SplitMix64 seeded with 0.
constexpr uint64_t split_mix(uint64_t n) {
  uint64_t z = (n + 1) * 0x9e3779b97f4a7c15;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
  z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
  return z ^ (z >> 31);
}

/// The keys K of docs/formats.md. K[lane][i] is element lane * 1024 + i.
alignas(64) inline constexpr auto kDigestKeys = [] {
  std::array<int16_t, kDigestLanes * kDigestBlock> keys{};
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = static_cast<int16_t>(split_mix(i) | 1);
  return keys;
}();

/// Returns the multiplier M[block][lane] of docs/formats.md.
constexpr uint32_t block_multiplier(int64_t block, int lane) {
  return static_cast<uint32_t>(split_mix(kDigestKeys.size() + block * kDigestLanes + lane) | 1);
}

/// What some of a tensor's elements add to its digest. Zeros add nothing, so a sum says nothing
/// about coverage.
struct DigestSum {
  std::array<uint32_t, kDigestLanes> lanes{};

  DigestSum& operator+=(const DigestSum& other) {
    for (int j = 0; j < kDigestLanes; ++j) lanes[j] += other.lanes[j];
    return *this;
  }
  bool operator==(const DigestSum&) const = default;
};

/// 128 bits. The default value stands for no digest.
struct Digest {
  uint64_t high = 0;
  uint64_t low = 0;

  /// Reads what `hex` wrote. Any other text gives no digest.
  static Digest from_hex(std::string_view text);
  /// 32 hexadecimal digits, or none if it is empty.
  std::string hex() const;
  bool empty() const { return *this == Digest(); }
  bool operator==(const Digest&) const = default;
};

/// Folds numbers and text into 128 bits. It guards against faults, not forgery.
class Hasher {
 public:
  Hasher& add(uint64_t number);
  Hasher& add(std::string_view text);
  /// Adds the digest's hexadecimal digits, as text.
  Hasher& add(const Digest& digest);
  Digest digest() const { return {a_, b_}; }
  /// 32 hexadecimal digits.
  std::string hex() const;

 private:
  uint64_t a_ = 0;
  uint64_t b_ = 0;
};

/// The digest of a whole tensor, from the sum over all of its elements.
Digest tensor_digest(const DigestSum& sum, DType dtype, std::span<const int64_t> shape);

}  // namespace weightsync
