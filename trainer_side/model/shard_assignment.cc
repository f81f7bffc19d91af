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

// DoRA's norms are sums over the ranks' assigned shards, in which a copy would count twice.
bool may_have_copies(const ModelTensor& tensor) {
  return !tensor.sharding.stated && tensor.replicas_agree &&
         std::ranges::none_of(tensor.adapters,
                              [](const Adapter& adapter) { return adapter.magnitude.has_value(); });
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

void ShardAssignment::add_copies(const Colocation& colocation, std::span<const Range> groups) {
  hosts_ = colocation.ranks;
  std::map<Key, std::vector<int64_t>> loads;
  for (const Range& group : groups) {
    const auto tensors = std::span(model_.tensors).subspan(group.first, group.count);
    const Key key = key_of(tensors.front().sharding);
    const auto fits = [&](const ModelTensor& tensor) {
      return may_have_copies(tensor) && key_of(tensor.sharding) == key;
    };
    if (!std::ranges::all_of(tensors, fits) || grids_.at(key).fewest_replicas < 2) continue;
    std::vector<int64_t>& load = loads[key];
    load.resize(grids_.at(key).fewest_replicas);
    const auto lightest = std::ranges::min_element(load);
    has_copies_.resize(model_.tensors.size());
    for (int64_t i = group.first; i < group.end(); ++i) {
      *lightest += model_.tensors[i].info.bytes();
      chosen_[i] = static_cast<int>(lightest - load.begin());
      has_copies_[i] = true;
    }
  }
  for (const auto& [key, load] : loads) {
    const Grid& grid = grids_.at(key);
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      if (grid.replica[rank] < 0) continue;
      ShardReplicas& holders = holders_[key][grid.first[rank]];
      holders.ranks.push_back(rank);
      if (colocation.shared.contains(hosts_[rank]))
        holders.on_shared_hosts[hosts_[rank]].push_back(rank);
    }
  }
}

const ShardAssignment::ShardReplicas* ShardAssignment::holders_with(size_t tensor, int rank) const {
  if (!has_copies() || !has_copies_[tensor]) return nullptr;
  const Key key = key_of(model_.tensors[tensor].sharding);
  const Grid& grid = grids_.at(key);
  return grid.replica[rank] < 0 ? nullptr : &holders_.at(key).at(grid.first[rank]);
}

// The chosen replicas are balanced, so their numbers also balance the copies within a host.
bool ShardAssignment::captures_copy(size_t tensor, int rank) const {
  const ShardReplicas* holders = holders_with(tensor, rank);
  if (holders == nullptr || hosts_[holders->ranks[chosen_[tensor]]] == hosts_[rank]) return false;
  const auto here = holders->on_shared_hosts.find(hosts_[rank]);
  return here != holders->on_shared_hosts.end() &&
         here->second[chosen_[tensor] % here->second.size()] == rank;
}

std::optional<ReplicaDestinations> ShardAssignment::destinations(size_t tensor, int rank) const {
  if (captures_copy(tensor, rank)) return ReplicaDestinations{true, {hosts_[rank]}};
  const ShardReplicas* holders = holders_with(tensor, rank);
  if (holders == nullptr || holders->ranks[chosen_[tensor]] != rank) return std::nullopt;
  ReplicaDestinations of_original;
  for (const auto& [host, ranks] : holders->on_shared_hosts) {
    if (host != hosts_[rank]) of_original.hosts.insert(host);
  }
  return of_original.hosts.empty() ? std::nullopt : std::optional(of_original);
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
  return captured_by_all(tensor) || captures_copy(tensor, rank)
             ? held(local, rank)
             : held_by_replica(local, chosen_[tensor], rank);
}

}  // namespace weightsync::trainer_side
