// Stages versions and commits them, in one of three modes. One thread at a time may use it.
#pragma once

#include "server_side/swap/gate.h"
#include "server_side/swap/sessions.h"
#include "server_side/swap/slots.h"

namespace weightsync::server_side {

std::string_view name_of(SwapMode mode);
SwapMode swap_mode_named(std::string_view name);

/// What the trainer says of a version that is about to arrive.
struct IncomingVersion {
  Version version;
  std::vector<std::string> digests;  // as for Staging::verify
  /// If it comes in buckets, how many shipments each sender makes.
  std::optional<size_t> rounds;
  Json notes;  // for a loader
  Deadline commit_due;
  /// A compact one is small enough to be held beside the weights.
  enum Kind : uint8_t { kFull, kDelta, kCompactDelta };
  Kind kind = kFull;
};

class Swapper {
 public:
  Swapper(Slots& slots, SwapMode mode, Gate& gate);

  /// Precedes the other steps of an update.
  void follow(const Session& session);

  /// Receives a version whose digests are not known yet, as it is still being captured. Not in
  /// place, where a version that is then refused would have spoilt the weights.
  void receive(const Session& session, uint64_t sequence, std::optional<size_t> rounds,
               Deadline deadline);
  /// Receives a version, if that is still to do, and verifies it as Staging::verify does. Either
  /// call replaces any version that was not committed. Returns the slots' sums.
  std::vector<DigestSum> stage(const Session& session, const IncomingVersion& announced,
                               Deadline deadline);

  /// In place of `stage`, for a version with deltas. It hashes what they make of the weights, and
  /// has staged nothing unless the sums are right. There are none if it has no base for them.
  std::optional<std::vector<DigestSum>> stage_delta(const Session& session,
                                                    const IncomingVersion& announced,
                                                    Deadline deadline);

  /// In place of `stage`: what the last flip or delta has left. The caller must check the sums.
  std::vector<DigestSum> restage_previous(const Version& version);

  /// Whether the last flip has left a trainer's snapshot which the trainer has begun to write
  /// again. Any thread may ask.
  bool is_previous_overwritten() const;

  /// As Gate::close. If that closes, it also finds all that could make a commit fail before it
  /// begins. It precedes `commit`, or for a full version in place, `stage`.
  int64_t pause(std::optional<int64_t> pins, InFlight in_flight, Deadline deadline);

  struct Committed {
    bool serves_snapshot = false;
    bool staged_on_host = false;  // for want of room on the GPU
    bool holds_previous = false;
    bool wants_full = false;   // as it could not take a delta next
    std::string hook_failure;  // the version is served all the same
  };
  Committed commit(const Version& version, Deadline deadline);
  /// Opens the gate. Returns the seconds since the last pin's end.
  double resume();

  /// Follows any failure of the others. Forgets the version, and opens the gate. If the weights
  /// have been touched, or `invalidates` is set, they are refused to pins for that reason.
  void abort_update(const std::string& reason, bool invalidates);

  /// All of the steps, for a version that `load` brings by other means. Returns as `resume` does.
  double load_with(const Version& version, const std::function<void()>& load, Deadline deadline);
  /// Frees the memory that is kept for the next version.
  void release();

 private:
  struct PendingVersion {
    Version version;
    std::unique_ptr<Staging> staging;  // until it is verified
    Staged staged;
    bool adopted = false;
    std::vector<TensorView> located;  // as it began to arrive; for their layout alone
  };
  struct PauseState {
    Clock::time_point start;
    std::vector<TensorView> views;  // unless it is for a flip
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
  void make_way();
  Staging::Destinations second_copy();
  /// Of a version that is verified.
  void make_ready(PendingVersion next, const Json& notes);
  void stage_in_place(const Session& session, const IncomingVersion& announced, Deadline deadline);
  Staging::Destinations places_within(const std::vector<TensorView>& views);
  /// Refuses slots that this mode cannot swap.
  std::vector<TensorView> locate() const;
  /// Refuses a version that would not fit into slots that overlap.
  void require_room(const std::vector<TensorView>& views, const Staged& staged) const;
  /// Points the model at the staged area, unless the host asks for a copy. Says whether it has.
  bool flip(PauseState& pause, const Staged& staged);
  /// Leaves the memory that the model is in to the model alone, so that nothing else writes it.
  void give_up_served_buffer();
  /// Returns the failure of `on_commit`, if any.
  std::string install(const Version& version);

  Slots& slots_;
  SwapMode mode_;
  Gate& gate_;
  std::optional<LoaderSession> loading_;
  std::optional<PendingVersion> next_;
  std::optional<PauseState> pause_;
  bool has_touched_ = false;
  std::shared_ptr<WeightBuffer> serving_;  // the area of our own that the model points at, if any
  std::shared_ptr<WeightBuffer> spare_;
  /// Of the last two flips. Each is one of the above, or a trainer's snapshot.
  std::shared_ptr<WeightBuffer> latest_;
  std::shared_ptr<WeightBuffer> previous_;
  AdoptedSnapshot latest_adopted_;
  mutable std::mutex previous_mutex_;
  AdoptedSnapshot previous_adopted_;  // under that lock
  std::shared_ptr<Edits> undo_;       // of the last commit
  bool slots_overlap_ = false;        // so that an edit of one would change another
  std::vector<size_t> aside_;         // in place: the slots that the spare has room for
};

}  // namespace weightsync::server_side
