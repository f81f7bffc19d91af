#pragma once

#include <future>

#include "sync/gpu/nccl.h"
#include "sync/gpu/stream.h"

namespace weightsync {

/// One link's communicator and its stream, shared with no other link and not with the trainer. One
/// thread at a time may use it. Destroying it aborts whatever is queued.
///
/// NCCL's kernel waits for its peer forever. A CUDA call that waits for that kernel, such as
/// torch's first launch of another, blocks the calls of all other threads. So a watchdog that makes
/// none aborts the communicator, once `is_connected` is false or queued work has passed its
/// deadline.
class Communicator {
 public:
  using Transfer = gpu::nccl::Transfer;

  Communicator(int device, std::function<bool()> is_connected);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// All ranks call it together. For peers that are not ours, and have a first transfer of their
  /// own.
  void join(const gpu::nccl::Id& id, int rank, int size, Deadline deadline);
  /// Likewise, and each rank then makes a first transfer to rank 0.
  void connect(const gpu::nccl::Id& id, int rank, int size, Deadline deadline);

  gpu::Stream& stream() { return stream_; }
  /// Returns once the group is on the stream, so later launches from this thread come after it.
  void queue(std::span<const Transfer> transfers, Deadline deadline);
  void await(const gpu::Event& event, Deadline deadline);
  /// Waits for all that is queued.
  void drain(Deadline deadline);

 private:
  class Watched;

  gpu::Stream stream_;
  std::shared_ptr<Watched> watched_;
  std::future<void> watchdog_;
};

}  // namespace weightsync
