// An engine that has no slots for us to write, but a loader of its own. It is lent each verified
// version on the host. One thread at a time may use it.
#pragma once

#include "server_side/memory/weight_buffer.h"
#include "sync/base/deadline.h"
#include "sync/base/json.h"
#include "sync/protocol/version.h"

namespace weightsync::server_side {

/// The framework's side. Its functions are called on our threads, in this order.
struct Loader {
  /// Outside the pause, and it may refuse. Nothing writes to the area's memory while a copy of
  /// that pointer lives, until the next version is committed. `notes` are as in docs/protocol.md.
  std::function<void(const Manifest& tensors, const WeightBuffer& buffer, const Json& notes)> stage;
  std::function<void(InFlight in_flight, Deadline deadline)> pause;
  std::function<void(int64_t step, Deadline deadline)> load;
  /// Follows any of the others, also one that failed.
  std::function<void()> end;
  /// Optional. Gives the room for each version, which then never stays in a trainer's snapshot.
  std::function<std::shared_ptr<WeightBuffer>(const Manifest& tensors)> room;
};

class LoaderSession {
 public:
  explicit LoaderSession(Loader loader) : loader_(std::move(loader)) {}

  bool may_adopt() const { return !loader_.room; }
  /// Room for a version, which other processes can map too.
  std::shared_ptr<WeightBuffer> free_buffer(const Manifest& slots);
  /// Frees the room that the loader does not hold.
  void release();

  /// The version that was last loaded, if that is still in our own memory. Its area may be free.
  std::optional<WeightBuffer> last_loaded(const Manifest& slots) const;

  /// `is_ours` unless the area is a trainer's snapshot.
  void stage(const Manifest& slots, const std::shared_ptr<WeightBuffer>& buffer, bool is_ours,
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
  std::weak_ptr<const void> lent_;
  bool has_begun_ = false;
};

}  // namespace weightsync::server_side
