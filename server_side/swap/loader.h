// Support for an engine that has no slots to write, but a weight loader of its own. The loader gets
// its worker's slices of each verified version, in one buffer.
#pragma once

#include "server_side/memory/weight_buffer.h"
#include "server_side/swap/sessions.h"

namespace weightsync::server_side {

/// What a worker knows of the version that it is staging.
struct IncomingVersion {
  const Session& session;
  const StageRequest& request;
  VersionOrder order;
  Deadline deadline;
};

/// The digests of a version's tensors, whichever workers hold them. A digest is empty if the
/// version lacks the tensor.
struct VersionDigests {
  std::shared_ptr<const Manifest> tensors;
  Digests digests;
};

/// The framework's callbacks. They are called on weightsync's threads.
struct Loader {
  /// Runs before the pause, and may throw to refuse the version. Nothing writes to `buffer.memory`
  /// while a copy of that pointer lives, until the next version is committed.
  std::function<void(const Manifest& tensors, const WeightBuffer& buffer, const IncomingVersion&)>
      stage;
  /// Optional. Runs on worker 0, before `stage`.
  std::function<void(VersionDigests)> note_digests;
  /// Runs in the pause.
  std::function<void(int64_t step, Deadline deadline)> load;
  /// Optional. Provides the buffer for each version, which is then never left in a trainer's
  /// snapshot.
  std::function<std::shared_ptr<WeightBuffer>(const Manifest& tensors)> allocate_buffer;
  /// Optional, and called from any thread. Like the call `renew`, for a loader that calls other
  /// engines.
  std::function<bool(double idle_seconds, Deadline deadline)> renew;
  /// Where the buffer is. If that is a GPU with too little free memory, it is in pinned host
  /// memory.
  Device device;
  /// Whether it takes an adapter beside the tensors that it has declared.
  bool takes_adapters = true;
  /// Whether buffers may take the GPU's free memory. An engine such as vLLM needs all that it has
  /// left free. Its buffers are then in `reserved`, if that is not null, or in pinned host memory.
  bool may_take_free_memory = true;
  std::shared_ptr<Memory> reserved;
  /// Optional. Runs before a buffer is chosen for a new version. If the loader then drops the last
  /// version, that version's buffer is used again.
  std::function<void()> before_staging;
  /// Optional. Calls `read` with the memory that the engine serves each slot from, and keeps it in
  /// place until that returns. A slot that the engine has repacked has a view with no elements.
  std::function<void(const std::function<void(const std::vector<TensorView>&)>& read)> read_served;
};

}  // namespace weightsync::server_side
