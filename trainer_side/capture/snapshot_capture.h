// Captures whole versions into a small pool of snapshots.
#pragma once

#include <future>

#include "sync/delivery/snapshot_pool.h"
#include "trainer_side/capture/digest_reducer.h"
#include "trainer_side/capture/gpu_capture.h"
#include "trainer_side/model/global_model.h"

namespace weightsync::trainer_side {

/// Whether a capture should look for a delta. Ranks may make different requests.
struct DeltaRequest {
  /// The largest fraction of changed words that is worth a delta. 0 turns the comparison off.
  double densest = 0;
  /// The capture to compare with. By default it is the last capture.
  std::shared_ptr<const HeldVersion> base;
};

/// Takes a version just before the CPU captures it, so that sending overlaps the capture.
using EarlyTaker = std::function<void(std::shared_ptr<const HeldVersion>)>;

struct CaptureResult {
  std::shared_ptr<const HeldVersion> captured;
  /// Set for a capture that is still running on a GPU. It waits for the GPU, and reduces and checks
  /// the digests. It is collective and never throws. It must have run, on any thread, before the
  /// next capture.
  std::function<void(Deadline)> finish;
  std::optional<Error> failure;  // set by callers that pass the result on, in place of `captured`
};

/// Waits for the digests, and returns the error if the version was refused.
std::optional<Error> refusal_of(const HeldVersion& captured, int64_t step);

/// Returns the assignment for a version that goes to engines on these hosts. It is valid for as
/// long as `global` lives.
std::shared_ptr<const ShardAssignment> assignment_for(const GlobalModel& global,
                                                      const VersionSchema& schema,
                                                      const Colocation& colocation);

/// A capturer for each kind of device.
struct Capturers {
  Capturers(SocketGroup& socket_group, Group& trainer)
      : on_host(socket_group), on_gpu(socket_group, trainer) {}
  CompiledCapture compile(const Model& model, const ShardAssignment& assignment,
                          const CapturePlan& plan) const {
    return model.device.is_gpu() ? on_gpu.compile(model, assignment, plan)
                                 : on_host.compile(model, assignment, plan);
  }

  CpuCapturer on_host;
  GpuCapturer on_gpu;
};

/// Plans and compiles a capture once for a layout. A change of layout empties the pool.
class SnapshotCapture {
 public:
  SnapshotCapture(SocketGroup& socket_group, Capturers& capturers)
      : socket_group_(socket_group), capturers_(capturers), pool_(socket_group) {}

  const std::shared_ptr<DigestReducer>& digest_reducer() const { return digest_reducer_; }

  SnapshotPool& pool() { return pool_; }
  /// Frees the working memory, and the snapshots that no rank has a lease on.
  void release() {
    pool_.release();
    delta_buffers_ = {};
  }

  /// Collective. Captures the model in that schema, and refuses NaN and infinity. Unless the
  /// snapshot is shared, each rank's snapshot holds only that rank's outputs.
  CaptureResult capture(const GlobalModel& global, const SharedSchema& schema, Placement placement,
                        const DeltaRequest& delta_request = {}, const Colocation& colocation = {},
                        const EarlyTaker& take_early = nullptr);

 private:
  struct DeltaBase {
    std::weak_ptr<const Snapshot> snapshot;
    SharedDigests digests;
  };
  /// Returns the base of a delta. It has no snapshot if there is nothing to compare with.
  DeltaBase base_for(const DeltaRequest& delta_request, const HeldVersion& captured);
  /// Both methods fill in the digests and the delta. On a GPU, the returned function does that
  /// later.
  void capture_on_host(const DeltaRequest& delta_request, Snapshot& snapshot,
                       const std::shared_ptr<HeldVersion>& captured, const EarlyTaker& take_early);
  std::function<void(Deadline)> capture_on_gpu(const Model& model,
                                               const DeltaRequest& delta_request,
                                               const std::shared_ptr<Snapshot>& snapshot,
                                               const std::shared_ptr<HeldVersion>& captured);

  SocketGroup& socket_group_;
  Capturers& capturers_;
  gpu::StatsBuffer stats_;
  std::string layout_;
  Colocation colocation_;
  std::shared_ptr<const CapturePlan> plan_;            // valid for `layout_` and `colocation_`
  ReplicaCopies copies_;                               // of `plan_`
  uint64_t compiled_for_ = 0;                          // the GlobalModel::id
  std::shared_ptr<const ShardAssignment> assignment_;  // which `compiled_` points to
  std::optional<CompiledCapture> compiled_;
  SnapshotPool pool_;
  DeltaBase last_;  // the last capture, unless it is known to have been refused
  GpuDeltaEncoder::Buffers delta_buffers_;
  std::shared_ptr<DigestReducer> digest_reducer_ = std::make_shared<DigestReducer>();
};

}  // namespace weightsync::trainer_side
