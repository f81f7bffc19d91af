// The arithmetic of one element. Every kernel, on every device, must give these bits.
// Rounding is done on integers, because hardware bf16 casts flush subnormals to zero.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/dtype.h"

namespace weightsync::scalar {

constexpr uint32_t kMagnitude = 0x7fffffff;
constexpr uint32_t kInfinity = 0x7f800000;
constexpr uint32_t kNaN = 0x7fc00000;

/// The smallest fp32 magnitude, as bits, that is infinite once rounded to `dtype`.
constexpr uint32_t overflow_bits(DType dtype) {
  if (dtype == DType::kF16) return 0x477ff000;  // 65520
  return dtype == DType::kBF16 ? 0x7f7f8000 : kInfinity;
}

constexpr uint32_t shift_to_nearest_even(uint32_t bits, uint32_t shift) {
  return (bits + ((1U << (shift - 1)) - 1) + ((bits >> shift) & 1)) >> shift;
}

constexpr uint16_t round_to_bf16(uint32_t bits) {
  if ((bits & kMagnitude) > kInfinity) return 0x7fc0;
  return static_cast<uint16_t>(shift_to_nearest_even(bits, 16));
}

constexpr uint16_t round_to_f16(uint32_t bits) {
  const uint32_t magnitude = bits & kMagnitude;
  const uint32_t exponent = magnitude >> 23;
  if (magnitude > kInfinity) return 0x7e00;
  uint32_t half = 0;
  if (magnitude >= overflow_bits(DType::kF16)) {
    half = 0x7c00;
  } else if (exponent >= 113) {
    half = shift_to_nearest_even(magnitude - (112U << 23), 13);
  } else if (exponent >= 102) {  // subnormal in fp16
    half = shift_to_nearest_even((magnitude & 0x7fffff) | 0x800000, 126 - exponent);
  }
  return static_cast<uint16_t>(((bits >> 16) & 0x8000) | half);
}

constexpr uint32_t widen_f16(uint32_t half) {
  const uint32_t sign = (half & 0x8000) << 16;
  const uint32_t magnitude = half & 0x7fff;
  if (magnitude >= 0x7c00) return sign | kInfinity | (magnitude << 13);
  if (magnitude >= 0x400) return sign | ((magnitude << 13) + (112U << 23));
  return sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F);
}

/// Returns the nearest value in `dtype`, which is fp32, bf16 or fp16.
constexpr float rounded(float value, DType dtype) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::kBF16) return std::bit_cast<float>(uint32_t{round_to_bf16(bits)} << 16);
  return dtype == DType::kF16 ? std::bit_cast<float>(widen_f16(round_to_f16(bits))) : value;
}

/// Returns the peak of an element whose dtype is only ever copied: kNaN, kInfinity, or 0 if it is
/// finite.
constexpr uint32_t copied_peak(DType dtype, uint64_t bits) {
  const auto against = [](uint64_t magnitude, uint64_t infinity) {
    return magnitude > infinity ? kNaN : magnitude == infinity ? kInfinity : 0;
  };
  switch (dtype) {
    case DType::kF64:
      return against(bits << 1 >> 1, 0x7ff0000000000000);
    case DType::kC64:
      return against(std::max(bits & kMagnitude, bits >> 32 & kMagnitude), kInfinity);
    case DType::kF8E5M2:
      return against(bits & 0x7f, 0x7c);
    case DType::kF8E4M3:
      return (bits & 0x7f) == 0x7f ? kNaN : 0;
    case DType::kF8E8M0:
      return (bits & 0xff) == 0xff ? kNaN : 0;
    case DType::kF8E4M3Fnuz:
    case DType::kF8E5M2Fnuz:
      return (bits & 0xff) == 0x80 ? kNaN : 0;
    default:
      return 0;
  }
}

/// Element `index` of an array that need not be aligned.
template <typename T>
T read(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * static_cast<int64_t>(sizeof(T)), sizeof(T));
  return value;
}

/// Element `index` of an fp32, bf16 or fp16 array, exactly.
inline float load(const std::byte* data, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return read<float>(data, index);
  const uint32_t word = read<uint16_t>(data, index);
  return std::bit_cast<float>(dtype == DType::kBF16 ? word << 16 : widen_f16(word));
}

inline void store(std::byte* data, DType dtype, int64_t index, float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::kF32) {
    std::memcpy(data + index * 4, &bits, 4);
    return;
  }
  const uint16_t word = dtype == DType::kBF16 ? round_to_bf16(bits) : round_to_f16(bits);
  std::memcpy(data + index * 2, &word, 2);
}

}  // namespace weightsync::scalar
