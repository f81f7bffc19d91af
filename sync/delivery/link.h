// The state that a rank keeps for each engine.
#pragma once

#include <atomic>

#include "sync/delivery/handshake.h"

namespace weightsync {

/// An engine, its plan, and this rank's session with it. A link outlives its sessions.
struct EngineLink : SenderSession {
  EngineHandle engine;
  PlannedEngine planned;
  std::vector<Locality> localities;  // of its workers
  std::string fetched_for;           // the PlanRequest::key for which the slots were fetched
  std::string serves;                // a sentence that says which version the engine serves
  std::string version_id;            // of the version that it served when last heard of
  std::string connected_from;        // the hash of the ranks' devices at the handshake
  std::vector<std::shared_ptr<const Snapshot>> leases;  // snapshots that the engine may be serving
  /// The largest fraction of changed words for which a delta pays. It is atomic because the
  /// trainer's thread reads it during deliveries.
  std::atomic<double> densest_delta = 0;

  /// Set if the engine is left out of the next version, to the reason.
  std::optional<Error> absence;
  /// Set if the model did not fit the engine: the request's key plus the slots' hash, and the
  /// error.
  std::optional<std::pair<std::string, Error>> mismatch;
  std::string instance;   // a random id of the receiver, which changes when it restarts
  bool is_alias = false;  // another link reaches the same receiver by another URL
  /// A lower bound on how far the instance's clock is ahead of ours. Only the rank that makes the
  /// control calls knows it.
  double clock_offset = 0;
  std::string holder;  // the trainer that held the engine when its slots were fetched
  /// The instance that refused this trainer in favour of a newer one. It is remembered here because
  /// the engine may forget it in a restart.
  std::string fenced_on;
  /// Whether the last request for the slots went unanswered.
  bool is_silent = false;
  /// After a slow handshake or repeated timeouts, the engine is not waited for until this time.
  Deadline backoff_until;
  int timeouts = 0;  // consecutive deliveries that timed out
  /// Whether this rank's network card has failed in a send, so that "auto" takes another transport.
  bool has_rdma_failed = false;
  bool is_listed = true;
  Clock::time_point changed = Clock::now();  // when it was last dialled or dropped
};

}  // namespace weightsync
