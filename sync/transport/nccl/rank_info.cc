#include "sync/transport/nccl/rank_info.h"

#include <cstdlib>
#include <map>

#include "sync/gpu/nccl.h"

namespace weightsync {
namespace {

constexpr int kFirstToShareGpus = 23000;

std::string setting(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): NCCL reads it too
  return value == nullptr ? "" : value;
}

std::string name_of(const RankInfo& one) {
  return one.rank == 0 ? "the engine" : cat("rank ", one.rank - 1);
}

std::string version_of(const RankInfo& one) {
  return gpu::nccl::name_of_version(one.version);
}

}  // namespace

RankInfo RankInfo::of(int rank, int device) {
  RankInfo own{rank, gpu::nccl::version()};
  own.may_share_gpu = static_cast<int32_t>(own.version >= kFirstToShareGpus &&
                                           setting("NCCL_MULTI_RANK_GPU_ENABLE") == "1");
  const std::string card =
      Hasher().add(gpu::driver::gpu_uuid(device)).add(setting("NCCL_HOSTID")).hex();
  card.copy(own.card.data(), own.card.size());
  return own;
}

void require_compatible(std::span<const RankInfo> ranks) {
  std::map<std::array<char, 32>, const RankInfo*> by_gpu;
  for (size_t rank = 0; rank < ranks.size(); ++rank) {
    const RankInfo& one = ranks[rank];
    if (one.rank != static_cast<int32_t>(rank)) throw Error("two senders claim one rank");
    if (one.version != ranks[0].version) {
      throw Error(cat(name_of(one), " has NCCL ", version_of(one), " and the engine ",
                      version_of(ranks[0]), ", and NCCL works only between equal versions. ",
                      "Install one version on both sides"));
    }
    const auto [first, is_new] = by_gpu.try_emplace(one.card, &one);
    if (!is_new && (one.may_share_gpu == 0 || first->second->may_share_gpu == 0)) {
      throw Error(cat(name_of(one), " and ", name_of(*first->second),
                      " are on one card, which NCCL refuses. Use cuda_ipc"));
    }
  }
}

}  // namespace weightsync
