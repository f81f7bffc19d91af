// Works out which pairs of a trainer's rank and an engine's worker share a host. Pure functions.
#pragma once

#include <algorithm>
#include <vector>

#include "sync/net/locality.h"

namespace weightsync {

struct Pairs {
  std::vector<Locality> ranks;
  std::vector<Locality> workers;

  bool is_near(int rank, size_t worker) const { return ranks[rank] == workers[worker]; }
  /// Returns how many of the ranks below `end` share the worker's host.
  int near_below(int end, size_t worker) const {
    return static_cast<int>(std::count(ranks.begin(), ranks.begin() + end, workers[worker]));
  }
  /// Returns how many ranks share each worker's host.
  std::vector<int> near_senders() const {
    std::vector<int> counts(workers.size());
    for (size_t worker = 0; worker < workers.size(); ++worker)
      counts[worker] = near_below(static_cast<int>(ranks.size()), worker);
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
