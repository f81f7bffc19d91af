#pragma once

#include <optional>

#include "sync/protocol/version_order.h"

namespace weightsync {

/// What an engine answers to a trainer that a later trainer has replaced.
constexpr const char* kTakenOver = "a newer trainer has taken the engine over";

/// For how many seconds after a sender's last `watch` call a push or a rollback waits for the
/// sender to learn of it.
constexpr double kWatchLease = 3;

/// Who opens a session, and what for. A relay passes its trainer's credentials on, with its own
/// `sender`.
struct Credentials {
  std::string incarnation;         // of the trainer or the push
  double started = kNeverStarted;  // of the trainer, as in VersionOrder
  std::string run_id;
  bool is_push = false;     // the session ends with its one version
  bool force = false;       // a push overrules a live trainer
  bool catches_up = false;  // a push of a version that has its place in the order already
  /// Set for a push that is part of a rollback. It is random, and names that rollback.
  std::string rollback;
  /// The place of a catch-up's version, or the earliest place of a push that a relay passes on.
  std::optional<VersionOrder> order;
  std::string sender;    // random, for the publisher or the relay that dials
  bool watches = false;  // the sender will offer the version to other engines, and calls `watch`

  /// Whether a version takes the engine over for the trainer.
  bool claims() const { return !is_push || (catches_up && !incarnation.empty()); }
  /// The same, on a clock that is `offset` seconds ahead.
  Credentials translated(double offset) const;
};

void to_json(Json& json, const Credentials& credentials);
void from_json(const Json& json, Credentials& credentials);

}  // namespace weightsync
