// The copies that bring chunks to their place in an engine with a GPU, while more arrive.
// Thread-safe.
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

  /// Before a version. `destinations` holds the memory that it goes to.
  void begin(std::shared_ptr<const void> destinations);

  /// A pinned buffer of kLargestClaim bytes, which is this thread's until it uploads.
  std::byte* borrow();
  void upload(std::byte* to, int64_t size);

  /// As Sink::copy.
  gpu::Mark copy(const cuda::Batches& batches, const std::shared_ptr<Memory>& from,
                 const gpu::Event* ready);

  void settle(Deadline deadline);
  /// After the last chunk: also lets go of what the copies read and wrote.
  void end(Deadline deadline);

 private:
  struct Buffer {
    std::shared_ptr<Memory> memory;
    gpu::Mark emptied;
  };

  std::mutex mutex_;
  std::deque<Buffer> buffers_;  // the longest unused first
  std::map<std::thread::id, std::shared_ptr<Memory>> borrowed_;
  gpu::Stream stream_;
};

}  // namespace weightsync::server_side
