// What differs between the swap modes: where a version is staged, and how it becomes the weights.
#pragma once

#include "server_side/swap/slots.h"

namespace weightsync::server_side {

std::string_view name_of(SwapMode mode);
SwapMode swap_mode_named(std::string_view name);

/// A version between its arrival and the end of its commit's pause.
struct PendingVersion {
  /// The weights that a flip has replaced. They are freed with this struct, after the pause.
  std::shared_ptr<void> replaced;
  Version version;
  std::unique_ptr<Staging> staging;  // null once the version is verified
  Staged staged;
  bool is_adopted = false;  // it lies in the sender's snapshot, and was not copied
  SharedViews located;      // the slots when receiving began; only their layout is used
  /// If set, the version is not staged anywhere, and this function loads it in the pause.
  std::function<void()> load;
};

struct SwapResult {
  bool serves_snapshot = false;
  bool staged_on_host = false;  // because the GPU had too little free memory
  bool holds_previous = false;
  bool wants_full = false;   // the worker could not take a delta as its next version
  std::string hook_failure;  // the error of on_commit; the version is served regardless
};

/// Swapper calls a strategy from one thread at a time, in the order of the methods below. The
/// defaults are the mode `copy`: a version is staged in a second buffer, or held as the edits of a
/// compact delta, and is written into the slots during the pause.
class SwapStrategy {
 public:
  explicit SwapStrategy(Slots& slots) : slots_(slots) {}
  virtual ~SwapStrategy() = default;
  SwapStrategy(const SwapStrategy&) = delete;
  SwapStrategy& operator=(const SwapStrategy&) = delete;

  /// Throws if the mode cannot leave these slots unwritten.
  virtual void require_can_keep(const std::vector<size_t>& /*slots*/) const {}
  /// Returns where the slots are now. Throws if the mode cannot swap them there.
  virtual SharedViews locate() const;

  /// Whether a full version overwrites the weights as it arrives, so that the pause comes first.
  virtual bool stages_in_pause() const { return false; }
  /// Whether a version may stay in the sender's snapshot, with no copy.
  virtual bool may_adopt() const { return true; }
  /// Whether a compact delta is applied to the slots themselves, with no second copy.
  virtual bool applies_edits() const { return true; }
  /// Returns the weights that a delta is relative to, if the worker has them.
  virtual std::optional<Slots::HeldViews> delta_base() const { return slots_.locate_held(); }
  /// Returns the memory to receive a version into. `views` are the slots.
  virtual Staging::Targets destinations(const std::vector<TensorView>& views);
  /// Returns the memory that `destinations` would reuse, or null.
  virtual const Memory* memory_for_next() const { return spare_ ? spare_->memory.get() : nullptr; }
  /// Throws if a full version cannot be written, because its slots overlap in memory.
  virtual void require_writable(const SlotViews& views, const Staged& staged) const;
  /// Does the work on a verified version that need not be part of the pause.
  virtual void prepare(const PendingVersion& /*next*/, const IncomingVersion& /*incoming*/) {}

  /// Returns the slots that `commit` will write.
  virtual SharedViews slots_to_write() const { return locate(); }
  virtual SwapResult commit(PendingVersion& next, const SlotViews& views, Deadline deadline);

  /// Stages the version before the last commit, for a rollback. Throws if that is gone.
  virtual Staged restage_previous();
  /// Whether that version is in a sender's snapshot that the sender has begun to overwrite. Any
  /// thread may call it.
  virtual bool is_previous_overwritten() const { return false; }
  virtual void drop_previous() { undo_.reset(); }

  void drop_spare() { spare_.reset(); }
  /// Frees the memory that is kept for the next version.
  virtual void release();

 protected:
  Slots& slots() const { return slots_; }
  /// The second buffer. It is null until a version needs it.
  std::shared_ptr<WeightBuffer>& spare() { return spare_; }

 private:
  Slots& slots_;
  std::shared_ptr<WeightBuffer> spare_;
  std::shared_ptr<Edits> undo_;  // the edits that undo the last commit
};

/// Returns the strategy for that mode, or for the slots' loader. Throws if the slots do not fit it.
std::unique_ptr<SwapStrategy> make_swap_strategy(Slots& slots, SwapMode mode);

std::unique_ptr<SwapStrategy> make_flip_swap(Slots& slots);
std::unique_ptr<SwapStrategy> make_in_place_swap(Slots& slots);
std::unique_ptr<SwapStrategy> make_loader_swap(Slots& slots);

/// Follows the error about slots that overlap in memory.
constexpr const char* kOverlapAdvice =
    ". Give each its own in the engine, or use the swap mode flip";

}  // namespace weightsync::server_side
