#include "trainer_side/model/shard_assignment.h"

#include <algorithm>

#include "sync/base/error.h"

namespace weightsync::trainer_side {
namespace {

Error not_tiled(const LocalTensor& local, const std::string& how) {
  return {Error::kMismatch, cat("the ranks' shards of ", local.info.name(), " ",
                                to_string(local.info.shape), " ", how)};
}

// `ranges` are distinct and sorted.
void require_tiling_by_ranges(const LocalTensor& local, std::vector<StatedShard> ranges) {
  ranges.push_back({{local.info.count(), 0}});
  int64_t covered = 0;
  for (const Range& range : ranges) {
    if (range.first != covered) {
      throw not_tiled(local, cat(range.first < covered ? "overlap" : "leave a gap",
                                 " from element ", std::min(covered, range.first)));
    }
    covered = range.end();
  }
}

// Returns the first index that both boxes have, if there is one.
std::optional<Shape> first_in_both(const Region& a, const Region& b) {
  Shape index;
  for (size_t d = 0; d < a.offsets.size(); ++d) {
    index.push_back(std::max(a.offsets[d], b.offsets[d]));
    if (index[d] >= std::min(a.offsets[d] + a.extents[d], b.offsets[d] + b.extents[d]))
      return std::nullopt;
  }
  return index;
}

// `shards` are distinct and sorted. Only those whose ranges overlap are compared.
void require_tiling_by_boxes(const LocalTensor& local, const std::vector<StatedShard>& shards) {
  const Shape& shape = local.info.shape;
  std::vector<std::pair<int64_t, Region>> earlier;  // each with the end of its shard's range
  int64_t missing = local.info.count();
  for (const StatedShard& stated : shards) {
    std::erase_if(earlier, [&](const auto& each) { return each.first <= stated.first; });
    const Shard shard = shard_of(shape, stated);
    missing -= shard.elements();
    for (const Box& box : shard.boxes.empty() ? boxes_in(shape, shard) : shard.boxes) {
      for (const auto& [end, other] : earlier) {
        if (const auto index = first_in_both(box.region, other))
          throw not_tiled(local, "overlap at " + to_string(*index));
      }
      earlier.emplace_back(stated.end(), box.region);
    }
  }
  if (missing > 0) throw not_tiled(local, cat("leave a gap of ", missing, " elements"));
}

// Throws unless the ranks' stated shards cover the tensor with no gap and no overlap. Ranks that
// state exactly the same shard are replicas.
void require_tiling(const LocalTensor& local) {
  std::vector<StatedShard> shards = local.sharding.by_rank;
  std::erase_if(shards, [](const Range& range) { return range.count == 0; });
  std::ranges::sort(shards, {}, &StatedShard::key);
  shards.erase(std::unique(shards.begin(), shards.end()), shards.end());
  if (local.sharding.may_have_boxes()) return require_tiling_by_boxes(local, shards);
  require_tiling_by_ranges(local, std::move(shards));
}

// DoRA's norms are sums over the ranks' assigned shards, in which a copy would count twice.
bool may_have_copies(const ModelTensor& tensor) {
  return !tensor.sharding.stated && tensor.replicas_agree &&
         std::ranges::none_of(tensor.adapters,
                              [](const Adapter& adapter) { return adapter.magnitude.has_value(); });
}

}  // namespace

// Balances the load greedily: each tensor goes to the replica that has the fewest bytes so far. A
// tensor with stated shards, or whose replicas may differ, always goes to its first replica.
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
  if (local.sharding.stated) return shard_of(local.info.shape, local.sharding.by_rank[rank]);
  return local.sharding.held(local.info.shape, ranks_[rank]);
}

Shard ShardAssignment::held_by_replica(const LocalTensor& local, int replica, int rank) const {
  const std::vector<StatedShard>& ranges = local.sharding.by_rank;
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
  std::map<decltype(StatedShard().key()), int> first_with_shard;
  std::vector<int> first;
  for (const StatedShard& shard : local.sharding.by_rank) {
    const auto rank = static_cast<int>(first.size());
    first.push_back(
        shard.count == 0 ? rank : first_with_shard.try_emplace(shard.key(), rank).first->second);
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
