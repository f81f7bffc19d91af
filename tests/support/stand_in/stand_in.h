// A stand-in for CUDA and NCCL, behind the seams in sync/gpu/.
//
// It has many GPUs, whose memory is shared host memory at addresses that fault if the host touches
// them. A stream is a thread that does its work late, and kernels run the real kernels' code.
// Breaking a rule of CUDA or NCCL ends the process with a message.
#pragma once

#include <functional>

#include "sync/gpu/driver.h"

namespace weightsync::stand_in {

/// Makes the nth fallible call from now fail, or none if `nth` is 0. Returns whether the previously
/// requested failure has happened.
bool fail_call(int64_t nth);

/// Returns how many NCCL communicators this process has on the GPU.
int communicators(int device);

/// Makes the RDMA devices that NIXL uses, or else loopback, count as a card.
void pretend_rdma_card(bool pretends);

/// Makes NIXL refuse to register memory that is larger than this.
void limit_rdma_registration(size_t bytes);

/// Only the stand-in's own files use the functions below.
/// The pages of GPU memory are mapped this far above their addresses, in every process.
constexpr int64_t kHostOffset = int64_t{1} << 39;
void may_fail(std::string_view call);
[[noreturn]] void breach(std::string_view rule);
/// Returns the host address of [data, data + size), which must be GPU memory or pinned.
std::byte* reach(const std::byte* data, int64_t size);
void enqueue(gpu::Handle stream, std::function<void()> work);
/// While NCCL has yet to launch on a stream, nothing else may be queued on it.
void set_launch_pending(gpu::Handle stream, bool pending);

}  // namespace weightsync::stand_in
