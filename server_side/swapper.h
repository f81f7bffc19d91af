// Stages versions and commits them, in one of three modes. One thread at a time may use it.
#pragma once

#include "server_side/gate.h"
#include "server_side/sessions.h"
#include "server_side/slots.h"

namespace weightsync::server_side {

enum class SwapMode : uint8_t { kFlip, kCopy, kInPlace };
std::string_view name_of(SwapMode mode);
SwapMode swap_mode_named(std::string_view name);

class Swapper {
 public:
  Swapper(Slots& slots, SwapMode mode, Gate& gate);

  /// Receives a version whose digests are not known yet, as it is still being captured. Not in
  /// place, where a version that is then refused would have spoilt the weights.
  void receive(const Session& session, uint64_t sequence, Deadline deadline);
  /// Receives a version, if that is still to do, and verifies it. Either call replaces any version
  /// that was not committed. `pins_by` is how long to wait for pins, which only an update in place
  /// does here.
  void stage(const Session& session, const Version& version,
             const std::vector<std::string>& digests, Deadline pins_by, Deadline deadline);

  struct Committed {
    double pause_seconds = 0;  // from the last pin's end until new ones may begin
    bool serves_snapshot = false;
    bool staged_on_host = false;  // for want of room on the GPU
    std::string hook_failure;     // the version is served all the same
  };
  /// `confirm` runs once the pins have drained, and may throw to call the commit off.
  Committed commit(Deadline pins_by, const std::function<void()>& confirm);

  /// Forgets the version that was received or staged, if there is one.
  void discard();
  /// Whether it has received or staged that version.
  bool holds(const std::string& incarnation, uint64_t sequence) const;

  /// Null if there is none.
  const Version* staged() const { return next_ && !next_->staging ? &next_->version : nullptr; }

 private:
  struct Next {
    Version version;
    std::unique_ptr<Staging> staging;  // until it is verified
    Staged staged;
    bool adopted = false;
    Clock::time_point paused_at;
  };

  void stage_in_place(const Session& session, const Version& version,
                      const std::vector<std::string>& digests, Deadline pins_by, Deadline deadline);
  Staging::Destinations places_within(const std::vector<TensorView>& views);
  std::vector<TensorView> locate() const;

  Slots& slots_;
  SwapMode mode_;
  Gate& gate_;
  std::optional<Next> next_;
  std::shared_ptr<Area> serving_;  // the area of our own that the model points at, if any
  std::shared_ptr<Area> spare_;
  std::vector<size_t> aside_;  // in place: the slots that the spare has room for
};

}  // namespace weightsync::server_side
