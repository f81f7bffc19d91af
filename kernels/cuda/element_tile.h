// Tiles that work element by element: for the ends of runs, rare dtypes and shapes, and strided
// tensors.
#pragma once

#include "kernels/cuda/octet.h"

namespace weightsync::cuda {

WEIGHTSYNC_DEVICE uint64_t load_element(const std::byte* data, int size, int64_t index) {
  const std::byte* at = data + index * size;
  if (size == 1) return load<uint8_t>(at);
  if (size == 2) return load<uint16_t>(at);
  // A complex number is aligned only as its parts are.
  return load<uint32_t>(at) | (size == 8 ? uint64_t{load<uint32_t>(at + 4)} << 32 : 0);
}

WEIGHTSYNC_DEVICE void store_element(std::byte* data, int size, int64_t index, uint64_t bits) {
  std::byte* at = data + index * size;
  if (size == 1) return store(at, static_cast<uint8_t>(bits));
  if (size == 2) return store(at, static_cast<uint16_t>(bits));
  store(at, static_cast<uint32_t>(bits));
  if (size == 8) store(at + 4, static_cast<uint32_t>(bits >> 32));
}

/// The fp32 bits of an fp32, bf16 or fp16 element.
WEIGHTSYNC_DEVICE uint32_t load_widened(const std::byte* data, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return load<uint32_t>(data + index * 4);
  const uint32_t word = load<uint16_t>(data + index * 2);
  return dtype == DType::kBF16 ? word << 16 : scalar::widen_f16(word);
}

WEIGHTSYNC_DEVICE uint32_t load_widened(const Matrix& matrix, int64_t row, int64_t column) {
  return load_widened(matrix.data, matrix.dtype,
                      row * matrix.row_stride + column * matrix.column_stride);
}

WEIGHTSYNC_DEVICE uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  return std::bit_cast<uint32_t>(
      fmaf(std::bit_cast<float>(a), std::bit_cast<float>(b), std::bit_cast<float>(c)));
}

/// The bits to store for element `i` of the run. Also raises `peak`.
WEIGHTSYNC_DEVICE uint64_t captured_element(const Job& job, int64_t i, uint32_t& peak) {
  const Run& run = job.run;
  const LowRank& update = job.update;
  if (!is_castable(run.from)) {
    const uint64_t bits = load_element(run.in, job.from_size, i);
    peak = std::max(peak, scalar::copied_peak(run.from, bits));
    return bits;
  }
  uint32_t bits = load_widened(run.in, run.from, i);
  if (update.columns > 0) {
    const int64_t row = (run.first + i) / update.columns;
    const int64_t column = (run.first + i) % update.columns;
    uint32_t chain = 0;
    for (int64_t k = 0; k < update.rank; ++k) {
      chain = multiply_add(load_widened(update.left, row, k), load_widened(update.right, k, column),
                           chain);
    }
    bits = multiply_add(std::bit_cast<uint32_t>(update.scale), chain, bits);
  }
  peak = std::max(peak, bits & scalar::kMagnitude);
  if (run.to == DType::kF32) return bits;
  return run.to == DType::kF16 ? scalar::round_to_f16(bits) : scalar::round_to_bf16(bits);
}

WEIGHTSYNC_DEVICE void digest_word(uint32_t word, int64_t index, DigestSum& sum) {
  const auto at = static_cast<int>(index % kDigestBlock);
  WEIGHTSYNC_UNROLL
  for (int lane = 0; lane < kDigestLanes; ++lane) {
    const auto keys = load<uint32_t>(&kKeyBytes[lane * kOctetsInBlock + at / kOctet][at / 2 % 4]);
    uint32_t low = 0;
    uint32_t high = 0;
    add_products(word << (at % 2 * 16), keys, low, high);
    sum.lanes[lane] += (low + (high << 8)) * block_multiplier(index / kDigestBlock, lane);
  }
}

/// Calls `step` with each of this thread's elements of the tile.
template <typename Step>
WEIGHTSYNC_DEVICE void for_each_element(uint32_t tile, int thread, int64_t count,
                                        const Step& step) {
  const int64_t base = int64_t{tile} * kElementTile;
  for (int64_t i = base + thread; i < std::min(count, base + kElementTile); i += kThreads) step(i);
}

template <typename Block>
WEIGHTSYNC_DEVICE void element_tile(Block& block, const Job& job, uint32_t tile) {
  block.each([&](int thread) {
    const int words = (job.to_size + 1) / 2;
    TensorStats stat;
    for_each_element(tile, thread, job.run.count, [&](int64_t i) {
      const uint64_t bits = captured_element(job, i, stat.peak);
      if (job.run.out != nullptr) store_element(job.run.out, job.to_size, i, bits);
      for (int word = 0; word < words; ++word)
        digest_word(bits >> (16 * word) & 0xffff, (job.run.first + i) * words + word, stat.sum);
    });
    block.add(job.stat, stat);
  });
}

template <typename Block>
WEIGHTSYNC_DEVICE void run_tile(Block& block, const StridedCopy& copy, uint32_t tile) {
  block.each([&](int thread) {
    for_each_element(tile, thread, copy.count, [&](int64_t i) {
      int64_t at = 0;
      int64_t rest = copy.first + i;
      for (int d = copy.dimensions; d-- > 0; rest /= copy.shape[d])
        at += rest % copy.shape[d] * copy.strides[d];
      const int size = copy.element_size;
      if (copy.packs) {
        store_element(copy.packed, size, i, load_element(copy.strided, size, at));
      } else {
        store_element(copy.strided, size, at, load_element(copy.packed, size, i));
      }
    });
  });
}

}  // namespace weightsync::cuda
