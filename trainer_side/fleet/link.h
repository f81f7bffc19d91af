#pragma once

#include <atomic>

#include "trainer_side/fleet/handshake.h"

namespace weightsync::trainer_side {

/// What one rank knows of one engine.
struct Link : Connection {
  Engine engine;
  PlannedEngine planned;
  std::string heard_for;       // the key of the model for which its slots were asked
  std::string serves;          // as a sentence
  std::string connected_from;  // the hash of the ranks' devices
  std::vector<std::shared_ptr<const Snapshot>> leases;  // what the engine may be serving
  /// Up to what share of changed words it is worth a delta. It is read during deliveries.
  std::atomic<double> densest_delta = 0;

  /// Why it has no part in the next version.
  std::optional<Error> absence;
  /// Of the model's key and the engine's slots, if the two did not fit, and why not.
  std::optional<std::pair<std::string, Error>> misfit;
  std::string instance;   // which is random for each receiver
  bool is_alias = false;  // another link reaches the same receiver, by another URL
  /// How far that instance's clock is ahead of ours, at the least. Only the rank that makes the
  /// control calls knows it.
  double clock_offset = 0;
  std::string holder;  // the trainer that had the engine when it was last heard from
  /// The instance that has refused this trainer for a newer one. The engine may forget that as it
  /// restarts.
  std::string taken_on;
  bool is_silent = false;
  /// It is not waited for meanwhile, after a slow handshake or deliveries that timed out.
  Deadline rests_until;
  int timeouts = 0;  // in a row
  bool is_listed = true;
  Clock::time_point changed = Clock::now();  // when it was last dialled or dropped
};

}  // namespace weightsync::trainer_side
