// How a sender identifies itself and its purpose when it opens a session on an engine.
#pragma once

#include <optional>

#include "sync/protocol/version_order.h"

namespace weightsync {

/// The error that an engine returns to a trainer that has been fenced by a newer trainer.
constexpr const char* kTakenOver = "a newer trainer has taken the engine over";

/// A push or a rollback waits for the sender of the replaced version to learn of it, until this
/// many seconds after that sender's last `watch` call.
constexpr double kWatchLease = 3;

enum class SessionKind : uint8_t {
  kTrainer,  // lasts for many versions
  kPush,     // carries one version, which overrides the served one
  kCatchUp,  // carries one version that already has its place in the order
};

/// Says who opens a session, and for what. A relay forwards its trainer's credentials, but sets
/// `sender` to its own id.
struct Credentials {
  std::string incarnation;         // random id of the trainer or the push
  double started = kNeverStarted;  // the trainer's start time, as in VersionOrder
  std::string run_id;
  SessionKind kind = SessionKind::kTrainer;
  bool force = false;  // a push overrules a live trainer
  /// The random id of the rollback that this push is part of, or empty.
  std::string rollback;
  /// For a catch-up, the position of its version. For a push that a relay forwards, the earliest
  /// position that the version may get.
  std::optional<VersionOrder> order;
  std::string sender;    // random id of the publisher or the relay that connects
  bool watches = false;  // the sender will offer the version to other engines, and calls `watch`

  bool is_trainer() const { return kind == SessionKind::kTrainer; }
  bool catches_up() const { return kind == SessionKind::kCatchUp; }
  /// Returns whether sending a version makes this trainer the engine's owner.
  bool claims() const { return is_trainer() || (catches_up() && !incarnation.empty()); }
  /// Returns these credentials for a clock that is `offset` seconds ahead.
  Credentials translated(double offset) const;
};

void to_json(Json& json, SessionKind kind);
void from_json(const Json& json, SessionKind& kind);
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Credentials, incarnation, started, run_id, kind, force, rollback,
                                   order, sender, watches)

}  // namespace weightsync
