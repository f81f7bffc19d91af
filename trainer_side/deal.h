#pragma once

#include <map>

#include "trainer_side/model.h"

namespace weightsync::trainer_side {

/// Which rank captures which piece. It is pure, so all ranks come to the same deal, and it costs
/// no more with more ranks.
class Deal {
 public:
  /// What becomes of a parameter that every rank holds whole.
  enum Replicas : uint8_t { kDealtOut, kCapturedByAll };

  /// Refuses a tensor of which the ranks do not hold every element. `model` must outlive the deal.
  Deal(const Model& model, std::vector<Positions> ranks, Replicas replicas);

  Range piece(size_t tensor, int rank) const;
  bool captured_by_all(size_t tensor) const;

  Range held(const Holding& holding, int rank) const;
  /// What `rank` holds, unless a lower rank holds the same.
  Range held_first(const Holding& holding, int rank) const;

 private:
  // The ranks that share a position on an axis are replicas of each other.
  struct Axis {
    std::vector<int> replica;  // of each rank: how many lower ranks share its position
    int fewest_replicas = 0;
    int64_t covered = 0;  // every position below this has a rank
  };
  static int key_of(const Sharding& sharding) { return sharding.replicated() ? -1 : sharding.axis; }
  void admit(const Holding& holding);
  Range held_by_replica(const Holding& holding, int replica, int rank) const;

  const Model& model_;
  std::vector<Positions> ranks_;
  Replicas replicas_;
  std::map<int, Axis> axes_;
  std::vector<int> chosen_;  // for each tensor, the replica that captures it
};

}  // namespace weightsync::trainer_side
