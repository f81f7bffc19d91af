// What NCCL would refuse late and obscurely is found here first.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace weightsync {

/// In a link's communicator the engine is rank 0, and the trainer's rank r is r + 1.
struct RankInfo {
  int32_t rank = 0;
  int32_t version = 0;          // of NCCL
  int32_t may_share_gpu = 0;    // whether this NCCL lets two ranks have one card
  std::array<char, 32> card{};  // of the card, and of the host that NCCL is told it is in

  /// Of this process. Throws what is missing for NCCL.
  static RankInfo of(int rank, int device);
};

/// Throws, and says what to do, unless these can form a communicator. They must be in rank order.
void require_compatible(std::span<const RankInfo> ranks);

}  // namespace weightsync
