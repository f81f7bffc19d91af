// The engine's control interface, which runs on worker 0 and answers the calls of docs/protocol.md.
#pragma once

#include <atomic>
#include <map>
#include <thread>

#include "server_side/coordinator/history.h"
#include "server_side/coordinator/watch_lease.h"
#include "server_side/coordinator/worker_group.h"

namespace weightsync::server_side {

/// Callbacks through which a relay extends its coordinator's calls. Any thread may call them.
struct RelayHooks {
  std::function<void(Json& status)> amend_status;
  std::function<void(const std::string& incarnation, Deadline deadline)> on_leave;
};

/// Drives an update across the engine's workers. All workers finish each step before any worker
/// starts the next.
///
/// States:
/// - Idle: `pending_` is empty.
/// - Receiving: `pending_` is set, and has no digests yet.
/// - Staged: every worker has the version, and its digests are verified.
/// - Held: the workers are paused for a rollback of several engines (`is_held_`).
/// - Committing: inside `commit` or `rollback`, which pause, swap and resume the workers.
/// A commit or `abort_update` returns to idle.
///
/// Threads: calls arrive concurrently, on the HTTP server's threads or from a publisher in this
/// process. `hold_timer_` aborts a held rollback that has timed out.
///
/// Invariants:
/// - `update_mutex_` guards `pending_`, `attempt_` and `last_rollback_`. `status` never takes it.
/// - At most one version is pending, and `is_held_` implies that `pending_` is set.
/// - Each new pending version gets a new attempt number, so that workers can refuse late calls.
class Coordinator final : public Service {
 public:
  struct Options {
    std::shared_ptr<const EngineLayout> declared;
    LoadRules rules;
    std::optional<double> swap_timeout;
    bool waits_for_version = false;
    SharedConfig config;
    RelayHooks relay;
    std::vector<Locality> localities;     // of each worker
    std::function<Json()> follow_status;  // set if the engine follows a store
  };
  Coordinator(WorkerGroup workers, Options options);

  std::string fault() override;
  std::string why_not_ready() override;
  size_t most_tensors() const override {
    return workers_.own().has_loader() ? kMostTensors : options_.declared->tensors.size();
  }

  /// Throws if a version with these credentials would be refused. This method and `load_with` serve
  /// a trainer in this process that calls the engine's loader directly.
  void require_admissible(const Credentials& credentials) const;
  /// Makes the trainer the engine's holder, and commits a version that `load` puts into the engine
  /// during the pause. Returns the seconds of the pause.
  double load_with(const Credentials& credentials, const Version& version,
                   const std::function<void()>& load, Deadline deadline, double drain_timeout);

  /// Like the call `open`, for a session in which the workers read from their store. `read` has a
  /// source for each of the engine's tensors.
  OpenAnswer open_on_store(const OpenRequest& request, const StoreReadRequest& read,
                           Deadline deadline) {
    return open_session(request, &read, deadline);
  }

  /// Tells a relay that one of its engines has reached `order`. If a push or a rollback caused
  /// that, this waits until the relay's trainer has acknowledged it.
  void advance_to(const VersionOrder& order);

  /// Fails the update in progress, and refuses later ones.
  void close();

 private:
  static constexpr const char* kAborted = "an update in place was aborted";

  /// The calls of sync/protocol/calls.h.
  Json status(const Empty& request, Deadline deadline);
  SlotsAnswer slots(const Empty& request, Deadline deadline);
  Json watch(const WatchRequest& request, Deadline deadline);
  Json verify(const Empty& request, Deadline deadline);
  OpenAnswer open(const OpenRequest& request, Deadline deadline) {
    return open_session(request, nullptr, deadline);
  }
  Empty attach(const SessionId& session, Deadline deadline);
  OpenAnswer open_peer(const SessionId& session, Deadline deadline);
  Empty dial_peer(const DialPeerRequest& request, Deadline deadline);
  Empty attach_peer(const SessionId& session, Deadline deadline);
  Empty receive(const UpdateRequest& request, Deadline deadline);
  std::vector<size_t> stage(const StageRequest& request, Deadline deadline);
  CommitAnswer commit(const UpdateRequest& request, Deadline deadline);
  bool renew(const RenewRequest& request, Deadline deadline);
  Empty abort(const UpdateRequest& request, Deadline deadline);
  Empty release(const Empty& request, Deadline deadline);
  Empty leave(const Credentials& sender, Deadline deadline);
  Empty restage(const RollbackRequest& request, Deadline deadline);
  Empty hold(const RollbackRequest& request, Deadline deadline);
  Json rollback(const RollbackRequest& request, Deadline deadline);
  Empty abort_rollback(const RollbackRequest& request, Deadline deadline);
  PeerDownload offer_download(const Empty& request, Deadline deadline);
  DownloadedVersion download(const PeerDownload& download, Deadline deadline);

