// Checks that the ranks can form a communicator, because NCCL's own errors come late and are
// obscure.
#pragma once

#include <array>
#include <cstdint>
#include <span>

namespace weightsync {

/// In a link's communicator the engine is rank 0, and the sender with the index i is i + 1.
struct RankInfo {
  int32_t rank = 0;
  int32_t version = 0;              // of NCCL
  int32_t may_share_gpu = 0;        // whether this NCCL lets two ranks share a GPU
  std::array<char, 32> gpu_hash{};  // hash of the GPU's UUID and NCCL_HOSTID
  int32_t trainer_rank = rank - 1;  // differs if only some of the trainer's ranks use NCCL

  /// Describes this process. Throws an error that says what is missing, if it cannot use NCCL.
  static RankInfo of(int rank, int device);
};

/// Throws an error that says what to do, unless the ranks can form a communicator. They must be in
/// rank order.
void require_compatible(std::span<const RankInfo> ranks);

}  // namespace weightsync
