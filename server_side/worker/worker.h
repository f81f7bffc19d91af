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
    bool is_alone = true;   // whether this is the engine's only worker
    std::string data_host;  // where transports listen
    /// 0 picks a free port. If it is unset, each session opens its own port.
    std::optional<int> data_port;
    std::shared_ptr<const Certificate> certificate;  // if set, the data ports use TLS
  };
  Worker(const EngineModel& declared, std::shared_ptr<Gate> gate, Options options);

  const Gate& gate() const { return *gate_; }
  const Sessions& sessions() const { return sessions_; }
  SwapMode swap_mode() const { return options_.swap; }

  bool has_call(const std::string& call, bool with_body) const override;
  std::string fault() override { return gate_->state().fault; }

  bool has_loader() const { return slots_.hooks().loader.has_value(); }
  void take_over(const Credentials& credentials) { sessions_.take_over(credentials); }
  bool is_previous_overwritten() const { return swapper_.is_previous_overwritten(); }
  /// Cancels a `send` to a peer, which would keep an update waiting.
  void cancel_peer_export() { peer_export_.cancel(); }
  /// See Swapper::load_with.
  double load_with(const Version& version, const std::function<void()>& load, Deadline deadline);

  /// Fails the step in progress, waits for it, and refuses later updates.
  void close();

  /// The calls of worker_calls.h. This one returns why the weights are invalid, if they are.
  std::string status(const Nothing& request, Deadline deadline);

  /// Calls on a session, which is named by its key. `open` answers with this worker's address only.
  OpenAnswer open(const WorkerOpen& offer, Deadline deadline);
  /// Takes the senders' connections, and returns the session's incarnation.
  std::string accept(const std::string& session, Deadline deadline);
  Nothing join(const UpdateRequest& session, Deadline deadline);
  Nothing activate(const std::string& session, Deadline deadline);
  Nothing end(const std::string& session, Deadline deadline);

  /// The steps of an update.
  Nothing receive(const UpdateStep& step, Deadline deadline);
  SlotSums stage(const StageStep& step, Deadline deadline);
  SlotSums restage(const UpdateStep& step, Deadline deadline);
  /// Returns the gate's count of pins.
  int64_t pause(const PauseStep& pause, Deadline deadline);
  SwapResult swap_in(const UpdateStep& step, Deadline deadline);
  /// Returns the seconds of the pause.
  double resume(const UpdateStep& step, Deadline deadline);
  Nothing abort_update(const AbortStep& step, Deadline deadline);

  /// Hashes the slots. If `is_for_kept`, only the kept slots' sums will be used.
  SlotSums hash(const bool& is_for_kept, Deadline deadline);
  Nothing release(const Nothing& request, Deadline deadline);
  /// Takes the trainer's incarnation and its run id.
  Nothing leave(const std::pair<std::string, std::string>& trainer, Deadline deadline);
  Nothing retire(const Nothing& request, Deadline deadline);

  /// Only worker 0 answers `probe`, `lend` and `send` of docs/protocol.md.
  Json probe(const std::optional<std::string>& key, Deadline deadline);
  Json lend();
  void send(const std::string& key, const std::set<size_t>& without, Deadline deadline);

 private:
  Json answer(const std::string& call, const Json& body) override;

  /// Ends all sessions, and fails any transfer or swap that is waiting.
  void cancel_all();
  std::shared_ptr<Session> session_of(const UpdateRequest& update) const;
  std::unique_lock<std::timed_mutex> lock_by(Deadline deadline);
  /// Takes the lock for one step. Refuses a step of an update that is over, since after a stall
  /// calls may run in any order.
  std::unique_lock<std::timed_mutex> begin_step(uint64_t attempt, const UpdateRequest& update,
                                                Deadline deadline);
  /// If the worker is paused and the coordinator is silent past this deadline (plus the grace), the
  /// weights are marked invalid.
  void await_coordinator(Deadline deadline);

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
  bool uses_session_ = false;  // whether this attempt has called Swapper::use_session
  Swapper swapper_;
};

}  // namespace weightsync::server_side