  OpenAnswer open_session(const OpenRequest& request, const StoreReadRequest* read,
                          Deadline deadline);
  /// Returns the deadline of a call, which the session's `renew` calls then renew.
  Deadline renewable(const SessionId& session, Deadline deadline) const;
  /// Runs one step of an update under `update_mutex_`. A failure ends the session and aborts its
  /// pending version, and the error says what the engine serves now.
  void update(const SessionId& id, Deadline deadline,
              const std::function<void(const Session&)>& step);
  /// Activates a session before its first version. It runs without `update_mutex_`, because the
  /// update of a frozen trainer may be holding that mutex.
  void activate(const Session& session, Deadline deadline);
  /// Refuses a catch-up whose version is older than one that the engine has already had.
  void require_current(const Credentials& credentials) const;
  /// The methods from here to `roll_back_step` need `update_mutex_`.
  void begin(const Version& version, const Session& session);
  void require_base(const Session& session, const Digests& digests, Deadline deadline) const;
  /// Pauses all workers. They wait for open pins for the request's drain timeout, and expect the
  /// next step by `deadline`.
  void pause(const UpdateRequest& request, Deadline deadline);
  CommitAnswer swap_in(const UpdateRequest& request, std::string_view transport_name,
                       History::Source source, Deadline deadline);
  void abort_update(const std::string& reason);
  struct Pending;
  Pending take_pending();
  void stage_previous(const RollbackRequest& request, Deadline deadline);
  /// Runs one step of a rollback. A failure aborts the rollback, and the error says what the engine
  /// serves now.
  void roll_back_step(const std::function<void()>& step);

  /// The body of `hold_timer_`. Resumes an engine whose rollback was neither committed nor aborted
  /// in time.
  void expire_holds(const std::stop_token& stop);

  /// Returns the tensors that the engine declared, followed by those that a trainer offers to its
  /// loader.
  std::shared_ptr<const EngineLayout> layout_with(const Manifest& offered) const;
  /// Locks `update_mutex_`, waiting while any rollback other than `rollback` holds the engine
  /// paused. At the deadline it returns an unlocked lock.
  std::unique_lock<std::timed_mutex> try_lock(Deadline deadline, const std::string& rollback);
  /// Like `try_lock`, but throws at the deadline.
  std::unique_lock<std::timed_mutex> lock_between_updates(Deadline deadline,
                                                          const std::string& rollback = "");
  std::shared_ptr<const ServedVersion> served_to_export() const;
  bool awaits_first_version() const;
  bool is_in_place() const { return workers_.own().swap_mode() == SwapMode::kInPlace; }
  std::string serving_sentence() const;
  /// Returns the error with `serving_sentence` appended.
  Error with_state(const std::exception& cause) const;

  const WorkerGroup workers_;
  const Options options_;
  const std::string hash_;
  /// A random id, by which a trainer can tell that two URLs lead to the same engine.
  const std::string instance_;
  /// Serializes activations, so that all workers agree on which trainer is the newest.
  std::timed_mutex activation_mutex_;

  /// The version that is on its way in.
  struct Pending {
    Version version;
    std::string session;   // empty if the engine has the version already
    std::string rollback;  // the name of the rollback that it is part of, if any
    VersionOrder order;
    std::shared_ptr<const EngineLayout>
        engine_layout;  // set once the version is staged, as is `digests`
    Digests digests;
    /// Whether the version is received straight into the weights, with the workers paused.
    bool arrives_in_place = false;
    /// Whether any worker's weights may have changed, so that the engine may hold two versions.
    bool may_have_written = false;
    /// After this time, a paused worker may have timed out and marked its weights invalid.
    Deadline workers_time_out_at = Deadline::max();
    Deadline held_until;
  };
  std::timed_mutex update_mutex_;
  std::optional<Pending> pending_;
  uint64_t attempt_ = 0;
  std::atomic<bool> staging_ = false;
  History history_;
  WatchLease watch_lease_;

  /// Whether the workers are paused for the pending rollback. Written only under `update_mutex_`.
  std::atomic<bool> is_held_ = false;
  std::condition_variable_any hold_changed_;
  std::string last_rollback_;
  std::jthread hold_timer_;  // started by the first `hold` call
};

}  // namespace weightsync::server_side
