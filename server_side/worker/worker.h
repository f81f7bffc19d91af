// One process's part of an engine.
#pragma once

#include <atomic>
#include <mutex>
#include <set>

#include "server_side/http/service.h"
#include "server_side/swap/swapper.h"
#include "server_side/worker/peer_export.h"
#include "server_side/worker/probes.h"
#include "server_side/worker/worker_messages.h"

namespace weightsync::server_side {

/// Runs each step of an update when the coordinator calls it: `receive` (optional), `stage`,
/// `pause`, `swap_in` and `resume`, or `abort_update`. Swapper holds the state of the update.
///
/// Threads: calls arrive concurrently, directly from the coordinator on worker 0 and over HTTP on
/// the other workers. `update_mutex_` lets one call at a time use `swapper_` and `slots_`.
///
/// Invariants:
/// - Every step carries the coordinator's attempt number. A step of an aborted or older attempt is
///   refused.
/// - A paused worker whose coordinator goes silent marks its weights invalid, because the other
///   workers may have swapped.
class Worker final : public Service {
 public:
  struct Options {
    SwapMode swap = SwapMode::kCopy;
    bool is_alone = true;  // whether this is the engine's only worker
    /// Where transports listen. If it is empty, the engine has no URL, and they listen where the
    /// trainer in its process asks.
    std::string listen_host;
    std::string data_host;  // as in DataAddress
    /// 0 picks a free port. If it is unset, each session opens its own port.
    std::optional<int> data_port;
    std::shared_ptr<const Certificate> certificate;  // if set, the data ports use TLS
    std::shared_ptr<const Store> store;              // the store that the engine follows, if any
  };
  Worker(const EngineModel& declared, std::shared_ptr<Gate> gate, Options options);

  const Gate& gate() const { return *gate_; }
  const Sessions& sessions() const { return sessions_; }
  SwapMode swap_mode() const { return options_.swap; }

  std::string fault() override { return gate_->state().fault; }

  const std::optional<Loader>& loader() const { return slots_.hooks().loader; }
  bool has_loader() const { return loader().has_value(); }
  void take_over(const Credentials& credentials) { sessions_.take_over(credentials); }
  bool is_previous_overwritten() const { return swapper_.is_previous_overwritten(); }
  /// Cancels a `download`, which would keep an update waiting.
  void cancel_peer_export() { peer_export_.cancel(); }
  /// Replaces `stage` for a trainer in this process. See Swapper::stage_load.
  void stage_load(const UpdateStep& step, std::function<void()> load, Deadline deadline);
  /// Fails the step in progress, waits for it, and refuses later updates.
  void close();

  /// The calls of worker_calls.h. This one returns why the weights are invalid, if they are.
  std::string status(const Empty& request, Deadline deadline);

  /// Calls on a session, which is named by its key. `open` answers with this worker's address only.
  OpenAnswer open(const WorkerOpen& offer, Deadline deadline);
  /// Takes the senders' connections.
  Empty accept(const std::string& session, Deadline deadline);
  Empty join(const SessionId& session, Deadline deadline);
  Empty activate(const std::string& session, Deadline deadline);
  Empty end(const std::string& session, Deadline deadline);
  /// The calls that link a session to its peers. `dial_peer` has only its own peer's address.
  OpenAnswer open_peer(const OpenPeerRequest& request, Deadline deadline);
  Empty dial_peer(const DialPeerRequest& request, Deadline deadline);
  Empty attach_peer(const SessionId& session, Deadline deadline);
  WorkerStaging staging(const StagingForecastRequest& request, Deadline deadline);

  /// The steps of an update.
  Empty receive(const UpdateStep& step, Deadline deadline);
  SlotSums stage(const StageStep& step, Deadline deadline);
  SlotSums restage(const UpdateStep& step, Deadline deadline);
  /// Returns the gate's count of pins.
  int64_t pause(const PauseStep& pause, Deadline deadline);
  SwapResult swap_in(const UpdateStep& step, Deadline deadline);
  /// Returns the seconds of the pause.
  double resume(const UpdateStep& step, Deadline deadline);
  /// Runs beside a step. Waiting for requests and loading count as progress, within their limits.
  WorkerProgress renew(const RenewRequest& request, Deadline deadline);
  Empty abort_update(const AbortStep& step, Deadline deadline);

  /// Hashes the slots. If `is_for_kept`, only the kept slots' sums will be used.
  ServedSums hash(const bool& is_for_kept, Deadline deadline);
  Empty release(const Empty& request, Deadline deadline);
  Empty leave(const Credentials& trainer, Deadline deadline);
  Empty retire(const Empty& request, Deadline deadline);

  Json probe(const std::string& key, Deadline deadline);

  /// Only an engine with one worker answers the calls for a download.
  PeerDownload offer_download();
  void download(const PeerDownload& download, Deadline deadline);

 private:
  /// Ends all sessions, and fails any transfer or swap that is waiting.
  void cancel_all();
  std::unique_lock<std::timed_mutex> lock_by(Deadline deadline);
  /// Takes the lock for one step. Refuses a step of an update that is over, since after a stall
  /// calls may run in any order. If the update has a session, `deadline` becomes renewable.
  std::unique_lock<std::timed_mutex> begin_step(uint64_t attempt, const UpdateRequest& update,
                                                Deadline& deadline);
  /// If the worker is paused and the coordinator is silent past this deadline (plus the grace), the
  /// weights are marked invalid.
  void await_coordinator(Deadline deadline);
  /// Returns the settings for a transport that listens.
  Endpoint endpoint_for(const std::string& key, int senders) const;
  void note_pausing_for(const std::string& session);

  Slots slots_;
  const Options options_;
  const std::shared_ptr<Gate> gate_;
  std::shared_ptr<Listener> data_listener_;  // null if the receiver does not listen
  std::optional<Probes> probes_;             // empty if the receiver does not listen
  Sessions sessions_;
  PeerExport peer_export_;

  std::atomic<uint64_t> last_aborted_ = 0;  // the highest attempt number that was aborted
  std::timed_mutex update_mutex_;
  std::atomic<uint64_t> attempt_ = 0;
  /// The session's, once this attempt has called Swapper::use_session.
  std::shared_ptr<const LastProgress> progress_;
  std::atomic<bool> has_begun_step_ = false;  // since the last `renew`
  std::mutex pausing_mutex_;
  std::string pausing_for_;  // the session of the last `pause`. Guarded by `pausing_mutex_`.
  Swapper swapper_;
  /// Sends the served version to a late joiner. Guarded by `update_mutex_`, and ended by any
  /// update.
  std::unique_ptr<PeerSender> catch_up_sender_;
};

}  // namespace weightsync::server_side
