// Dequantises a weight that bitsandbytes has quantised, on any device.
#pragma once

#include "kernels/scalar.h"

namespace weightsync {

/// A step that writes elements [first, first + count) of the weight to `out`. The tables and absmax
/// arrays cover the whole weight.
struct Unpacking {
  const std::byte* codes = nullptr;  // at the byte of element `first`
  float* out = nullptr;
  int64_t first = 0;
  int64_t count = 0;

  /// The value of each 4-bit code. A byte's upper four bits come first. If there is no table, each
  /// code is a signed byte.
  const float* table = nullptr;
  DType dtype = DType::kF32;  // to which 4-bit values are rounded
  int64_t block = 0;          // the elements that share an absmax
  /// One value for each block: fp32, or a one-byte code if there is a nested table.
  const std::byte* absmax = nullptr;
  const float* nested_table = nullptr;
  const float* nested_absmax = nullptr;
  const float* nested_offset = nullptr;
  int64_t nested_block = 0;

  constexpr int64_t per_byte() const { return table != nullptr ? 2 : 1; }

  constexpr float absmax_of(int64_t index) const {
    const void* plain = absmax;
    if (nested_table == nullptr) return static_cast<const float*>(plain)[index];
    return nested_table[static_cast<int>(absmax[index])] * nested_absmax[index / nested_block] +
           *nested_offset;
  }
  constexpr int nibble_of(int64_t element) const {
    const auto byte = static_cast<int>(codes[element / 2 - first / 2]);
    return element % 2 == 0 ? byte >> 4 : byte & 15;
  }
  constexpr float nibble_value(int code, float largest) const {
    return scalar::rounded(table[code] * largest, dtype);
  }
  static constexpr float byte_value(std::byte code, float largest) {
    return static_cast<float>(static_cast<int8_t>(code)) * largest * (1.0F / 127);
  }
};

}  // namespace weightsync
