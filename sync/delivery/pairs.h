// Works out which pairs of a trainer's rank and an engine's worker share a host. Pure functions.
#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "sync/net/locality.h"

namespace weightsync {

/// The hosts that a trainer shares with its engines. It is empty if the trainer has only one host.
struct Colocation {
  std::vector<Locality> ranks;
  std::set<Locality> shared;  // the hosts that have both a rank and a worker

  bool operator==(const Colocation&) const = default;
};

struct Pairs {
  std::vector<Locality> ranks;
  std::vector<Locality> workers;

  bool is_near(int rank, size_t worker) const { return ranks[rank] == workers[worker]; }
  bool has_far_worker(int rank) const {
    return std::ranges::count(workers, ranks[rank]) < std::ssize(workers);
  }
  /// Returns how many ranks share each worker's host.
  std::vector<int> near_senders() const {
    std::vector<int> counts(workers.size());
    for (size_t worker = 0; worker < workers.size(); ++worker)
      counts[worker] = static_cast<int>(std::ranges::count(ranks, workers[worker]));
    return counts;
  }
  size_t count() const { return ranks.size() * workers.size(); }
  size_t near_count() const {
    size_t near = 0;
    for (const int senders : near_senders()) near += senders;
    return near;
  }
  /// Whether some pairs share a host, and others do not.
  bool are_mixed() const { return near_count() > 0 && near_count() < count(); }
};

}  // namespace weightsync
