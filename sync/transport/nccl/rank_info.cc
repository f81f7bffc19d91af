#include "sync/transport/nccl/rank_info.h"

#include <cstdlib>
#include <map>

#include "sync/base/environment.h"
#include "sync/gpu/nccl.h"

namespace weightsync {
namespace {

constexpr int kFirstToShareGpus = 23000;

std::string name_of(const RankInfo& info) {
  return info.rank == 0 ? "the engine" : cat("rank ", info.trainer_rank);
}

std::string version_of(const RankInfo& info) {
  return gpu::nccl::name_of_version(info.version);
}

}  // namespace

RankInfo RankInfo::of(int rank, int device) {
  RankInfo own{rank, gpu::nccl::version()};
  own.may_share_gpu =
      static_cast<int32_t>(own.version >= kFirstToShareGpus &&
                           environment_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1");
  const std::string gpu_hash =
      Hasher().add(gpu::driver::gpu_uuid(device)).add(environment_variable("NCCL_HOSTID")).hex();
  gpu_hash.copy(own.gpu_hash.data(), own.gpu_hash.size());
  return own;
}

void require_compatible(std::span<const RankInfo> ranks) {
  std::map<std::array<char, 32>, const RankInfo*> by_gpu;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const RankInfo& info = ranks[rank];
    if (info.rank != static_cast<int32_t>(rank)) throw Error("two senders claim one rank");
    if (info.version != ranks[0].version) {
      throw Error(cat(name_of(info), " has NCCL ", version_of(info), " and the engine ",
                      version_of(ranks[0]), ", and NCCL works only between equal versions. ",
                      "Install one version on both sides"));
    }
    const auto [first, is_new] = by_gpu.try_emplace(info.gpu_hash, &info);
    if (!is_new && (info.may_share_gpu == 0 || first->second->may_share_gpu == 0)) {
      throw Error(cat(name_of(info), " and ", name_of(*first->second),
                      " are on one GPU, which NCCL refuses. Use cuda_ipc"));
    }
  }
}

}  // namespace weightsync
