// Decides which engines pass a version on to which. Pure functions.
#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "sync/net/locality.h"

namespace weightsync {

/// With "auto", smaller versions go to each engine directly, as latency decides their time.
constexpr int64_t kLeastBytesToFanOut = 16 << 20;

struct FanOutPolicy {
  std::optional<bool> setting = false;  // if unset, versions fan out where that is faster
  std::set<Locality> sender_hosts;

  /// Whether an engine that takes this many bytes on these hosts may be in a chain.
  bool admits(int64_t bytes, const std::vector<Locality>& hosts) const;
};

/// What a sender knows of a session's links to other engines. Sessions are named by their keys.
struct PeerLinkState {
  std::string upstream;  // empty if there is no such link, or it has failed
  std::string downstream;
  std::string last_tried;  // the upstream session that the fields below are about
  int failures = 0;        // in a row
  int versions_to_skip = 0;
  std::string failure;  // the last one, as the end of a sentence about that engine

  /// Returns whether to try linking to that upstream session for this version.
  bool should_try(const std::string& session);
  /// A link that keeps failing is tried ever more rarely, as each try may cost a timeout.
  void note_failure(std::string cause);
};

/// An engine that may be in a chain.
struct Replica {
  std::string payload_key;  // equal for the engines whose workers are to get the same bytes
  std::string host;         // in its URL
  std::string name;
  std::vector<Locality> worker_hosts;
};

/// Returns chains of indices into `replicas`, each of which is in one chain. The first engine of a
/// chain gets the version from the sender, and each other engine from the one before it. The
/// engines of a host are adjacent. Unless `always`, a chain has one engine if a longer one would
/// not pay.
std::vector<std::vector<size_t>> chains_for(const std::vector<Replica>& replicas,
                                            size_t sender_hosts, bool always);

/// Returns the seconds for which the engine at `position` of a chain waits for a silent peer. They
/// rise along the chain, so that only the first engine after a stalled one turns to the sender.
double stall_timeout_for(size_t position, size_t length, double timeout);

}  // namespace weightsync
