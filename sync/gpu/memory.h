// Allocates GPU memory and pinned host memory. No queued GPU work may still use the memory when it
// is freed: see Stream::hold.
#pragma once

#include <memory>

#include "sync/base/mapping.h"

namespace weightsync::gpu {

/// Throws if the GPU has too little free memory. If `file` is not null, it receives a descriptor
/// through which other processes can map the memory.
std::shared_ptr<Memory> allocate(int device, int64_t size, Fd* file = nullptr);
/// Whether an allocation would leave 5% of the GPU's memory free for the model's own work.
bool can_spare(int device, int64_t size);
/// Returns null unless the GPU can spare the memory.
std::shared_ptr<Memory> allocate_if_spare(int device, int64_t size);
/// Like `allocate_if_spare`, but falls back on pinned host memory.
std::shared_ptr<Memory> allocate_or_pin(int device, int64_t size);
/// Maps another process's allocation, which may be on another GPU.
std::shared_ptr<Memory> map(int device, int64_t size, const Fd& file);

/// Pins host memory, so that the GPU can copy to and from it asynchronously.
std::shared_ptr<Memory> pin(int device, std::shared_ptr<Memory> host);
/// Throws if the host has too little free memory.
std::shared_ptr<Memory> pinned(int device, int64_t size);

}  // namespace weightsync::gpu
