// Casts, checks and digests one aligned range of kFlatTile elements.
#pragma once

#include "kernels/cuda/octet.h"

namespace weightsync::cuda {

struct FlatShared {
  std::array<Quad, 2 * kFlatTile / kDigestBlock> multipliers;
};

template <int kFrom, int kTo>
WEIGHTSYNC_DEVICE Octet<kTo> converted(const Octet<kFrom>& octet, DType from, DType to,
                                       uint32_t& peak) {
  if constexpr (kFrom == 1) {
    if (is_float8(from)) {
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kOctet; ++i) peak = std::max(peak, scalar::copied_peak(from, octet[i]));
    }
    return octet;
  } else {
    if constexpr (kFrom == kTo) {
      if (!is_castable(from)) return octet;
    }
    return rounded<kTo>(widened(octet, from), to, peak);
  }
}

template <int kFrom, int kTo, typename Block>
WEIGHTSYNC_DEVICE void flat_tile(Block& block, FlatShared& shared, const Job& job, uint32_t tile) {
  constexpr int kWords = (kTo + 1) / 2;
  constexpr int kStep = kThreads * kOctet;
  constexpr int kDepth = kFrom == 4 ? 4 : 8;  // loads in flight
  const Run run = job.run;
  const int64_t base = (run.first / kFlatTile + tile) * kFlatTile;
  const int begin = static_cast<int>(std::max<int64_t>(run.first - base, 0));
  const int end = static_cast<int>(std::min(run.first + run.count - base, int64_t{kFlatTile}));

  block.each([&](int thread) {
    for (int i = thread; i < kFlatTile * kWords / kDigestBlock * kDigestLanes; i += kThreads) {
      shared.multipliers[i / kDigestLanes][i % kDigestLanes] =
          block_multiplier(base * kWords / kDigestBlock + i / kDigestLanes, i % kDigestLanes);
    }
  });
  block.sync();
  block.each([&](int thread) {
    const int64_t skipped = base - run.first;
    const bool reads_aligned = Octet<kFrom>::is_aligned(run.in);
    const bool writes_aligned = Octet<kTo>::is_aligned(run.out);
    TensorStats stat;
    for (int at = begin / kStep * kStep + thread * kOctet; at < end; at += kDepth * kStep) {
      const auto is_live = [&](int i) { return at + i * kStep >= begin && at + i * kStep < end; };
      std::array<Octet<kFrom>, kDepth> octets{};
      const auto read = [&](bool aligned) {
        WEIGHTSYNC_UNROLL
        for (int i = 0; i < kDepth; ++i) {
          if (is_live(i)) octets[i].read(run.in + (skipped + at + i * kStep) * kFrom, aligned);
        }
      };
      // With a single branch around all the loads, they can be in flight together.
      reads_aligned ? read(true) : read(false);
      WEIGHTSYNC_UNROLL
      for (int i = 0; i < kDepth; ++i) {
        if (!is_live(i)) continue;
        const Octet<kTo> out = converted<kFrom, kTo>(octets[i], run.from, run.to, stat.peak);
        if (run.out != nullptr)
          out.write(run.out + (skipped + at + i * kStep) * kTo, writes_aligned);
        digest(out, (at + i * kStep) * kWords, shared.multipliers.data(), stat.sum);
      }
    }
    block.add(job.stat, stat);
  });
}

}  // namespace weightsync::cuda
