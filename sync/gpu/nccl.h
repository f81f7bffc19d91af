// The interface to NCCL. A program links either nccl.cc or the tests' stand-in. Communicators are
// non-blocking, and only one thread at a time may use each.
#pragma once

#include <array>
#include <span>

#include "sync/gpu/driver.h"

namespace weightsync::gpu::nccl {

/// Returns 22809 for NCCL 2.28.9. Throws an error that says what is missing, unless this process
/// can use NCCL.
int version();
inline std::string name_of_version(int version) {
  return cat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

using Id = std::array<uint8_t, 128>;
Id new_id();

/// Starts to initialise a communicator. After `begin` and after `transfer`, `is_ready` must return
/// true before any call but `abort`, and before other work is queued on the stream.
Handle begin(int device, const Id& id, int rank, int size);
/// Returns whether the last call has completed. Throws the communicator's error, if it has one.
bool is_ready(Handle communicator);
/// Call after `begin` and after `transfer`, on the same thread, once `is_ready` has returned true.
/// Before version 2.26, NCCL keeps such a call's state in that thread until the communicator is
/// used again, and corrupts it if the thread ends or uses another communicator first.
void complete(Handle communicator);

struct Transfer {
  /// kBroadcast and kSum are in-place collectives of all ranks. kSum is an all-reduce of float32
  /// values.
  enum Direction : uint8_t { kSend, kReceive, kBroadcast, kSum };
  Direction direction = kSend;
  int peer = 0;  // for a broadcast, the root
  std::byte* data = nullptr;
  int64_t size = 0;
};
/// Queues the transfers as one NCCL group. The peers must post matching transfers of the same
/// sizes, in the same order.
void transfer(int device, Handle communicator, Handle stream, std::span<const Transfer> transfers);

/// Cancels the communicator's queued work and frees it, without involving the peers. The calling
/// thread must already hold a driver::Current, so that no CUDA call, which might block, is needed
/// before the abort.
void abort(Handle communicator) noexcept;

}  // namespace weightsync::gpu::nccl
