// Who may update the engine: the newest trainer, and at most one push. Thread-safe.
//
// A session is offered while its senders dial, idle once they are connected, and active from its
// first version on. Only that last step takes the engine from anyone, so a publisher that connects
// and sends nothing changes nothing for the live trainer.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "sync/protocol/credentials.h"
#include "sync/tensor/manifest.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// The trainer that has the engine.
struct TrainerClaim {
  std::string incarnation;
  double started = kNeverStarted;
  std::string run_id;
  bool has_ended = false;
};

/// One handshake's result. It ends with its first failure.
struct Session {
  std::string key;
  Credentials credentials;
  int senders = 0;
  Deadline offered_until;
  std::vector<size_t> leaders;  // as leaders_among gives them
  /// What takes no data: of the engine's tensors, and of this worker's slots.
  std::vector<size_t> kept;
  std::vector<size_t> kept_slots;
  Manifest offered;  // to a loader
  Transport transport;
  std::unique_ptr<TransportReceiver> data_receiver;
};

constexpr const char* kHasLiveTrainer =
    "a live trainer holds the engine; add --force to push all the same";

class Sessions {
 public:
  /// Throws why a version with these credentials would be refused.
  void require_admissible(const Credentials& credentials) const;

  void offer(std::shared_ptr<Session> session);
  /// Drops the offers whose senders have not come in time, and the idle sessions that have lost
  /// theirs.
  void sweep();
  /// Connects an offered session. It also ends a trainer's session whose senders have gone, because
  /// that holds on to memory which the newcomer may need.
  std::shared_ptr<Session> attach(const std::string& key, Deadline deadline);
  bool is_idle(const std::string& key) const;
  /// Precedes a session's first version. A trainer takes the engine over, and fences the one
  /// before.
  void activate(const std::string& key);
  /// Likewise, for a trainer in this process that needs no session.
  void take_over(const Credentials& credentials);

  /// Throws unless the session is idle or active, and its trainer is not fenced.
  std::shared_ptr<Session> find(const std::string& key, const std::string& incarnation) const;
  bool has(const std::string& key) const;
  void end(const std::string& key);
  /// Has the trainer's inlet let go of its memory. No update may be in progress.
  void release();
  /// Ends all sessions, and refuses new ones.
  void close();

  /// The trainer's claim ends, if it has the engine, so that any trainer may come next. So does
  /// the claim of an earlier trainer of its run, unless that one is still connected.
  void leave(const std::string& incarnation, const std::string& run_id);

  /// Whether the trainer that has the engine is connected.
  bool has_live_trainer() const;
  /// Of the session that a publisher or a relay keeps between versions: "none", "idle" or "active".
  std::string_view link_of(const std::string& sender) const;
  TrainerClaim holder() const;
  /// The trainers that were fenced last, up to `most`.
  std::vector<std::string> fenced(size_t most) const;

 private:
  using Shared = std::shared_ptr<Session>;
  /// These need the lock.
  void require_unfenced(const std::string& incarnation) const;
  void check(const Credentials& credentials) const;
  bool is_holder_connected() const;
  Shared connected_with(const std::string& key) const;
  void hand_to(const Credentials& credentials);

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::deque<Shared> offered_;
  std::deque<Shared> idle_;
  Shared trainer_;  // these two are active
  Shared push_;
  TrainerClaim holder_;  // which outlives its sessions
  std::deque<std::string> fenced_;
};

}  // namespace weightsync::server_side
