#include "kernels/delta.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace weightsync {
namespace {

constexpr unsigned kCountBits = 7;
constexpr unsigned kParameterBits = 5;
constexpr unsigned kLongestUnary = 24;  // most bits of a unary code to write or read at once
constexpr unsigned kLongestDifference = 32;
constexpr unsigned kPeekBits = 57;
static_assert(kChangeGroup == 1U << kCountBits);

constexpr uint64_t low_bits(uint64_t value, unsigned count) {
  return value & ((uint64_t{1} << count) - 1);
}

// Appends bits to a buffer. It may write up to eight bytes past its position.
struct BitWriter {
  std::byte* at;
  unsigned held;
  uint64_t pending = low_bits(static_cast<uint64_t>(*at), held);

  void put(uint64_t value, unsigned count) {
    pending |= value << held;
    held += count;
    std::memcpy(at, &pending, sizeof pending);
    at += held / 8;
    pending >>= held & ~7U;
    held %= 8;
  }
};

// Returns the Rice parameter for these gaps. The best is log2 of their mean, or one less.
unsigned rice_parameter(std::span<const uint32_t> gaps, uint32_t total) {
  const auto highest = static_cast<unsigned>(std::bit_width(total / gaps.size() | 1U)) - 1;
  if (highest == 0) return 0;
  uint32_t added = 0;  // unary bits that a parameter of one less would add
  for (const uint32_t gap : gaps) added += (gap >> (highest - 1)) - (gap >> highest);
  return added < gaps.size() ? highest - 1 : highest;
}

// Returns at least kPeekBits bits from bit `position` on. Bits past the end are zeros.
uint64_t peek(std::span<const std::byte> coded, uint64_t position) {
  const uint64_t byte = position / 8;
  uint64_t bits = 0;
  if (byte + sizeof bits <= coded.size()) [[likely]] {
    std::memcpy(&bits, coded.data() + byte, sizeof bits);
  } else {
    for (uint64_t i = coded.size(); i > byte; --i)
      bits = bits << 8 | static_cast<uint64_t>(coded[i - 1]);
  }
  return bits >> position % 8;
}

}  // namespace

void DeltaWriter::flush() {
  const size_t count = held_;
  held_ = 0;
  std::array<uint32_t, kChangeGroup> gaps{};
  uint32_t total = 0;
  for (size_t i = 0; i < count; ++i) {
    total += gaps[i] = group_[i].word - next_word_;
    next_word_ = group_[i].word + 1;
  }
  const unsigned k = rice_parameter({gaps.data(), count}, total);
  const size_t needed = (bits_ + (total >> k) + count * (1 + k + kLongestDifference)) / 8 + 16;
  if (needed > bytes_.size()) bytes_.resize(2 * needed);

  BitWriter out{bytes_.data() + bits_ / 8, static_cast<unsigned>(bits_ % 8)};
  count == kChangeGroup ? out.put(1, 1) : out.put(count << 1, 1 + kCountBits);
  out.put(k, kParameterBits);
  for (size_t i = 0; i < count; ++i) {
    uint32_t zeros = gaps[i] >> k;
    for (; zeros > kLongestUnary; zeros -= kLongestUnary) out.put(0, kLongestUnary);
    out.put((low_bits(gaps[i], k) << 1 | 1) << zeros, zeros + 1 + k);

    const int difference = static_cast<int16_t>(group_[i].difference);
    const auto magnitude = static_cast<uint32_t>(std::abs(difference));
    const auto n = static_cast<unsigned>(std::bit_width(magnitude | 1U)) - 1;
    const uint64_t sign = difference < 0 ? 1 : 0;
    out.put(((sign << n | low_bits(magnitude, n)) << 1 | 1) << n, 2 * n + 2);
  }
  bits_ = 8 * static_cast<size_t>(out.at - bytes_.data()) + out.held;
}

std::vector<std::byte> DeltaWriter::finish() {
  if (held_ > 0) flush();
  return {bytes_.begin(), bytes_.begin() + static_cast<ptrdiff_t>((bits_ + 7) / 8)};
}

DeltaReader::DeltaReader(std::span<const std::byte> coded, int64_t words)
    : coded_(coded), words_(std::min<uint64_t>(words, UINT32_MAX)) {}

std::span<const Change> DeltaReader::next() {
  const std::span<const std::byte> coded = coded_;
  const uint64_t end = 8 * coded.size();
  if (is_damaged_ || position_ + 8 > end) return {};
  is_damaged_ = true;
  uint64_t position = position_;
  uint64_t word = next_word_;
  const uint64_t header = peek(coded, position);
  const bool is_full = (header & 1) != 0;
  const size_t count = is_full ? kChangeGroup : low_bits(header >> 1, kCountBits);
  const unsigned skipped = is_full ? 1 : 1 + kCountBits;
  const auto k = static_cast<unsigned>(low_bits(header >> skipped, kParameterBits));
  position += skipped + kParameterBits;

  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = peek(coded, position);
    while (low_bits(bits, kLongestUnary) == 0) {
      position += kLongestUnary;
      word += uint64_t{kLongestUnary} << k;
      if (position >= end || word >= words_) return {};
      bits = peek(coded, position);
    }
    const auto zeros = static_cast<unsigned>(std::countr_zero(bits));
    word += uint64_t{zeros} << k | low_bits(bits >> (zeros + 1), k);
    const unsigned used = zeros + 1 + k;
    position += used;
    bits = used <= kPeekBits - kLongestDifference ? bits >> used : peek(coded, position);
    if (word >= words_ || low_bits(bits, kLongestDifference / 2) == 0) return {};

    const auto n = static_cast<unsigned>(std::countr_zero(bits));
    const uint64_t magnitude = uint64_t{1} << n | low_bits(bits >> (n + 1), n);
    const uint64_t sign = bits >> (2 * n + 1) & 1;
    position += 2 * n + 2;
    group_[i] = {static_cast<uint32_t>(word++), static_cast<uint16_t>((magnitude ^ -sign) + sign)};
  }
  if (position > end || count == 0) return {};
  is_damaged_ = false;
  position_ = position;
  next_word_ = word;
  return {group_.data(), count};
}

}  // namespace weightsync
