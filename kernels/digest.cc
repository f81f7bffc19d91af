#include "kernels/digest.h"

namespace weightsync {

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

std::string Hasher::hex() const {
  std::string text(32, '0');
  char* next = text.data();
  for (const uint64_t half : {a_, b_}) {
    for (int shift = 60; shift >= 0; shift -= 4) *next++ = "0123456789abcdef"[(half >> shift) & 15];
  }
  return text;
}

std::string tensor_digest(const DigestSum& sum, DType dtype, std::span<const int64_t> shape) {
  Hasher hasher;
  for (const uint32_t lane : sum.lanes) hasher.add(lane);
  hasher.add(name_of(dtype)).add(shape.size());
  for (const int64_t extent : shape) hasher.add(extent);
  return hasher.hex();
}

}  // namespace weightsync
