// One worker's slots (the engine's tensors, on the host or a GPU), and the hooks that reach them.
#pragma once

#include <functional>
#include <optional>

#include "server_side/memory/h2d_copier.h"
#include "server_side/memory/overlap.h"
#include "server_side/memory/shard_layout.h"
#include "server_side/staging/staging.h"
#include "server_side/swap/gate.h"
#include "server_side/swap/loader.h"
#include "sync/model/load_rules.h"
#include "sync/model/name_match.h"
#include "weightsync/receiver.h"

namespace weightsync::server_side {

struct ServedSums {
  std::vector<DigestSum> sums;   // for each slot
  std::vector<size_t> repacked;  // the slots that cannot be hashed, whose sums mean nothing
};

/// All that the core asks of an engine: where its slots are, or else a loader, and how to pause it.
/// The callbacks run on weightsync's threads.
struct EngineHooks {
  /// Returns where the slots are now. `is_paused` says that no request is running. If nothing has
  /// moved, it should return an object that it has returned before, which is not checked again.
  std::function<SharedViews(bool is_paused)> locate;
  /// Optional. A request may change the model's structure while it runs, so that `locate` throws.
  /// This then returns where the tensors of the last successful `locate` are now. It returns null
  /// if the failed call has found other memory than theirs.
  std::function<SharedViews()> last_known_views;
  /// Optional. Returns an object that keeps alive the current memory of the tensors last located.
  std::function<std::shared_ptr<void>()> hold;
  /// For flips: builds WeightBuffer::tensors, outside the pause. Empty if the engine cannot flip.
  std::function<std::shared_ptr<void>(const WeightBuffer&)> prepare;
  /// For flips: points the model at WeightBuffer::tensors. The result is destroyed after the pause,
  /// because freeing the old weights takes longer than the flip. If something holds a view of a
  /// weight, it changes nothing and returns null, and the version is copied in instead.
  std::function<std::shared_ptr<void>(const WeightBuffer&)> flip;
  /// Optional, for flips. Throws if a copy into the slots would change another model.
  std::function<void()> require_unshared;
  /// Optional. Runs in the pause, once a version has been copied in, and tells the framework that
  /// its tensors have changed. A flip does that by itself.
  std::function<void()> after_write;
  /// Optional. Runs in the pause, on the new weights.
  std::function<void(int64_t step)> on_commit;
  /// For a model with an adapter: throws if the adapter would change what merged weights compute.
  std::function<void(bool is_paused)> require_idle_adapter;
  /// If this is set, the slots have no memory, and of the hooks above only `on_commit` is used.
  std::optional<Loader> loader;
  /// Optional. Stops an engine that has a scheduler of its own, once the open pins have ended.
  std::function<void(InFlight in_flight, Deadline deadline)> pause;
  /// Optional. Ends an update that has been staged or paused, whether it was committed or aborted.
  /// It resumes what `pause` has stopped, and runs even if an earlier hook has failed.
  std::function<void()> end;
};

/// A framework's description of the engine's model in one process.
struct EngineModel {
  SlotRegions slot_regions;
  EngineHooks hooks;
  LoadRules rules;
  SwapMode swap = SwapMode::kCopy;  // the default, which the user may override
  /// Whether the user chose the slots' addresses. Such slots are refused if they overlap in memory,
  /// and are copied out of any read-only mapping.
  bool is_user_placed = false;
  SharedConfig config;
};

/// Locates, hashes and writes the slots. One thread at a time may use it.
class Slots {
 public:
  /// Refuses slots that no version could fill.
  Slots(const EngineModel& declared, const Gate& gate);

  /// Marks `slots` as kept: they count as empty from now on, so that nothing writes them. For a
  /// loader, the `offered` tensors are appended to the declared ones. Returns whether the manifest
  /// was rebuilt.
  bool keep(const std::vector<size_t>& slots, const Manifest& offered);
  /// Refuses to keep all of an adapter's tensors unless the adapter is idle. Any thread may call
  /// it.
  void require_keepable(const std::vector<size_t>& slots) const;

  void require_offerable(const Manifest& offered) const;
  /// Returns the bytes that the manifest would have after `keep`.
  int64_t bytes_with(const std::vector<size_t>& kept, const Manifest& offered) const;

  /// The shapes in this manifest are those of the slices, not of the whole tensors.
  const Manifest& manifest() const { return manifest_; }
  const std::vector<RegionMap>& region_maps() const { return region_maps_; }
  const EngineHooks& hooks() const { return hooks_; }
  /// A GPU if any slot began on one. Such an engine may still keep any slot on the host.
  Device device() const { return device_; }
  /// Whether every slot holds a whole tensor, rather than a slice.
  bool are_whole() const { return are_whole_; }

  /// Calls EngineHooks::locate, and checks the result against the manifest. Kept slots are empty.
  SharedViews locate() const;
  /// Like `locate`, but includes the kept slots.
  SharedViews locate_all() const;
  /// Whether the last result came from EngineHooks::last_known_views. The pause must then locate
  /// the slots.
  bool was_recalled() const { return was_recalled_; }
  /// Views for reading outside a pause. Their memory stays alive even if the engine moves its
  /// tensors.
  struct HeldViews {
    SharedViews views;
    std::array<std::shared_ptr<void>, 2> holds;
  };
  HeldViews locate_held(bool with_kept = false) const;
  /// Hashes all slots, as the engine serves them.
  ServedSums sums();
  /// Hashes a copy of the slots.
  std::vector<DigestSum> sums_of(const std::vector<TensorView>& views);

  /// Returns an allocator for a second copy of the weights, which falls back on pinned host memory
  /// if the GPU is too full. `for_model` says that the engine's own kernels will use the copy.
  WeightBuffer::Allocate allocator(bool for_model) const;
  std::unique_ptr<Staging> begin_staging(std::vector<size_t> leaders, Staging::Targets to);
  /// Returns the first slot that is not on the engine's device, or null. Such a slot cannot take a
  /// delta.
  const TensorInfo* first_offloaded(const std::vector<TensorView>& views) const;
  void require_editable(const SlotViews& views) const;
  std::unique_ptr<Staging> begin_edits(std::vector<size_t> leaders, std::vector<TensorView> base);
  /// Stages edits that are held already. The sums include the kept slots.
  Staged restage(std::shared_ptr<Edits> edits);
  /// Throws if the staged edits no longer give the verified sums. A request may have replaced a
  /// tensor since. On a GPU, writes that the engine had queued may also have run since.
  void require_same_outcome(const std::vector<TensorView>& views, const Staged& staged) const;
  /// Frees the workspace for deltas.
  void release() { edit_workspace_ = {}; }
  /// Waits for the engine's GPU work, since work that was queued under a pin may outlast the pin.
  void await_queued_work(Deadline deadline) const;
  /// Writes a staged version into the slots. Skips each slot that already is the version's memory.
  void write(const SlotViews& views, const Staged& staged);

 private:
  void check(const std::vector<TensorView>& views) const;

  const Gate& gate_;
  Manifest declared_;
  mutable bool was_recalled_ = false;
  std::vector<size_t> kept_;
  /// The last result of `locate_all`, and that of `locate` for it. Unused if no slot is kept.
  mutable SharedViews all_views_;
  mutable SharedViews views_without_kept_;
  Manifest manifest_;
  std::vector<RegionMap> region_maps_;
  bool are_whole_ = true;
  EngineHooks hooks_;
  Device device_;
  std::optional<GpuOps> gpu_;
  std::optional<H2DCopier> copier_;
  GpuEdits::Workspace edit_workspace_;
};

}  // namespace weightsync::server_side
