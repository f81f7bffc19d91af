#include "sync/gpu/memory.h"

#include <sys/mman.h>

#include "sync/base/host_memory.h"
#include "sync/gpu/driver.h"

namespace weightsync::gpu {
namespace {

class DeviceMemory final : public Memory {
 public:
  DeviceMemory(int device, std::byte* data, int64_t size)
      : Memory(data, size, {Device::kCuda, device}) {}
  ~DeviceMemory() override { driver::unmap(device().index, data(), size()); }
};

class PinnedMemory final : public Memory {
 public:
  PinnedMemory(int device, std::shared_ptr<Memory> host)
      : Memory(host->data(), host->size()), pinned_by_(device), host_(std::move(host)) {
    const int64_t length = std::max<int64_t>(size(), 1);
    madvise(data(), length, MADV_DONTFORK);  // a fork would copy each pinned page at once
    driver::pin(device, data(), length);
  }
  ~PinnedMemory() override { driver::unpin(pinned_by_, data()); }

 private:
  int pinned_by_;
  std::shared_ptr<Memory> host_;
};

}  // namespace

std::shared_ptr<Memory> allocate(int device, int64_t size, Fd* file) {
  if (std::byte* data = driver::allocate(device, size, file))
    return std::make_shared<DeviceMemory>(device, data, size);
  throw Failure(cat("cuda:", device, " has too little free memory for ", size >> 20, " MiB, with ",
                    driver::memory_info(device).free >> 20, " MiB free"));
}

bool can_spare(int device, int64_t size) {
  const auto [free, total] = driver::memory_info(device);
  return free - size >= total / 20;
}

std::shared_ptr<Memory> allocate_if_spare(int device, int64_t size) {
  std::byte* data = can_spare(device, size) ? driver::allocate(device, size, nullptr) : nullptr;
  return data != nullptr ? std::make_shared<DeviceMemory>(device, data, size) : nullptr;
}

std::shared_ptr<Memory> allocate_or_pin(int device, int64_t size) {
  std::shared_ptr<Memory> memory = allocate_if_spare(device, size);
  try {
    return memory ? memory : pinned(device, size);
  } catch (const Error& error) {
    throw Failure(cat("cuda:", device, " cannot spare ", size >> 20, " MiB, and ", error.what()));
  }
}

std::shared_ptr<Memory> map(int device, int64_t size, const Fd& file) {
  return std::make_shared<DeviceMemory>(device, driver::map(device, size, file), size);
}

std::shared_ptr<Memory> pin(int device, std::shared_ptr<Memory> host) {
  return std::make_shared<PinnedMemory>(device, std::move(host));
}

std::shared_ptr<Memory> pinned(int device, int64_t size) {
  return pin(device, resident_memory(size));
}

}  // namespace weightsync::gpu
