// The stand-in's GPU memory and pinned memory.
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <mutex>

#include "sync/base/mapping.h"
#include "tests/support/gpus.h"
#include "tests/support/stand_in/stand_in.h"

namespace weightsync {
namespace {

constexpr int64_t kGpuMemory = int64_t{1} << 30;
constexpr int64_t kRegion = stand_in::kHostOffset;
constexpr int64_t kPage = 4096;

struct Block {
  int64_t size = 0;
  int device = -1;  // -1 for pinned host memory
  ino_t file = 0;
};

// GPU addresses lie in the first of two regions, which is inaccessible. Their pages are mapped at
// the same offset in the second region. Addresses are never reused.
struct AddressSpace {
  std::mutex mutex;
  std::byte* base = static_cast<std::byte*>(
      mmap(nullptr, 2 * kRegion, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  int64_t used = 0;
  std::map<const std::byte*, Block> blocks;
};

AddressSpace& space() {
  static auto& one = *new AddressSpace;  // streams may outlive `main`
  return one;
}

}  // namespace

int gpus::count() {
  return 256;
}

std::byte* stand_in::reach(const std::byte* data, int64_t size) {
  const std::lock_guard lock(space().mutex);
  const auto past = space().blocks.upper_bound(data);
  if (past == space().blocks.begin() ||
      data + size > std::prev(past)->first + std::prev(past)->second.size) {
    breach("the GPU used memory that is neither on a card nor pinned");
  }
  return const_cast<std::byte*>(data) + (std::prev(past)->second.device < 0 ? 0 : kRegion);
}

namespace gpu::driver {

MemoryInfo memory_info(int device) {
  const std::lock_guard lock(space().mutex);
  std::map<ino_t, int64_t> files;
  for (const auto& [data, block] : space().blocks) {
    if (block.device == device) files[block.file] = block.size;
  }
  int64_t free = kGpuMemory;
  for (const auto& [file, size] : files) free -= size;
  return {free, kGpuMemory};
}

std::byte* allocate(int device, int64_t size, Fd* file) {
  if (size > memory_info(device).free) return nullptr;
  Fd memory = create_memory_file(size + 1);
  std::byte* data = map(device, size, memory);
  std::memset(data + kRegion, 0xee, std::min<int64_t>(size, 1 << 20));  // GPU memory is not cleared
  if (file != nullptr) *file = std::move(memory);
  return data;
}

std::byte* map(int device, int64_t size, const Fd& file) {
  stand_in::may_fail("map memory");
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || status.st_size != size + 1)
    throw Failure("the stand-in was asked to map a size that was not allocated");
  const std::lock_guard lock(space().mutex);
  std::byte* data = space().base + space().used;
  space().used += (size / kPage + 2) * kPage;
  if (mmap(data + kRegion, size + 1, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(),
           0) == MAP_FAILED) {
    stand_in::breach("it has run out of addresses");
  }
  space().blocks[data] = {size, device, status.st_ino};
  return data;
}

void unmap(int /*device*/, std::byte* data, int64_t size) noexcept {
  const std::lock_guard lock(space().mutex);
  space().blocks.erase(data);
  // With the same flags as its neighbours, the range merges with them, and counts as no mapping.
  if (mmap(data + kRegion, size + 1, PROT_NONE,
           MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED, -1, 0) == MAP_FAILED)
    stand_in::breach("it cannot release memory");
}

void pin(int /*device*/, std::byte* data, int64_t size) {
  stand_in::may_fail("pin memory");
  const std::lock_guard lock(space().mutex);
  if (!space().blocks.emplace(data, Block{size}).second)
    stand_in::breach("memory was pinned twice");
}

void unpin(int /*device*/, std::byte* data) noexcept {
  const std::lock_guard lock(space().mutex);
  space().blocks.erase(data);
}

}  // namespace gpu::driver
}  // namespace weightsync
