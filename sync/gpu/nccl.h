// The seam to NCCL. A program links nccl.cc or the tests' stand-in. Communicators are non-blocking,
// and one thread at a time may use each.
#pragma once

#include <array>
#include <span>

#include "sync/gpu/driver.h"

namespace weightsync::gpu::nccl {

/// As 22809 for 2.28.9. Throws what is missing, unless this process can use NCCL.
int version();
inline std::string name_of_version(int version) {
  return cat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

using Id = std::array<char, 128>;
Id new_id();

/// After `begin` and after `transfer`, `is_ready` must return true before any call but `abort`, and
/// before other work goes on the stream.
Handle begin(int device, const Id& id, int rank, int size);
/// Throws the communicator's failure, if it has one.
bool is_ready(Handle communicator);

struct Transfer {
  /// The last two work in place, and all ranks take part. A sum is of float32 values.
  enum Direction : uint8_t { kSend, kReceive, kBroadcast, kSum };
  Direction direction = kSend;
  int peer = 0;  // of a broadcast, its root
  std::byte* data = nullptr;
  int64_t size = 0;
};
/// Queues them as one group. Each must meet one of the same size, in order, at its peer.
void transfer(int device, Handle communicator, Handle stream, std::span<const Transfer> transfers);

/// Ends the communicator's queued work, and frees it. It needs nothing of the peers. The thread
/// must have a driver::Current, so that no CUDA call, which might block, comes before the abort.
void abort(Handle communicator) noexcept;

}  // namespace weightsync::gpu::nccl
