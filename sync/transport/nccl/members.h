// Decides who belongs to an engine's communicator, and checks that they can form it, because NCCL's
// own errors come late and are obscure.
#pragma once

#include "sync/base/json.h"
#include "sync/gpu/nccl.h"

namespace weightsync {

/// A trainer's rank or an engine's worker, as it describes itself.
struct NcclMember {
  std::string host;
  int version = 0;             // of NCCL
  bool may_share_gpu = false;  // whether this NCCL lets two members share a GPU
  std::string gpu_hash;        // hash of the GPU's UUID and NCCL_HOSTID
  /// Set for a worker that has a certificate, and for a rank whose user has not named NCCL.
  bool wants_encryption = false;

  /// Describes this process. Throws an error that says what is missing, if it cannot use NCCL.
  static NcclMember of(int device, bool wants_encryption);
};

/// Each end's rank in the communicator, or -1 if it is no member. The workers come first.
struct NcclPlan {
  gpu::nccl::Id id{};
  std::vector<int> ranks;
  std::vector<int> workers;
  int member_workers = 0;
  int size = 0;
};

/// Implements Transport::plan. The result is an NcclPlan.
Json plan_communicator(const std::vector<Json>& ranks, const std::vector<Json>& workers);

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NcclMember, host, version, may_share_gpu, gpu_hash,
                                   wants_encryption)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(NcclPlan, id, ranks, workers, member_workers, size)

}  // namespace weightsync
