// Stages versions and swaps them into one worker's slots.
#pragma once

#include "server_side/swap/busy_timer.h"
#include "server_side/swap/gate.h"
#include "server_side/swap/sessions.h"
#include "server_side/swap/swap_strategy.h"
#include "sync/protocol/messages.h"

namespace weightsync::server_side {

/// Takes one worker through an update. A SwapStrategy does what differs between the swap modes. One
/// thread at a time may use it.
///
/// States, with the call that enters each:
/// 1. Received (`receive`, optional): `next_` is set, and not verified yet.
/// 2. Staged (`stage`, or a call that replaces it): `next_` is ready for its commit.
/// 3. Paused (`pause`): the gate is closed. For a full version in place, this precedes 2.
/// 4. Committed (`commit`): the weights are the new version, and the gate is still closed.
/// 5. Idle (`resume`, or `abort_update` from any state).
///
/// Invariant: `may_have_written_` is set when an update changes the weights, and stays set until
/// `resume`. An abort in that time marks the weights invalid.
class Swapper {
 public:
  Swapper(Slots& slots, SwapMode mode, Gate& gate)
      : slots_(slots), strategy_(make_swap_strategy(slots, mode)), gate_(gate) {}

  /// Applies the session's kept slots and offered tensors. Call it before an update's other steps.
  void use_session(const Session& session);

  /// Returns where a full version of the session would be staged now. It changes nothing.
  WorkerStaging staging_for(const Session& session, bool in_buckets) const;

  /// Receives a version whose digests are not known yet, because it is still being captured. Not
  /// allowed in place, where a version that is refused later would leave the weights invalid.
  void receive(const Session& session, const UpdateRequest& update, std::optional<size_t> rounds,
               Deadline deadline);
  /// Receives a version unless `receive` has done so, and verifies it with Staging::verify. Returns
  /// the slots' digest sums. Like `receive`, it replaces any version that was not committed.
  /// A version that has come wrong from a peer is no error, and is not staged.
  /// In place, the weights become invalid unless the commit follows by `commit_due`.
  std::vector<DigestSum> stage(const IncomingVersion& incoming, Deadline commit_due);
  /// Replaces `stage` for a version with deltas. Returns the sums that the weights would have after
  /// the deltas, and stages the version only if they match. Returns nothing if the worker has no
  /// base to apply the deltas to.
  std::optional<std::vector<DigestSum>> stage_delta(const IncomingVersion& incoming);
  /// Replaces `stage` for a trainer in this process, which passes its tensors straight to the
  /// engine's loader. The commit runs `load`.
  void stage_load(const Version& version, std::function<void()> load) {
    next_ = {.version = version, .load = std::move(load)};
  }
  /// Replaces `stage` for a rollback: stages the version that the last flip or delta left in
  /// memory. The caller must check the sums.
  std::vector<DigestSum> restage_previous(const Version& version);

  /// Returns the chunks of the served version, for a peer. Throws if the worker has no copy of it.
  Shipment::More served_chunks() const;

  /// Whether a step is draining, or is allocating, hashing or loading, and is still within its time
  /// for that. Any thread may call it.
  bool is_busy() const { return busy_.is_busy(); }
  /// Runs `work` on all of the worker's weights, with time for their size.
  template <typename Work>
  auto while_busy(const Work& work) {
    const BusyTimer::Scope busy(busy_, after(seconds_to_load(bytes_)));
    return work();
  }
  /// See SwapStrategy::is_previous_overwritten. Any thread may call it.
  bool is_previous_overwritten() const { return strategy_->is_previous_overwritten(); }

  /// Calls Gate::close, and returns the pin count. If the gate closes, it also runs every check
  /// that could fail the commit, before anything is written. Call it before `commit`, or for a full
  /// version in place, before `stage`. It waits for requests until `drained_by` at most.
  /// `session` is null for a rollback.
  int64_t pause(const Session* session, std::optional<int64_t> pins, InFlight in_flight,
                Deadline drained_by, Deadline deadline);

  SwapResult commit(const Version& version, Deadline deadline);
  /// Opens the gate. Returns the seconds since the last pin ended.
  double resume();

  /// Call after any failure of the other methods. Drops the pending version and opens the gate. If
  /// the weights may have been written, or `invalidates` is set, pins are refused with `reason`.
  void abort_update(const std::string& reason, bool invalidates);

  /// Frees the memory that is kept for the next version.
  void release() { strategy_->release(); }

 private:
  struct PauseState {
    Clock::time_point start;
    SharedViews views;  // the slots that the commit writes
    std::optional<PendingVersion> committed;
    std::shared_ptr<PeerLinks> forwarding;  // set if a peer is being sent the slots themselves
  };

  /// Whether a full version would stay in the sender's snapshot.
  bool adopts(const Session& session, bool in_buckets) const;
  /// Drops what is staged, and what is kept for a rollback.
  void drop_staged_and_previous();
  /// Calls Staging::verify. A version from a peer may be wrong, which the coordinator then finds.
  Staged verify(Staging& staging, const IncomingVersion& incoming);
  bool has_right_digests(const Staged& staged, const IncomingVersion& incoming) const;
  /// Prepares a verified version for its commit, and stores it in `next_`.
  void make_ready(PendingVersion next, const IncomingVersion& incoming);
  void stage_in_pause(const IncomingVersion& incoming);
  /// The engine may free its slots once the pause has ended.
  void stop_forwarding();
  void end_in_engine();
  void require_writable(const SlotViews& views, const Staged& staged) const;
  /// Installs the version in the gate and runs `on_commit`. Returns the hook's error message, if
  /// any.
  std::string install(const Version& version);

  Slots& slots_;
  const std::unique_ptr<SwapStrategy> strategy_;
  Gate& gate_;
  BusyTimer busy_;
  int64_t bytes_ = total_bytes(slots_.manifest());  // with the kept slots and the offered tensors
  std::vector<size_t> leaders_;                     // of the last session
  std::optional<PendingVersion> next_;
  std::optional<PauseState> pause_;
  bool may_have_written_ = false;
  bool owes_end_ = false;       // whether EngineHooks::end has yet to run for this update
  bool slots_overlap_ = false;  // if so, an edit of one slot would change another
};

}  // namespace weightsync::server_side
