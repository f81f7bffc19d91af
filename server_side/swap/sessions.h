// Decides who may update the engine: the newest trainer, and at most one push or catch-up.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "server_side/fan_out/peer_links.h"
#include "sync/protocol/credentials.h"
#include "sync/protocol/messages.h"
#include "sync/tensor/manifest.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// The trainer that holds the engine.
struct TrainerClaim {
  std::string incarnation;
  double started = kNeverStarted;
  std::string run_id;
  bool has_ended = false;
};

/// The result of one handshake with a sender. A session ends at its first failure.
struct Session {
  std::string key;
  Credentials credentials;
  int senders = 0;
  Deadline offered_until;
  std::vector<size_t> leaders;  // from leaders_among
  /// The engine's tensors that receive no data, and this worker's slots that hold them.
  std::vector<size_t> kept;
  std::vector<size_t> kept_slots;
  Manifest offered;  // further tensors that the sender offers to a loader
  Transport transport;
  std::unique_ptr<TransportReceiver> data_receiver;
  std::shared_ptr<PeerLinks> peers = std::make_shared<PeerLinks>();
  bool yields_to_pushes = false;  // if set, it never ends another sender's push
  /// Renews the deadlines of this worker's steps.
  std::shared_ptr<LastProgress> progress = std::make_shared<LastProgress>();
  /// On worker 0: the progress that all workers have heard of. It renews the coordinator's
  /// deadlines.
  std::shared_ptr<LastProgress> acknowledged = std::make_shared<LastProgress>();

  /// Closes the connections to the senders and to the peers.
  void abort() const {
    data_receiver->abort();
    peers->abort();
  }
};

constexpr const char* kHasLiveTrainer =
    "a live trainer holds the engine; add --force to push all the same";

/// One worker's sessions. Thread-safe.
///
/// States of a session:
/// - Offered: the sender's ranks are dialling.
/// - Idle: the ranks are connected.
/// - Active: from the session's first version on.
///
/// Only activation takes the engine from another trainer, so a publisher that connects and sends
/// nothing does not disturb the live trainer. At most one trainer session and one push session are
/// active. A trainer that has been replaced is fenced: its later calls are refused.
class Sessions {
 public:
  /// Throws if a version with these credentials would be refused.
  void require_admissible(const Credentials& credentials) const;

  void offer(std::shared_ptr<Session> session);
  /// Drops the offered sessions whose senders did not connect in time, and the idle sessions whose
  /// senders have disconnected.
  void sweep();
  /// Connects an offered session. It also ends a trainer's session whose senders have disconnected,
  /// because that session holds memory which the new one may need.
  void attach(const std::string& key, Deadline deadline);
  bool is_idle(const std::string& key) const;
  /// Call before a session's first version. A trainer becomes the engine's holder, and the previous
  /// holder is fenced.
  void activate(const std::string& key);
  /// Like `activate`, for a trainer in this process that needs no session.
  void take_over(const Credentials& credentials);

  /// Throws unless the session is idle or active, and its trainer is not fenced.
  std::shared_ptr<Session> find(const SessionId& id) const;
  bool has(const std::string& key) const;
  void end(const std::string& key);
  /// Makes the trainer's transport free its memory. No update may be in progress.
  void release();
  /// Ends all sessions, and refuses new ones.
  void close();

  /// Ends the trainer's claim, if it holds the engine, so that any trainer may come next. It also
  /// ends the claim of an earlier trainer of the same run, unless that trainer is still connected.
  void leave(const std::string& incarnation, const std::string& run_id);

  /// Whether the trainer that holds the engine is connected.
  bool has_live_trainer() const;
  /// Returns the state of the session that a publisher or a relay keeps between versions: "none",
  /// "idle" or "active".
  std::string_view link_of(const std::string& sender) const;
  TrainerClaim holder() const;
  /// The trainers that were fenced last, up to `most`.
  std::vector<std::string> fenced(size_t most) const;

 private:
  using Shared = std::shared_ptr<Session>;
  /// These methods need `mutex_`.
  void require_unfenced(const std::string& incarnation) const;
  void check(const Credentials& credentials) const;
  bool is_holder_connected() const;
  Shared connected_with(const std::string& key) const;
  void set_holder(const Credentials& credentials);

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::deque<Shared> offered_;
  std::deque<Shared> idle_;
  Shared trainer_;       // the active session of a trainer
  Shared one_version_;   // the active session of a push or a catch-up
  TrainerClaim holder_;  // outlives the trainer's sessions
  std::deque<std::string> fenced_;
};

}  // namespace weightsync::server_side
