#include "trainer_side/deal.h"

#include <algorithm>

#include "sync/error.h"

namespace weightsync::trainer_side {
namespace {

// Ranks that state the very same range are replicas.
void require_tiling(const Holding& holding) {
  std::vector<Range> ranges = holding.sharding.by_rank;
  std::erase_if(ranges, [](const Range& range) { return range.count == 0; });
  std::ranges::sort(ranges, {},
                    [](const Range& range) { return std::pair(range.first, range.count); });
  ranges.erase(std::unique(ranges.begin(), ranges.end()), ranges.end());
  ranges.push_back({holding.info.count(), 0});
  int64_t covered = 0;
  for (const Range& range : ranges) {
    if (range.first != covered) {
      throw Error(Error::kMismatch, cat("the ranks' shards of ", holding.info.name(), " ",
                                        to_string(holding.info.shape),
                                        range.first < covered ? " overlap" : " leave a gap",
                                        " from element ", std::min(covered, range.first)));
    }
    covered = range.end();
  }
}

}  // namespace

Deal::Deal(const Model& model, std::vector<Positions> ranks, Replicas replicas)
    : model_(model), ranks_(std::move(ranks)), replicas_(replicas) {
  std::map<int, std::vector<int64_t>> loads;
  for (const ModelTensor& tensor : model.tensors) {
    admit(tensor);
    for_each_factor(tensor, [&](const Holding& factor) { admit(factor); });
    if (tensor.sharding.stated) {
      chosen_.push_back(0);
      continue;
    }
    const int key = key_of(tensor.sharding);
    std::vector<int64_t>& load = loads[key];
    load.resize(axes_[key].fewest_replicas);
    const auto lightest = tensor.replicas_agree ? std::ranges::min_element(load) : load.begin();
    *lightest += tensor.info.bytes();
    chosen_.push_back(static_cast<int>(lightest - load.begin()));
  }
}

void Deal::admit(const Holding& holding) {
  const Sharding& sharding = holding.sharding;
  if (sharding.stated) return require_tiling(holding);
  const auto [found, is_new] = axes_.try_emplace(key_of(sharding));
  Axis& axis = found->second;
  if (is_new) {
    std::map<int64_t, int> at_position;
    for (const Positions& positions : ranks_)
      axis.replica.push_back(at_position[sharding.replicated() ? 0 : positions[sharding.axis]]++);
    axis.fewest_replicas = static_cast<int>(ranks_.size());
    for (const auto& [position, count] : at_position) {
      axis.fewest_replicas = std::min(axis.fewest_replicas, count);
      if (position == axis.covered) ++axis.covered;
    }
  }
  const int64_t count = holding.info.count();
  if (!sharding.replicated() && count > 0 &&
      sharding.offset + count > axis.covered * sharding.chunk) {
    throw Error(cat(holding.info.name(), " has shards on ranks outside the group. Pass as group= ",
                    "a process group that holds the whole model"));
  }
}

Range Deal::held(const Holding& holding, int rank) const {
  if (holding.sharding.stated) return holding.sharding.by_rank[rank];
  return holding.sharding.held(holding.info.count(), ranks_[rank]);
}

Range Deal::held_by_replica(const Holding& holding, int replica, int rank) const {
  if (const std::vector<Range>& ranges = holding.sharding.by_rank; holding.sharding.stated)
    return std::count(ranges.begin(), ranges.begin() + rank, ranges[rank]) == replica ? ranges[rank]
                                                                                      : Range{};
  return axes_.at(key_of(holding.sharding)).replica[rank] == replica ? held(holding, rank)
                                                                     : Range{};
}

Range Deal::held_first(const Holding& holding, int rank) const {
  return held_by_replica(holding, 0, rank);
}

bool Deal::captured_by_all(size_t tensor) const {
  const Holding& holding = model_.tensors[tensor];
  return replicas_ == kCapturedByAll && holding.sharding.replicated() && holding.replicas_agree;
}

Range Deal::piece(size_t tensor, int rank) const {
  const Holding& holding = model_.tensors[tensor];
  return captured_by_all(tensor) ? held(holding, rank)
                                 : held_by_replica(holding, chosen_[tensor], rank);
}

}  // namespace weightsync::trainer_side
