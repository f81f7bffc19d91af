// Tiles that dequantise a base weight, and tiles that quantise to FP8. Each thread takes an octet.
#pragma once

#include "kernels/cuda/element_tile.h"
#include "kernels/step.h"

namespace weightsync::cuda {

constexpr uint32_t tiles_of(const Unpacking& work) {
  return (work.count + kElementTile - 1) / kElementTile;
}
constexpr uint32_t tiles_of(const Fp8Work& work) {
  return (work.count + kElementTile - 1) / kElementTile;
}

template <typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, const Unpacking& work, uint32_t tile) {
  block.each([&](int thread) {
    const int64_t begin = int64_t{tile} * kElementTile + int64_t{thread} * kOctet;
    float largest = 0;
    int64_t left = 0;  // remaining elements that share this absmax
    for (int64_t i = begin; i < std::min(begin + kOctet, work.count); ++i, --left) {
      const int64_t element = work.first + i;
      if (left == 0) {
        largest = work.absmax_of(element / work.block);
        left = work.block - element % work.block;
      }
      work.out[i] = work.table != nullptr ? work.nibble_value(work.nibble_of(element), largest)
                                          : Unpacking::byte_value(work.codes[i], largest);
    }
  });
}

template <typename Block>
WEIGHTSYNC_DEVICE void run_segment(Block& block, const Fp8Work& work, int64_t at,
                                   const Fp8Work::Segment& segment) {
  const int64_t end = at + segment.count;
  if (work.kind == Fp8Work::kMeasure) {
    uint32_t peak = 0;
    for (; at < end; ++at)
      peak = std::max(peak, load<uint32_t>(work.in + 4 * at) & scalar::kMagnitude);
    return block.raise(&work.peaks[segment.block], peak);
  }
  const float multiplier = work.multiplier(segment.block);
  for (; at < end; ++at)
    work.out[at] =
        static_cast<std::byte>(e4m3::rounded(load<float>(work.in + 4 * at) * multiplier));
}

template <typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, const Fp8Work& work, uint32_t tile) {
  block.each([&](int thread) {
    int64_t at = int64_t{tile} * kElementTile + int64_t{thread} * kOctet;
    for (const int64_t end = std::min(at + kOctet, work.count); at < end;) {
      Fp8Work::Segment segment{at, 1};
      if (work.kind == Fp8Work::kScales) {
        store(work.out + 4 * at, work.scale(at));
      } else {
        segment = work.segment(at, end - at);
        run_segment(block, work, at, segment);
      }
      at += segment.count;
    }
  });
}

}  // namespace weightsync::cuda
