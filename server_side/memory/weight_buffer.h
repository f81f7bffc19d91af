#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "sync/base/mapping.h"
#include "sync/tensor/manifest.h"

namespace weightsync::server_side {

/// Memory that holds one whole version, each slot contiguous: our own, or a trainer's snapshot.
struct WeightBuffer {
  using Allocate = std::function<std::shared_ptr<Memory>(int64_t size)>;

  std::shared_ptr<Memory> memory;
  std::vector<int64_t> offsets;  // of each slot
  /// The framework's tensors over this memory, built once, ahead of the first flip to it.
  std::shared_ptr<void> tensors;
  std::shared_ptr<const Fd> file;  // if other processes can map the memory
  std::shared_ptr<std::atomic<bool>>
      is_detached;  // MappedSnapshot::is_detached, if it is a snapshot

  /// Of each slot in an area of our own, and then its size.
  static std::vector<int64_t> offsets_of(const Manifest& slots) {
    std::vector<int64_t> offsets{0};
    for (const TensorInfo& slot : slots) offsets.push_back(align_up(offsets.back() + slot.bytes()));
    return offsets;
  }

  static std::shared_ptr<WeightBuffer> allocate(const Manifest& slots,
                                                const Allocate& allocate = Mapping::anonymous) {
    auto buffer = std::make_shared<WeightBuffer>(WeightBuffer{.offsets = offsets_of(slots)});
    buffer->memory = allocate(buffer->offsets.back());
    buffer->offsets.pop_back();
    return buffer;
  }

  std::vector<TensorView> views(const Manifest& slots) const {
    std::vector<TensorView> views;
    views.reserve(slots.size());
    for (size_t i = 0; i < slots.size(); ++i) {
      views.push_back(
          TensorView::contiguous(memory->data() + offsets[i], slots[i].dtype, slots[i].shape));
      views.back().device = memory->device();
    }
    return views;
  }
};

}  // namespace weightsync::server_side
