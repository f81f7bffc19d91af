#include "sync/transport/nccl/members.h"

#include <map>

#include "kernels/digest.h"
#include "sync/base/environment.h"
#include "sync/base/host_id.h"
#include "sync/transport/transport.h"

namespace weightsync {
namespace {

constexpr int kFirstToShareGpus = 23000;

struct NamedMember : NcclMember {
  std::string name;
};

// Appends the ends that have a description to `members`. Returns each end's index there, or -1.
std::vector<int> add_members(const std::vector<Json>& ends, bool are_workers,
                             std::vector<NamedMember>& members) {
  std::vector<int> places(ends.size(), -1);
  for (size_t i = 0; i < ends.size(); ++i) {
    if (ends[i].is_null()) continue;
    places[i] = static_cast<int>(members.size());
    const bool is_whole_engine = are_workers && ends.size() == 1;
    const std::string name =
        is_whole_engine ? "the engine" : cat(are_workers ? "worker " : "rank ", i);
    try {
      members.push_back({ends[i].get<NcclMember>(), name});
    } catch (const Json::exception&) {
      throw Error(cat("the description of ", name, " is malformed"));
    }
  }
  return places;
}

void require_one_version(const std::vector<NamedMember>& members) {
  const auto told = [](const NamedMember& member) {
    return cat(member.name, " on ", member.host, " has NCCL ",
               gpu::nccl::name_of_version(member.version));
  };
  for (const NamedMember& member : members) {
    if (member.version == members[0].version) continue;
    throw Error(cat(told(member), ", but ", told(members[0]),
                    ". NCCL works only between equal versions, so install one on both sides"));
  }
}

void require_own_gpus(const std::vector<NamedMember>& members) {
  std::map<std::string, const NamedMember*> by_gpu;
  for (const NamedMember& member : members) {
    const auto [found, is_new] = by_gpu.try_emplace(member.gpu_hash, &member);
    const NamedMember& first = *found->second;
    if (is_new || (member.may_share_gpu && first.may_share_gpu)) continue;
    throw Error(cat(member.name, " and ", first.name, " are on one GPU of ", member.host,
                    ", which NCCL refuses. Use cuda_ipc, or else NCCL 2.30 or later with "
                    "NCCL_MULTI_RANK_GPU_ENABLE=1"));
  }
}

}  // namespace

NcclMember NcclMember::of(int device, bool wants_encryption) {
  const int version = gpu::nccl::version();
  return {.host = host_name(),
          .version = version,
          .may_share_gpu = version >= kFirstToShareGpus &&
                           environment_variable("NCCL_MULTI_RANK_GPU_ENABLE") == "1",
          .gpu_hash = Hasher()
                          .add(gpu::driver::gpu_uuid(device))
                          .add(environment_variable("NCCL_HOSTID"))
                          .hex(),
          .wants_encryption = wants_encryption};
}

Json plan_communicator(const std::vector<Json>& ranks, const std::vector<Json>& workers) {
  NcclPlan plan;
  std::vector<NamedMember> members;
  plan.workers = add_members(workers, true, members);
  plan.member_workers = static_cast<int>(members.size());
  plan.ranks = add_members(ranks, false, members);
  plan.size = static_cast<int>(members.size());
  if (plan.member_workers == 0) throw Error("the engine has not described its NCCL");
  if (members.front().wants_encryption && members.back().wants_encryption)
    throw Error(cannot_encrypt("nccl"));
  require_one_version(members);
  require_own_gpus(members);
  plan.id = gpu::nccl::new_id();  // last, because NCCL then waits for the members on a thread
  return plan;
}

}  // namespace weightsync
