// Packs or digests a slice of a tensor, whose elements are spread out in it.
#pragma once

#include "kernels/cuda/element_tile.h"

namespace weightsync::cuda {

/// Packs or digests elements [at, at + count) of the run, which lie within one octet.
template <int kSize>
WEIGHTSYNC_DEVICE void spread_octet(const Job& job, int64_t at, int count, DigestSum& sum) {
  const Run& run = job.run;
  const bool packs = run.out != nullptr;
  const int64_t distance = job.gaps.distance(run.first, at);
  const int64_t index = job.index + distance;
  if (job.gaps.unbroken(run.first + at, count) < kOctet || (!packs && index % kOctet != 0)) {
    for (int64_t i = at; i < at + count; ++i) {
      const int64_t place = job.gaps.distance(run.first, i);
      const uint64_t bits = load_element(run.in, kSize, packs ? place : i);
      packs ? store_element(run.out, kSize, i, bits) : digest_word(bits, job.index + place, sum);
    }
    return;
  }
  Octet<kSize> octet{};
  const std::byte* in = run.in + (packs ? distance : at) * kSize;
  octet.read(in, Octet<kSize>::is_aligned(in));
  if (packs) {
    std::byte* out = run.out + at * kSize;
    return octet.write(out, Octet<kSize>::is_aligned(out));
  }
  Quad multipliers;
  WEIGHTSYNC_UNROLL
  for (int lane = 0; lane < kDigestLanes; ++lane)
    multipliers[lane] = block_multiplier(index / kDigestBlock, lane);
  digest(octet, static_cast<uint32_t>(index) % kDigestBlock, &multipliers, sum);
}

template <int kSize, typename Block>
WEIGHTSYNC_DEVICE void spread_tile(Block& block, const Job& job, uint32_t tile) {
  block.each([&](int thread) {
    const int64_t base = int64_t{tile} * kSpreadTile - job.run.first % kOctet;
    const int64_t end = std::min(base + kSpreadTile, job.run.count);
    TensorStats stat;
    for (int64_t octet = base + thread * kOctet; octet < end; octet += kThreads * kOctet) {
      const int64_t at = std::max<int64_t>(octet, 0);
      spread_octet<kSize>(job, at, static_cast<int>(std::min(octet + kOctet, end) - at), stat.sum);
    }
    block.add(job.stat, stat);
  });
}

}  // namespace weightsync::cuda
