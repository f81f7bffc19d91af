// Copies chunks to their place in an engine on a GPU, while more chunks arrive. Thread-safe.
#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <thread>

#include "sync/gpu/stream.h"
#include "sync/transport/transport.h"

namespace weightsync::server_side {

class H2DCopier {
 public:
  explicit H2DCopier(int device) : stream_(device) {}

  /// Call before each version. `destinations` keeps the target memory alive.
  void begin(std::shared_ptr<const void> destinations);

  /// Returns a pinned buffer of kLargestReservation bytes, which belongs to this thread until it
  /// calls `upload`.
  std::byte* borrow();
  void upload(std::byte* to, int64_t size);

  /// See ChunkSink::copy.
  gpu::SharedEvent copy(const cuda::Batches& batches, const std::shared_ptr<Memory>& from,
                        const gpu::Event* ready);

  /// Waits for the copies that are queued so far.
  void settle(Deadline deadline);
  /// Call after the last chunk. Waits for the copies, and releases the memory that they used.
  void end(Deadline deadline);

 private:
  struct Buffer {
    std::shared_ptr<Memory> memory;
    gpu::SharedEvent emptied;
  };

  std::mutex mutex_;
  std::deque<Buffer> buffers_;  // least recently used first
  std::map<std::thread::id, std::shared_ptr<Memory>> borrowed_;
  gpu::Stream stream_;
};

}  // namespace weightsync::server_side
