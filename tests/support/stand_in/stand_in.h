// A stand-in for CUDA and NCCL, behind the seams in sync/gpu/.
//
// Its three cards' memory is shared host memory, at addresses that fault if the host touches them.
// A stream is a thread that does its work late, and kernels are the real ones' code. A breach of
// CUDA's or NCCL's rules ends the process with a message.
#pragma once

#include <functional>

#include "sync/gpu/driver.h"

namespace weightsync::stand_in {

/// Makes the nth call from now fail, of those that can; 0 makes none. Returns whether the failure
/// that was asked for before has happened.
bool fail_call(int64_t nth);

/// The rest is for the stand-in's own parts.
void may_fail(std::string_view call);
[[noreturn]] void breach(std::string_view rule);
/// Where the host finds [data, data + size), which must be on a card or pinned.
std::byte* reach(const std::byte* data, int64_t size);
void enqueue(gpu::Handle stream, std::function<void()> work);
/// While NCCL has yet to launch on a stream, nothing else may be queued on it.
void set_launch_pending(gpu::Handle stream, bool pending);

}  // namespace weightsync::stand_in
