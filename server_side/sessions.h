// Who may update the engine: the newest trainer, and at most one push. Thread-safe.
#pragma once

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "sync/manifest.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

/// A publisher, as it claims an engine.
struct Claim {
  std::string incarnation;
  /// Later publishers have higher ones, so that an old one yields even if it comes second.
  int64_t epoch = 0;
  std::string run_id;
  bool has_ended = false;
};

/// One handshake's result. It ends with its first failure.
struct Session {
  std::string key;
  std::string incarnation;
  int64_t epoch = 0;
  std::string run_id;
  bool is_push = false;
  bool forced = false;
  bool rolls_back = false;  // a push of the previous version
  bool catches_up = false;  // a push by a trainer, which claims the engine
  int senders = 0;
  Deadline offered_until;
  std::vector<size_t> leaders;  // as leaders_among gives them
  /// What takes no data: of the engine's tensors, and of this worker's slots.
  std::vector<size_t> kept;
  std::vector<size_t> kept_slots;
  Manifest offered;  // to a loader
  Transport transport;
  std::unique_ptr<Inlet> inlet;

  bool claims() const { return !is_push || catches_up; }
};

class Sessions {
 public:
  /// Holds a session while its senders dial. It changes nothing for the current trainer.
  void offer(std::shared_ptr<Session> session);
  /// Drops those whose senders have not come in time.
  void sweep();
  /// Connects an offered session. A trainer's takes the engine over, and fences the one before.
  std::shared_ptr<Session> attach(const std::string& key, Deadline deadline);
  /// Likewise, for a trainer in this process that needs no session.
  void take_over(const std::string& incarnation, const std::string& run_id);
  /// Throws unless the session may update the engine now.
  std::shared_ptr<Session> find(const std::string& key, const std::string& incarnation) const;
  void end(const std::string& key);
  /// Has the trainer's inlet let go of its memory. No update may be in progress.
  void release();
  /// Ends all sessions, and refuses new ones.
  void close();

  /// Its claim ends, if it has the engine, so that any trainer may come next.
  void leave(const std::string& incarnation);

  bool has_live_trainer() const;
  Claim holder() const;

 private:
  void require_unfenced(const std::string& incarnation) const;
  void require_admissible(const Session& session) const;
  void hand_to(const Claim& claim);

  mutable std::mutex mutex_;
  bool closed_ = false;
  std::deque<std::shared_ptr<Session>> offered_;
  std::shared_ptr<Session> trainer_;
  std::shared_ptr<Session> push_;
  Claim holder_;  // the newest trainer's, which outlives its sessions
  std::deque<std::string> fenced_;
};

}  // namespace weightsync::server_side
