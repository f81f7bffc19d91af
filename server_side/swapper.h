// Stages versions and commits them, in one of three modes. One thread at a time may use it.
#pragma once

#include <functional>
#include <optional>

#include "server_side/area.h"
#include "server_side/gate.h"
#include "server_side/sessions.h"

namespace weightsync {

enum class SwapMode : uint8_t { kFlip, kCopy, kInPlace };
std::string_view name_of(SwapMode mode);
SwapMode swap_mode_named(std::string_view name);

/// The framework that holds the engine's tensors. Its functions are called on our threads.
struct Host {
  /// Where the slots are now.
  std::function<std::vector<TensorView>()> locate;
  /// For flips: builds Area::tensors, outside the pause.
  std::function<std::shared_ptr<void>(const Area&)> prepare;
  /// For flips: points the model at Area::tensors. What it returns is dropped after the pause, as
  /// freeing the old weights takes longer than the flip.
  std::function<std::shared_ptr<void>(const Area&)> flip;
  /// Optional. Runs in the pause, on the new weights.
  std::function<void(const Version&)> on_commit;
};

/// Host::locate, checked against the slots.
std::vector<TensorView> locate_slots(const Host& host, const Manifest& slots);

class Swapper {
 public:
  Swapper(const Manifest& slots, const Host& host, SwapMode mode, Gate& gate)
      : slots_(slots), host_(host), mode_(mode), gate_(gate) {}

  /// Receives and verifies a version. It replaces any that was staged and not committed.
  /// `pins_by` is how long to wait for pins, which only an update in place does here.
  void stage(const Session& session, const Version& version,
             const std::vector<std::string>& digests, Deadline pins_by, Deadline deadline);

  struct Committed {
    double pause_seconds = 0;  // from the last pin's end until new ones may begin
    bool serves_snapshot = false;
    std::string hook_failure;  // the version is served all the same
  };
  /// `confirm` runs once the pins have drained, and may throw to call the commit off.
  Committed commit(Deadline pins_by, const std::function<void()>& confirm);

  /// Forgets the staged version, if there is one.
  void discard();

  /// Null if there is none.
  const Version* staged() const { return staged_ ? &staged_->version : nullptr; }

 private:
  struct Staged {
    Version version;
    std::shared_ptr<Area> area;
    bool adopted = false;
    std::vector<TensorView> views;
    Clock::time_point paused_at;
  };

  void stage_in_place(const Session& session, Staged& staged,
                      const std::vector<std::string>& digests, Deadline pins_by, Deadline deadline);
  void stage_aside(const Session& session, Staged& staged, const std::vector<std::string>& digests,
                   Deadline deadline);

  const Manifest& slots_;
  const Host& host_;
  SwapMode mode_;
  Gate& gate_;
  std::optional<Staged> staged_;
  std::shared_ptr<Area> serving_;  // the area of our own that the model points at, if any
  std::shared_ptr<Area> spare_;
};

}  // namespace weightsync
