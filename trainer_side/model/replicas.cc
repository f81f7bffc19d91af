#include "trainer_side/model/replicas.h"

#include "sync/gpu/tensor_stats.h"
#include "trainer_side/model/shard_assignment.h"

namespace weightsync::trainer_side {
namespace {

// Tensors that are replicated over the same ranks.
using ReplicaSet = std::vector<const LocalTensor*>;

// Buffers may differ between ranks under DDP. A state dict does not say which tensors are buffers,
// so the names of torch's own buffers are recognised.
bool may_differ(const TensorInfo& info) {
  const auto is_named = [&](const char* end) { return info.name().ends_with(end); };
  return info.role == Role::kBuffer ||
         (info.role == Role::kUnknown &&
          std::ranges::any_of(std::array{"running_mean", "running_var", "num_batches_tracked"},
                              is_named));
}

bool has_replicas(const std::vector<int>& first_replicas) {
  for (int rank = 0; rank < std::ssize(first_replicas); ++rank) {
    if (first_replicas[rank] != rank) return true;
  }
  return false;
}

Digests digests_of_set(const ReplicaSet& set, const Model& model) {
  std::vector<TensorView> views;
  views.reserve(set.size());
  for (const LocalTensor* local : set) views.push_back(local->view);
  const std::vector<DigestSum> sums = sums_on_device(views, model);
  Digests digests(sums.size());
  for (size_t i = 0; i < sums.size(); ++i) digests[i] = set[i]->info.digest(sums[i]);
  return digests;
}

// Collective. Throws an error that names the first tensor of `set` in which the ranks `first` and
// `other` differ. `digests` are this rank's digests of the set.
void name_the_difference(Group& group, const ReplicaSet& set, const Digests& digests, int first,
                         int other) {
  const Digests expected =
      group.broadcast_result([&] { return group.rank() == first ? Json(digests) : Json(); });
  group.run_on_all([&] {
    if (group.rank() != other) return;
    const auto differing = std::ranges::mismatch(digests, expected).in1;
    const TensorInfo& info = set.at(differing - digests.begin())->info;
    throw Error(
        Error::kMismatch,
        cat("ranks ", first, " and ", other, " hold different values of ", info.name(),
            ", which should be replicated. Keep the ranks in step, as DDP does. Tensor-parallel "
            "shards must be DTensors, and pipeline stages must number their layers as the whole "
            "model does",
            info.role == Role::kUnknown ? ". If it is a buffer, pass the module, not a dict" : ""));
  });
}

}  // namespace

std::vector<DigestSum> sums_on_device(const std::vector<TensorView>& views, const Model& model) {
  return gpu::StatsBuffer().sums_of(views, model.device, model.stream, gpu::soon());
}

void require_equal_replicas(Group& group, const Model& model,
                            const std::vector<Positions>& positions) {
  if (group.size() == 1) return;
  const ShardAssignment assignment(model, positions, ShardAssignment::kSpreadOverRanks);
  std::map<std::vector<int>, ReplicaSet> sets;
  const auto add = [&](const LocalTensor& local) {
    if (!may_differ(local.info)) sets[assignment.first_replicas(local)].push_back(&local);
  };
  for (const ModelTensor& tensor : model.tensors) {
    add(tensor);
    for_each_factor(tensor, add);
  }
  std::erase_if(sets, [](const auto& each) { return !has_replicas(each.first); });
  if (sets.empty()) return;

  using SetHash = std::array<char, 32>;
  std::vector<Digests> digests;
  std::vector<SetHash> mine;
  group.run_on_all([&] {
    for (const auto& [first_replicas, set] : sets) {
      Hasher hasher;
      for (const Digest& digest : digests.emplace_back(digests_of_set(set, model)))
        hasher.add(digest);
      hasher.hex().copy(mine.emplace_back().data(), sizeof(SetHash));
    }
  });
  std::vector<SetHash> all(sets.size() * group.size());
  group.all_gather(std::as_bytes(std::span(mine)), std::as_writable_bytes(std::span(all)));
  for (size_t i = 0; const auto& [first_replicas, set] : sets) {
    for (int rank = 0; rank < group.size(); ++rank) {
      const int first = first_replicas[rank];
      if (all[rank * sets.size() + i] != all[first * sets.size() + i])
        name_the_difference(group, set, digests[i], first, rank);
    }
    ++i;
  }
}

}  // namespace weightsync::trainer_side
