// GPU access for tests that run both on real GPUs (real_gpus.cc) and on the stand-in.
#pragma once

#include <cstring>

#include "sync/gpu/memory.h"
#include "sync/gpu/stream.h"

namespace weightsync::gpus {

int count();
/// Returns GPU `n`, wrapping around if there are too few GPUs.
inline Device device(int n) {
  return {Device::kCuda, n % count()};
}

/// Blocks the stream: work queued after this call starts only when the result is destroyed.
std::shared_ptr<void> stall(gpu::Stream& stream);

/// copy(), put() and get() accept memory on any device.
inline void copy(Device device, std::byte* to, const std::byte* from, int64_t size, bool uploads) {
  if (size == 0) return;
  if (!device.is_gpu()) return static_cast<void>(std::memcpy(to, from, size));
  // The pinned buffer is reused, because unpinning it would wait for a stalled stream.
  thread_local std::shared_ptr<Memory> between;
  if (!between || between->size() < size)
    between = gpu::pinned(device.index, std::max<int64_t>(size, 16 << 20));
  gpu::Stream stream(device.index);
  if (uploads) std::memcpy(between->data(), from, size);
  stream.copy(uploads ? to : between->data(), uploads ? between->data() : from, size);
  stream.drain(gpu::soon());
  if (!uploads) std::memcpy(to, between->data(), size);
}
inline void put(Device device, std::byte* to, const std::vector<std::byte>& bytes) {
  copy(device, to, bytes.data(), std::ssize(bytes), true);
}
inline std::vector<std::byte> get(Device device, const std::byte* from, int64_t size) {
  std::vector<std::byte> bytes(size);
  copy(device, bytes.data(), from, size, false);
  return bytes;
}

/// Takes all but 4% of the GPU's memory, as an engine's KV cache does.
inline std::shared_ptr<Memory> fill_up(int device) {
  const auto [free, total] = gpu::driver::memory_info(device);
  return gpu::allocate(device, free - total / 25);
}

inline std::shared_ptr<Memory> allocate(Device device, int64_t size) {
  return device.is_gpu() ? gpu::allocate(device.index, size) : Mapping::anonymous(size);
}

}  // namespace weightsync::gpus
