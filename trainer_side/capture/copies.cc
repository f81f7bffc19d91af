#include "trainer_side/capture/copies.h"

namespace weightsync::trainer_side {
namespace {

using Sums = std::vector<DigestSum>;

Sums sums_in(const std::string& bytes) {
  Sums sums(bytes.size() / sizeof(DigestSum));
  bytes.copy(reinterpret_cast<char*>(sums.data()), std::span(sums).size_bytes());
  return sums;
}

std::string bytes_of_sums(const Sums& sums) {
  return {reinterpret_cast<const char*>(sums.data()), std::span(sums).size_bytes()};
}

// Collective.
Sums sum_over_ranks(SocketGroup& group, const Sums& own) {
  std::string bytes = bytes_of_sums(own);
  group.all_reduce(bytes, [](std::string& lower, const std::string& higher) {
    Sums sums = sums_in(lower);
    const Sums more = sums_in(higher);
    for (size_t i = 0; i < sums.size(); ++i) sums[i] += more.at(i);
    lower = bytes_of_sums(sums);
  });
  return sums_in(bytes);
}

}  // namespace

ReplicaCopies::ReplicaCopies(std::span<const CapturePlan> plans) {
  for (const CapturePlan& plan : plans) {
    if (!plan.destinations) continue;
    counts_.resize(plan.schema->manifest.size());
    for (const std::vector<OutputRange>& outputs : plan.outputs) {
      if (outputs.empty() || outputs[0].destinations == nullptr) continue;
      const auto& [is_copy, hosts] = *outputs[0].destinations;
      counts_[outputs[0].tensor] = is_copy ? kIsCopy : static_cast<int32_t>(hosts.size());
    }
  }
}

// An original adds its digest sum once for each of its copies, and each copy subtracts its own. So
// the total over all ranks is zero if they are equal.
void ReplicaCopies::require_equal(SocketGroup& group, const Manifest& manifest,
                                  std::span<const TensorStats> stats) const {
  if (counts_.empty()) return;
  const auto share_of = [&](size_t tensor) {
    DigestSum sum = stats[tensor].sum;
    for (uint32_t& lane : sum.lanes) lane *= static_cast<uint32_t>(counts_[tensor]);
    return sum;
  };
  DigestSum total;
  for (size_t i = 0; i < counts_.size(); ++i) total += share_of(i);
  if (sum_over_ranks(group, {total}).at(0) == DigestSum()) return;
  Sums by_tensor(counts_.size());
  for (size_t i = 0; i < counts_.size(); ++i) by_tensor[i] = share_of(i);
  by_tensor = sum_over_ranks(group, by_tensor);
  const auto first =
      std::ranges::find_if(by_tensor, [](const DigestSum& sum) { return sum != DigestSum(); });
  throw Error(Error::kMismatch,
              cat(manifest.at(first - by_tensor.begin()).name(),
                  " differs between ranks that hold the same shard of it. Are its gradients "
                  "reduced over all of them?"));
}

}  // namespace weightsync::trainer_side
