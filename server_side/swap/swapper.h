// Stages versions and swaps them into one worker's slots.
#pragma once

#include "server_side/swap/gate.h"
#include "server_side/swap/sessions.h"
#include "server_side/swap/slots.h"

namespace weightsync::server_side {

std::string_view name_of(SwapMode mode);
SwapMode swap_mode_named(std::string_view name);

/// The trainer's description of a version that is about to arrive.
struct IncomingVersion {
  Version version;
  std::vector<std::string> digests;  // see Staging::verify
  /// For a version that comes in buckets: how many shipments each sender makes.
  std::optional<size_t> rounds;
  Json notes;  // for a loader
  /// For an update in place: the weights become invalid if no commit has come by this time.
  Deadline commit_due;
  /// A compact delta is small enough to be held beside the weights.
  enum Kind : uint8_t { kFull, kDelta, kCompactDelta };
  Kind kind = kFull;
};

/// Takes one worker through an update. One thread at a time may use it.
///
/// Modes:
/// - Flip: the version is staged in a second buffer, and the model is pointed at that buffer.
/// - Copy: the version is staged in a second buffer, and copied into the slots or given to a
///   loader.
/// - In place: the version is received straight into the slots, with the engine paused.
///
/// States, with the call that enters each:
/// 1. Received (`receive`, optional): `next_` is set, and not verified yet.
/// 2. Staged (`stage`, `stage_delta` or `restage_previous`): `next_` is hashed and ready.
/// 3. Paused (`pause`): the gate is closed. For a full version in place, this precedes 2.
/// 4. Committed (`commit`): the weights are the new version, and the gate is still closed.
/// 5. Idle (`resume`, or `abort_update` from any state).
///
/// Invariant: `may_have_written_` is set when an update changes the weights, and stays set until
/// `resume`. An abort in that time marks the weights invalid.
class Swapper {
 public:
  Swapper(Slots& slots, SwapMode mode, Gate& gate);

  /// Applies the session's kept slots and offered tensors. Call it before an update's other steps.
  void use_session(const Session& session);

  /// Receives a version whose digests are not known yet, because it is still being captured. Not
  /// allowed in place, where a version that is refused later would leave the weights invalid.
  void receive(const Session& session, uint64_t sequence, std::optional<size_t> rounds,
               Deadline deadline);
  /// Receives a version unless `receive` has done so, and verifies it with Staging::verify. Returns
  /// the slots' digest sums. Like `receive`, it replaces any version that was not committed.
  std::vector<DigestSum> stage(const Session& session, const IncomingVersion& incoming,
                               Deadline deadline);

  /// Replaces `stage` for a version with deltas. Returns the sums that the weights would have after
  /// the deltas, and stages the version only if they match. Returns nothing if the worker has no
  /// base to apply the deltas to.
  std::optional<std::vector<DigestSum>> stage_delta(const Session& session,
                                                    const IncomingVersion& incoming,
                                                    Deadline deadline);

  /// Replaces `stage` for a rollback: stages the version that the last flip or delta left in
  /// memory. The caller must check the sums.
  std::vector<DigestSum> restage_previous(const Version& version);

  /// Whether the previous version is in a trainer's snapshot that the trainer has begun to
  /// overwrite. Any thread may call it.
  bool is_previous_overwritten() const;

  /// Calls Gate::close, and returns the pin count. If the gate closes, it also runs every check
  /// that could fail the commit, before anything is written. Call it before `commit`, or for a full
  /// version in place, before `stage`.
  int64_t pause(std::optional<int64_t> pins, InFlight in_flight, Deadline deadline);

  struct Committed {
    bool serves_snapshot = false;
    bool staged_on_host = false;  // because the GPU had too little free memory
    bool holds_previous = false;
    bool wants_full = false;   // the worker could not take a delta as its next version
    std::string hook_failure;  // the error of on_commit; the version is served regardless
  };
  Committed commit(const Version& version, Deadline deadline);
  /// Opens the gate. Returns the seconds since the last pin ended.
  double resume();

  /// Call after any failure of the other methods. Drops the pending version and opens the gate. If
  /// the weights may have been written, or `invalidates` is set, pins are refused with `reason`.
  void abort_update(const std::string& reason, bool invalidates);

  /// Pauses, runs `load`, and resumes, for a version that arrives by other means. Returns the
  /// seconds of the pause.
  double load_with(const Version& version, const std::function<void()>& load, Deadline deadline);
  /// Frees the memory that is kept for the next version.
  void release();

 private:
  struct PendingVersion {
    Version version;
    std::unique_ptr<Staging> staging;  // null once the version is verified
    Staged staged;
    bool adopted = false;
    std::vector<TensorView> located;  // the slots when receiving began; only their layout is used
  };
  struct PauseState {
    Clock::time_point start;
    std::vector<TensorView> views;  // the slots; empty for a flip
    /// The weights that a flip has replaced, which are freed after the pause.
    std::shared_ptr<void> outgoing;
    std::optional<PendingVersion> committed;
  };

  /// A trainer's snapshot, as it was when the model was flipped to it.
  struct AdoptedSnapshot {
    std::weak_ptr<const Fd> file;
    std::chrono::nanoseconds generation{};
  };

  void note_previous(AdoptedSnapshot adopted);
  /// Drops what is staged, and what is kept for a rollback.
  void drop_staged_and_previous();
  Staging::Destinations spare_destinations();
  /// Prepares a verified version for its commit, and stores it in `next_`.
  void make_ready(PendingVersion next, const Json& notes);
  void stage_in_place(const Session& session, const IncomingVersion& incoming, Deadline deadline);
  Staging::Destinations in_place_destinations(const std::vector<TensorView>& views);
  /// Refuses slots that this mode cannot swap.
  std::vector<TensorView> locate() const;
  /// Refuses a version that cannot be written because its slots overlap in memory.
  void require_writable(const std::vector<TensorView>& views, const Staged& staged) const;
  /// Points the model at the staged buffer and returns true, unless the framework asks for a copy.
  bool flip(PauseState& pause, const Staged& staged);
  /// Gives the buffer that the model is in to the model for good, so that nothing else writes it.
  void give_up_served_buffer();
  /// Installs the version in the gate and runs `on_commit`. Returns the hook's error message, if
  /// any.
  std::string install(const Version& version);

  Slots& slots_;
  SwapMode mode_;
  Gate& gate_;
  std::optional<LoaderSession> loader_;
  std::optional<PendingVersion> next_;
  std::optional<PauseState> pause_;
  bool may_have_written_ = false;
  std::shared_ptr<WeightBuffer> serving_;  // our own buffer that the model points at, if any
  std::shared_ptr<WeightBuffer> spare_;
  /// The targets of the last two flips. Each is `serving_`, `spare_`, or a trainer's snapshot.
  std::shared_ptr<WeightBuffer> latest_;
  std::shared_ptr<WeightBuffer> previous_;
  AdoptedSnapshot latest_adopted_;
  mutable std::mutex previous_mutex_;
  AdoptedSnapshot previous_adopted_;    // guarded by `previous_mutex_`
  std::shared_ptr<Edits> undo_;         // the edits that undo the last commit
  bool slots_overlap_ = false;          // if so, an edit of one slot would change another
  std::vector<size_t> buffered_slots_;  // in place: the slots that `spare_` has space for
};

}  // namespace weightsync::server_side
