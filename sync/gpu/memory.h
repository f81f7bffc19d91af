// Memory that a GPU can reach. No queued work may use it when it ends: see Stream::hold.
#pragma once

#include <memory>

#include "sync/base/mapping.h"

namespace weightsync::gpu {

/// Throws if the card has no room. Given `file`, other processes can map it through that.
std::shared_ptr<Memory> allocate(int device, int64_t size, Fd* file = nullptr);
/// Null unless that leaves a twentieth of the card free for the model's own work.
std::shared_ptr<Memory> allocate_if_spare(int device, int64_t size);
/// Likewise, or else in pinned host memory.
std::shared_ptr<Memory> allocate_or_pin(int device, int64_t size);
/// Another process's allocation, which may be on another card.
std::shared_ptr<Memory> map(int device, int64_t size, const Fd& file);

/// Host memory that the GPU can copy to and from while the host goes on.
std::shared_ptr<Memory> pin(int device, std::shared_ptr<Memory> host);
inline std::shared_ptr<Memory> pinned(int device, int64_t size) {
  return pin(device, Mapping::anonymous(size));
}

}  // namespace weightsync::gpu
