// An NCCL communicator whose waits have deadlines, and which is aborted when its peer is lost.
#pragma once

#include <future>

#include "sync/gpu/nccl.h"
#include "sync/gpu/stream.h"

namespace weightsync {

/// The communicator and the stream for one engine. Neither is shared with another engine or with
/// the trainer. Only one thread at a time may use it. Destroying it aborts the queued work.
///
/// An NCCL kernel waits for its peer forever. A CUDA call that waits for that kernel, such as
/// torch's first launch of another kernel, blocks the CUDA calls of all other threads. So a
/// watchdog thread, which makes no CUDA calls, aborts the communicator once `is_connected` returns
/// false or queued work has passed its deadline. After that, every call throws.
class Communicator {
 public:
  using Transfer = gpu::nccl::Transfer;

  Communicator(int device, std::function<bool()> is_connected);
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// Initialises the communicator. All ranks call it together.
  void join(const gpu::nccl::Id& id, int rank, int size, Deadline deadline);

  gpu::Stream& stream() { return stream_; }
  /// Returns once the group is on the stream, so later launches from this thread come after it.
  void queue(std::span<const Transfer> transfers, Deadline deadline);
  void await(const gpu::Event& event, Deadline deadline);
  /// Waits for all that is queued.
  void drain(Deadline deadline);

 private:
  class SharedState;

  gpu::Stream stream_;
  std::shared_ptr<SharedState> state_;
  std::future<void> watchdog_;
};

}  // namespace weightsync
