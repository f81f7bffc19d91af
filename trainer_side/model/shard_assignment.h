#pragma once

#include <map>

#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// Which rank captures which piece. It is pure, so all ranks come to the same deal, and it costs
/// no more with more ranks.
class ShardAssignment {
 public:
  /// What becomes of a parameter that every rank holds whole.
  enum Replicas : uint8_t { kSpreadOverRanks, kCapturedByAll };

  /// Refuses a tensor of which the ranks do not hold every element. `model` must outlive the deal.
  ShardAssignment(const Model& model, std::vector<Positions> ranks, Replicas replicas);

  Shard piece(size_t tensor, int rank) const;
  bool captured_by_all(size_t tensor) const;
  /// For what any rank could do: whether it falls to this one.
  bool takes_turn(size_t turn, int rank) const;

  Shard held(const LocalTensor& holding, int rank) const;
  /// What `rank` holds, unless a lower rank holds the same.
  Shard held_first(const LocalTensor& holding, int rank) const;
  /// For each rank, the lowest rank that holds the same part. A rank of another stage is its own.
  std::vector<int> first_replicas(const LocalTensor& holding) const;

 private:
  using Key = std::pair<std::optional<int32_t>, uint32_t>;  // a stage, and a bit for each axis
  // The ranks of that stage that share a position on those axes are replicas of each other.
  struct Grid {
    std::vector<int> replica;  // of each rank: how many lower ranks share its position
    std::vector<int> first;    // of each rank: the lowest rank that shares its position
    int fewest_replicas = 0;
    int64_t covered = 0;  // how many positions have a rank; on one axis, counted from 0 to a gap
  };
  static Key key_of(const Sharding& sharding);
  Grid grid_of(const Key& key) const;
  void admit(const LocalTensor& holding);
  Shard held_by_replica(const LocalTensor& holding, int replica, int rank) const;

  const Model& model_;
  std::vector<Positions> ranks_;
  Replicas replicas_;
  std::map<Key, Grid> grids_;
  std::vector<int> chosen_;  // for each tensor, the replica that captures it
};

}  // namespace weightsync::trainer_side
