// Quantising to e4m3, on any device. docs/formats.md specifies it.
#pragma once

#include "kernels/gaps.h"
#include "kernels/scalar.h"

namespace weightsync {

/// A stack of matrices, each cut into blocks that share a scale. A band is a row of blocks.
struct Blocks {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t height = 0;  // 0 if the tensor has no scales
  int64_t width = 0;

  constexpr int64_t bands() const { return (rows + height - 1) / height; }
  constexpr int64_t across() const { return (columns + width - 1) / width; }
  constexpr bool begins_band(int64_t element) const {
    return element % (rows * columns) % (height * columns) == 0;
  }
};

namespace e4m3 {

constexpr float kLargest = 448;
constexpr uint32_t kSmallestNormal = 0x3c800000;
constexpr uint32_t kRebias = 120U << 23;
constexpr float kSubnormalCut = 0x1p14F;  // a float whose last place equals an e4m3 subnormal's

/// Returns the e4m3 code of `value`, rounded to nearest even. Too large a value saturates.
constexpr uint32_t rounded(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude =
      std::min(bits & scalar::kMagnitude, std::bit_cast<uint32_t>(float{kLargest}));
  const uint32_t code =
      magnitude >= kSmallestNormal
          ? scalar::shift_to_nearest_even(magnitude - kRebias, 20)
          : std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + kSubnormalCut) & 15;
  return (bits >> 24 & 0x80) | code;
}

}  // namespace e4m3

/// One step of FP8 quantisation. A block's peak is the fp32 bits of its largest magnitude.
struct Fp8Work {
  enum Kind : uint8_t {
    kMeasure,   // updates `peaks` with the fp32 elements at `in`
    kQuantise,  // writes the codes of those elements to `out`
    kScales     // writes the scales of the `peaks` to `out`, in fp32
  };
  Kind kind = kMeasure;
  const std::byte* in = nullptr;
  std::byte* out = nullptr;
  int64_t count = 0;  // elements, or blocks for kScales
  uint32_t* peaks = nullptr;
  /// The elements at `in` are packed. In the tensor, they lie from `index` on, with these gaps.
  int64_t index = 0;
  Gaps gaps;
  Blocks blocks;
  DType scale_dtype = DType::kF32;

  struct Segment {
    int64_t block = 0;
    int64_t count = 0;
  };
  /// Returns the block of packed element `at`, and how many elements from there on, up to `most`,
  /// are contiguous within that block.
  constexpr Segment segment(int64_t at, int64_t most) const {
    const int64_t element = index + gaps.distance(0, at);
    const int64_t row = element / blocks.columns;
    const int64_t column = element % blocks.columns;
    const int64_t band = row / blocks.rows * blocks.bands() + row % blocks.rows / blocks.height;
    const int64_t left = std::min(blocks.width - column % blocks.width, blocks.columns - column);
    return {band * blocks.across() + column / blocks.width,
            gaps.unbroken(at, std::min(most, left))};
  }

  constexpr float scale(int64_t block) const {
    return scalar::rounded(1 / exact_multiplier(block), scale_dtype);
  }
  constexpr float multiplier(int64_t block) const {
    return scale_dtype == DType::kF32 ? exact_multiplier(block) : 1 / scale(block);
  }
  constexpr float exact_multiplier(int64_t block) const {
    if (peaks[block] == 0) return 1;
    const uint32_t least = std::bit_cast<uint32_t>(0x1p-100F);  // keeps the multiplier finite
    return 1 / std::bit_cast<float>(std::max(peaks[block], least)) * e4m3::kLargest;
  }
};

}  // namespace weightsync
