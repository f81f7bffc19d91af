#include "trainer_side/model/shard_assignment.h"

#include <algorithm>

#include "sync/base/error.h"

namespace weightsync::trainer_side {
namespace {

// Throws unless the ranks' stated ranges cover the tensor with no gap and no overlap. Ranks that
// state exactly the same range are replicas.
void require_tiling(const LocalTensor& local) {
  std::vector<Range> ranges = local.sharding.by_rank;
  std::erase_if(ranges, [](const Range& range) { return range.count == 0; });
  std::ranges::sort(ranges, {},
                    [](const Range& range) { return std::pair(range.first, range.count); });
  ranges.erase(std::unique(ranges.begin(), ranges.end()), ranges.end());
  ranges.push_back({local.info.count(), 0});
  int64_t covered = 0;
  for (const Range& range : ranges) {
    if (range.first != covered) {
      throw Error(Error::kMismatch,
                  cat("the ranks' shards of ", local.info.name(), " ", to_string(local.info.shape),
                      range.first < covered ? " overlap" : " leave a gap", " from element ",
                      std::min(covered, range.first)));
    }
    covered = range.end();
  }
}

}  // namespace

// Balances the load greedily: each tensor goes to the replica that has the fewest bytes so far. A
// tensor with stated ranges, or whose replicas may differ, always goes to its first replica.
ShardAssignment::ShardAssignment(const Model& model, std::vector<Positions> ranks,
                                 Replicas replicas)
    : model_(model), ranks_(std::move(ranks)), replicas_(replicas) {
  std::map<Key, std::vector<int64_t>> loads;
  for (const ModelTensor& tensor : model.tensors) {
    require_covered(tensor);
    for_each_factor(tensor, [&](const LocalTensor& factor) { require_covered(factor); });
    if (tensor.sharding.stated) {
      chosen_.push_back(0);
      continue;
    }
    const Key key = key_of(tensor.sharding);
    std::vector<int64_t>& load = loads[key];
    load.resize(grids_[key].fewest_replicas);
    const auto lightest = tensor.replicas_agree ? std::ranges::min_element(load) : load.begin();
    *lightest += tensor.info.bytes();
    chosen_.push_back(static_cast<int>(lightest - load.begin()));
  }
}

ShardAssignment::Key ShardAssignment::key_of(const Sharding& sharding) {
  uint32_t axes = sharding.chunk > 0 ? 1U << sharding.axis : 0;
  for (const Split& split : sharding.splits) axes |= 1U << split.axis;
  return {sharding.stage, axes};
}

ShardAssignment::Grid ShardAssignment::grid_of(const Key& key) const {
  const auto& [stage, axes] = key;
  Grid grid{.fewest_replicas = static_cast<int>(ranks_.size())};
  std::map<std::vector<int32_t>, int> at_position;
  std::map<std::vector<int32_t>, int> first_at_position;
  for (const Positions& positions : ranks_) {
    std::vector<int32_t> position;
    for (int axis = 0; axis < kMostAxes; ++axis) {
      if ((axes >> axis & 1) != 0) position.push_back(positions[axis]);
    }
    const bool takes_part = !stage || *stage == positions[kStageAxis];
    const auto rank = static_cast<int>(grid.replica.size());
    grid.replica.push_back(takes_part ? at_position[position]++ : -1);
    grid.first.push_back(takes_part ? first_at_position.try_emplace(position, rank).first->second
                                    : rank);
  }
  for (const auto& [position, count] : at_position) {
    grid.fewest_replicas = std::min(grid.fewest_replicas, count);
    if (position.size() != 1 || position.front() == grid.covered) ++grid.covered;
  }
  return grid;
}

void ShardAssignment::require_covered(const LocalTensor& local) {
  const Sharding& sharding = local.sharding;
  if (sharding.stated) return require_tiling(local);
  const auto [found, is_new] = grids_.try_emplace(key_of(sharding));
  if (is_new) found->second = grid_of(found->first);
  const int64_t count = local.info.count();
  int64_t needed =
      sharding.chunk > 0 ? Range{0, sharding.offset + count}.over(sharding.chunk).count : 1;
  for (const Split& split : sharding.splits) needed *= split.parts;
  if (count > 0 && found->second.covered < needed) {
    throw Error(cat(local.info.name(), " has shards on ranks outside the group. Pass as group= ",
                    "a process group that holds the whole model"));
  }
}

Shard ShardAssignment::held(const LocalTensor& local, int rank) const {
  if (local.sharding.stated) return {local.sharding.by_rank[rank]};
  return local.sharding.held(local.info.shape, ranks_[rank]);
}

Shard ShardAssignment::held_by_replica(const LocalTensor& local, int replica, int rank) const {
  const std::vector<Range>& ranges = local.sharding.by_rank;
  const int64_t own = local.sharding.stated
                          ? std::count(ranges.begin(), ranges.begin() + rank, ranges[rank])
                          : grids_.at(key_of(local.sharding)).replica[rank];
  return own == replica ? held(local, rank) : Shard();
}

Shard ShardAssignment::held_first(const LocalTensor& local, int rank) const {
  return held_by_replica(local, 0, rank);
}

std::vector<int> ShardAssignment::first_replicas(const LocalTensor& local) const {
  if (!local.sharding.stated) return grids_.at(key_of(local.sharding)).first;
  std::map<std::pair<int64_t, int64_t>, int> first_with_range;
  std::vector<int> first;
  for (const auto& [begin, count] : local.sharding.by_rank) {
    const auto rank = static_cast<int>(first.size());
    first.push_back(count == 0 ? rank
                               : first_with_range.try_emplace({begin, count}, rank).first->second);
  }
  return first;
}

bool ShardAssignment::captured_by_all(size_t tensor) const {
  const LocalTensor& local = model_.tensors[tensor];
  return replicas_ == kCapturedByAll && local.sharding.replicated() && !local.sharding.stage &&
         local.replicas_agree;
}

bool ShardAssignment::takes_turn(size_t turn, int rank) const {
  return replicas_ == kCapturedByAll || turn % ranks_.size() == static_cast<size_t>(rank);
}

Shard ShardAssignment::assigned_shard(size_t tensor, int rank) const {
  const LocalTensor& local = model_.tensors[tensor];
  return captured_by_all(tensor) ? held(local, rank)
                                 : held_by_replica(local, chosen_[tensor], rank);
}

}  // namespace weightsync::trainer_side
