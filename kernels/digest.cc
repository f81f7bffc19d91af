#include "kernels/digest.h"

#include <charconv>

namespace weightsync {
namespace {

using HexDigits = std::array<char, 32>;

HexDigits digits_of(const Digest& digest) {
  HexDigits text{};
  char* next = text.data();
  for (const uint64_t half : {digest.high, digest.low}) {
    for (int shift = 60; shift >= 0; shift -= 4) *next++ = "0123456789abcdef"[(half >> shift) & 15];
  }
  return text;
}

}  // namespace

Digest Digest::from_hex(std::string_view text) {
  if (text.size() != sizeof(HexDigits)) return {};
  Digest digest;
  std::from_chars(&text.front(), &text[16], digest.high, 16);
  std::from_chars(&text[16], &text.back() + 1, digest.low, 16);
  return digest.hex() == text ? digest : Digest();
}

std::string Digest::hex() const {
  return empty() ? "" : std::string(digits_of(*this).data(), sizeof(HexDigits));
}

Hasher& Hasher::add(uint64_t number) {
  a_ = split_mix(a_ ^ number) + b_;
  b_ = split_mix(b_ ^ a_);
  return *this;
}

Hasher& Hasher::add(std::string_view text) {
  add(text.size());
  for (const char c : text) add(static_cast<uint8_t>(c));
  return *this;
}

Hasher& Hasher::add(const Digest& digest) {
  return add(std::string_view(digits_of(digest).data(), sizeof(HexDigits)));
}

std::string Hasher::hex() const {
  return {digits_of(digest()).data(), sizeof(HexDigits)};
}

Digest tensor_digest(const DigestSum& sum, DType dtype, std::span<const int64_t> shape) {
  Hasher hasher;
  for (const uint32_t lane : sum.lanes) hasher.add(lane);
  hasher.add(name_of(dtype)).add(shape.size());
  for (const int64_t extent : shape) hasher.add(extent);
  return hasher.digest();
}

}  // namespace weightsync
