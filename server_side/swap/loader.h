// Support for an engine that has no slots to write, but a weight loader of its own. The loader gets
// each verified version in host memory.
#pragma once

#include "server_side/memory/weight_buffer.h"
#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/protocol/version.h"

namespace weightsync::server_side {

/// The framework's callbacks. They are called on weightsync's threads, in this order.
struct Loader {
  /// Runs before the pause, and may throw to refuse the version. Nothing writes to `buffer.memory`
  /// while a copy of that pointer lives, until the next version is committed. docs/protocol.md
  /// describes `notes`.
  std::function<void(const Manifest& tensors, const WeightBuffer& buffer, const Json& notes)> stage;
  std::function<void(InFlight in_flight, Deadline deadline)> pause;
  std::function<void(int64_t step, Deadline deadline)> load;
  /// Runs after any of the callbacks above, even one that failed.
  std::function<void()> end;
  /// Optional. Provides the buffer for each version, which is then never left in a trainer's
  /// snapshot.
  std::function<std::shared_ptr<WeightBuffer>(const Manifest& tensors)> allocate_buffer;
};

}  // namespace weightsync::server_side
