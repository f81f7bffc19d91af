// The engine's tensors, on whichever device they are. One thread at a time may use it.
#pragma once

#include <functional>
#include <optional>

#include "server_side/memory/h2d_copier.h"
#include "server_side/memory/shard_layout.h"
#include "server_side/staging/staging.h"
#include "server_side/swap/loader.h"
#include "sync/model/load_rules.h"
#include "sync/model/name_match.h"
#include "weightsync/receiver.h"

namespace weightsync::server_side {

/// The framework that holds the engine's tensors. Its functions are called on our threads.
struct EngineHooks {
  /// Where the slots are now.
  std::function<std::vector<TensorView>()> locate;
  /// Optional. Keeps alive the memory that the tensors last located have now.
  std::function<std::shared_ptr<void>()> hold;
  /// For flips, and empty if it cannot flip: builds WeightBuffer::tensors, outside the pause.
  std::function<std::shared_ptr<void>(const WeightBuffer&)> prepare;
  /// For flips: points the model at WeightBuffer::tensors. What it returns is dropped after the
  /// pause, as freeing the old weights takes longer than the flip. It returns null, and changes
  /// nothing, if the version must be copied in because something holds a view of a weight.
  std::function<std::shared_ptr<void>(const WeightBuffer&)> flip;
  /// Optional. Runs in the pause, once a version has been copied in, and tells the framework that
  /// its tensors have changed. A flip does that by itself.
  std::function<void()> after_write;
  /// Optional. Runs in the pause, on the new weights.
  std::function<void(int64_t step)> on_commit;
  /// For a model with an adapter: throws if that would change what merged weights compute.
  std::function<void()> require_idle_adapter;
  /// If it is set, the slots have no memory, and of the functions above only `on_commit` is used.
  std::optional<Loader> loader;
};

/// What a framework says about the engine's model in one process.
struct EngineModel {
  SlotRegions holdings;
  EngineHooks host;
  LoadRules rules;
  SwapMode swap = SwapMode::kCopy;  // unless the user chooses
  /// Whether the user has placed the slots. They are then refused if they overlap in memory, and
  /// copied out of any mapping that is read-only.
  bool is_by_hand = false;
  SharedConfig config;
};

class Slots {
 public:
  /// Refuses slots that no version could fill.
  explicit Slots(const EngineModel& declared);

  /// From now on, these slots count as empty, so that nothing writes them. Says if that is new.
  /// For a loader, `offered` follow those that were declared.
  bool keep(const std::vector<size_t>& slots, const Manifest& offered);
  /// Any thread may call it. Refuses to keep the whole of an adapter that is not idle.
  void require_keepable(const std::vector<size_t>& slots) const;

  /// The manifest has the shapes of the regions. An engine that
  /// began with a slot on a GPU has that device, and may keep any of its slots on the host.
  const Manifest& manifest() const { return manifest_; }
  const EngineHooks& host() const { return host_; }
  Device device() const { return device_; }
  bool are_whole() const { return are_whole_; }

  /// EngineHooks::locate, checked against the manifest.
  std::vector<TensorView> locate() const;
  /// Likewise, with those that are kept.
  std::vector<TensorView> locate_all() const;
  /// For reading outside a pause: their memory stays, also if the engine moves its tensors.
  struct Held {
    std::vector<TensorView> views;
    std::array<std::shared_ptr<void>, 2> holds;
  };
  Held locate_held(bool with_kept = false) const;
  /// Hashes all slots anew, or a copy of them.
  std::vector<DigestSum> sums();
  std::vector<DigestSum> sums_of(const std::vector<TensorView>& views);

  /// Memory for a second copy. Unless the model is to compute on it, it may be on the host.
  WeightBuffer::Allocate allocator(bool for_model) const;
  std::unique_ptr<Staging> begin_staging(std::vector<size_t> leaders, Staging::Destinations to);
  /// The first that is not on the engine's device, if any. Such a slot cannot take a delta.
  const TensorInfo* first_offloaded(const std::vector<TensorView>& views) const;
  void require_editable(const std::vector<TensorView>& views) const;
  std::unique_ptr<Staging> begin_edits(std::vector<size_t> leaders, std::vector<TensorView> base);
  /// What the slots' sums would be, with those that are kept.
  std::vector<DigestSum> sums_after(Edits& edits);
  /// On a GPU, writes that were queued before staged edits were verified may have run after.
  void require_same_outcome(const std::vector<TensorView>& views, const Staged& staged) const;
  /// Frees what deltas were worked on in.
  void release() { edit_workspace_ = {}; }
  /// Work that was queued on a GPU under a pin may outlast the pin.
  void await_queued_work(Deadline deadline) const;
  /// Skips each slot that the version lies in already.
  void write(const std::vector<TensorView>& views, const Staged& staged);

 private:
  void check(const std::vector<TensorView>& views) const;

  Manifest declared_;
  std::vector<size_t> kept_;
  Manifest manifest_;
  std::vector<RegionMap> cuts_;
  bool are_whole_ = true;
  EngineHooks host_;
  Device device_;
  std::optional<GpuOps> gpu_;
  std::optional<H2DCopier> copier_;
  GpuEdits::Workspace edit_workspace_;
};

}  // namespace weightsync::server_side
