// Decides which rank captures which shard when several ranks hold the same one.
#pragma once

#include <map>

#include "sync/delivery/held_version.h"
#include "sync/delivery/pairs.h"
#include "trainer_side/model/model.h"

namespace weightsync::trainer_side {

/// The assignment is a pure function of its arguments, so all ranks compute the same one without
/// communicating. Its cost for each tensor does not grow with the number of ranks.
class ShardAssignment {
 public:
  /// Who captures a parameter that every rank holds whole: one chosen rank, or every rank.
  enum Replicas : uint8_t { kSpreadOverRanks, kCapturedByAll };

  /// Throws if no rank holds some element of a tensor. `model` must outlive the assignment.
  ShardAssignment(const Model& model, std::vector<Positions> ranks, Replicas replicas);

  /// Makes a replica on each shared host capture a copy of the shards that would otherwise reach
  /// that host over the network. `groups` are ranges of the model's tensors, and all tensors of a
  /// group go to the same ranks. A group gets no copies if its tensors are replicated differently.
  void add_copies(const Colocation& colocation, std::span<const Range> groups);
  /// Whether any rank may capture a copy.
  bool has_copies() const { return !has_copies_.empty(); }
  /// Returns the workers for which `rank` captures its shard, or nothing if it is for all of them.
  std::optional<ReplicaDestinations> destinations(size_t tensor, int rank) const;

  /// Returns the shard of the model's tensor that `rank` captures, which may be empty.
  Shard assigned_shard(size_t tensor, int rank) const;
  bool captured_by_all(size_t tensor) const;
  /// Whether `rank` does task number `turn`, of tasks that any rank could do.
  bool takes_turn(size_t turn, int rank) const;

  Shard held(const LocalTensor& local, int rank) const;
  /// Returns the shard that `rank` holds, or an empty shard if a lower rank holds the same one.
  Shard held_first(const LocalTensor& local, int rank) const;
  /// For each rank, the lowest rank that holds the same shard. A rank of another pipeline stage
  /// maps to itself.
  std::vector<int> first_replicas(const LocalTensor& local) const;

 private:
  using Key = std::pair<std::optional<int32_t>, uint32_t>;  // a stage, and a bit for each axis
  // The replicas for one Key: ranks of the stage that have the same position on the key's axes.
  struct Grid {
    std::vector<int> replica;  // of each rank: how many lower ranks share its position
    std::vector<int> first;    // of each rank: the lowest rank that shares its position
    int fewest_replicas = 0;
    /// Number of positions that have a rank. On a single axis, the count stops at the first gap.
    int64_t covered = 0;
  };
  // The ranks that hold one shard.
  struct ShardReplicas {
    std::vector<int> ranks;
    std::map<Locality, std::vector<int>> on_shared_hosts;
  };
  static Key key_of(const Sharding& sharding);
  Grid grid_of(const Key& key) const;
  void require_covered(const LocalTensor& local);
  Shard held_by_replica(const LocalTensor& local, int replica, int rank) const;
  /// Returns the holders of the rank's shard, or null if the tensor has no copies.
  const ShardReplicas* holders_with(size_t tensor, int rank) const;
  bool captures_copy(size_t tensor, int rank) const;

  const Model& model_;
  std::vector<Positions> ranks_;
  Replicas replicas_;
  std::map<Key, Grid> grids_;
  std::vector<int> chosen_;  // for each tensor, the replica that captures it
  /// `add_copies` fills these.
  std::vector<bool> has_copies_;                         // for each tensor
  std::vector<Locality> hosts_;                          // of each rank
  std::map<Key, std::map<int, ShardReplicas>> holders_;  // the inner key is Grid::first
};

}  // namespace weightsync::trainer_side
