#pragma once

#include <optional>

#include "sync/gpu/nccl.h"
#include "sync/gpu/stream.h"

namespace weightsync {

/// One link's communicator and its stream, shared with no other link and not with the trainer. One
/// thread at a time may use it. Destroying it aborts whatever is queued.
class Communicator {
 public:
  using Transfer = gpu::nccl::Transfer;

  /// NCCL may wait forever for a peer that has died, so waits also ask `is_connected`.
  Communicator(int device, std::function<bool()> is_connected)
      : stream_(device), is_connected_(std::move(is_connected)) {}
  ~Communicator();
  Communicator(const Communicator&) = delete;
  Communicator& operator=(const Communicator&) = delete;

  /// All ranks call it together.
  void connect(const gpu::nccl::Id& id, int rank, int size, Deadline deadline);

  gpu::Stream& stream() { return stream_; }
  /// Returns once the group is on the stream, so later launches from this thread come after it.
  void queue(std::span<const Transfer> transfers, Deadline deadline);
  void await(const gpu::Event& event, Deadline deadline);

 private:
  void await(const std::function<bool()>& is_done, Deadline deadline);

  gpu::Stream stream_;
  std::function<bool()> is_connected_;
  gpu::Handle handle_ = nullptr;
};

}  // namespace weightsync
