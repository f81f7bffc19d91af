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

/// Calls a Loader, and owns the buffers that it reads. One thread at a time may use it.
class LoaderSession {
 public:
  explicit LoaderSession(Loader loader) : loader_(std::move(loader)) {}

  /// Whether a version may stay in the trainer's snapshot, with no copy.
  bool may_adopt() const { return !loader_.allocate_buffer; }
  /// Returns an unused buffer for a version. Other processes can map it too.
  std::shared_ptr<WeightBuffer> free_buffer(const Manifest& slots);
  /// Frees the buffers that the loader does not hold.
  void release();

  /// Returns the version that was last loaded, if it is still in one of this session's buffers.
  /// That buffer may count as unused.
  std::optional<WeightBuffer> last_loaded(const Manifest& slots) const;

  /// `is_own_buffer` is false if the buffer is a trainer's snapshot.
  void stage(const Manifest& slots, const std::shared_ptr<WeightBuffer>& buffer, bool is_own_buffer,
             const Json& notes);
  void pause(InFlight in_flight, Deadline deadline) const { loader_.pause(in_flight, deadline); }
  /// Returns whether the loader still holds the version's memory.
  bool load(int64_t step, Deadline deadline);
  void end();

 private:
  struct BufferRef {
    std::weak_ptr<Memory> memory;
    std::vector<int64_t> offsets;
  };

  Loader loader_;
  BufferRef staged_;
  BufferRef loaded_;
  std::vector<std::shared_ptr<WeightBuffer>> buffers_;
  /// Expires when the loader drops the staged version's memory.
  std::weak_ptr<const void> loader_reference_;
  bool has_begun_ = false;
};

}  // namespace weightsync::server_side
